// The formats of weights, and where each part of one lies in memory.
//
// A panel holds 32 output columns for the whole depth of a product, and panels follow each other,
// so a thread reads its share of a matrix as one stream.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lockstep {

constexpr int kLanes = 16;                 // floats in a vector; partial sums in a reduction
constexpr int kPanelColumns = 2 * kLanes;  // outputs of a matmul task
constexpr int kGroupSize = 64;             // values that rotate together; rows are padded to it
constexpr int kBlockSize = 128;            // rotated values that share a scale
constexpr int kUnitSize = 32;              // steps of the depth whose levels are packed together
constexpr int kQuadsPerUnit = kUnitSize / 4;
constexpr uint32_t kEachByte = 0x01010101u;
constexpr uint32_t kSmallFloatOne = 0x3f8;  // the bits of 1.0 above the 20 lowest

enum class Format {
  f32,     // [depth][32]
  f16,     // likewise
  bf16,    // [depth / 2][32][2], so that a shift and a mask widen two steps
  bf16x2,  // as bf16, and the activations are rounded to bf16 too
  // Ours. Weights and activations are rotated, and every level stands for a byte.
  q8,
  q6,
  q4,
  // GGUF's, with their own levels and scales.
  q8_0,
  q4_0,
  q4_1,
  q5_0,
  q5_1,
  q4_k,
  q5_k,
  q6_k,
  mxfp4,
  iq4_nl,
  iq4_xs,
  q3_k,
  q2_k,
  iq3_s,
  iq3_xxs,
  iq2_s,
  iq2_xs,
  iq2_xxs,
  nvfp4,
  // No matrix has these. A panel with a codebook is expanded to the one with its length of run.
  expanded16,
  expanded32,
};
constexpr int kNumFormats = static_cast<int>(Format::expanded16);

// Internal linkage, for the reason given in base/floats.h.
namespace {

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }
constexpr int least(int a, int b) { return a < b ? a : b; }

constexpr bool holds_floats(Format format) { return format < Format::q8; }
constexpr size_t element_bytes(Format format) { return format == Format::f32 ? 4 : 2; }
constexpr bool is_rotated(Format format) { return Format::q8 <= format && format <= Format::q4; }
// What is done to each input before it is rotated; see Matrix::balance. q6 is for heads.
constexpr bool centres_inputs(Format format) { return format == Format::q6; }
constexpr bool scales_inputs(Format format) { return format == Format::q6 || format == Format::q4; }
// Its scales are too narrow to say how large a tensor is, so a factor on each output does.
constexpr bool scales_outputs(Format format) { return format == Format::nvfp4; }
constexpr bool is_gguf(Format format) { return format > Format::q4; }
constexpr bool holds_bfloats(Format format) {
  return format == Format::bf16 || format == Format::bf16x2;
}

template <Format value>
struct FormatTag {};

// Calls body(FormatTag<format>) for every format, in order.
template <int index = 0>
constexpr void for_each_format(auto body) {
  body(FormatTag<static_cast<Format>(index)>{});
  if constexpr (index + 1 < kNumFormats) for_each_format<index + 1>(body);
}

constexpr void with_format(Format wanted, auto body) {
  for_each_format([&]<Format format>(FormatTag<format> tag) {
    if (format == wanted) body(tag);
  });
}

// Where step k of a column lies among the elements of a panel of floats.
constexpr size_t panel_index(Format format, int k, int column) {
  const int run = holds_bfloats(format) ? 2 : 1;
  return (static_cast<size_t>(k / run) * kPanelColumns + column) * run + k % run;
}

// The bytes that q4's levels stand for: with the search for a scale, these round normally
// distributed values best, and rotated weights are nearly so.
alignas(16) constexpr uint8_t kQ4Bytes[16] = {1,   32,  54,  70,  85,  98,  110, 122,
                                              134, 146, 158, 171, 186, 202, 224, 255};
// q6's are evenly spaced.
constexpr int kQ6Step = 4, kQ6Origin = 2;
// MXFP4's and NVFP4's codes are floats of 4 bits. These are twice their values, plus the zero
// of 12.
alignas(16) constexpr uint8_t kMxfp4Bytes[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                 12, 11, 10, 9,  8,  6,  4,  0};

