// The vector types on NEON with the dot product extension: 16 lanes are four registers.
#include <arm_neon.h>

#include <cstdint>

namespace lockstep {
namespace {

constexpr const char* kName = "neon";
// A tile keeps this many vectors of sums in registers. With more, GCC spills some.
constexpr int kFloatAccumulators = 4, kIntegerAccumulators = 4;
constexpr int kFloatTileRows = 4, kRotatedTileRows = 4, kGgufTileRows = 4;

struct Mask {
  uint32x4_t q[4];
};

struct Vec {
  Vec() = default;
  Vec(float x) : q{vdupq_n_f32(x), vdupq_n_f32(x), vdupq_n_f32(x), vdupq_n_f32(x)} {}
  float32x4_t q[4];
};

struct Ints {
  Ints() = default;
  Ints(uint32_t x) : q{vdupq_n_u32(x), vdupq_n_u32(x), vdupq_n_u32(x), vdupq_n_u32(x)} {}
  uint32x4_t q[4];
};

// Returns a Type whose register i is the expression.
#define EACH_QUARTER(Type, ...)                                                  \
  Type result;                                                                   \
  _Pragma("GCC unroll 4") for (int i = 0; i < 4; ++i) result.q[i] = __VA_ARGS__; \
  return result

inline Vec operator+(Vec a, Vec b) { EACH_QUARTER(Vec, vaddq_f32(a.q[i], b.q[i])); }
inline Vec operator-(Vec a, Vec b) { EACH_QUARTER(Vec, vsubq_f32(a.q[i], b.q[i])); }
inline Vec operator*(Vec a, Vec b) { EACH_QUARTER(Vec, vmulq_f32(a.q[i], b.q[i])); }
inline Vec operator/(Vec a, Vec b) { EACH_QUARTER(Vec, vdivq_f32(a.q[i], b.q[i])); }
inline Mask operator<(Vec a, Vec b) { EACH_QUARTER(Mask, vcltq_f32(a.q[i], b.q[i])); }
inline Vec fused(Vec a, Vec b, Vec c) { EACH_QUARTER(Vec, vfmaq_f32(c.q[i], b.q[i], a.q[i])); }
inline Vec select(Mask mask, Vec a, Vec b) {
  EACH_QUARTER(Vec, vbslq_f32(mask.q[i], a.q[i], b.q[i]));
}
// Arm's own maximum and minimum treat NaNs and signed zeros in another way than the reference.
inline Vec larger(Vec a, Vec b) { return select(b < a, a, b); }
inline Vec smaller(Vec a, Vec b) { return select(a < b, a, b); }

inline Ints operator+(Ints a, Ints b) { EACH_QUARTER(Ints, vaddq_u32(a.q[i], b.q[i])); }
inline Ints operator*(Ints a, Ints b) { EACH_QUARTER(Ints, vmulq_u32(a.q[i], b.q[i])); }
inline Ints operator&(Ints a, Ints b) { EACH_QUARTER(Ints, vandq_u32(a.q[i], b.q[i])); }
inline Ints operator^(Ints a, Ints b) { EACH_QUARTER(Ints, veorq_u32(a.q[i], b.q[i])); }
inline Ints operator<<(Ints a, int count) { EACH_QUARTER(Ints, a.q[i] << count); }
inline Ints operator>>(Ints a, int count) { EACH_QUARTER(Ints, a.q[i] >> count); }
inline Ints larger(Ints a, Ints b) { EACH_QUARTER(Ints, vmaxq_u32(a.q[i], b.q[i])); }

inline Ints to_bits(Vec x) { EACH_QUARTER(Ints, vreinterpretq_u32_f32(x.q[i])); }
inline Vec from_bits(Ints x) { EACH_QUARTER(Vec, vreinterpretq_f32_u32(x.q[i])); }
inline Ints truncated(Vec x) { EACH_QUARTER(Ints, vreinterpretq_u32_s32(vcvtq_s32_f32(x.q[i]))); }
inline Vec to_floats(Ints x) { EACH_QUARTER(Vec, vcvtq_f32_s32(vreinterpretq_s32_u32(x.q[i]))); }

inline unsigned lane_bits(Mask mask) {
  const uint32x4_t places = {1, 2, 4, 8};
  uint32x4_t bits = vandq_u32(mask.q[0], places);
  for (int i = 1; i < 4; ++i) bits = vorrq_u32(bits, vandq_u32(mask.q[i], places << (4 * i)));
  return vaddvq_u32(bits);
}
inline Mask first_lanes(int count) {
  const int32x4_t lanes = {0, 1, 2, 3};
  EACH_QUARTER(Mask, vcltq_s32(lanes, vdupq_n_s32(count - 4 * i)));
}

inline uint16x4_t load_quarter(const void* p, int i) {
  return vreinterpret_u16_u8(vld1_u8(static_cast<const uint8_t*>(p) + 8 * i));
}
inline Vec load(const float* p) { EACH_QUARTER(Vec, vld1q_f32(p + 4 * i)); }
inline Ints load_ints(const void* p) {
  EACH_QUARTER(Ints, vreinterpretq_u32_u8(vld1q_u8(static_cast<const uint8_t*>(p) + 16 * i)));
}
inline Ints load_shorts(const void* p) { EACH_QUARTER(Ints, vmovl_u16(load_quarter(p, i))); }
inline Ints load_bytes(const void* p) {
  const int8x16_t bytes = vld1q_s8(static_cast<const int8_t*>(p));
  const int16x8_t shorts[] = {vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes)};
  EACH_QUARTER(Ints, vreinterpretq_u32_s32(i % 2 ? vmovl_high_s16(shorts[i / 2])
                                                 : vmovl_s16(vget_low_s16(shorts[i / 2]))));
}
inline Vec load_halves(const void* p) {
  EACH_QUARTER(Vec, vcvt_f32_f16(vreinterpret_f16_u16(load_quarter(p, i))));
}
inline void store(float* p, Vec x) {
  for (int i = 0; i < 4; ++i) vst1q_f32(p + 4 * i, x.q[i]);
}
inline void store_halves(uint16_t* p, Vec x) {
  for (int i = 0; i < 4; ++i) vst1_u16(p + 4 * i, vreinterpret_u16_f16(vcvt_f16_f32(x.q[i])));
}

// NEON has no masked loads or stores. These masks always hold the first lanes.
inline Vec load(const float* p, Mask mask) {
  float lanes[16] = {};
  __builtin_memcpy(lanes, p, sizeof(float) * __builtin_popcount(lane_bits(mask)));
  return load(lanes);
}
inline void store(float* p, Vec x, Mask mask) {
  float lanes[16];
  store(lanes, x);
  __builtin_memcpy(p, lanes, sizeof(float) * __builtin_popcount(lane_bits(mask)));
}

// Each byte, which is below 16, picks one of the table's.
inline Ints look_up(const uint8_t* table, Ints x) {
  EACH_QUARTER(Ints,
               vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table), vreinterpretq_u8_u32(x.q[i]))));
}

