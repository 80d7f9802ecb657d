#include "ops/resize.h"

#include <algorithm>
#include <numbers>
#include <vector>

#include "base/precise.h"

namespace lockstep {
namespace {

constexpr int kFractionBits = 22;  // what a 32-bit sum of bytes leaves, with room to overshoot
constexpr int32_t kHalf = 1 << (kFractionBits - 1);

double sinc(double x) {
  const double angle = x * std::numbers::pi;
  const auto [sin, cos] = precise::sincos(angle);
  return x == 0 ? 1 : sin / angle;
}

double weight_at(Filter filter, double distance) {
  const double x = distance < 0 ? -distance : distance;
  if (filter == Filter::lanczos) return x < 3 ? sinc(x) * sinc(x / 3) : 0;
  if (filter == Filter::bilinear) return x < 1 ? 1 - x : 0;
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

// The source pixels that make one of the target's, along one axis.
struct Taps {
  int first;
  std::vector<int32_t> weights;
};

std::vector<Taps> taps_for(Filter filter, int source_size, int target_size) {
  const double step = static_cast<double>(source_size) / target_size, stretch = std::max(1.0, step);
  const double reach = stretch * (filter == Filter::lanczos   ? 3
                                  : filter == Filter::bicubic ? 2
                                                              : 1);
  std::vector<Taps> all(target_size);
  std::vector<double> weights;
  for (int i = 0; i < target_size; ++i) {
    const double centre = (i + 0.5) * step;
    const int end = std::min(source_size, static_cast<int>(centre + reach + 0.5));
    all[i].first = std::max(0, static_cast<int>(centre - reach + 0.5));
    double total = 0;
    weights.clear();
    for (int at = all[i].first; at < end; ++at) {
      total += weights.emplace_back(weight_at(filter, (at - centre + 0.5) * (1 / stretch)));
    }
    for (const double weight : weights) {
      const double scaled = weight / total * (1 << kFractionBits);
      all[i].weights.push_back(static_cast<int32_t>(scaled + (scaled < 0 ? -0.5 : 0.5)));
    }
  }
  return all;
}

uint8_t to_byte(int32_t sum) {
  return static_cast<uint8_t>(std::clamp(sum >> kFractionBits, 0, 255));
}

void resize_rows(Pixels<const uint8_t> source, Filter filter, int width, uint8_t* target) {
  const std::vector<Taps> columns = taps_for(filter, source.width, width);
  for (int row = 0; row < source.height; ++row) {
    for (const auto& [first, weights] : columns) {
      const uint8_t* pixel = source.data + 3 * (size_t{1} * row * source.width + first);
      int32_t sums[3] = {kHalf, kHalf, kHalf};
      for (const int32_t weight : weights) {
        for (int32_t& sum : sums) sum += weight * *pixel++;
      }
      target = std::ranges::transform(sums, target, to_byte).out;
    }
  }
}

void resize_columns(Pixels<const uint8_t> source, Filter filter, int height, uint8_t* target) {
  const size_t row_bytes = size_t{3} * source.width;
  std::vector<int32_t> sums;
  for (const auto& [first, weights] : taps_for(filter, source.height, height)) {
    sums.assign(row_bytes, kHalf);
    const uint8_t* row = source.data + first * row_bytes;
    for (const int32_t weight : weights) {
      int32_t* __restrict own = sums.data();
      for (size_t i = 0; weight && i < row_bytes; ++i) own[i] += weight * row[i];
      row += row_bytes;
    }
    target = std::ranges::transform(sums, target, to_byte).out;
  }
}

}  // namespace

// The first pass is rounded to bytes, so the order shows. It is Pillow 13's.
void resize(Pixels<const uint8_t> source, Filter filter, Pixels<uint8_t> target) {
  std::vector<uint8_t> between;
  if (source.height - target.height > std::max(0, 2 * (source.width - target.width))) {
    between.resize(size_t{3} * target.height * source.width);
    resize_columns(source, filter, target.height, between.data());
    resize_rows({between.data(), target.height, source.width}, filter, target.width, target.data);
    return;
  }
  if (source.width != target.width) {
    between.resize(size_t{3} * source.height * target.width);
    resize_rows(source, filter, target.width, between.data());
    source = {between.data(), source.height, target.width};
  }
  resize_columns(source, filter, target.height, target.data);
}

}  // namespace lockstep
