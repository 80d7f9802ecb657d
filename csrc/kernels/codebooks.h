// Reads the formats whose units hold indices into a codebook, in place of levels.
//
// Line 0 of a unit has the signs: bit q of byte i is that of step 4 * q + i. The other lines have
// the indices' low bytes, in the order 0, 2, 1, 3, so that a mask leaves two neighbours in 16 bits
// each. In the byte of high bits, the even indices share the low half and the odd ones the high.
#pragma once

#include "kernels/codebook_entries.h"
#include "kernels/formats.h"

namespace lockstep {
namespace {

template <int num_entries>
struct Codebook {
  // An entry's digits go to nibbles 0, 2, 1 and 3, from which `spread` brings them into order.
  explicit constexpr Codebook(const char (&digits)[4 * num_entries + 1]) {
    constexpr int kPlaces[] = {0, 8, 4, 12};
    for (int i = 0; i < 4 * num_entries; ++i) {
      const int digit = digits[i] <= '9' ? digits[i] - '0' : digits[i] - 'a' + 10;
      entries[i / 4] |= digit << kPlaces[i % 4];
    }
  }

  alignas(64) uint16_t entries[num_entries + 1] = {};  // a gather reads 32 bits at the last
};

template <Format format>
constexpr Codebook<1 << layout_of(format).index_bits> kCodebook([]() -> auto& {
  if constexpr (format == Format::iq3_s) return kIq3SDigits;
  if constexpr (format == Format::iq3_xxs) return kIq3XxsDigits;
  if constexpr (format == Format::iq2_s) return kIq2SDigits;
  if constexpr (format == Format::iq2_xs) return kIq2XsDigits;
  if constexpr (format == Format::iq2_xxs) return kIq2XxsDigits;
}());

// Each 16 bits of `indices` pick an entry. Every instruction set has this for its vectors.
template <int num_entries>
inline uint32_t look_up_shorts(const uint16_t* entries, uint32_t indices) {
  return entries[indices & 0xffff] | uint32_t{entries[indices >> 16]} << 16;
}

// Moves nibbles 0, 2, 1 and 3 of 16 bits to the low halves of four bytes. The high halves are junk.
inline auto spread(auto words) { return words ^ (words << 12); }

// Calls take(quad, levels) with each four levels of a unit, which pick among `Layout::table`'s
// bytes. `line` is as for `quad_of`, and `high_bits()` gives one column's byte of those, or 16
// columns'.
template <Format format>
inline void read_codebook_unit(auto line, auto high_bits, auto take) {
  using Words = decltype(line(0));
  constexpr Layout layout = layout_of(format);
  constexpr int kQuadsPerEntry = layout.entry_size / 4, kHighBits = layout.index_bits - 8;
  constexpr int kQuadsPerPair = 2 * kQuadsPerEntry;
  const Words signs = line(0);
  Words highs = 0u;
  if constexpr (kHighBits > 0) highs = spread(high_bits() & Words(0xffu));
#pragma GCC unroll 4
  for (int pair = 0; pair < kQuadsPerUnit / kQuadsPerPair; ++pair) {
    const Words low = line(1 + pair / 2) >> (pair % 2 * 8) & Words(0x00ff00ffu);
    const Words high =
        move_bit(highs, pair * kHighBits, 8) & Words(0x01000100u * ((1u << kHighBits) - 1));
    const Words both =
        look_up_shorts<1 << layout.index_bits>(kCodebook<format>.entries, low ^ high);
    const Words digits[] = {spread(both & Words(0xffffu)), spread(both >> 16)};
#pragma GCC unroll 4
    for (int i = 0; i < kQuadsPerPair; ++i) {
      const int quad = pair * kQuadsPerPair + i;
      const Words magnitudes = digits[i / kQuadsPerEntry] >> (i % kQuadsPerEntry * 2) &
                               Words(kEachByte * (kQuadsPerEntry == 1 ? 7 : 3));
      take(quad, magnitudes ^ (move_bit(signs, quad, 3) & Words(8 * kEachByte)));
    }
  }
}

}  // namespace
}  // namespace lockstep
