// The kernel table over an instruction set's vector types, which must be defined before this.
#pragma once

#include "kernels/simd_attention.h"
#include "kernels/simd_limits.h"
#include "kernels/simd_matmul.h"

namespace lockstep {
namespace {

constexpr Kernels simd_kernels() {
  static_assert(kFloatTileRows <= kMaxTileRows && kQ8TileRows <= kMaxTileRows);
  return {
      .name = kName,
      .float_tile_rows = kFloatTileRows,
      .q8_tile_rows = kQ8TileRows,
      .min_rows_to_fetch = kMinRowsToFetch,
      .level_bytes = sizeof(Level),
      .rounded_bytes = sizeof(float),
      .quantize_rows = quantize_rows,
      .round_rows = round_rows<float>,
      .multiply = {multiply<Format::f32>, multiply<Format::f16>, multiply<Format::bf16>,
                   multiply_q8, multiply<Format::bf16x2>},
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
      .spin_floats = spin_floats,
      .spin_integers = spin_integers,
      .spin_bfloats = spin_floats,
      .read_streams = read_streams,
  };
}

}  // namespace
}  // namespace lockstep