// Each 16 bits of `indices` pick an entry.
template <int num_entries>
inline Ints look_up_shorts(const uint16_t* entries, Ints indices) {
  const auto gather = [entries](uint32x4_t words) {
    const uint16x8_t x = vreinterpretq_u16_u32(words);
    return vreinterpretq_u32_u16(uint16x8_t{entries[x[0]], entries[x[1]], entries[x[2]],
                                            entries[x[3]], entries[x[4]], entries[x[5]],
                                            entries[x[6]], entries[x[7]]});
  };
  EACH_QUARTER(Ints, gather(indices.q[i]));
}

// Lane i takes the value of lane i ^ span.
template <int span>
inline Vec exchange(Vec x) {
  EACH_QUARTER(Vec, span == 1   ? vrev64q_f32(x.q[i])
                    : span == 2 ? vextq_f32(x.q[i], x.q[i], 2)
                                : x.q[i ^ (span / 4)]);
}

// Keeps a value in registers, and the compiler from reasoning about it.
inline void pin(Vec& x) {
  asm volatile("" : "+w"(x.q[0]), "+w"(x.q[1]), "+w"(x.q[2]), "+w"(x.q[3]));
}
inline void pin(Ints& x) {
  asm volatile("" : "+w"(x.q[0]), "+w"(x.q[1]), "+w"(x.q[2]), "+w"(x.q[3]));
}

template <int bits>
using Level = int8_t;
inline void store_levels(int8_t* p, Ints x) {
  const auto narrow = [&x](int i) {
    return vmovn_u16(vcombine_u16(vmovn_u32(x.q[i]), vmovn_u32(x.q[i + 1])));
  };
  vst1q_s8(p, vreinterpretq_s8_u8(vcombine_u8(narrow(0), narrow(2))));
}

// Both sides of sdot are signed, so an 8-bit weight loses its 128 as it loads, and needs no offset.
template <int bits>
struct WeightQuad {
  explicit WeightQuad(Ints x) : bytes(bits == 8 ? x ^ Ints(0x80808080u) : x) {}
  Ints bytes;
};

template <int bits>
inline int32_t run_offset(int32_t offset, Ints) {
  return offset;
}
template <int bits>
inline Ints start_dot(int32_t offset) {
  return bits == 8 ? 0u : static_cast<uint32_t>(offset);
}
template <int bits>
inline Ints end_dot(Ints sums, int32_t) {
  return sums;
}

template <int bits>
inline void add_dot(Ints& sums, const WeightQuad<bits>& weights, const int8_t* levels) {
  int32_t four;
  __builtin_memcpy(&four, levels, sizeof four);
  const int8x16_t repeated = vreinterpretq_s8_s32(vdupq_n_s32(four));
  _Pragma("GCC unroll 4") for (int i = 0; i < 4; ++i) {
    sums.q[i] = vreinterpretq_u32_s32(vdotq_s32(
        vreinterpretq_s32_u32(sums.q[i]), vreinterpretq_s8_u32(weights.bytes.q[i]), repeated));
  }
}

// Both sides of udot are unsigned, so attention's values gain 128, which `start_weighted` takes
// off.
struct ValueQuad {
  explicit ValueQuad(Ints x) : bytes(x ^ Ints(0x80808080u)) {}
  Ints bytes;
};
inline void store_weights(int8_t* p, Ints x) { store_levels(p, x); }
inline void add_weighted(Ints& sums, const ValueQuad& values, const int8_t* weights) {
  uint32_t four;
  __builtin_memcpy(&four, weights, sizeof four);
  const uint8x16_t repeated = vreinterpretq_u8_u32(vdupq_n_u32(four));
  _Pragma("GCC unroll 4") for (int i = 0; i < 4; ++i) {
    sums.q[i] = vdotq_u32(sums.q[i], vreinterpretq_u8_u32(values.bytes.q[i]), repeated);
  }
}
inline Ints start_weighted(const int8_t* weights) {
  uint32_t total = 0;
  for (int i = 0; i < 64; i += 16) total += vaddlvq_u8(vreinterpretq_u8_s8(vld1q_s8(weights + i)));
  return -128u * total;
}
inline Vec end_weighted(Ints sums) { return to_floats(sums); }

#undef EACH_QUARTER

}  // namespace
}  // namespace lockstep

#include "kernels/simd.h"

const lockstep::Kernels lockstep::kNeonKernels = lockstep::simd_kernels();
