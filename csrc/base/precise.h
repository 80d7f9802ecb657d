// log, sin and cos in double precision from +, -, * and / alone, so that no libm can change them.
// They run a few times per token, never per weight.
#pragma once

#include <bit>
#include <cstdint>

namespace lockstep::precise {

// For a positive, normal x. The relative error is below 1e-15.
inline double log(double x) {
  const uint64_t bits = std::bit_cast<uint64_t>(x);
  int exponent = static_cast<int>(bits >> 52) - 1023;
  double mantissa = std::bit_cast<double>((bits & 0xfffffffffffffull) | 1023ull << 52);
  if (mantissa > 1.4142135623730951) {
    mantissa *= 0.5;
    ++exponent;
  }
  // log m = 2 atanh((m - 1) / (m + 1))
  const double s = (mantissa - 1) / (mantissa + 1);
  double series = 0;
  for (int n = 21; n >= 1; n -= 2) series = series * (s * s) + 1.0 / n;
  return exponent * 0.6931471805599453 + 2 * s * series;
}

struct SinCos {
  double sin, cos;
};

// For 0 <= angle < 2^27, with an absolute error below 1e-15.
inline SinCos sincos(double angle) {
  // pi/2 in two parts. The first has 26 bits, so its product with the quadrant is exact.
  constexpr double kHalfPiHigh = 0x1.921fb5p0, kHalfPiLow = 0x1.110b4611a6263p-26;
  const int64_t quadrant = static_cast<int64_t>(angle * 0.6366197723675814 + 0.5);
  const double turns = static_cast<double>(quadrant);
  const double r = (angle - turns * kHalfPiHigh) - turns * kHalfPiLow;
  double sin = 1, cos = 1;
  for (int n = 16; n >= 2; n -= 2) {
    sin = 1 - sin * (r * r * (1.0 / (n * (n + 1))));
    cos = 1 - cos * (r * r * (1.0 / (n * (n - 1))));
  }
  sin *= r;
  switch (quadrant & 3) {
    case 0: return {sin, cos};
    case 1: return {cos, -sin};
    case 2: return {-sin, -cos};
    default: return {-cos, sin};
  }
}

}  // namespace lockstep::precise
