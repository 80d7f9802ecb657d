// Vector kernels for matrix products. A lane is an output column, so no tile shape changes a sum.
#pragma once

#include "kernels/simd_common.h"

namespace lockstep {
namespace {

// A pass covers both halves of the panel if their sums fit in registers, else one.
constexpr int halves_per_pass(int num_rows, int num_accumulators) {
  return 2 * num_rows <= num_accumulators ? 2 : 1;
}

// Walks a panel 128 bytes at a time, and fetches this pass's share of what lies ahead.
template <int num_halves>
struct Cursor {
  void advance() {
    UNROLLED for (int h = 0; h < num_halves; ++h) fetch_to_l2(ahead + h * 64);
    ahead += pace;
    data += 128;
  }
  const std::byte *data, *ahead;
  size_t pace;
};

template <Format format>
constexpr int kStepsPerAdvance = 64 / kVecBytes<format>;

// 16 columns of one step of the depth.
template <Format format>
inline Vec widen(const std::byte* data, int step, int half) {
  if constexpr (holds_bfloats(format)) {
    const Ints pairs = load_ints(data + half * 64);
    return from_bits(step == 0 ? pairs << 16 : pairs & Ints(0xffff0000u));
  } else {
    return load_vec<format>(data, 2 * step + half);
  }
}

template <Format format, int num_rows, int num_halves>
void float_pass(const Tile& tile, const Panel& panel, int first_half, float* output) {
  const size_t half_bytes = format == Format::f16 ? 32 : 64;
  Cursor<num_halves> cursor{panel.data + first_half * half_bytes, panel.ahead + first_half * 64,
                            panel.pace};
  Vec sums[num_rows][num_halves];
  UNROLLED for (int r = 0; r < num_rows; ++r) {
    UNROLLED for (int h = 0; h < num_halves; ++h) sums[r][h] = 0.0f;
  }
  const float* inputs = reinterpret_cast<const float*>(tile.data);
  const size_t stride = tile.stride;
  for (const float* end = inputs + tile.depth; inputs < end;
       inputs += kStepsPerAdvance<format>, cursor.advance()) {
    UNROLLED for (int turn = 0; turn < kStepsPerAdvance<format>; ++turn) {
      const int step = format == Format::bf16x2 ? turn ^ 1 : turn;
      Vec weights[num_halves];
      UNROLLED for (int h = 0; h < num_halves; ++h) weights[h] =
          widen<format>(cursor.data, step, h);
      UNROLLED for (int r = 0; r < num_rows; ++r) {
        const Vec input = inputs[r * stride + step];
        UNROLLED for (int h = 0; h < num_halves; ++h) sums[r][h] =
            fused(input, weights[h], sums[r][h]);
      }
    }
  }
  UNROLLED for (int r = 0; r < num_rows; ++r) {
    UNROLLED for (int h = 0; h < num_halves; ++h) {
      store(output + r * kPanelColumns + (first_half + h) * kLanes, sums[r][h]);
    }
  }
}

template <Format format>
void multiply(const Tile& tile, const Panel& panel, float* sums) {
  with_constant<kFloatTileRows>(tile.num_rows, [&]<int num_rows>(Constant<num_rows>) {
    constexpr int kHalves = halves_per_pass(num_rows, kFloatAccumulators);
    for (int half = 0; half < 2; half += kHalves) {
      float_pass<format, num_rows, kHalves>(tile, panel, half, sums);
    }
  });
}

// Stores each activation as a T, by whichever `store` takes one.
template <class T>
void round_rows(const float* rows, size_t stride, const Tile& tile) {
  for (int row = 0; row < tile.num_rows; ++row) {
    T* rounded = reinterpret_cast<T*>(tile.data) + row * tile.stride;
    for (int k = 0; k < tile.depth; k += kLanes) {
      store(rounded + k, bfloat_operand(load(rows + row * stride + k)));
    }
  }
}

template <int num_rows, int num_halves>
void q8_pass(const Tile& tile, const Panel& panel, int first_half, float* output) {
  Cursor<num_halves> cursor{panel.data + first_half * 64, panel.ahead + first_half * 64,
                            panel.pace};
  const BlockScale* scales = reinterpret_cast<const BlockScale*>(tile.data);
  const Level* levels = reinterpret_cast<const Level*>(tile.data + tile_scale_bytes(tile));
  output += first_half * kLanes;
  UNROLLED for (int r = 0; r < num_rows; ++r) {
    UNROLLED for (int h = 0; h < num_halves; ++h)
        store(output + r * kPanelColumns + h * kLanes, 0.0f);
  }
  for (int begin = 0; begin < tile.depth; begin += kBlockSize, scales += num_rows) {
    const uint16_t* weight_scales =
        reinterpret_cast<const uint16_t*>(panel.data) + scale_index(begin, first_half * kLanes);
    fetch_to_l2(cursor.ahead);
    cursor.ahead += cursor.pace / 2;
    cursor.data += kQ8ScaleBytes;
    Ints dots[num_rows][num_halves];
    UNROLLED for (int r = 0; r < num_rows; ++r) {
      UNROLLED for (int h = 0; h < num_halves; ++h) dots[r][h] =
          static_cast<uint32_t>(kWeightsKeepOffset ? scales[r].offset : 0);
    }
    int num_left = least(kBlockSize, tile.depth - begin);
    do {
#pragma GCC unroll 2
      for (int i = 0; i < kGroupSize / 4; ++i, levels += 4, cursor.advance()) {
        UNROLLED for (int h = 0; h < num_halves; ++h) {
          const WeightQuad weights(cursor.data + h * 64);
          UNROLLED for (int r = 0; r < num_rows; ++r)
              add_dot(dots[r][h], weights, levels + r * kGroupSize);
        }
      }
      levels += (num_rows - 1) * kGroupSize;
    } while ((num_left -= kGroupSize) > 0);
    UNROLLED for (int h = 0; h < num_halves; ++h) {
      const Vec scale = from_bits(load_shorts(weight_scales + h * kLanes) << 16);
      UNROLLED for (int r = 0; r < num_rows; ++r) {
        float* sum = output + r * kPanelColumns + h * kLanes;
        store(sum, fused(to_floats(dots[r][h]), scale * scales[r].scale, load(sum)));
      }
    }
  }
}

void multiply_q8(const Tile& tile, const Panel& panel, float* sums) {
  with_constant<kQ8TileRows>(tile.num_rows, [&]<int num_rows>(Constant<num_rows>) {
    constexpr int kHalves = halves_per_pass(num_rows, kIntegerAccumulators);
    for (int half = 0; half < 2; half += kHalves)
      q8_pass<num_rows, kHalves>(tile, panel, half, sums);
  });
}

// The lower lane of each pair gets low + high; the upper gets low + -high.
template <int span>
inline Vec butterfly(Vec x) {
  const Ints upper_sign = (lane_numbers() & Ints(uint32_t{span})) << (31 - __builtin_ctz(span));
  return exchange<span>(x) + from_bits(to_bits(x) ^ upper_sign);
}

inline void hadamard_group(const float* input, float* output) {
  Vec x[4];
  UNROLLED for (int i = 0; i < 4; ++i) {
    x[i] = butterfly<8>(butterfly<4>(butterfly<2>(butterfly<1>(load(input + i * kLanes)))));
  }
  const Vec a = x[0] + x[1], b = x[0] - x[1], c = x[2] + x[3], d = x[2] - x[3];
  store(output, a + c);
  store(output + kLanes, b + d);
  store(output + 2 * kLanes, a - c);
  store(output + 3 * kLanes, b - d);
}

void hadamard(float* values, int count) {
  for (int i = 0; i < count; i += kGroupSize) hadamard_group(values + i, values + i);
}

float rounding_error(const float* values, int count, float scale) {
  Vec squares = 0.0f;
  for (int i = 0; i < count; i += kLanes) {
    const Vec x = load(values + i);
    const Vec error = fused(nearest_level(x, Vec(1.0f / scale)), -scale, x);
    squares = fused(error, error, squares);
  }
  return sum_lanes(squares);
}

void quantize_rows(const float* rows, size_t stride, const Tile& tile) {
  BlockScale* scales = reinterpret_cast<BlockScale*>(tile.data);
  Level* levels = reinterpret_cast<Level*>(tile.data + tile_scale_bytes(tile));
  for (int row = 0; row < tile.num_rows; ++row) {
    for (int begin = 0; begin < tile.depth; begin += kBlockSize) {
      const int count = least(kBlockSize, tile.depth - begin);
      alignas(64) float block[kBlockSize];
      for (int i = 0; i < count; i += kGroupSize) {
        hadamard_group(rows + row * stride + begin + i, block + i);
      }
      Ints largest = 0u, sum = 0u;
      for (int i = 0; i < count; i += kLanes) {
        largest = larger(largest, to_bits(magnitude(load(block + i))));
      }
      const BlockRange range(largest_lane(largest));
      for (int i = 0; i < count; i += kLanes) {
        const Ints rounded = truncated(nearest_level(load(block + i), Vec(range.inverse_scale)));
        const int group = (begin + i) / kGroupSize;
        store_levels(levels + (group * tile.num_rows + row) * kGroupSize + i % kGroupSize, rounded);
        sum = sum + rounded;
      }
      scales[begin / kBlockSize * tile.num_rows + row] = {
          range.scale, -128 * static_cast<int32_t>(sum_lanes(sum))};
    }
  }
}

void finish(const float* sums, int num_rows, const Epilogue& shared) {
  const Epilogue epilogue = shared;  // a copy, which the stores cannot alias
  for (int row = 0; row < num_rows; ++row) {
    const auto biased = [&](int i) {
      return load(sums + row * kPanelColumns + i) + load(epilogue.bias + i);
    };
    for (int i = 0; i < (epilogue.gated ? kLanes : kPanelColumns); i += kLanes) {
      Vec value = activate(epilogue.activation, biased(i));
      if (epilogue.gated) value = value * biased(kLanes);
      if (epilogue.residual) value = value + load(epilogue.residual + row * epilogue.stride + i);
      store(epilogue.output + row * epilogue.stride + i, value);
    }
  }
}

}  // namespace
}  // namespace lockstep
