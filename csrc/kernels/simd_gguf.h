// Vector kernels for products with GGUF's formats.
#pragma once

#include "kernels/simd_rotated.h"

namespace lockstep {
namespace {

// The scales, or the minimums, of 16 columns for one run.
template <Format format>
inline Vec load_scales(const std::byte* header, int run, int half, bool of_minimum = false) {
  constexpr Layout layout = layout_of(format);
  const std::byte* factors = header + layout.factors_at(run, of_minimum);
  if constexpr (layout.has_float_scales()) return from_bits(load_ints(factors + half * 64));
  if constexpr (layout.has_exponents)
    return from_bits(load_bytes(factors + half * kLanes) << 24 >> 1);
  if constexpr (layout.has_small_floats)
    return from_bits((load_bytes(factors + half * kLanes) + Ints(kSmallFloatOne)) << 20);
  const Vec shared = load_halves(header + of_minimum * layout.kHalvesBytes + half * 32);
  if constexpr (!layout.has_factors()) return shared;
  const Ints bytes = load_bytes(factors + half * kLanes);
  if constexpr (layout.factor_bits == 8) return shared * to_floats(bytes);
  const Vec nibbles = to_floats(bytes >> (run & 1) * 4 & Ints(15u));
  if constexpr (layout.factor_origin == 0) return shared * nibbles;
  return shared * fused(nibbles, layout.factor_step, layout.factor_origin);
}

// The weights' scales and minimums for one run.
template <Format format, int num_halves>
class RunScales {
 public:
  RunScales(const std::byte* header, int run, int first_half) {
    UNROLLED for (int h = 0; h < num_halves; ++h) {
      scales_[h] = load_scales<format>(header, run, first_half + h);
      minimums_[h] = load_scales<format>(header, run, first_half + h, kLayout.has_minimum);
    }
  }

  // Adds a row's dots to its sums. With a binary scale, a dot was summed onto the bits of a float
  // whose last place is that scale, so taking the float off converts and scales it at once.
  void add(Vec (&sums)[num_halves], const Ints (&dots)[num_halves], const auto& input,
           int run) const {
    UNROLLED for (int h = 0; h < num_halves; ++h) {
      const Ints dot = end_dot<kLayout.value_bits()>(dots[h], input.offsets[run]);
      sums[h] = kLayout.has_binary_scales
                    ? fused(from_bits(dot) - input.scale, scales_[h], sums[h])
                    : fused(to_floats(dot), scales_[h] * input.scale, sums[h]);
      if constexpr (kLayout.has_minimum) sums[h] = fused(minimums_[h], input.totals[run], sums[h]);
    }
  }

 private:
  static constexpr Layout kLayout = layout_of(format);

  Vec scales_[num_halves], minimums_[num_halves];
};

template <Format format, int num_rows, class Fetch, int num_halves = Fetch::kHalves>
[[gnu::flatten]] void gguf_pass(const Tile& tile, const Panel& panel, Fetch fetcher, int first_half,
                                float* __restrict output) {
  constexpr Layout layout = layout_of(format);
  constexpr int kBits = layout.value_bits();
  constexpr int kRuns = kUnitSize / layout.run, kQuads = layout.run / 4;
  static_assert(kBits == 8 || (layout.run / 2 << (kBits - 1)) * 127 <= INT16_MAX,
                "half a run's centred products must fit 16 bits; see short_dots.h");
  const std::byte* data = panel.data;
  const auto* inputs = reinterpret_cast<const UnitOf<format>*>(tile.data);
  Vec sums[num_rows][num_halves];
  UNROLLED for (int r = 0; r < num_rows; ++r) {
    UNROLLED for (int h = 0; h < num_halves; ++h) sums[r][h] = 0.0f;
  }
  for (int left = tile.depth; left > 0; left -= layout.block) {
    const std::byte* header = data;
    data += layout.header_bytes();
    fetcher.template follow<layout.header_bytes()>();
#pragma GCC unroll 1
    for (int unit = 0; unit < layout.block / kUnitSize; ++unit) {
      [[maybe_unused]] alignas(64) std::byte looked_up[kQuadsPerUnit * layout.kLineBytes];
      if constexpr (layout.has_codebook()) {
        UNROLLED for (int h = 0; h < num_halves; ++h)
            expand_unit<format>(data, first_half + h, looked_up);
      }
      constexpr Format kReadAs = layout.has_codebook() ? Format::q8_0 : format;
      const std::byte* levels = layout.has_codebook() ? looked_up : data;
      UNROLLED for (int run = 0; run < kRuns; ++run) {
        Ints dots[num_rows][num_halves];
        UNROLLED for (int r = 0; r < num_rows; ++r) {
          UNROLLED for (int h = 0; h < num_halves; ++h) dots[r][h] =
              start_dot<kBits>(inputs[r].offsets[run]);
        }
        UNROLLED for (int quad = run * kQuads; quad < (run + 1) * kQuads; ++quad) {
          if (quad < layout.bits) fetcher.follow();
          add_quad<kBits>(
              dots, [&](int h) { return load_bytes_of<kReadAs>(levels, first_half + h, quad); },
              [&](int r) { return inputs[r].levels + 4 * quad; });
        }
        const RunScales<format, num_halves> scales(header, unit * kRuns + run, first_half);
        UNROLLED for (int r = 0; r < num_rows; ++r) scales.add(sums[r], dots[r], inputs[r], run);
      }
      fetcher.template follow<layout.unit_bytes() - layout.high_bits_at()>();
      data += layout.unit_bytes();
      inputs += num_rows;
    }
  }
  UNROLLED for (int r = 0; r < num_rows; ++r) {
    UNROLLED for (int h = 0; h < num_halves; ++h)
        store(output + r * kPanelColumns + (first_half + h) * kLanes, sums[r][h]);
  }
}

template <Format format, int max_rows>
void multiply_gguf(const Tile& tile, const Panel& panel, float* sums) {
  // Memory does not hold back look-ups in a codebook, or an expanded panel, which is in the cache.
  constexpr bool kMayFeed =
      !layout_of(format).has_codebook() && !layout_of(format).has_float_scales();
  for_each_pass<max_rows, kIntegerAccumulators, kMayFeed>(
      tile, panel, [&](auto rows, auto fetcher, int half) {
        gguf_pass<format, rows.value>(tile, panel, fetcher, half, sums);
      });
}

// Looks a panel's indices up once, for all the tiles that will multiply it.
template <Format format, Format target>
[[gnu::flatten]] void expand_codebook(const std::byte* panel, int depth, std::byte* expanded) {
  constexpr Layout from = layout_of(format), to = layout_of(target);
  static_assert(from.block == to.block && from.run == to.run && from.zero == to.zero);
  for (int left = depth; left > 0; left -= from.block) {
    UNROLLED for (int run = 0; run < from.block / from.run; ++run) {
      float* scales = reinterpret_cast<float*>(expanded + to.factors_at(run, false));
      UNROLLED for (int h = 0; h < 2; ++h)
          store(scales + h * kLanes, load_scales<format>(panel, run, h));
    }
    panel += from.header_bytes();
    expanded += to.header_bytes();
#pragma GCC unroll 1
    for (int unit = 0; unit < from.block / kUnitSize; ++unit) {
      UNROLLED for (int h = 0; h < 2; ++h) expand_unit<format>(panel, h, expanded);
      panel += from.unit_bytes();
      expanded += to.unit_bytes();
    }
  }
}

}  // namespace
}  // namespace lockstep
