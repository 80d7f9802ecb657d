// The vector types on AVX2 with FMA and F16C: 16 lanes are two registers.
#pragma once

#include "kernels/x86.h"

namespace lockstep {
namespace {

struct Mask {
  __m256 lo, hi;
};
inline unsigned lane_bits(Mask mask) {
  return static_cast<unsigned>(_mm256_movemask_ps(mask.lo) | _mm256_movemask_ps(mask.hi) << 8);
}
inline Mask first_lanes(int count) {
  const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  return {_mm256_castsi256_ps(_mm256_cmpgt_epi32(_mm256_set1_epi32(count), lanes)),
          _mm256_castsi256_ps(_mm256_cmpgt_epi32(_mm256_set1_epi32(count - 8), lanes))};
}

struct Vec {
  Vec() = default;
  Vec(__m256 low, __m256 high) : lo(low), hi(high) {}
  Vec(float x) : lo(_mm256_set1_ps(x)), hi(lo) {}
  __m256 lo, hi;
};

struct Ints {
  Ints() = default;
  Ints(__m256i low, __m256i high) : lo(low), hi(high) {}
  Ints(uint32_t x) : lo(_mm256_set1_epi32(static_cast<int>(x))), hi(lo) {}
  __m256i lo, hi;
};

#define ON_BOTH_HALVES(Type, name, intrinsic) \
  inline Type name(Type a, Type b) { return {intrinsic(a.lo, b.lo), intrinsic(a.hi, b.hi)}; }
ON_BOTH_HALVES(Vec, operator+, _mm256_add_ps)
ON_BOTH_HALVES(Vec, operator-, _mm256_sub_ps)
ON_BOTH_HALVES(Vec, operator*, _mm256_mul_ps)
ON_BOTH_HALVES(Vec, operator/, _mm256_div_ps)
ON_BOTH_HALVES(Vec, larger, _mm256_max_ps)
ON_BOTH_HALVES(Vec, smaller, _mm256_min_ps)
ON_BOTH_HALVES(Ints, operator+, _mm256_add_epi32)
ON_BOTH_HALVES(Ints, operator-, _mm256_sub_epi32)
ON_BOTH_HALVES(Ints, operator*, _mm256_mullo_epi32)
ON_BOTH_HALVES(Ints, operator&, _mm256_and_si256)
ON_BOTH_HALVES(Ints, operator^, _mm256_xor_si256)
ON_BOTH_HALVES(Ints, larger, _mm256_max_epu32)
#undef ON_BOTH_HALVES

inline Mask operator<(Vec a, Vec b) {
  return {_mm256_cmp_ps(a.lo, b.lo, _CMP_LT_OQ), _mm256_cmp_ps(a.hi, b.hi, _CMP_LT_OQ)};
}
inline Vec fused(Vec a, Vec b, Vec c) {
  return {_mm256_fmadd_ps(a.lo, b.lo, c.lo), _mm256_fmadd_ps(a.hi, b.hi, c.hi)};
}
inline Vec select(Mask mask, Vec a, Vec b) {
  return {_mm256_blendv_ps(b.lo, a.lo, mask.lo), _mm256_blendv_ps(b.hi, a.hi, mask.hi)};
}
inline Ints operator<<(Ints a, int count) {
  return {_mm256_slli_epi32(a.lo, count), _mm256_slli_epi32(a.hi, count)};
}
inline Ints operator>>(Ints a, int count) {
  return {_mm256_srli_epi32(a.lo, count), _mm256_srli_epi32(a.hi, count)};
}

inline Ints to_bits(Vec x) { return {_mm256_castps_si256(x.lo), _mm256_castps_si256(x.hi)}; }
inline Vec from_bits(Ints x) { return {_mm256_castsi256_ps(x.lo), _mm256_castsi256_ps(x.hi)}; }
inline Ints truncated(Vec x) { return {_mm256_cvttps_epi32(x.lo), _mm256_cvttps_epi32(x.hi)}; }
inline Vec to_floats(Ints x) { return {_mm256_cvtepi32_ps(x.lo), _mm256_cvtepi32_ps(x.hi)}; }

inline Vec load(const float* p) { return {_mm256_loadu_ps(p), _mm256_loadu_ps(p + 8)}; }
inline Vec load(const float* p, Mask mask) {
  return {_mm256_maskload_ps(p, _mm256_castps_si256(mask.lo)),
          _mm256_maskload_ps(p + 8, _mm256_castps_si256(mask.hi))};
}
inline Ints load_ints(const void* p) {
  return {load_256(p), load_256(static_cast<const char*>(p) + 32)};
}
inline Ints load_shorts(const void* p) {
  return {_mm256_cvtepu16_epi32(load_128(p, 0)), _mm256_cvtepu16_epi32(load_128(p, 1))};
}
inline Ints load_bytes(const void* p) {
  const __m128i bytes = load_128(p);
  return {_mm256_cvtepi8_epi32(bytes), _mm256_cvtepi8_epi32(_mm_srli_si128(bytes, 8))};
}
inline Vec load_halves(const void* p) {
  return {_mm256_cvtph_ps(load_128(p, 0)), _mm256_cvtph_ps(load_128(p, 1))};
}
inline void store(float* p, Vec x) {
  _mm256_storeu_ps(p, x.lo);
  _mm256_storeu_ps(p + 8, x.hi);
}
inline void store(float* p, Vec x, Mask mask) {
  _mm256_maskstore_ps(p, _mm256_castps_si256(mask.lo), x.lo);
  _mm256_maskstore_ps(p + 8, _mm256_castps_si256(mask.hi), x.hi);
}
inline void store_halves(uint16_t* p, Vec x) {
  store_256(p, _mm256_set_m128i(_mm256_cvtps_ph(x.hi, _MM_FROUND_TO_NEAREST_INT),
                                _mm256_cvtps_ph(x.lo, _MM_FROUND_TO_NEAREST_INT)));
}
inline void store_levels(int8_t* p, Ints x) {
  const __m256i shorts = _mm256_permute4x64_epi64(_mm256_packs_epi32(x.lo, x.hi), 0xd8);
  _mm_storeu_si128(
      reinterpret_cast<__m128i*>(p),
      _mm_packs_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1)));
}

