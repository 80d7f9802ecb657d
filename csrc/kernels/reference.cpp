// The definition of every op, as plain loops that fix each rounding. This is `--isa scalar`.
#include <algorithm>

#include "kernels/reference_matmul.h"

namespace lockstep {
namespace {

void accumulate(const SplitPanel& panel, const RowPair* rows, int num_rows) {
  const auto read = panel.format == Format::f32 ? element<Format::f32> : element<Format::bf16>;
  for (int row = 0; row < num_rows; ++row) {
    const auto [inputs, sums] = rows[row];
    for (int k = 0; k < panel.depth; ++k) {
      for (int i = 0; i < kPanelColumns; ++i) {
        const float weight = read(panel.data, panel_index(panel.format, k, i));
        sums[i] = fused(inputs[panel.first_inputs[i / kLanes] + k], weight, sums[i]);
      }
    }
  }
}

void finish(const float* sums, int num_rows, const Epilogue& epilogue) {
  for (int row = 0; row < num_rows; ++row) {
    const auto biased = [&](int i) { return sums[row * kPanelColumns + i] + epilogue.bias[i]; };
    for (int i = 0; i < (epilogue.gated ? kLanes : kPanelColumns); ++i) {
      float value = activate(epilogue.activation, biased(i));
      if (epilogue.gated) value *= activate(beside_gate(epilogue.activation), biased(i + kLanes));
      if (epilogue.residual) {
        const float residual = epilogue.residual[row * epilogue.stride + i];
        value = epilogue.multiplies_residual ? value * residual : value + residual;
      }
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

void gate(const float* row, const float* gates, int width, Activation activation, float* output) {
  for (int i = 0; i < width; ++i) output[i] = row[i] * activate(activation, gates[i]);
}

void convolve(const float* const* taps, const float* weights, int num_taps, int width,
              Activation activation, float* output) {
  for (int i = 0; i < width; ++i) {
    float sum = weights[i];
    for (int tap = 0; tap < num_taps; ++tap)
      sum = fused(taps[tap][i], weights[(1 + tap) * width + i], sum);
    output[i] = activate(activation, sum);
  }
}

// The matrix decays, moves what it recalls for the key towards the value, and answers the query.
void scan(const ScanSizes& sizes, const float* tokens, int num_tokens, float* matrix,
          float* results, size_t stride) {
  for (int t = 0; t < num_tokens; ++t) {
    const ScanToken<const float> token(tokens + t * token_floats(sizes), sizes);
    for (int j = 0; j < sizes.value_size; ++j) {
      float* column = matrix + j / kLanes * kLanes * sizes.key_size + j % kLanes;
      RowSum known, result;
      for (int i = 0; sizes.recalls && i < sizes.key_size; ++i)
        known.add_product(i, column[i * kLanes], token.key[i]);
      const float change = (token.value[j] - known.total() * *token.decay) * *token.beta;
      for (int i = 0; i < sizes.key_size; ++i) {
        column[i * kLanes] = fused(token.key[i], change, column[i * kLanes] * *token.decay);
        result.add_product(i, column[i * kLanes], token.query[i]);
      }
      if (results) results[t * stride + j] = result.total();
    }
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
    const int first_key = split.first_keys[row], end_key = split.end_keys[row];
    float scores[kSplitSize];
    for (int key = first_key; key < end_key; ++key) {
      float dot = 0;
      for (int d = 0; d < size; ++d) {
        const float k = element<format>(split.pages[key / kPageSize], d * kLanes + key % kPageSize);
        dot = fused(split.queries[row * size + d], k, dot);
      }
      scores[key] = dot * split.scale;
    }
    Partial& partial = partial_at(split.partials, row, size);
    partial.maximum = maximum(scores + first_key, end_key - first_key);
    float* output = values_of(partial);
    std::fill_n(output, size, 0.0f);
    RowSum total;
    for (int key = first_key; key < end_key; ++key) {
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

// Scores are integer sums, and count in powers of two. A value's scale joins its score, so the
// best of a tile's keys gets the weight 255. Tiles then join a running softmax from left to right.
void attend_levels(const Split& split) {
  const int size = split.head_size;
  for (int row = 0; row < split.num_rows; ++row) {
    float rotated[kMaxHeadSize];
    int8_t query[kMaxHeadSize];
    hadamard(std::copy_n(split.queries + row * size, size, rotated) - size, size);
    const float scale = quantize(rotated, size, Format::q8, query) * (split.scale * kLog2E);
    Partial& partial = partial_at(split.partials, row, size);
    float* output = values_of(partial);
    std::fill_n(output, size, 0.0f);
    float best = -kInfinity, totals[kLanes] = {};
    for (int begin = split.first_keys[row], end; begin < split.end_keys[row]; begin = end) {
      end = least(split.end_keys[row], round_up(begin + 1, kKeyTile));
      const auto scales_of = [&](int key) {
        return reinterpret_cast<const LevelScales*>(split.pages[key / kPageSize]);
      };
      float scores[kKeyTile], tile_totals[kLanes] = {};
      for (int key = begin; key < end; ++key) {
        const auto* keys = reinterpret_cast<const uint8_t*>(scales_of(key) + 1);
        const int slot = key % kPageSize;
        int32_t dot = 0;
        for (int d = 0; d < size; ++d)
          dot += query[d] * (keys[(d / 4 * kPageSize + slot) * 4 + d % 4] - 128);
        scores[key - begin] = fused(static_cast<float>(dot) * scale, scales_of(key)->keys[slot],
                                    scales_of(key)->value_logs[slot]);
      }
      const float tile_best = maximum(scores, end - begin), new_best = larger(tile_best, best);
      int32_t sums[kMaxHeadSize] = {};
      for (int key = begin; key < end; ++key) {
        const int slot = key % kPageSize;
        const float weight = rough_power_of_two(scores[key - begin] - tile_best);
        tile_totals[slot] = fused(weight, scales_of(key)->value_inverses[slot], tile_totals[slot]);
        const int level = to_bits(fused(weight, 255.0f, kRoundingShift)) & 255;
        const auto* values = reinterpret_cast<const int8_t*>(scales_of(key) + 1) + kPageSize * size;
        for (int d = 0; d < size; ++d)
          sums[d] += level * values[(slot / 4 * size + d) * 4 + slot % 4];
      }
      const float kept = rough_power_of_two(best - new_best);
      const float added = rough_power_of_two(tile_best - new_best);
      for (int i = 0; i < kLanes; ++i) totals[i] = fused(tile_totals[i], added, totals[i] * kept);
      for (int d = 0; d < size; ++d) {
        output[d] = fused(static_cast<float>(sums[d]), added, output[d] * kept);
      }
      best = new_best;
    }
    RowSum total;
    for (int i = 0; i < kLanes; ++i) total.add(i, totals[i]);
    partial = {best * kLn2, total.total() * 255.0f};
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

constexpr Kernels scalar_kernels() {
  Kernels kernels = {
      .name = "scalar",
      .products = {},
      .accumulate = accumulate,
      .finish = finish,
      .hadamard = hadamard,
      .shrink = nullptr,
      .normalize = normalize,
      .rotate = rotate,
      .gate = gate,
      .convolve = convolve,
      .scan = scan,
      .to_halves = to_halves,
      .attend = {attend<Format::f32>, attend<Format::f16>},
      .attend_levels = attend_levels,
      .merge = merge,
      .maximum = maximum,
      .exponentiate = exponentiate,
      .total_mass = total_mass,
      .find_above = find_above,
      .find_above_noise = find_above_noise,
      .read_streams = nullptr,
  };
  for_each_format([&]<Format format>(FormatTag<format>) {
    kernels.products[index_of(format)] = product<format>();
  });
  return kernels;
}

}  // namespace

const Kernels kScalarKernels = scalar_kernels();

}  // namespace lockstep
