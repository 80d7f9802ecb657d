// What the vector kernels build on top of an instruction set's Vec, Ints and Mask.
#pragma once

#include "kernels/elementary.h"

#define UNROLLED _Pragma("GCC unroll 32")

namespace lockstep {
namespace {

inline Vec magnitude(Vec x) { return from_bits(to_bits(x) & Ints(0x7fffffffu)); }
inline Vec power_of_two(Vec shifted) { return from_bits((to_bits(shifted) + Ints(127u)) << 23); }

inline Ints lane_numbers() {
  static constexpr uint32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_ints(kNumbers);
}

// Folds the lanes in halves, as the reference's RowSum does.
template <class Combine>
inline float fold(Vec x, Combine combine) {
  x = combine(x, exchange<8>(x));
  x = combine(x, exchange<4>(x));
  x = combine(x, exchange<2>(x));
  x = combine(x, exchange<1>(x));
  float lanes[kLanes];
  store(lanes, x);
  return lanes[0];
}
template <class Combine>
inline uint32_t fold(Ints x, Combine combine) {
  return to_bits(
      fold(from_bits(x), [&](Vec a, Vec b) { return from_bits(combine(to_bits(a), to_bits(b))); }));
}
inline auto sum_lanes(auto x) {
  return fold(x, [](auto a, auto b) { return a + b; });
}
inline auto largest_lane(auto x) {
  return fold(x, [](auto a, auto b) { return larger(a, b); });
}

// Stands in for a Mask where all 16 lanes are in use, and costs nothing.
struct AllLanes {};
inline Vec load(const float* p, AllLanes) { return load(p); }
inline void store(float* p, Vec x, AllLanes) { store(p, x); }
inline Vec select(AllLanes, Vec a, Vec) { return a; }

// Calls body(index, lanes) for each 16 of `count` elements.
template <class Body>
inline void for_each_vec(int count, Body body) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, AllLanes{});
  if (i < count) body(i, first_lanes(count - i));
}

template <Format format, int bits = layout_of(format).value_bits()>
using UnitOf = RowUnit<Level<bits>, decltype(run_offset<bits>(0, Ints())),
                       layout_of(format).has_minimum ? kUnitSize / layout_of(format).run : 1>;

template <int n>
struct Constant {
  static constexpr int value = n;
};

// Calls body(Constant<n>), for 1 <= n <= limit.
template <int limit, class Body>
inline void with_constant(int n, Body body) {
  if (n == limit) return body(Constant<limit>{});
  if constexpr (limit > 1) with_constant<limit - 1>(n, body);
}

template <Format format>
constexpr size_t kVecBytes = kLanes * (format == Format::f32 ? 4 : 2);

// The index-th 16 elements of f32 or f16 data.
template <Format format>
inline Vec load_vec(const std::byte* data, size_t index) {
  const std::byte* p = data + index * kVecBytes<format>;
  return format == Format::f32 ? load(reinterpret_cast<const float*>(p)) : load_halves(p);
}

inline void fetch_to_l1(const std::byte* p) { __builtin_prefetch(p, 0, 3); }
inline void fetch_to_l2(const std::byte* p) { __builtin_prefetch(p, 0, 2); }

}  // namespace
}  // namespace lockstep
