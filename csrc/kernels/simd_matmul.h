// Vector kernels for matrix products. A lane is an output column, so no tile shape changes a sum.
#pragma once

#include "kernels/simd_common.h"

namespace lockstep {
namespace {

// A pass covers both panels of the strip if their sums fit in registers, else one.
constexpr int panels_per_pass(int num_rows, int num_accumulators) {
  return 2 * num_rows <= num_accumulators ? 2 : 1;
}

// A position in the panels of one pass.
template <int num_panels>
struct Cursor {
  Cursor(const Strip& strip, int first_panel)
      : data(strip.data + first_panel * strip.panel_bytes),
        ahead(strip.ahead + first_panel * strip.panel_bytes),
        panel_bytes(strip.panel_bytes),
        pace(strip.pace) {}

  const std::byte* panel(int index) const { return data + index * panel_bytes; }

  void next_line() {
    UNROLLED for (int p = 0; p < num_panels; ++p) fetch_to_l2(ahead + p * panel_bytes);
    ahead += pace;
    data += 64;
  }

  const std::byte *data, *ahead;
  size_t panel_bytes, pace;
};

// One step of the depth from a cache line of a panel.
template <Format format>
inline Vec widen(const std::byte* line, int step) {
  if constexpr (format == Format::bf16) {
    return from_bits(step == 0 ? load_ints(line) << 16 : load_ints(line) & Ints(0xffff0000u));
  } else {
    return load_vec<format>(line, step);
  }
}

template <Format format, int num_rows, int num_panels>
void float_pass(const Tile& tile, Cursor<num_panels> cursor, float* output) {
  constexpr int kStepsPerLine = 64 / kVecBytes<format>;
  Vec sums[num_rows][num_panels];
  UNROLLED for (int r = 0; r < num_rows; ++r) {
    UNROLLED for (int p = 0; p < num_panels; ++p) sums[r][p] = 0.0f;
  }
  const float* inputs = reinterpret_cast<const float*>(tile.data);
  for (int k = 0; k < tile.depth; k += kLanes, inputs += (num_rows - 1) * kLanes) {
#pragma GCC unroll 2
    for (int line = 0; line < kLanes / kStepsPerLine; ++line, cursor.next_line()) {
      UNROLLED for (int step = 0; step < kStepsPerLine; ++step, ++inputs) {
        Vec weights[num_panels];
        UNROLLED for (int p = 0; p < num_panels; ++p) {
          weights[p] = widen<format>(cursor.panel(p), step);
        }
        UNROLLED for (int r = 0; r < num_rows; ++r) {
          const Vec input = inputs[r * kLanes];
          UNROLLED for (int p = 0; p < num_panels; ++p) {
            sums[r][p] = fused(input, weights[p], sums[r][p]);
          }
        }
      }
    }
  }
  UNROLLED for (int r = 0; r < num_rows; ++r) {
    UNROLLED for (int p = 0; p < num_panels; ++p) {
      store(output + r * kStripColumns + p * kLanes, sums[r][p]);
    }
  }
}

template <Format format>
void multiply(const Tile& tile, const Strip& strip, float* sums) {
  with_constant<kFloatTileRows>(tile.num_rows, [&]<int num_rows>(Constant<num_rows>) {
    constexpr int kPanels = panels_per_pass(num_rows, kFloatAccumulators);
    for (int p = 0; p < 2; p += kPanels) {
      float_pass<format, num_rows, kPanels>(tile, {strip, p}, sums + p * kLanes);
    }
  });
}

template <int num_rows, int num_panels>
void q8_pass(const Tile& tile, Cursor<num_panels> cursor, float* output) {
  const BlockScale* scales = reinterpret_cast<const BlockScale*>(tile.data);
  const Level* levels = reinterpret_cast<const Level*>(tile.data + tile_scale_bytes(tile));
  const std::byte* weight_scales = cursor.data;
  for (int i = 0; i < panel_scale_bytes(tile.depth); i += 64) cursor.next_line();
  UNROLLED for (int r = 0; r < num_rows; ++r) {
    UNROLLED for (int p = 0; p < num_panels; ++p) {
      store(output + r * kStripColumns + p * kLanes, 0.0f);
    }
  }
  for (int begin = 0; begin < tile.depth; begin += kBlockSize) {
    Ints dots[num_rows][num_panels];
    UNROLLED for (int r = 0; r < num_rows; ++r) {
      UNROLLED for (int p = 0; p < num_panels; ++p) {
        dots[r][p] = static_cast<uint32_t>(scales[r].offset);
      }
    }
    int num_left = least(kBlockSize, tile.depth - begin);
    do {
#pragma GCC unroll 2
      for (int line = 0; line < kGroupSize / 4; ++line, levels += 4, cursor.next_line()) {
        UNROLLED for (int p = 0; p < num_panels; ++p) {
          const WeightQuad weights(cursor.panel(p));
          UNROLLED for (int r = 0; r < num_rows; ++r) {
            add_dot(dots[r][p], weights, levels + r * kGroupSize);
          }
        }
      }
      levels += (num_rows - 1) * kGroupSize;
    } while ((num_left -= kGroupSize) > 0);
    UNROLLED for (int p = 0; p < num_panels; ++p) {
      const Vec scale = from_bits(load_shorts(weight_scales + p * cursor.panel_bytes) << 16);
      UNROLLED for (int r = 0; r < num_rows; ++r) {
        float* sum = output + r * kStripColumns + p * kLanes;
        store(sum, fused(to_floats(dots[r][p]), scale * scales[r].scale, load(sum)));
      }
    }
    scales += num_rows;
    weight_scales += kLanes * sizeof(uint16_t);
  }
}

void multiply_q8(const Tile& tile, const Strip& strip, float* sums) {
  with_constant<kQ8TileRows>(tile.num_rows, [&]<int num_rows>(Constant<num_rows>) {
    constexpr int kPanels = panels_per_pass(num_rows, kIntegerAccumulators);
    for (int p = 0; p < 2; p += kPanels) {
      q8_pass<num_rows, kPanels>(tile, {strip, p}, sums + p * kLanes);
    }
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
      return load(sums + row * kStripColumns + i) + load(epilogue.bias + i);
    };
    for (int i = 0; i < (epilogue.gated ? kLanes : kStripColumns); i += kLanes) {
      Vec value = activate(epilogue.activation, biased(i));
      if (epilogue.gated) value = value * biased(kLanes);
      if (epilogue.residual) value = value + load(epilogue.residual + row * epilogue.stride + i);
      store(epilogue.output + row * epilogue.stride + i, value);
    }
  }
}

}  // namespace
}  // namespace lockstep
