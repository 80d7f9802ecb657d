// Reads and writes one column of a quantised panel, a unit at a time.
#pragma once

#include <array>
#include <cstring>

#include "base/floats.h"
#include "kernels/codebooks.h"

namespace lockstep {
namespace {

// The levels of a unit, four to a word.
using Quads = std::array<uint32_t, kQuadsPerUnit>;
using Levels = std::array<uint8_t, kUnitSize>;

// One column's part of a field that has a T for each.
template <class T>
inline T read_field(const std::byte* field, int column) {
  T value;
  std::memcpy(&value, field + column * sizeof(T), sizeof(T));
  return value;
}

template <class T>
inline void write_field(std::byte* field, int column, T value) {
  std::memcpy(field + column * sizeof(T), &value, sizeof(T));
}

// The inverse of `quad_of`.
template <int bits>
inline void write_unit(const Quads& quads, std::byte* unit, int column) {
  uint32_t lines[bits] = {};
  for (int quad = 0; quad < kQuadsPerUnit; ++quad) {
    if constexpr (bits == 8) {
      lines[quad] = quads[quad];
    } else {
      constexpr int kLow = low_bits_of(bits), kExtra = bits - kLow;
      const uint32_t low = quads[quad] & kEachByte * ((1u << kLow) - 1);
      lines[kExtra + quad * kLow / 8] |= low << quad * kLow % 8;
      lines[quad * kExtra / 8] |= (quads[quad] ^ low) >> kLow << quad * kExtra % 8;
    }
  }
  for (int i = 0; i < bits; ++i) write_field(unit + i * Layout::kLineBytes, column, lines[i]);
}

// The inverse of `read_codebook_unit`. `index(i)` is the unit's i-th, and bit k of `signs` is step
// k's.
template <Format format>
inline void write_codebook_unit(auto index, uint32_t signs, std::byte* unit, int column) {
  constexpr Layout layout = layout_of(format);
  uint32_t lines[layout.bits] = {}, high_bits = 0;
  for (int k = 0; k < kUnitSize; ++k) lines[0] |= (signs >> k & 1) << (k % 4 * 8 + k / 4);
  for (int i = 0; i < kUnitSize / layout.entry_size; ++i) {
    const uint32_t value = index(i);
    lines[1 + i / 4] |= (value & 0xff) << (i % 2 * 16 + i / 2 % 2 * 8);
    high_bits |= value >> 8 << (i % 2 * 4 + i / 2 * (layout.index_bits - 8));
  }
  for (int i = 0; i < layout.bits; ++i) write_field(unit + i * layout.kLineBytes, column, lines[i]);
  if (layout.index_bits > 8) write_field<uint8_t>(unit + layout.high_bits_at(), column, high_bits);
}

// The unit that holds step k, with `zero` still to be taken off.
template <Format format>
inline Levels read_unit(const std::byte* panel, int k, int column) {
  constexpr Layout layout = layout_of(format);
  const std::byte* unit = panel + layout.unit_at(k);
  const auto line = [&](int i) {
    return read_field<uint32_t>(unit + i * layout.kLineBytes, column);
  };
  Quads quads;
  if constexpr (layout.has_codebook()) {
    read_codebook_unit<format>(
        line, [&] { return read_field<uint8_t>(unit + layout.high_bits_at(), column); },
        [&](int quad, uint32_t levels) { quads[quad] = levels; });
  } else {
    for (int quad = 0; quad < kQuadsPerUnit; ++quad) quads[quad] = quad_of<layout.bits>(line, quad);
  }
  Levels levels = __builtin_bit_cast(Levels, quads);
  for (uint8_t& level : levels) {
    if constexpr (layout.has_table()) level = layout.table[level];
    if (format == Format::q6) level = static_cast<uint8_t>(kQ6Origin + kQ6Step * level);
  }
  return levels;
}

// The scale, or the minimum, of the run that holds step k. The product of its parts is exact.
template <Format format>
inline float read_scale(const std::byte* panel, int k, int column, bool of_minimum = false) {
  constexpr Layout layout = layout_of(format);
  const std::byte* header = panel + layout.header_at(k);
  const int run = k % layout.block / layout.run;
  const std::byte* factors = header + layout.factors_at(run, of_minimum);
  if (layout.has_exponents) return from_bits(uint32_t{read_field<uint8_t>(factors, column)} << 23);
  if (layout.has_small_floats)
    return from_bits((read_field<int8_t>(factors, column) + kSmallFloatOne) << 20);
  const uint16_t bits = read_field<uint16_t>(header + of_minimum * layout.kHalvesBytes, column);
  if (is_rotated(format)) return from_bfloat(bits);
  if (!layout.has_factors()) return from_half(bits);
  const int8_t byte = read_field<int8_t>(factors, column);
  if (layout.factor_bits == 8) return from_half(bits) * static_cast<float>(byte);
  const float nibble = static_cast<float>(byte >> run % 2 * 4 & 15);
  return from_half(bits) * (nibble * layout.factor_step + layout.factor_origin);
}

}  // namespace
}  // namespace lockstep
