// What AVX512-BF16 adds to the AVX-512 kernels: two steps of a bf16x2 product in one instruction.
#pragma once

#include "kernels/simd.h"

namespace lockstep {
namespace {

enum class Bfloat : uint16_t {};

// `x` is rounded already.
inline void store(Bfloat* p, Vec x) { store_256(p, _mm512_cvtepi32_epi16((to_bits(x) >> 16).v)); }

// As assembly, so that the compiler cannot use the extension anywhere else in this file.
inline void add_pairs(Vec& sums, Ints a, Ints b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums.v) : "v"(a.v), "v"(b.v));
}

// The same bits. With one row, and so two chains of sums, Zen 4 streams weights faster this way.
inline void add_pairs_by_steps(Vec& sums, Ints a, Ints b) {
  const Ints upper = 0xffff0000u;
  sums = fused(from_bits(a & upper), from_bits(b & upper), sums);
  sums = fused(from_bits(a << 16), from_bits(b << 16), sums);
}

template <int num_rows>
void pair_pass(const Tile& tile, const Panel& panel, auto fetcher, float* output) {
  const std::byte* data = panel.data;
  Vec sums[num_rows][2];
  UNROLLED for (int r = 0; r < num_rows; ++r) sums[r][0] = sums[r][1] = 0.0f;
  const Bfloat* inputs = reinterpret_cast<const Bfloat*>(tile.data);
  const size_t stride = rounded_stride<Bfloat>(tile);
  for (const Bfloat* end = inputs + tile.depth; inputs < end;
       inputs += 2, data += 128, fetcher.follow()) {
    const Ints weights[] = {load_ints(data), load_ints(data + 64)};
    UNROLLED for (int r = 0; r < num_rows; ++r) {
      const Ints pair = load_32(inputs + r * stride);
      UNROLLED for (int h = 0; h < 2; ++h) {
        (num_rows == 1 ? add_pairs_by_steps : add_pairs)(sums[r][h], pair, weights[h]);
      }
    }
  }
  UNROLLED for (int r = 0; r < num_rows; ++r) {
    UNROLLED for (int h = 0; h < 2; ++h) store(output + r * kPanelColumns + h * kLanes, sums[r][h]);
  }
}

void multiply_pairs(const Tile& tile, const Panel& panel, float* sums) {
  static_assert(halves_per_pass(kFloatTileRows, kFloatAccumulators) == 2);
  for_each_pass<kFloatTileRows, kFloatAccumulators>(tile, panel, [&](auto rows, auto fetcher, int) {
    pair_pass<rows.value>(tile, panel, fetcher, sums);
  });
}

uint64_t spin_pairs(int num_rounds) {
  Vec sums[kFloatAccumulators];
  UNROLLED for (Vec& sum : sums) {
    sum = 0.0f;
    pin(sum);
  }
  const Ints halves = 0x3f003f00u;
  for (int round = 0; round < num_rounds; ++round) {
    UNROLLED for (Vec& sum : sums) add_pairs(sum, halves, halves);
  }
  UNROLLED for (Vec& sum : sums) pin(sum);
  return uint64_t{kFloatAccumulators} * kLanes * 2 * num_rounds;
}

constexpr Kernels kernels_with_bf16() {
  Kernels kernels = simd_kernels();
  kernels.name = "avx512bf16";
  kernels.products[index_of(Format::bf16x2)] = {kFloatTileRows, kGroupSize * sizeof(Bfloat),
                                                round_rows<Bfloat>, multiply_pairs, spin_pairs};
  return kernels;
}

}  // namespace
}  // namespace lockstep
