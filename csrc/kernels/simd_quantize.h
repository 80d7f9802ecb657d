// Vector kernels that rotate values and round them to levels.
#pragma once

#include "kernels/simd_common.h"

namespace lockstep {
namespace {

// The lower lane of each pair gets low + high; the upper gets low + -high.
template <int span>
inline Vec butterfly(Vec x) {
  const Ints upper_sign = (lane_numbers() & Ints(uint32_t{span})) << (31 - __builtin_ctz(span));
  return exchange<span>(x) + from_bits(to_bits(x) ^ upper_sign);
}

inline void hadamard_group(auto input_at, float* output) {
  Vec x[4];
  UNROLLED for (int i = 0; i < 4; ++i) {
    x[i] = butterfly<8>(butterfly<4>(butterfly<2>(butterfly<1>(input_at(i * kLanes)))));
  }
  const Vec a = x[0] + x[1], b = x[0] - x[1], c = x[2] + x[3], d = x[2] - x[3];
  store(output, a + c);
  store(output + kLanes, b + d);
  store(output + 2 * kLanes, a - c);
  store(output + 3 * kLanes, b - d);
}

void hadamard(float* values, int count) {
  for (int i = 0; i < count; i += kGroupSize) {
    hadamard_group([=](int j) { return load(values + i + j); }, values + i);
  }
}

template <Format format>
float rounding_error(const float* values, int count, float scale) {
  Vec squares = 0.0f;
  for (int i = 0; i < count; i += kLanes) {
    const Vec x = load(values + i);
    const Vec error = fused(nearest_weight<format>(x, Vec(1.0f / scale)), -scale, x);
    squares = fused(error, error, squares);
  }
  return sum_lanes(squares);
}

inline BlockRange range_of(const float* values, int count, Format format) {
  Ints largest = 0u;
  for (int i = 0; i < count; i += kLanes) {
    largest = larger(largest, to_bits(magnitude(load(values + i))));
  }
  return {largest_lane(largest), format};
}

inline Ints levels_of(const float* values, float inverse_scale) {
  return truncated(nearest_level(load(values), Vec(inverse_scale)));
}

void quantize_rotated(const float* const* rows, const Tile& tile) {
  const float *centres = tile.input_centres, *factors = tile.input_scales;
  BlockScale* scales = reinterpret_cast<BlockScale*>(tile.data);
  Level<8>* levels = reinterpret_cast<Level<8>*>(tile.data + tile_scale_bytes(tile));
  for (int begin = 0; begin < tile.depth; begin += kBlockSize) {
    const int count = least(kBlockSize, tile.depth - begin);
    // Each stage goes over all rows, so that none waits for its own maximum and division.
    alignas(64) float blocks[kMaxTileRows][kBlockSize];
    float inverses[kMaxTileRows];
    for (int row = 0; row < tile.num_rows; ++row) {
      for (int i = 0; i < count; i += kGroupSize) {
        const auto input_at = [&](int j) {
          const int k = begin + i + j;
          Vec x = load(rows[row] + k);
          if (centres) x = x - load(centres + k);
          return factors ? x * load(factors + k) : x;
        };
        hadamard_group(input_at, blocks[row] + i);
      }
    }
    BlockScale* own = scales + begin / kBlockSize * tile.num_rows;
    for (int row = 0; row < tile.num_rows; ++row) {
      const BlockRange range = range_of(blocks[row], count, Format::q8);
      own[row].scale = range.scale;
      inverses[row] = range.inverse_scale;
    }
    for (int row = 0, num_rows = tile.num_rows; row < num_rows; ++row) {
      Ints sum = 0u;
      for (int i = 0; i < count; i += kGroupSize) {
        Level<8>* group = levels + ((begin + i) / kGroupSize * num_rows + row) * kGroupSize;
        UNROLLED for (int j = 0; j < kGroupSize; j += kLanes) {
          const Ints rounded = levels_of(blocks[row] + i + j, inverses[row]);
          store_levels(group + j, rounded);
          sum = sum + rounded;
        }
      }
      own[row].offset = -128 * static_cast<int32_t>(sum_lanes(sum));
    }
  }
}

template <Format format>
void quantize_units(const float* const* rows, const Tile& tile) {
  constexpr Layout layout = layout_of(format);
  auto* units = reinterpret_cast<UnitOf<format>*>(tile.data);
  for (int row = 0; row < tile.num_rows; ++row) {
    for (int begin = 0; begin < tile.depth; begin += kUnitSize) {
      const float* values = rows[row] + begin;
      auto& unit = units[begin / kUnitSize * tile.num_rows + row];
      const BlockRange range = range_of(values, kUnitSize, format);
      const Ints first = levels_of(values, range.inverse_scale);
      const Ints second = levels_of(values + kLanes, range.inverse_scale);
      store_levels(unit.levels, first);
      store_levels(unit.levels + kLanes, second);
      // See RunScales::add.
      unit.scale = layout.has_binary_scales ? range.scale * kRoundingShift : range.scale;
      const uint32_t start = layout.has_binary_scales ? to_bits(unit.scale) : 0;
      const auto sum_run = [&](int run, Ints levels) {
        const int32_t total = static_cast<int32_t>(sum_lanes(levels));
        unit.offsets[run] = run_offset<layout.value_bits()>(
            static_cast<int32_t>(start - layout.zero * total), levels);
        if constexpr (layout.has_minimum)
          unit.totals[run] = range.scale * static_cast<float>(total);
      };
      if constexpr (layout.run == kUnitSize) {
        sum_run(0, first + second);
      } else {
        sum_run(0, first);
        sum_run(1, second);
      }
    }
  }
}

}  // namespace
}  // namespace lockstep
