// Moves rows of GGUF's blocks into panels. No level and no scale changes.
#pragma once

#include "kernels/formats.h"

namespace lockstep {

// In weights.
int gguf_block_size(Format format);
// Of a row as the file stores it. `depth` is a whole number of blocks.
size_t gguf_row_bytes(Format format, int depth);
void repack_gguf_row(Format format, const std::byte* row, int depth, std::byte* panel, int column);

// Safetensors keep a row's levels in order, two to a byte with the first in its low half, and its
// scales apart. This is how many bytes of scales a unit has, or 0 for a format that they lack.
constexpr int scale_bytes_apart(Format format) {
  const bool has_two = format == Format::q8_0 || format == Format::q4_0 || format == Format::nvfp4;
  return format == Format::mxfp4 ? 1 : has_two ? 2 : format == Format::q4_1 ? 4 : 0;
}
void repack_row_apart(Format format, const std::byte* levels, const std::byte* scales, int depth,
                      std::byte* panel, int column);

}  // namespace lockstep
