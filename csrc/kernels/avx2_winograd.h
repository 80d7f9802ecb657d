// Products with 8-bit weights for CPUs that add integers three times as fast as they multiply them,
// as AMD's do before Zen 3.
//
// By Winograd's identity, w0 a0 + w1 a1 = (w0 + a1)(w1 + a0) - w0 w1 - a0 a1. All rows share the
// weights' term and all columns the activations', so half the multiplications become additions.
// Integers are exact, so no bit changes.
#pragma once

#include "kernels/simd.h"

namespace lockstep {
namespace {

// The weights stay in memory, so nearly all registers hold sums.
constexpr int kWinogradTileRows = 3;
// With fewer, widening a panel costs more than it saves.
constexpr int kMinWinogradRows = 8;

// A widened panel is a series of blocks, each this header and then a WideQuad for each four steps.
struct WideHeader {
  float scales[kPanelColumns];
  Ints terms[2];
};
struct WideQuad {
  WeightQuad<8> halves[2];
};

// An assignment would go through the stack, in halves.
inline void store_ints(Ints* p, Ints x) { store(reinterpret_cast<float*>(p), from_bits(x)); }

template <Format format>
size_t widened_bytes(int depth) {
  return ceil_div(depth, layout_of(format).block) * sizeof(WideHeader) +
         depth / 4 * sizeof(WideQuad);
}

template <Format format>
void widen_panel(const std::byte* panel, int depth, std::byte* widened) {
  constexpr Layout layout = layout_of(format);
  for (int left = depth; left > 0; left -= layout.block) {
    WideHeader& header = *reinterpret_cast<WideHeader*>(widened);
    WideQuad* quads = reinterpret_cast<WideQuad*>(&header + 1);
    UNROLLED for (int h = 0; h < 2; ++h) {
      store(header.scales + h * kLanes,
            is_rotated(format) ? block_scales(panel, h) : load_halves(panel + h * 32));
    }
    panel += layout.header_bytes();
    Ints terms[2] = {0u, 0u};
    for (int k = 0; k < least(layout.block, left); k += kUnitSize, panel += layout.unit_bytes()) {
      UNROLLED for (int quad = 0; quad < kQuadsPerUnit; ++quad, ++quads) {
        UNROLLED for (int h = 0; h < 2; ++h) {
          const WeightQuad<8> weights(load_bytes_of<format>(panel, h, quad));
          store_ints(&quads->halves[h].even, weights.even);
          store_ints(&quads->halves[h].odd, weights.odd);
          terms[h] = terms[h] + short_dots(weights.even, weights.odd);
          pin(terms[h]);
        }
      }
    }
    UNROLLED for (int h = 0; h < 2; ++h) store_ints(&header.terms[h], terms[h]);
    widened = reinterpret_cast<std::byte*>(quads);
  }
}

// A prepared tile, seen alike whether its format is rotated or Q8_0. `k` starts a unit.
template <Format format>
class PreparedRows {
 public:
  PreparedRows(const Tile& tile, int num_rows)
      : heads_(reinterpret_cast<Head*>(tile.data)),
        levels_(reinterpret_cast<const Group*>(tile.data + tile_scale_bytes(tile))),
        num_rows_(num_rows) {}

  const int16_t* levels(size_t k, int row) const {
    if constexpr (is_rotated(format)) {
      return (levels_ + k / kGroupSize * num_rows_)[row] + k % kGroupSize;
    } else {
      return head(k, row).levels;
    }
  }
  float scale(size_t k, int row) const { return head(k, row).scale; }
  int32_t& offset(size_t k, int row) const {
    if constexpr (is_rotated(format)) {
      return head(k, row).offset;
    } else {
      return head(k, row).offsets[0];
    }
  }

 private:
  using Head = std::conditional_t<is_rotated(format), BlockScale, UnitOf<Format::q8_0>>;
  using Group = int16_t[kGroupSize];

  Head& head(size_t k, int row) const {
    return (heads_ + k / layout_of(format).block * num_rows_)[row];
  }

