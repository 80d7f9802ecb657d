// Arithmetic on one element at a time, written once for a float and for a vector of floats.
// The polynomials are minimax fits for relative error.
#pragma once

#include "base/floats.h"
#include "kernels/kernels.h"

namespace lockstep {
namespace {

// A sum along a row: element i joins partial sum i % 16, and the 16 then fold in halves.
class RowSum {
 public:
  void add(int i, float x) { lanes_[i % kLanes] += x; }
  void add_product(int i, float x, float y) {
    lanes_[i % kLanes] = fused(x, y, lanes_[i % kLanes]);
  }
  void add_square(int i, float x) { add_product(i, x, x); }
  float total() {
    for (int half = kLanes / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) lanes_[i] += lanes_[i + half];
    }
    return lanes_[0];
  }

 private:
  float lanes_[kLanes] = {};
};

// 2^n, given n + kRoundingShift.
inline float power_of_two(float shifted) { return from_bits((to_bits(shifted) + 127) << 23); }

template <class T, size_t N>
inline T polynomial(T x, const float (&highest_first)[N]) {
  T sum = highest_first[0];
#pragma GCC unroll 16
  for (size_t i = 1; i < N; ++i) sum = fused(sum, x, T(highest_first[i]));
  return sum;
}

// Zero below -64, which keeps denormals out of later products; constant above 88.
template <class T>
inline T exponential(T x) {
  constexpr float kSeries[] = {0.0013814558f, 0.008368736f, 0.04166839f, 0.16666521f,
                               0.49999994f,   1.0f,         1.0f};
  const T clamped = larger(T(-64.0f), smaller(T(88.0f), x));
  const T shifted = fused(clamped, T(1.442695f), T(kRoundingShift));
  const T n = shifted - T(kRoundingShift);
  const T r = fused(n, T(-1.4286068e-6f), fused(n, T(-0.69314575f), clamped));
  return select(x < T(-64.0f), T(0.0f), polynomial(r, kSeries) * power_of_two(shifted));
}

// 2^x for x below 88, within 1e-4, which is plenty for weights that are rounded to 8 bits. It is
// exact at 0, and constant below -80.
template <class T>
inline T rough_power_of_two(T x) {
  constexpr float kSeries[] = {0.05500893f, 0.24221097f, 0.69328293f, 1.0f};
  const T clamped = larger(T(-80.0f), x), shifted = clamped + T(kRoundingShift);
  return polynomial(clamped - (shifted - T(kRoundingShift)), kSeries) * power_of_two(shifted);
}

constexpr float kLog2E = 1.442695f, kLn2 = 0.6931472f;

// The nearest bf16, ties to even, as both sides of a bf16x2 product take it. Zero below 2^-40, so
// that no sum is ever denormal: bf16 instructions flush those, and fused multiply-adds do not.
template <class T>
inline T bfloat_operand(T x) {
  using Bits = decltype(to_bits(x));
  const Bits bits = to_bits(x);
  const T rounded = from_bits((bits + Bits(0x7fffu) + (bits >> 16 & Bits(1u))) & Bits(0xffff0000u));
  const T size = magnitude(x);
  return select(size < T(0x1p-40f), T(0.0f), select(size < T(kInfinity), rounded, x));
}

// The standard normal distribution function.
template <class T>
inline T normal_cdf(T x) {
  constexpr float kSeries[] = {0.019740673f, -0.06704158f, 0.03509373f, 0.057596993f, 0.02836151f,
                               0.102532625f, 0.09868734f,  0.11286514f, 0.11216359f};
  const T t = T(1.0f) / fused(magnitude(x), T(0.28125f), T(1.0f));
  const T tail = exponential(x * x * T(-0.5f)) * (t * polynomial(t, kSeries));
  return select(x < T(0.0f), tail, T(1.0f) - tail);
}

template <class T>
inline T activate(Activation activation, T x) {
  switch (activation) {
    case Activation::identity: break;
    case Activation::relu: return larger(T(0.0f), x);
    case Activation::relu_squared: return larger(T(0.0f), x) * larger(T(0.0f), x);
    case Activation::silu: return x / (T(1.0f) + exponential(T(0.0f) - x));
    case Activation::gelu: return x * normal_cdf(x);
    case Activation::gelu_tanh:  // (1 + tanh u) / 2 is the logistic function of 2u
      return x / (T(1.0f) + exponential(x * fused(x * x, T(-0.07135482f), T(-1.5957692f))));
    case Activation::capped_silu: x = smaller(T(7.0f), x); [[fallthrough]];
    case Activation::quick_gelu: return x / (T(1.0f) + exponential(x * T(-1.702f)));
    case Activation::capped_plus_one: return larger(T(-7.0f), smaller(T(7.0f), x)) + T(1.0f);
    case Activation::sigmoid: return T(1.0f) / (T(1.0f) + exponential(T(0.0f) - x));
    case Activation::tanh: return T(1.0f) - T(2.0f) / (T(1.0f) + exponential(x + x));
  }
  return x;
}

// log(1 + e^x), from the series of log(1 + t) = 2 atanh(t / (2 + t)).
inline float softplus(float x) {
  constexpr float kSeries[] = {2.0f / 15, 2.0f / 13, 2.0f / 11, 2.0f / 9,
                               2.0f / 7,  2.0f / 5,  2.0f / 3,  2.0f};
  const float t = exponential(-magnitude(x)), s = t / (2.0f + t);
  return fused(s, polynomial(s * s, kSeries), larger(0.0f, x));
}

// The q8 level, -127 to 127, nearest to x / scale.
template <class T>
inline T nearest_level(T x, T inverse_scale) {
  const T level = (x * inverse_scale + T(kRoundingShift)) - T(kRoundingShift);
  return larger(smaller(level, T(127.0f)), T(-127.0f));
}

// The value nearest to x / scale among those that a rotated format's levels stand for.
template <Format format, class T>
inline T nearest_weight(T x, T inverse_scale) {
  if constexpr (format == Format::q8) return nearest_level(x, inverse_scale);
  const T size = magnitude(x * inverse_scale);
  T nearest = T(kQ4Bytes[8] - 128.0f);
  if constexpr (format == Format::q6) {
    const T level =
        ((size - T(1.0f * kQ6Origin)) * T(1.0f / kQ6Step) + T(kRoundingShift)) - T(kRoundingShift);
    nearest = smaller(level, T(31.0f)) * T(1.0f * kQ6Step) + T(1.0f * kQ6Origin);
  } else {
#pragma GCC unroll 8
    for (int i = 9; i < 16; ++i) {
      const float edge = (kQ4Bytes[i - 1] + kQ4Bytes[i] - 256) / 2.0f;
      nearest = select(T(edge) < size, T(kQ4Bytes[i] - 128.0f), nearest);
    }
  }
  return select(x < T(0.0f), T(0.0f) - nearest, nearest);
}

// How a block of activations is scaled, from the largest of their magnitudes' bits. That maximum is
// infinite or NaN if any value is, and so the scale carries the fault onward.
struct BlockRange {
  BlockRange(uint32_t largest_bits, Format format) {
    const float largest = from_bits(largest_bits);
    if (layout_of(format).has_binary_scales) {
      const uint32_t least_bits = to_bits(larger(largest / 127.0f, 0x1p-100f));
      scale = largest < 0x1p100f ? from_bits((least_bits + 0x7fffffu) & 0x7f800000u)
                                 : __builtin_nanf("");
      inverse_scale = 1.0f / scale;
    } else {
      inverse_scale = largest > 0x1p-100f ? 127.0f / largest : 0.0f;
      // Rotating both sides makes each product 64 times too large.
      scale = largest / (is_rotated(format) ? 127.0f * kGroupSize : 127.0f);
    }
  }
  float scale, inverse_scale;
};

// 32 random bits for a token id: two keyed rounds of multiply and shift.
template <class U>
inline U random_bits(Noise noise, U id) {
  const auto mix = [](U x) {
    x = (x ^ (x >> 16)) * U(0x7feb352du);
    x = (x ^ (x >> 15)) * U(0x846ca68bu);
    return x ^ (x >> 16);
  };
  return mix(mix(id ^ U(noise.first)) + U(noise.second));
}

// A lower bound on the uniform number that those bits stand for.
inline float coarse_uniform(Noise noise, int id) {
  return static_cast<float>(random_bits(noise, static_cast<uint32_t>(id)) >> 8) * 0x1p-24f;
}

// A sampling weight, at most 1, as an integer. Sums of these are exact in any order.
inline uint64_t mass_of(float weight) {
  return static_cast<uint64_t>(static_cast<int64_t>(weight * 0x1p40f));
}

}  // namespace
}  // namespace lockstep
