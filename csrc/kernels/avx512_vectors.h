// The vector types on AVX-512: 16 lanes are one register.
#pragma once

#include "kernels/x86.h"

namespace lockstep {
namespace {

struct Mask {
  __mmask16 bits;
};
inline unsigned lane_bits(Mask mask) { return mask.bits; }
inline Mask first_lanes(int count) { return {static_cast<__mmask16>((1u << count) - 1)}; }

struct Vec {
  Vec() = default;
  Vec(__m512 x) : v(x) {}
  Vec(float x) : v(_mm512_set1_ps(x)) {}
  __m512 v;
};

struct Ints {
  Ints() = default;
  Ints(__m512i x) : v(x) {}
  Ints(uint32_t x) : v(_mm512_set1_epi32(static_cast<int>(x))) {}
  __m512i v;
};

inline Vec operator+(Vec a, Vec b) { return _mm512_add_ps(a.v, b.v); }
inline Vec operator-(Vec a, Vec b) { return _mm512_sub_ps(a.v, b.v); }
inline Vec operator*(Vec a, Vec b) { return _mm512_mul_ps(a.v, b.v); }
inline Vec operator/(Vec a, Vec b) { return _mm512_div_ps(a.v, b.v); }
inline Mask operator<(Vec a, Vec b) { return {_mm512_cmp_ps_mask(a.v, b.v, _CMP_LT_OQ)}; }
inline Vec fused(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a.v, b.v, c.v); }
inline Vec larger(Vec a, Vec b) { return _mm512_max_ps(a.v, b.v); }
inline Vec smaller(Vec a, Vec b) { return _mm512_min_ps(a.v, b.v); }
inline Vec select(Mask mask, Vec a, Vec b) { return _mm512_mask_blend_ps(mask.bits, b.v, a.v); }

inline Ints operator+(Ints a, Ints b) { return _mm512_add_epi32(a.v, b.v); }
inline Ints operator*(Ints a, Ints b) { return _mm512_mullo_epi32(a.v, b.v); }
inline Ints operator&(Ints a, Ints b) { return _mm512_and_si512(a.v, b.v); }
inline Ints operator^(Ints a, Ints b) { return _mm512_xor_si512(a.v, b.v); }
inline Ints operator<<(Ints a, int count) { return _mm512_slli_epi32(a.v, count); }
inline Ints operator>>(Ints a, int count) { return _mm512_srli_epi32(a.v, count); }
inline Ints larger(Ints a, Ints b) { return _mm512_max_epu32(a.v, b.v); }

inline Ints to_bits(Vec x) { return _mm512_castps_si512(x.v); }
inline Vec from_bits(Ints x) { return _mm512_castsi512_ps(x.v); }
inline Ints truncated(Vec x) { return _mm512_cvttps_epi32(x.v); }
inline Vec to_floats(Ints x) { return _mm512_cvtepi32_ps(x.v); }

inline Vec load(const float* p) { return _mm512_loadu_ps(p); }
inline Vec load(const float* p, Mask mask) { return _mm512_maskz_loadu_ps(mask.bits, p); }
inline Ints load_ints(const void* p) { return _mm512_loadu_si512(p); }
inline Ints load_shorts(const void* p) { return _mm512_cvtepu16_epi32(load_256(p)); }
inline Ints load_bytes(const void* p) { return _mm512_cvtepi8_epi32(load_128(p)); }
inline Vec load_halves(const void* p) { return _mm512_cvtph_ps(load_256(p)); }
inline void store(float* p, Vec x) { _mm512_storeu_ps(p, x.v); }
inline void store(float* p, Vec x, Mask mask) { _mm512_mask_storeu_ps(p, mask.bits, x.v); }
inline void store_halves(uint16_t* p, Vec x) {
  store_256(p, _mm512_cvtps_ph(x.v, _MM_FROUND_TO_NEAREST_INT));
}

// Each byte, which is below 16, picks one of the table's.
inline Ints look_up(const uint8_t* table, Ints x) {
  return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_128(table)), x.v);
}

// Each 16 bits of `indices` pick an entry. A permutation covers 64, and each further bit of an
// index chooses between two results.
template <int num_entries>
inline Ints look_up_shorts(const uint16_t* entries, Ints indices) {
  if constexpr (num_entries == 64) {
    return _mm512_permutex2var_epi16(load_ints(entries).v, indices.v, load_ints(entries + 32).v);
  } else {
    constexpr int kHalf = num_entries / 2;
    return _mm512_mask_blend_epi16(_mm512_test_epi16_mask(indices.v, _mm512_set1_epi16(kHalf)),
                                   look_up_shorts<kHalf>(entries, indices).v,
                                   look_up_shorts<kHalf>(entries + kHalf, indices).v);
  }
}

// Lane i takes the value of lane i ^ span.
template <int span>
inline Vec exchange(Vec x) {
  if constexpr (span == 1) return _mm512_permute_ps(x.v, 0xb1);
  if constexpr (span == 2) return _mm512_permute_ps(x.v, 0x4e);
  if constexpr (span == 4) return _mm512_shuffle_f32x4(x.v, x.v, 0xb1);
  return _mm512_shuffle_f32x4(x.v, x.v, 0x4e);
}

// Keeps a value in a register, and the compiler from reasoning about it.
inline void pin(Vec& x) { asm volatile("" : "+v"(x.v)); }
inline void pin(Ints& x) { asm volatile("" : "+v"(x.v)); }

inline void store_levels(int8_t* p, Ints x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm512_cvtepi32_epi8(x.v));
}
inline void store_low_bytes(int8_t* p, Ints x) { store_levels(p, x); }

}  // namespace
}  // namespace lockstep