  Head* heads_;
  const Group* levels_;
  size_t num_rows_;
};

// Takes the activations' terms off each block's offset.
template <Format format>
void prepare_for_winograd(const float* const* rows, const Tile& tile) {
  product<format>().prepare(rows, tile);
  const PreparedRows<format> inputs(tile, tile.num_rows);
  for (int begin = 0; begin < tile.depth; begin += layout_of(format).block) {
    const int end = least(begin + layout_of(format).block, tile.depth);
    for (int row = 0; row < tile.num_rows; ++row) {
      Ints twice = 0u;
      for (int k = begin; k < end; k += kUnitSize) {
        const Ints levels = load_ints(inputs.levels(k, row));
        twice = twice + short_dots(levels, to_bits(exchange<1>(from_bits(levels))));
      }
      inputs.offset(begin, row) -= static_cast<int32_t>(sum_lanes(twice)) / 2;
    }
  }
}

// One row's products with four steps of the panel.
inline void add_winograd_dots(Ints (&dots)[2], const WideQuad* quad, const int16_t* levels) {
  asm volatile("" : "+r"(quad));  // or the compiler loads the weights once for all rows, and spills
  const Ints even = load_32(levels), odd = load_32(levels + 2);
  UNROLLED for (int h = 0; h < 2; ++h) {
    const WeightQuad<8>& weights = quad->halves[h];
    dots[h] = dots[h] + short_dots(add_shorts(weights.even, odd), add_shorts(weights.odd, even));
    pin(dots[h]);
  }
}

template <Format format, int num_rows>
[[gnu::flatten]] void winograd_pass(const Tile& tile, const Panel& panel,
                                    float* __restrict output) {
  constexpr int kBlock = layout_of(format).block;
  const PreparedRows<format> inputs(tile, num_rows);
  const int depth = tile.depth;
  const WideQuad* quads = reinterpret_cast<const WideQuad*>(panel.data);
  Fetcher<1> fetcher(panel, 0);
  UNROLLED for (int i = 0; i < 2 * num_rows; ++i) store(output + i * kLanes, 0.0f);
  for (int begin = 0; begin < depth; begin += kBlock) {
    const WideHeader& header = *reinterpret_cast<const WideHeader*>(quads);
    quads = reinterpret_cast<const WideQuad*>(&header + 1);
    fetcher.follow<sizeof header>();
    Ints dots[num_rows][2];
    UNROLLED for (int r = 0; r < num_rows; ++r) {
      const Ints offset = static_cast<uint32_t>(inputs.offset(begin, r));
      UNROLLED for (int h = 0; h < 2; ++h) dots[r][h] = offset - header.terms[h];
    }
    int k = begin;
    do {
      UNROLLED for (int quad = 0; quad < kQuadsPerUnit; ++quad, ++quads) {
        fetcher.follow<sizeof(WideQuad)>();
        UNROLLED for (int r = 0; r < num_rows; ++r) {
          add_winograd_dots(dots[r], quads, inputs.levels(k, r) + 4 * quad);
        }
      }
      k += kUnitSize;
    } while (k < begin + kBlock && k < depth);
    UNROLLED for (int r = 0; r < num_rows; ++r) {
      const Vec scale = inputs.scale(begin, r);
      UNROLLED for (int h = 0; h < 2; ++h) {
        float* sum = output + r * kPanelColumns + h * kLanes;
        store(sum,
              fused(to_floats(dots[r][h]), load(header.scales + h * kLanes) * scale, load(sum)));
      }
    }
    leave_sums_in_memory<2 * kWinogradTileRows>();
  }
}

template <Format format>
void multiply_by_winograd(const Tile& tile, const Panel& panel, float* sums) {
  with_constant<kWinogradTileRows>(tile.num_rows, [&]<int num_rows>(Constant<num_rows>) {
    winograd_pass<format, num_rows>(tile, panel, sums);
  });
}

uint64_t spin_winograd(int num_rounds) {
  alignas(64) std::byte zeros[sizeof(WideQuad)] = {};
  const int16_t* levels = reinterpret_cast<const int16_t*>(zeros);
  Ints dots[kWinogradTileRows][2] = {};
  for (int round = 0; round < num_rounds; ++round) {
    asm volatile("" : "+r"(levels) : : "memory");
    UNROLLED for (int r = 0; r < kWinogradTileRows; ++r) {
      add_winograd_dots(dots[r], reinterpret_cast<const WideQuad*>(levels), levels + 4 * r);
    }
  }
  return uint64_t{kWinogradTileRows} * kPanelColumns * 4 * num_rounds;
}

template <Format format>
constexpr Product kWinogradProduct = {kWinogradTileRows, product<format>().group_bytes,
                                      prepare_for_winograd<format>, multiply_by_winograd<format>};

constexpr Kernels with_winograd(Kernels kernels) {
  kernels.name = "avx2zen";
  for_each_format([&]<Format format>(FormatTag<format>) {
    if constexpr (is_rotated(format) || format == Format::q8_0 || format == Format::iq4_nl) {
      constexpr Format kAs = is_rotated(format) ? Format::q8 : Format::q8_0;
      Product& product = kernels.products[index_of(format)];
      product.expansion = {kMinWinogradRows, widened_bytes<kAs>, widen_panel<format>,
                           &kWinogradProduct<kAs>};
      product.spin = spin_winograd;
    }
  });
  return kernels;
}

}  // namespace
}  // namespace lockstep
