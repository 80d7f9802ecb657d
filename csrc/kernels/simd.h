// The kernel table over an instruction set's vector types, which must be defined before this.
#pragma once

#include "kernels/simd_attention.h"
#include "kernels/simd_gguf.h"
#include "kernels/simd_level_attention.h"
#include "kernels/simd_limits.h"
#include "kernels/simd_quantize.h"
#include "kernels/simd_recurrent.h"
#include "kernels/simd_rotated.h"
#include "kernels/simd_shrink.h"

namespace lockstep {
namespace {

// With more rows than this, a panel's indices are looked up before it is multiplied.
constexpr int kCodebookTileRows = 4;

template <Format format, int tile_rows = kGgufTileRows>
constexpr Product kGgufProduct = {tile_rows, 2 * sizeof(UnitOf<format>), quantize_units<format>,
                                  multiply_gguf<format, tile_rows>,
                                  spin_integers<layout_of(format).value_bits()>};

template <Format format>
constexpr Product product() {
  if constexpr (holds_floats(format)) {
    return {kFloatTileRows, kGroupSize * sizeof(float),
            format == Format::bf16x2 ? round_rows<float> : nullptr, multiply_floats<format>,
            spin_floats};
  } else if constexpr (is_rotated(format)) {
    constexpr Expansion kToQ8{8 * kRotatedTileRows, expanded_bytes<Format::q8>,
                              expand_to_q8<format>};
    return {kRotatedTileRows,      kGroupSize * sizeof(Level<8>) + sizeof(BlockScale),
            quantize_rotated,      multiply_rotated<format>,
            spin_integers<8>,      format == Format::q8 ? Expansion{} : kToQ8,
            rounding_error<format>};
  } else if constexpr (layout_of(format).has_codebook()) {
    constexpr Format kTarget =
        layout_of(format).run == 16 ? Format::expanded16 : Format::expanded32;
    Product direct = kGgufProduct<format, kCodebookTileRows>;
    direct.expansion = {kCodebookTileRows + 1, expanded_bytes<kTarget>,
                        expand_codebook<format, kTarget>, &kGgufProduct<kTarget>};
    return direct;
  } else {
    return kGgufProduct<format>;
  }
}

constexpr Kernels simd_kernels() {
  Kernels kernels = {
      .name = kName,
      .products = {},
      .accumulate = accumulate,
      .finish = finish,
      .hadamard = hadamard,
      .shrink = shrink,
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
      .read_streams = read_streams,
  };
  for_each_format([&]<Format format>(FormatTag<format>) {
    static_assert(product<format>().tile_rows <= kMaxTileRows);
    kernels.products[index_of(format)] = product<format>();
  });
  return kernels;
}

}  // namespace
}  // namespace lockstep
