// Single floats: bit casts, 16-bit formats and the scalar twins of the vector primitives.
//
// Everything here has internal linkage. The header is compiled once per instruction set, and the
// linker must not pick an AVX-512 copy for a caller that runs on any CPU.
#pragma once

#include <cstdint>

namespace lockstep {
namespace {

constexpr float kInfinity = __builtin_inff();
constexpr float kLargestHalf = 65504.0f;
// Adding this leaves the nearest integer, ties to even, in the low bits of the mantissa.
constexpr float kRoundingShift = 0x1.8p23f;

inline uint32_t to_bits(float x) { return __builtin_bit_cast(uint32_t, x); }
inline float from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }

inline float select(bool condition, float a, float b) { return condition ? a : b; }
inline float magnitude(float x) { return from_bits(to_bits(x) & 0x7fffffffu); }
// Both return `b` when either side is NaN, as x86 does.
inline float larger(float a, float b) { return a > b ? a : b; }
inline float smaller(float a, float b) { return a < b ? a : b; }
inline float nearest_integer(float x) { return (x + kRoundingShift) - kRoundingShift; }

// a * b + c, rounded once.
inline float fused(float a, float b, float c) {
#if defined(__FMA__) || defined(__aarch64__)
  return __builtin_fmaf(a, b, c);
#else
  // The product is exact in a double. Rounding the sum to odd makes the second rounding harmless.
  const double product = double{a} * b, sum = product + c;
  const double moved = sum - product, error = (product - (sum - moved)) + (c - moved);
  const uint64_t bits = __builtin_bit_cast(uint64_t, sum);
  const uint64_t inexact = __builtin_fabs(error) > 0;
  const uint64_t overshot = inexact & ((bits ^ __builtin_bit_cast(uint64_t, error)) >> 63);
  return static_cast<float>(__builtin_bit_cast(double, (bits - overshot) | inexact));
#endif
}

inline float from_bfloat(uint16_t bits) { return from_bits(uint32_t{bits} << 16); }

inline float from_half(uint16_t bits) {
  const uint32_t sign = uint32_t{bits & 0x8000u} << 16, rest = bits & 0x7fffu;
  if (rest >= 0x7c00) return from_bits(sign | 0x7f800000u | rest << 13);
  if (rest < 0x0400) return from_bits(sign | to_bits(static_cast<float>(rest) * 0x1p-24f));
  return from_bits(sign | ((rest << 13) + (112u << 23)));
}

// Rounds to nearest even and saturates, so that a large key never becomes infinite.
inline uint16_t to_half(float x) {
  const uint32_t sign = to_bits(x) >> 16 & 0x8000u;
  const float size = smaller(kLargestHalf, magnitude(x));
  uint32_t rest;
  if (size != size) {
    rest = 0x7e00;
  } else if (size < 0x1p-14f) {
    rest = static_cast<uint32_t>(nearest_integer(size * 0x1p24f));
  } else {
    const uint32_t bits = to_bits(size) - (112u << 23);
    rest = (bits + 0xfff + (bits >> 13 & 1)) >> 13;
  }
  return static_cast<uint16_t>(sign | rest);
}

}  // namespace
}  // namespace lockstep
