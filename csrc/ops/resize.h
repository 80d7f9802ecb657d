// Resizes an RGB image as Pillow does, which is what these models were trained on.
//
// Pillow's own weights come from the system's sine, and from multiply-adds that a compiler may
// fuse, and its versions differ. These come from IEEE operations in a fixed order, and all that
// follows them is integers.
#pragma once

#include <cstdint>

namespace lockstep {

enum class Filter { lanczos, bilinear, bicubic };

template <class Byte>
struct Pixels {
  Byte* data;  // [height, width, 3]
  int height, width;
};

void resize(Pixels<const uint8_t> source, Filter filter, Pixels<uint8_t> target);

}  // namespace lockstep
