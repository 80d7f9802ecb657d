// Rounds a panel of floats to q8 or q4, for a model's copy that only drafts.
//
// A lane is a column on both sides, so the rotation needs no shuffles. No scale is searched for:
// rotated weights are nearly normal, and for those the best one is known.
#pragma once

#include "kernels/simd_matmul.h"

namespace lockstep {
namespace {

constexpr float kQ4Reach = 2.733f;  // in standard deviations: the last of 16 Lloyd-Max levels

inline Vec load_step(Format format, const std::byte* panel, int k, int half) {
  return format == Format::f32   ? widen<Format::f32>(panel + k * 128, 0, half)
         : format == Format::f16 ? widen<Format::f16>(panel + k * 64, 0, half)
                                 : widen<Format::bf16>(panel + k / 2 * 128, k % 2, half);
}

// The Hadamard transform of eight vectors that lie `stride` apart.
inline void rotate_eight(Vec* first, int stride) {
  Vec x[8];
  UNROLLED for (int i = 0; i < 8; ++i) x[i] = first[i * stride];
  UNROLLED for (int span = 1; span < 8; span *= 2) {
    UNROLLED for (int i = 0; i < 8; ++i) {
      if (i & span) continue;
      const Vec low = x[i], high = x[i + span];
      x[i] = low + high;
      x[i + span] = low - high;
    }
  }
  UNROLLED for (int i = 0; i < 8; ++i) first[i * stride] = x[i];
}

template <Format format>
inline Ints shrunk_level(Vec x) {
  if constexpr (format == Format::q8) return truncated(nearest_level(x, Vec(1.0f)) + 128.0f);
  const Vec size = magnitude(x);
  Vec level = 8.0f;
  UNROLLED for (int i = 9; i < 16; ++i) {
    level = select(Vec((kQ4Bytes[i - 1] + kQ4Bytes[i] - 256) / 2.0f) < size, 1.0f * i, level);
  }
  return truncated(select(x < Vec(0.0f), Vec(15.0f) - level, level));
}

// `block` has `count` steps of 16 columns.
template <Format format>
inline void write_shrunk(const Vec* block, int count, int begin, int half, std::byte* panel) {
  constexpr Layout layout = layout_of(format);
  Vec measure = 0.0f;
  for (int k = 0; k < count; ++k) {
    measure = format == Format::q8 ? larger(magnitude(block[k]), measure)
                                   : fused(block[k], block[k], measure);
  }
  alignas(64) float inverses[kLanes];
  store(inverses, measure);
  auto* scales = reinterpret_cast<uint16_t*>(panel + layout.header_at(begin)) + half * kLanes;
  for (int i = 0; i < kLanes; ++i) {
    const float reach = format == Format::q8
                            ? inverses[i]
                            : kQ4Reach * __builtin_sqrtf(inverses[i] / static_cast<float>(count));
    scales[i] = static_cast<uint16_t>((to_bits(larger(reach / 127.0f, 0x1p-100f)) >> 16) + 1);
    inverses[i] = 1.0f / from_bfloat(scales[i]);
  }
  const Vec inverse = load(inverses);
  constexpr int kPerLine = kUnitSize / layout.bits;  // steps
  for (int k = 0; k < count; k += kPerLine) {
    Ints line = 0u;
    UNROLLED for (int i = 0; i < kPerLine; ++i) {
      line = line ^ shrunk_level<format>(block[k + i] * inverse) << (i % 4 * 8 + i / 4 * 4);
    }
    std::byte* target =
        panel + layout.unit_at(begin + k) + k % kUnitSize / kPerLine * layout.kLineBytes;
    store(reinterpret_cast<float*>(target) + half * kLanes, from_bits(line));
  }
}

[[gnu::flatten]] void shrink(Format from, const std::byte* panel, int depth,
                             const float* input_scales, Format to, std::byte* shrunk) {
  for (int begin = 0; begin < depth; begin += kBlockSize) {
    const int count = least(kBlockSize, depth - begin);
    alignas(64) float factors[kBlockSize];
    for (int k = 0; k < count; k += kLanes) {
      store(factors + k, input_scales ? Vec(1.0f) / load(input_scales + begin + k) : 1.0f);
    }
    for (int half = 0; half < 2; ++half) {
      Vec block[kBlockSize];
      for (int k = 0; k < count; ++k)
        block[k] = load_step(from, panel, begin + k, half) * factors[k];
      for (int k = 0; k < count; k += 8) rotate_eight(block + k, 1);
      for (int k = 0; k < count; k += 8) rotate_eight(block + k / 64 * 64 + k / 8 % 8, 8);
      (to == Format::q8 ? write_shrunk<Format::q8> : write_shrunk<Format::q4>)(block, count, begin,
                                                                               half, shrunk);
    }
  }
}

}  // namespace
}  // namespace lockstep
