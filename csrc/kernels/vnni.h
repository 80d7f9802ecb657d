// Integer dot products on VNNI, over an `add_byte_dots` that must be defined before this.
#pragma once

#include "kernels/x86.h"

namespace lockstep {
namespace {

template <int bits>
using Level = int8_t;

template <int bits>
struct WeightQuad {
  explicit WeightQuad(Ints x) : bytes(x) {}
  Ints bytes;
};

template <int bits>
inline int32_t run_offset(int32_t offset, Ints) {
  return offset;
}
template <int bits>
inline Ints start_dot(int32_t offset) {
  return static_cast<uint32_t>(offset);
}
template <int bits>
inline Ints end_dot(Ints sums, int32_t) {
  return sums;
}

template <int bits>
inline void add_dot(Ints& sums, const WeightQuad<bits>& weights, const int8_t* levels) {
  add_byte_dots(sums, weights.bytes, load_32(levels));
}

// Attention's weights are unsigned, and its values signed.
struct ValueQuad {
  explicit ValueQuad(Ints x) : bytes(x) {}
  Ints bytes;
};
inline void store_weights(int8_t* p, Ints x) { store_low_bytes(p, x); }
inline Ints start_weighted(const int8_t*) { return 0u; }
inline void add_weighted(Ints& sums, const ValueQuad& values, const int8_t* weights) {
  add_byte_dots(sums, load_32(weights), values.bytes);
}
inline Vec end_weighted(Ints sums) { return to_floats(sums); }

}  // namespace
}  // namespace lockstep
