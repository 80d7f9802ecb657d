// Vector kernels that walk one row: norms, RoPE, gates and the sampler's passes over the
// vocabulary.
#pragma once

#include "kernels/simd_common.h"

namespace lockstep {
namespace {

void normalize(const float* row, const Norm& norm, float* output) {
  const float width = static_cast<float>(norm.width);
  Vec mean = 0.0f, squares = 0.0f;
  if (norm.centered) {
    Vec sum = 0.0f;
    for_each_vec(norm.width, [&](int i, auto lanes) { sum = sum + load(row + i, lanes); });
    mean = sum_lanes(sum) / width;
  }
  for_each_vec(norm.width, [&](int i, auto lanes) {
    const Vec x = select(lanes, load(row + i, lanes) - mean, 0.0f);
    squares = fused(x, x, squares);
  });
  const Vec scale = 1.0f / __builtin_sqrtf(sum_lanes(squares) / width + norm.epsilon);
  for_each_vec(norm.width, [&](int i, auto lanes) {
    const Vec x = (load(row + i, lanes) - mean) * scale;
    store(output + i, fused(x, load(norm.weight + i), load(norm.bias + i)), lanes);
  });
}

void rotate(float* head, const float* cos, const float* sin, int count) {
  for_each_vec(count, [&](int i, auto lanes) {
    const Vec x = load(head + i, lanes), y = load(head + count + i, lanes);
    const Vec c = load(cos + i, lanes), s = load(sin + i, lanes);
    store(head + i, x * c - y * s, lanes);
    store(head + count + i, y * c + x * s, lanes);
  });
}

void gate(const float* row, const float* gates, int width, Activation activation, float* output) {
  for_each_vec(width, [&](int i, auto lanes) {
    store(output + i, load(row + i, lanes) * activate(activation, load(gates + i, lanes)), lanes);
  });
}

void to_halves(const float* values, int count, uint16_t* halves) {
  for_each_vec(count, [&](int i, auto lanes) {
    store_halves(halves + i, larger(-kLargestHalf, smaller(kLargestHalf, load(values + i, lanes))));
  });
}

inline float maximum(const float* values, int count) {
  Vec largest = -kInfinity;
  for_each_vec(count, [&](int i, auto lanes) {
    largest = larger(select(lanes, load(values + i, lanes), -kInfinity), largest);
  });
  return largest_lane(largest) + 0.0f;
}

// outputs = exp(exponent(inputs)). Returns their sum.
template <class Exponent>
inline float sum_exponentials(const float* inputs, int count, float* outputs, Exponent exponent) {
  Vec sum = 0.0f;
  for_each_vec(count, [&](int i, auto lanes) {
    const Vec weights = select(lanes, exponential(exponent(load(inputs + i, lanes))), 0.0f);
    store(outputs + i, weights, lanes);
    sum = sum + weights;
  });
  return sum_lanes(sum);
}

float exponentiate(const float* logits, int count, float largest, float temperature,
                   float* weights) {
  return sum_exponentials(logits, count, weights,
                          [=](Vec x) { return (x - largest) / temperature; });
}

// Sums the upper and lower 20 bits apart, so that 32-bit lanes hold them.
uint64_t total_mass(const float* weights, int count) {
  Ints upper = 0u, lower = 0u;
  for_each_vec(count, [&](int i, auto lanes) {
    const Vec scaled = load(weights + i, lanes) * 0x1p20f;
    const Ints whole = truncated(scaled);
    upper = upper + whole;
    lower = lower + truncated((scaled - to_floats(whole)) * 0x1p20f);
  });
  return (uint64_t{sum_lanes(upper)} << 20) + sum_lanes(lower);
}

template <class Floor>
inline int find_first(const float* values, int begin, int count, Floor floor_at) {
  for (int i = begin; i < count; i += kLanes) {
    const int num_lanes = least(kLanes, count - i);
    const Vec x = num_lanes == kLanes ? load(values + i) : load(values + i, first_lanes(num_lanes));
    if (const unsigned found = lane_bits(floor_at(i) < x)) {
      return least(i + __builtin_ctz(found), count);
    }
  }
  return count;
}

int find_above(const float* values, int begin, int count, float floor) {
  return find_first(values, begin, count, [=](int) { return Vec(floor); });
}

int find_above_noise(const float* weights, int begin, int count, float floor, Noise noise) {
  return find_first(weights, begin, count, [=](int i) {
    const Ints bits = random_bits(noise, lane_numbers() + static_cast<uint32_t>(i));
    return Vec(floor) * (to_floats(bits >> 8) * 0x1p-24f);
  });
}

}  // namespace
}  // namespace lockstep
