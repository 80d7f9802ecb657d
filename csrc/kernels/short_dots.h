// Integer dot products without VNNI, where the 8-bit multiply saturates at 16 bits. An instruction
// set must first define its operations on 16-bit lanes, and `store_levels` for them.
#pragma once

#include <type_traits>

#include "kernels/x86.h"

namespace lockstep {
namespace {

// Beside 8-bit weights both sides are widened, and each four levels are stored in the order
// 0, 2, 1, 3, to meet the even and the odd bytes. Narrower weights cannot saturate.
template <int bits>
using Level = std::conditional_t<bits == 8, int16_t, int8_t>;

inline Ints pair_sums(Ints shorts) { return short_dots(shorts, 0x00010001u); }

template <int bits>
struct WeightQuad {
  explicit WeightQuad(Ints x) : bytes(x) {}
  Ints bytes;
};

template <>
struct WeightQuad<8> {
  explicit WeightQuad(Ints bytes) : even(bytes & Ints(0x00ff00ffu)), odd(high_bytes(bytes)) {}
  Ints even, odd;
};

// Below 8 bits, a column's run is summed in two 16-bit halves, which are widened only at its end.
// With 5 or 6 bits, a half fits only if the weights are centred on zero. So it starts from what
// centring takes off, and may wrap around on the way.
struct CentredOffset {
  int16_t starts[2];
  int32_t rest;
};

// Lane i of `levels` has the sum of the run's activations i, i + 16 and so on.
template <int bits>
inline auto run_offset(int32_t offset, Ints levels) {
  if constexpr (bits == 5 || bits == 6) {
    const __m256i eight = _mm256_slli_epi32(add_halves(levels), bits - 1);
    const __m128i four =
        _mm_add_epi32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256(eight, 1));
    const __m128i two = _mm_hadd_epi32(four, four);
    const int32_t first = _mm_cvtsi128_si32(two), second = _mm_extract_epi32(two, 1);
    return CentredOffset{{static_cast<int16_t>(-first), static_cast<int16_t>(-second)},
                         static_cast<int32_t>(static_cast<uint32_t>(offset) + first + second)};
  } else {
    return offset;
  }
}

template <int bits>
inline Ints start_dot(int32_t offset) {
  return bits == 4 ? 0u : static_cast<uint32_t>(offset);
}
template <int bits>
inline Ints start_dot(const CentredOffset& offset) {
  return load_32(offset.starts);
}
template <int bits>
inline Ints end_dot(Ints sums, int32_t offset) {
  return bits == 4 ? pair_sums(sums) + static_cast<uint32_t>(offset) : sums;
}
template <int bits>
inline Ints end_dot(Ints sums, const CentredOffset& offset) {
  return pair_sums(sums) + static_cast<uint32_t>(offset.rest);
}

template <int bits>
inline void add_dot(Ints& sums, const WeightQuad<bits>& weights, const Level<bits>* levels) {
  const Ints first = load_32(levels);
  if constexpr (bits == 8) {
    sums = sums + short_dots(weights.even, first);
    pin(sums);  // or the compiler regroups the sums, and spills
    sums = sums + short_dots(weights.odd, load_32(levels + 2));
  } else {
    sums = add_shorts(sums, byte_dots(weights.bytes, first));
  }
  pin(sums);
}

// Attention's weights are unsigned, and its values signed. A value is widened in the upper byte of
// its 16 bits, so the sums are 256 times too large until `end_weighted`.
struct ValueQuad {
  explicit ValueQuad(Ints x) : even(x << 8 & Ints(0xff00ff00u)), odd(x & Ints(0xff00ff00u)) {}
  Ints even, odd;
};
inline void store_weights(int16_t* p, Ints x) { store_levels(p, x & Ints(255u)); }
inline Ints start_weighted(const int16_t*) { return 0u; }
inline void add_weighted(Ints& sums, const ValueQuad& values, const int16_t* weights) {
  sums = sums + short_dots(values.even, load_32(weights));
  pin(sums);
  sums = sums + short_dots(values.odd, load_32(weights + 2));
  pin(sums);
}
inline Vec end_weighted(Ints sums) { return to_floats(sums) * 0x1p-8f; }

}  // namespace
}  // namespace lockstep
