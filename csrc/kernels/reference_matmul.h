// The definition of the matrix products, as plain loops that fix each rounding.
#pragma once

#include <algorithm>
#include <numeric>

#include "kernels/elementary.h"
#include "kernels/levels.h"

namespace lockstep {
namespace {

template <Format format>
float element(const std::byte* data, size_t index) {
  if (format == Format::f32) return reinterpret_cast<const float*>(data)[index];
  const uint16_t bits = reinterpret_cast<const uint16_t*>(data)[index];
  return format == Format::f16 ? from_half(bits) : from_bfloat(bits);
}

// An output is one chain of fused multiply-adds along the depth, from zero. For bf16x2 the second
// of each two steps goes first, as in x86's vdpbf16ps.
template <Format format>
void multiply_floats(const Tile& tile, const Panel& panel, float* sums) {
  const float* inputs = reinterpret_cast<const float*>(tile.data);
  const size_t stride = format == Format::bf16x2 ? rounded_stride<float>(tile) : tile.stride;
  std::fill_n(sums, tile.num_rows * kPanelColumns, 0.0f);
  for (int step = 0; step < tile.depth; ++step) {
    const int k = format == Format::bf16x2 ? step ^ 1 : step;
    float weights[kPanelColumns];
    for (int column = 0; column < kPanelColumns; ++column) {
      weights[column] = element<format>(panel.data, panel_index(format, k, column));
    }
    for (int row = 0; row < tile.num_rows; ++row) {
      const float input = inputs[row * stride + k];
      float* row_sums = sums + row * kPanelColumns;
      for (int column = 0; column < kPanelColumns; ++column) {
        row_sums[column] = fused(input, weights[column], row_sums[column]);
      }
    }
  }
}

void round_rows(const float* const* rows, const Tile& tile) {
  float* rounded = reinterpret_cast<float*>(tile.data);
  for (int row = 0; row < tile.num_rows; ++row) {
    for (int k = 0; k < tile.depth; ++k) {
      rounded[row * rounded_stride<float>(tile) + k] = bfloat_operand(rows[row][k]);
    }
  }
}

void hadamard(float* values, int count) {
  for (int span = 1; span < kGroupSize; span *= 2) {
    for (int i = 0; i < count; ++i) {
      if (i & span) continue;
      const float low = values[i], high = values[i + span];
      values[i] = low + high;
      values[i + span] = low - high;
    }
  }
}

template <Format format>
float rounding_error(const float* weights, int count, float scale) {
  RowSum error;
  for (int i = 0; i < count; ++i) {
    error.add_square(i,
                     fused(nearest_weight<format>(weights[i], 1.0f / scale), -scale, weights[i]));
  }
  return error.total();
}

// Returns the scale.
float quantize(const float* values, int count, Format format, int8_t* levels) {
  uint32_t largest = 0;
  for (int i = 0; i < count; ++i) largest = std::max(largest, to_bits(magnitude(values[i])));
  const BlockRange range(largest, format);
  for (int i = 0; i < count; ++i) {
    levels[i] = static_cast<int8_t>(nearest_level(values[i], range.inverse_scale));
  }
  return range.scale;
}

RowUnit<int8_t>& unit_at(const Tile& tile, int row, int k) {
  return reinterpret_cast<RowUnit<int8_t>*>(tile.data)[k / kUnitSize * tile.num_rows + row];
}

// Activations share a scale for each rotated block, or for each unit if the weights are GGUF's.
// The reference keeps both kinds as units.
template <Format format>
void quantize_rows(const float* const* rows, const Tile& tile) {
  constexpr int kCount = is_rotated(format) ? kBlockSize : kUnitSize;
  for (int row = 0; row < tile.num_rows; ++row) {
    for (int begin = 0; begin < tile.depth; begin += kCount) {
      const int count = least(kCount, tile.depth - begin);
      float values[kCount];
      int8_t levels[kCount];
      std::copy_n(rows[row] + begin, count, values);
      for (int i = 0; i < count; ++i) {
        if (tile.input_centres) values[i] -= tile.input_centres[begin + i];
        if (tile.input_scales) values[i] *= tile.input_scales[begin + i];
      }
      if (is_rotated(format)) hadamard(values, count);
      const float scale = quantize(values, count, format, levels);
      for (int i = 0; i < count; i += kUnitSize) {
        RowUnit<int8_t>& unit = unit_at(tile, row, begin + i);
        std::copy_n(levels + i, kUnitSize, unit.levels);
        unit.scale = scale;
      }
    }
  }
}

// Each run's integer sum is exact. Runs then join one chain, times the product of their scales,
// each followed by what its minimum adds.
template <Format format>
void multiply_levels(const Tile& tile, const Panel& panel, float* sums) {
  constexpr Layout layout = layout_of(format);
  constexpr int kPiece = least(layout.run, kUnitSize);
  std::fill_n(sums, tile.num_rows * kPanelColumns, 0.0f);
  for (int column = 0; column < kPanelColumns; ++column) {
    for (int begin = 0; begin < tile.depth; begin += layout.run) {
      int32_t dots[kMaxTileRows] = {};
      for (int k = begin; k < least(begin + layout.run, tile.depth); k += kPiece) {
        const Levels weights = read_unit<format>(panel.data, k, column);
        for (int row = 0; row < tile.num_rows; ++row) {
          const int8_t* levels = unit_at(tile, row, k).levels;
          for (int i = k % kUnitSize; i < k % kUnitSize + kPiece; ++i) {
            dots[row] += levels[i] * (weights[i] - layout.zero);
          }
        }
      }
      const float scale = read_scale<format>(panel.data, begin, column);
      for (int row = 0; row < tile.num_rows; ++row) {
        const RowUnit<int8_t>& unit = unit_at(tile, row, begin);
        float& sum = sums[row * kPanelColumns + column];
        sum = fused(static_cast<float>(dots[row]), scale * unit.scale, sum);
        if (layout.has_minimum) {
          const int8_t* levels = unit.levels + begin % kUnitSize;
          const float total = static_cast<float>(std::accumulate(levels, levels + kPiece, 0));
          sum = fused(read_scale<format>(panel.data, begin, column, true), unit.scale * total, sum);
        }
      }
    }
  }
}

template <Format format>
constexpr Product product() {
  if constexpr (holds_floats(format)) {
    return {kMaxTileRows, kGroupSize * sizeof(float),
            format == Format::bf16x2 ? round_rows : nullptr, multiply_floats<format>};
  } else {
    return {kMaxTileRows,
            2 * sizeof(RowUnit<int8_t>),
            quantize_rows<format>,
            multiply_levels<format>,
            nullptr,
            {},
            is_rotated(format) ? rounding_error<format> : nullptr};
  }
}

}  // namespace
}  // namespace lockstep