// IQ4_NL's and IQ4_XS's values, plus the zero of 128.
alignas(16) constexpr uint8_t kIq4Bytes[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                               129, 141, 153, 166, 181, 197, 217, 241};
// With a codebook, a level is a magnitude's number, plus 8 if the weight is negative.
alignas(16) constexpr uint8_t kIq3SBytes[16] = {129, 131, 133, 135, 137, 139, 141, 143,
                                                127, 125, 123, 121, 119, 117, 115, 113};
alignas(16) constexpr uint8_t kIq3XxsBytes[16] = {132, 140, 148, 156, 164, 172, 180, 190,
                                                  124, 116, 108, 100, 92,  84,  76,  66};
alignas(16) constexpr uint8_t kIq2Bytes[16] = {136, 153, 171, 0, 0, 0, 0, 0, 120, 103, 85};

// A quantised panel is a series of blocks, each a header and then units. The last may be short.
//
// A header has these fields, each for 32 columns:
//   the scale, as bf16 if rotated and else as f16
//   with a minimum, that as f16
//   if runs are shorter than blocks, a factor on the scale for each run; and then likewise on the
//   minimum. A factor is an int8, or else two share a byte, the first in its low half
// MXFP4's has only a byte for each run: the exponent field of its scale, which is a power of two.
// NVFP4's has an int8 for each run: its scale's bits above the 20 lowest, less those of 1.0.
// An expanded panel's has only each run's scale, as a float.
// A unit is `bits` lines of [32 columns][4 bytes]; see `quad_of`, and `read_codebook_unit` in
// codebooks.h.
struct Layout {
  int bits;
  int block;  // steps under one header
  int run;    // steps whose products are summed as integers
  int zero;   // a weight is scale * (level - zero) + minimum
  bool has_minimum = false;
  // Activations are scaled by powers of two, which spares the kernels a multiplication in ten. It
  // costs half a bit of their eight, so it is for weights whose own error is far larger.
  bool has_binary_scales = false;
  bool has_exponents = false, has_small_floats = false;
  // Levels may stand for the 16 bytes of a table, which have so many bits.
  const uint8_t* table = nullptr;
  int table_bits = 0;
  // A factor of 4 bits stands for factor * step + origin.
  int factor_bits = 8;
  float factor_step = 1, factor_origin = 0;
  // A codebook has 2^index_bits entries, each with the magnitudes of `entry_size` weights.
  int index_bits = 0, entry_size = 0;

  static constexpr size_t kLineBytes = 4 * kPanelColumns, kHalvesBytes = 2 * kPanelColumns;

  constexpr bool has_table() const { return table_bits > 0; }
  constexpr bool has_codebook() const { return index_bits > 0; }
  constexpr bool has_float_scales() const { return factor_bits == 32; }
  // Returns the width at which the kernels multiply what the levels stand for.
  constexpr int value_bits() const { return has_table() ? table_bits : bits < 4 ? 4 : bits; }
  constexpr bool has_factors() const { return run < block; }
  constexpr size_t factors_at(int run_index, bool of_minimum) const {
    const bool has_halves = !has_exponents && !has_small_floats && !has_float_scales();
    const int num_halves = has_halves ? 1 + has_minimum : 0;
    const int index = of_minimum ? block / run + run_index : run_index;
    return num_halves * kHalvesBytes + index * factor_bits / 8 * kPanelColumns;
  }
  constexpr size_t header_bytes() const {
    return factors_at(has_factors() ? block / run : 0, has_factors() && has_minimum);
  }
  // The bits of indices above their eighth follow a unit's lines, in a byte for each column.
  constexpr size_t high_bits_at() const { return bits * kLineBytes; }
  constexpr size_t unit_bytes() const {
    return high_bits_at() + (index_bits > 8 ? kPanelColumns : 0);
  }
  constexpr size_t header_at(int k) const {
    return k / block * (header_bytes() + block / kUnitSize * unit_bytes());
  }
  constexpr size_t unit_at(int k) const {
    return (k / block + 1) * header_bytes() + k / kUnitSize * unit_bytes();
  }
};

constexpr Layout with_table(Layout layout, const uint8_t* table, int table_bits = 8) {
  layout.table = table;
  layout.table_bits = table_bits;
  return layout;
}

constexpr Layout with_factor_bits(Layout layout, int factor_bits) {
  layout.factor_bits = factor_bits;
  return layout;
}

