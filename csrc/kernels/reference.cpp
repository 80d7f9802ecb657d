// The definition of every op, as plain loops that fix each rounding. This is `--isa scalar`.
#include <algorithm>

#include "kernels/elementary.h"

namespace lockstep {
namespace {

// A sum along a row: element i joins partial sum i % 16, and the 16 then fold in halves.
class RowSum {
 public:
  void add(int i, float x) { lanes_[i % kLanes] += x; }
  void add_square(int i, float x) { lanes_[i % kLanes] = fused(x, x, lanes_[i % kLanes]); }
  float total() {
    for (int half = kLanes / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) lanes_[i] += lanes_[i + half];
    }
    return lanes_[0];
  }

 private:
  float lanes_[kLanes] = {};
};

template <Format format>
float element(const std::byte* data, size_t index) {
  if (format == Format::f32) return reinterpret_cast<const float*>(data)[index];
  const uint16_t bits = reinterpret_cast<const uint16_t*>(data)[index];
  return format == Format::f16 ? from_half(bits) : from_bfloat(bits);
}

// An output is one chain of fused multiply-adds along the depth, from zero. For bf16x2 the second
// of each two steps goes first, as in x86's vdpbf16ps.
template <Format format>
void multiply(const Tile& tile, const Panel& panel, float* sums) {
  const float* inputs = reinterpret_cast<const float*>(tile.data);
  std::fill_n(sums, tile.num_rows * kPanelColumns, 0.0f);
  for (int step = 0; step < tile.depth; ++step) {
    const int k = format == Format::bf16x2 ? step ^ 1 : step;
    float weights[kPanelColumns];
    for (int column = 0; column < kPanelColumns; ++column) {
      weights[column] = element<format>(panel.data, panel_index(format, k, column));
    }
    for (int row = 0; row < tile.num_rows; ++row) {
      const float input = inputs[row * tile.stride + k];
      float* row_sums = sums + row * kPanelColumns;
      for (int column = 0; column < kPanelColumns; ++column) {
        row_sums[column] = fused(input, weights[column], row_sums[column]);
      }
    }
  }
}

void round_rows(const float* rows, size_t stride, const Tile& tile) {
  float* rounded = reinterpret_cast<float*>(tile.data);
  for (int row = 0; row < tile.num_rows; ++row) {
    for (int k = 0; k < tile.depth; ++k) {
      rounded[row * tile.stride + k] = bfloat_operand(rows[row * stride + k]);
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

float rounding_error(const float* values, int count, float scale) {
  RowSum error;
  for (int i = 0; i < count; ++i) {
    error.add_square(i, fused(nearest_level(values[i], 1.0f / scale), -scale, values[i]));
  }
  return error.total();
}

BlockScale& scale_at(const Tile& tile, int row, int k) {
  return reinterpret_cast<BlockScale*>(tile.data)[k / kBlockSize * tile.num_rows + row];
}

int8_t& level_at(const Tile& tile, int row, int k) {
  int8_t* levels = reinterpret_cast<int8_t*>(tile.data + tile_scale_bytes(tile));
  return levels[(k / kGroupSize * tile.num_rows + row) * kGroupSize + k % kGroupSize];
}

void quantize_rows(const float* rows, size_t stride, const Tile& tile) {
  for (int row = 0; row < tile.num_rows; ++row) {
    for (int begin = 0; begin < tile.depth; begin += kBlockSize) {
      const int count = least(kBlockSize, tile.depth - begin);
      float block[kBlockSize];
      std::copy_n(rows + row * stride + begin, count, block);
      hadamard(block, count);
      uint32_t largest = 0;
      for (int i = 0; i < count; ++i) largest = std::max(largest, to_bits(magnitude(block[i])));
      const BlockRange range(largest);
      int32_t sum = 0;
      for (int i = 0; i < count; ++i) {
        sum += level_at(tile, row, begin + i) =
            static_cast<int8_t>(nearest_level(block[i], range.inverse_scale));
      }
      scale_at(tile, row, begin) = {range.scale, -128 * sum};
    }
  }
}

// Each block's integer sum is exact. Blocks then join one chain, times the product of their scales.
void multiply_q8(const Tile& tile, const Panel& panel, float* sums) {
  const uint8_t* levels = reinterpret_cast<const uint8_t*>(panel.data);
  for (int column = 0; column < kPanelColumns; ++column) {
    for (int row = 0; row < tile.num_rows; ++row) {
      float sum = 0;
      for (int begin = 0; begin < tile.depth; begin += kBlockSize) {
        int32_t dot = 0;
        for (int k = begin; k < least(begin + kBlockSize, tile.depth); ++k) {
          dot += level_at(tile, row, k) * (levels[panel_index(Format::q8, k, column)] - 128);
        }
        const float scale = element<Format::bf16>(panel.data, scale_index(begin, column));
        sum = fused(static_cast<float>(dot), scale * scale_at(tile, row, begin).scale, sum);
      }
      sums[row * kPanelColumns + column] = sum;
    }
  }
}

void finish(const float* sums, int num_rows, const Epilogue& epilogue) {
  for (int row = 0; row < num_rows; ++row) {
    const auto biased = [&](int i) { return sums[row * kPanelColumns + i] + epilogue.bias[i]; };
    for (int i = 0; i < (epilogue.gated ? kLanes : kPanelColumns); ++i) {
      float value = activate(epilogue.activation, biased(i));
      if (epilogue.gated) value *= biased(i + kLanes);
      if (epilogue.residual) value += epilogue.residual[row * epilogue.stride + i];
      epilogue.output[row * epilogue.stride + i] = value;
    }
  }
}

void normalize(const float* row, const Norm& norm, float* output) {
  const float width = static_cast<float>(norm.width);
  RowSum sum, squares;
  for (int i = 0; i < norm.width; ++i) sum.add(i, row[i]);
  const float mean = norm.centered ? sum.total() / width : 0.0f;
  for (int i = 0; i < norm.width; ++i) squares.add_square(i, row[i] - mean);
  const float scale = 1.0f / __builtin_sqrtf(squares.total() / width + norm.epsilon);
  for (int i = 0; i < norm.width; ++i) {
    output[i] = fused((row[i] - mean) * scale, norm.weight[i], norm.bias[i]);
  }
}

void rotate(float* head, const float* cos, const float* sin, int count) {
  for (int i = 0; i < count; ++i) {
    const float x = head[i], y = head[i + count];
    head[i] = x * cos[i] - y * sin[i];
    head[i + count] = y * cos[i] + x * sin[i];
  }
}

void to_halves(const float* values, int count, uint16_t* halves) {
  std::transform(values, values + count, halves, to_half);
}

// NaNs are passed over. Adding zero makes the sign of a zero independent of the order.
float maximum(const float* values, int count) {
  float largest = -kInfinity;
  for (int i = 0; i < count; ++i) largest = larger(values[i], largest);
  return largest + 0.0f;
}

// A score is one chain along the head; an output is one chain along the keys.
template <Format format>
void attend(const Split& split) {
  const int size = split.head_size;
  for (int row = 0; row < split.num_rows; ++row) {
    const int num_keys = split.num_keys[row];
    float scores[kSplitSize];
    for (int key = 0; key < num_keys; ++key) {
      float dot = 0;
      for (int d = 0; d < size; ++d) {
        const float k = element<format>(split.pages[key / kPageSize], d * kLanes + key % kPageSize);
        dot = fused(split.queries[row * size + d], k, dot);
      }
      scores[key] = dot * split.scale;
    }
    Partial& partial = partial_at(split.partials, row, size);
    partial.maximum = maximum(scores, num_keys);
    float* output = values_of(partial);
    std::fill_n(output, size, 0.0f);
    RowSum total;
    for (int key = 0; key < num_keys; ++key) {
      const float weight = exponential(scores[key] - partial.maximum);
      total.add(key, weight);
      const int first = (kPageSize + key % kPageSize) * size;
      for (int d = 0; d < size; ++d) {
        output[d] =
            fused(weight, element<format>(split.pages[key / kPageSize], first + d), output[d]);
      }
    }
    partial.total = total.total();
  }
}

void merge(Partial& state, const Partial& next, int head_size) {
  const float largest = larger(state.maximum, next.maximum);
  const float kept = exponential(state.maximum - largest);
  const float added = exponential(next.maximum - largest);
  state.maximum = largest;
  state.total = fused(next.total, added, state.total * kept);
  for (int d = 0; d < head_size; ++d) {
    values_of(state)[d] = fused(values_of(next)[d], added, values_of(state)[d] * kept);
  }
}

float exponentiate(const float* logits, int count, float largest, float temperature,
                   float* weights) {
  RowSum sum;
  for (int i = 0; i < count; ++i) {
    weights[i] = exponential((logits[i] - largest) / temperature);
    sum.add(i, weights[i]);
  }
  return sum.total();
}

uint64_t total_mass(const float* weights, int count) {
  uint64_t mass = 0;
  for (int i = 0; i < count; ++i) mass += mass_of(weights[i]);
  return mass;
}

int find_above(const float* values, int begin, int count, float floor) {
  while (begin < count && !(values[begin] > floor)) ++begin;
  return begin;
}

int find_above_noise(const float* weights, int begin, int count, float floor, Noise noise) {
  while (begin < count && !(weights[begin] > floor * coarse_uniform(noise, begin))) ++begin;
  return begin;
}

}  // namespace

const Kernels kScalarKernels = {
    .name = "scalar",
    .float_tile_rows = kMaxTileRows,
    .q8_tile_rows = kMaxTileRows,
    .min_rows_to_fetch = 1,
    .level_bytes = sizeof(int8_t),
    .rounded_bytes = sizeof(float),
    .quantize_rows = quantize_rows,
    .round_rows = round_rows,
    .multiply = {multiply<Format::f32>, multiply<Format::f16>, multiply<Format::bf16>, multiply_q8,
                 multiply<Format::bf16x2>},
    .finish = finish,
    .hadamard = hadamard,
    .rounding_error = rounding_error,
    .normalize = normalize,
    .rotate = rotate,
    .to_halves = to_halves,
    .attend = {attend<Format::f32>, attend<Format::f16>},
    .merge = merge,
    .maximum = maximum,
    .exponentiate = exponentiate,
    .total_mass = total_mass,
    .find_above = find_above,
    .find_above_noise = find_above_noise,
    .spin_floats = nullptr,
    .spin_integers = nullptr,
    .spin_bfloats = nullptr,
    .read_streams = nullptr,
};

}  // namespace lockstep
