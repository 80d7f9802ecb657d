// Vector kernels for products with q8, q6 and q4.
//
// An instruction set supplies, for weights of so many bits: Level, the type of an activation;
// WeightQuad, four steps of 16 columns; start_dot, add_dot and end_dot, which sum a run; and
// run_offset, which makes what the first and the last of those take.
#pragma once

#include "kernels/codebooks.h"
#include "kernels/simd_matmul.h"

namespace lockstep {
namespace {

// Returns a function that loads 16 columns' words of a unit's line.
inline auto lines_of(const std::byte* unit, int half) {
  return [=](int i) { return load_ints(unit + i * Layout::kLineBytes + half * 64); };
}

// Row by row, so that only the weights stay in registers beside the sums.
template <int bits, int num_rows, int num_halves>
inline void add_quad(Ints (&dots)[num_rows][num_halves], auto bytes_of_half, auto levels_of_row) {
  const WeightQuad<bits> weights[] = {WeightQuad<bits>(bytes_of_half(0)),
                                      WeightQuad<bits>(bytes_of_half(num_halves - 1))};
  UNROLLED for (int r = 0; r < num_rows; ++r) {
    UNROLLED for (int h = 0; h < num_halves; ++h) add_dot(dots[r][h], weights[h], levels_of_row(r));
  }
}

// Stops the compiler from keeping a tall tile's float sums in registers, and spilling the dots.
template <int num_vecs>
inline void leave_sums_in_memory() {
  if constexpr (2 * num_vecs > kIntegerAccumulators) asm volatile("" : : : "memory");
}

inline Vec block_scales(const std::byte* header, int half) {
  return from_bits(load_shorts(header + half * 32) << 16);
}

// The bytes that four steps' levels stand for.
template <Format format>
inline Ints load_bytes_of(const std::byte* unit, int half, int quad) {
  constexpr Layout layout = layout_of(format);
  const Ints levels = quad_of<layout.bits>(lines_of(unit, half), quad);
  if constexpr (layout.has_table()) return look_up(layout.table, levels);
  if constexpr (format == Format::q6) return (levels << 2) ^ Ints(kQ6Origin * kEachByte);
  return levels;
}

template <Format format, int num_rows, class Fetch, int num_halves = Fetch::kHalves>
[[gnu::flatten]] void rotated_pass(const Tile& tile, const Panel& panel, Fetch fetcher,
                                   int first_half, float* __restrict output) {
  constexpr Layout layout = layout_of(format);
  const std::byte* data = panel.data;
  const BlockScale* scales = reinterpret_cast<const BlockScale*>(tile.data);
  const Level<8>* levels = reinterpret_cast<const Level<8>*>(tile.data + tile_scale_bytes(tile));
  output += first_half * kLanes;
  UNROLLED for (int r = 0; r < num_rows; ++r) {
    UNROLLED for (int h = 0; h < num_halves; ++h)
        store(output + r * kPanelColumns + h * kLanes, 0.0f);
  }
  for (int left = tile.depth; left > 0; left -= kBlockSize, scales += num_rows) {
    const std::byte* header = data;
    data += layout.header_bytes();
    fetcher.template follow<layout.header_bytes()>();
    Ints dots[num_rows][num_halves];
    UNROLLED for (int r = 0; r < num_rows; ++r) {
      UNROLLED for (int h = 0; h < num_halves; ++h) dots[r][h] = start_dot<8>(scales[r].offset);
    }
    const int num_units = least(kBlockSize, left) / kUnitSize;
    int unit = 0;
    do {
      UNROLLED for (int quad = 0; quad < kQuadsPerUnit; ++quad) {
        if (quad < layout.bits) fetcher.follow();
        add_quad<8>(
            dots, [&](int h) { return load_bytes_of<format>(data, first_half + h, quad); },
            [&](int r) { return levels + r * kGroupSize + 4 * quad; });
      }
      data += layout.unit_bytes();
      levels += unit % 2 ? num_rows * kGroupSize - kUnitSize : kUnitSize;
    } while (++unit < num_units);
    Vec weight_scales[num_halves];
    UNROLLED for (int h = 0; h < num_halves; ++h) weight_scales[h] =
        block_scales(header, first_half + h);
    UNROLLED for (int r = 0; r < num_rows; ++r) {
      const BlockScale input = scales[r];
      UNROLLED for (int h = 0; h < num_halves; ++h) {
        float* sum = output + r * kPanelColumns + h * kLanes;
        const Vec dot = to_floats(end_dot<8>(dots[r][h], input.offset));
        store(sum, fused(dot, weight_scales[h] * input.scale, load(sum)));
      }
    }
    leave_sums_in_memory<num_rows * num_halves>();
  }
}

template <Format format>
void multiply_rotated(const Tile& tile, const Panel& panel, float* sums) {
  for_each_pass<kRotatedTileRows, kIntegerAccumulators>(
      tile, panel, [&](auto rows, auto fetcher, int half) {
        rotated_pass<format, rows.value>(tile, panel, fetcher, half, sums);
      });
}

// Writes the bytes that 16 columns' levels stand for, in a unit of 8 bits.
template <Format format>
inline void expand_unit(const std::byte* unit, int half, std::byte* expanded) {
  static constexpr Layout layout = layout_of(format);
  const auto write = [=](int quad, Ints bytes) {
    store(reinterpret_cast<float*>(expanded + quad * layout.kLineBytes + half * 64),
          from_bits(bytes));
  };
  if constexpr (layout.has_codebook()) {
    read_codebook_unit<format>(
        lines_of(unit, half),
        [=] { return load_bytes(unit + layout.high_bits_at() + half * kLanes); },
        [=](int quad, Ints levels) { write(quad, look_up(layout.table, levels)); });
  } else {
    UNROLLED for (int quad = 0; quad < kQuadsPerUnit; ++quad)
        write(quad, load_bytes_of<format>(unit, half, quad));
  }
}

template <Format format>
size_t expanded_bytes(int depth) {
  return panel_bytes_of(format, depth);
}

template <Format format>
void expand_to_q8(const std::byte* panel, int depth, std::byte* expanded) {
  constexpr Layout from = layout_of(format), to = layout_of(Format::q8);
  for (int k = 0; k < depth; k += kUnitSize) {
    const std::byte *header = panel + from.header_at(k), *unit = panel + from.unit_at(k);
    if (k % kBlockSize == 0)
      __builtin_memcpy(expanded + to.header_at(k), header, to.header_bytes());
    UNROLLED for (int h = 0; h < 2; ++h) expand_unit<format>(unit, h, expanded + to.unit_at(k));
  }
}

}  // namespace
}  // namespace lockstep