// A unit has a line of signs, and a byte for each index. A factor f stands for (f + 1/2) * step.
constexpr Layout with_codebook(int index_bits, int entry_size, int run, const uint8_t* table,
                               float factor_step) {
  Layout layout = with_factor_bits(with_table({1 + 8 / entry_size, 256, run, 128}, table), 4);
  layout.factor_step = factor_step;
  layout.factor_origin = factor_step / 2;
  layout.index_bits = index_bits;
  layout.entry_size = entry_size;
  return layout;
}

constexpr Layout layout_of(Format format) {
  switch (format) {
    case Format::q6: return {6, kBlockSize, kBlockSize, 128};
    case Format::q4: return with_table({4, kBlockSize, kBlockSize, 128}, kQ4Bytes);
    case Format::q8_0: return {8, 32, 32, 128};
    case Format::q4_0: return {4, 32, 32, 8, false, true};
    case Format::q4_1: return {4, 32, 32, 0, true, true};
    case Format::q5_0: return {5, 32, 32, 16};
    case Format::q5_1: return {5, 32, 32, 0, true};
    case Format::q4_k: return {4, 256, 32, 0, true, true};
    case Format::q5_k: return {5, 256, 32, 0, true, true};
    case Format::q6_k: return {6, 256, 16, 32, false, true};
    // Two runs, so that a header is a whole cache line.
    case Format::mxfp4: return with_table({4, 64, 32, 12, false, false, true}, kMxfp4Bytes, 5);
    case Format::nvfp4:
      return with_table({4, 64, 16, 12, false, false, false, true}, kMxfp4Bytes, 5);
    case Format::iq4_nl: return with_table({4, 32, 32, 128}, kIq4Bytes);
    case Format::iq4_xs: return with_table({4, 256, 32, 128}, kIq4Bytes);
    case Format::q3_k: return {3, 256, 16, 4, false, true};
    case Format::q2_k: return with_factor_bits({2, 256, 16, 0, true, true}, 4);
    case Format::iq3_s: return with_codebook(9, 4, 32, kIq3SBytes, 2);
    case Format::iq3_xxs: return with_codebook(8, 4, 32, kIq3XxsBytes, 0.5f);
    case Format::iq2_s: return with_codebook(10, 8, 16, kIq2Bytes, 0.25f);
    case Format::iq2_xs: return with_codebook(9, 8, 16, kIq2Bytes, 0.25f);
    case Format::iq2_xxs: return with_codebook(8, 8, 32, kIq2Bytes, 0.25f);
    case Format::expanded16: return with_factor_bits({8, 256, 16, 128}, 32);
    case Format::expanded32: return with_factor_bits({8, 256, 32, 128}, 32);
    default: return {8, kBlockSize, kBlockSize, 128};
  }
}

// `depth` is padded.
constexpr size_t panel_bytes_of(Format format, int depth) {
  if (holds_floats(format)) {
    return static_cast<size_t>(depth) * kPanelColumns * element_bytes(format);
  }
  return layout_of(format).unit_at(depth - 1) + layout_of(format).unit_bytes();
}

// Moves bit `from` of a word to bit `to`, and its neighbours with it.
inline auto move_bit(auto words, int from, int to) {
  return from < to ? words << (to - from) : words >> (from - to);
}

// A level of under 8 bits is stored in two parts. This is the width of the lower.
constexpr int low_bits_of(int bits) { return bits < 4 ? 2 : 4; }

// Four steps' levels, a byte each, from `line(i)`: one column's word of line i, or 16 columns'.
// Below 8 bits, the first lines hold the levels' upper parts, and the others their lower parts.
template <int bits>
inline auto quad_of(auto line, int quad) {
  using Words = decltype(line(0));
  if constexpr (bits == 8) {
    return line(quad);
  } else {
    constexpr int kLow = low_bits_of(bits), kExtra = bits - kLow;
    const Words lows = line(kExtra + quad * kLow / 8);
    const int place = quad * kLow % 8;
    const Words low = (place ? lows >> place : lows) & Words(kEachByte * ((1u << kLow) - 1));
    if constexpr (kExtra == 0) return low;
    const Words high = move_bit(line(quad * kExtra / 8), quad * kExtra % 8, kLow);
    return low ^ (high & Words(kEachByte * ((1u << bits) - (1u << kLow))));
  }
}

}  // namespace
}  // namespace lockstep