inline void store_low_bytes(int8_t* p, Ints x) {
  store_levels(p, ((x & Ints(255u)) ^ Ints(128u)) + Ints(-128u));  // signed, since that saturates
}

// Each byte, which is below 16, picks one of the table's.
inline Ints look_up(const uint8_t* table, Ints x) {
  const __m256i both = _mm256_broadcastsi128_si256(load_128(table));
  return {_mm256_shuffle_epi8(both, x.lo), _mm256_shuffle_epi8(both, x.hi)};
}

// Each 16 bits of `indices` pick an entry.
template <int num_entries>
inline Ints look_up_shorts(const uint16_t* entries, Ints indices) {
  const auto gather = [words = reinterpret_cast<const int*>(entries)](Ints x) -> Ints {
    return {_mm256_i32gather_epi32(words, x.lo, 2), _mm256_i32gather_epi32(words, x.hi, 2)};
  };
  return (gather(indices & 0xffffu) & 0xffffu) ^ (gather(indices >> 16) << 16);
}

// Lane i takes the value of lane i ^ span.
template <int span>
inline Vec exchange(Vec x) {
  if constexpr (span == 1) return {_mm256_permute_ps(x.lo, 0xb1), _mm256_permute_ps(x.hi, 0xb1)};
  if constexpr (span == 2) return {_mm256_permute_ps(x.lo, 0x4e), _mm256_permute_ps(x.hi, 0x4e)};
  if constexpr (span == 4) {
    return {_mm256_permute2f128_ps(x.lo, x.lo, 1), _mm256_permute2f128_ps(x.hi, x.hi, 1)};
  }
  return {x.hi, x.lo};
}

// Keeps a value in registers, and the compiler from reasoning about it.
inline void pin(Vec& x) { asm volatile("" : "+x"(x.lo), "+x"(x.hi)); }
inline void pin(Ints& x) { asm volatile("" : "+x"(x.lo), "+x"(x.hi)); }

}  // namespace
}  // namespace lockstep
