#include "ops/gguf_blocks.h"

#include <algorithm>
#include <type_traits>

#include "kernels/levels.h"

namespace lockstep {
namespace {

constexpr size_t kMxfp4BlockBytes = 1 + kUnitSize / 2;

constexpr size_t stored_block_bytes(Format format) {
  switch (format) {
    case Format::q8_0: return 34;
    case Format::q4_0: return 18;
    case Format::q4_1: return 20;
    case Format::q5_0: return 22;
    case Format::q5_1: return 24;
    case Format::q4_k: return 144;
    case Format::q5_k: return 176;
    case Format::q6_k: return 210;
    case Format::iq4_nl: return 18;
    case Format::iq4_xs: return 136;
    case Format::q3_k: return 110;
    case Format::q2_k: return 84;
    case Format::iq3_s: return 110;
    case Format::iq3_xxs: return 98;
    case Format::iq2_s: return 82;
    case Format::iq2_xs: return 74;
    case Format::iq2_xxs: return 66;
    case Format::nvfp4: return 36;
    default: return kMxfp4BlockBytes;
  }
}

// Field `index` of those of `width` bits that are packed into bytes, the first in the lowest bits.
uint32_t packed_field(const std::byte* bytes, int width, int index) {
  return read_field<uint8_t>(bytes, index * width / 8) >> index * width % 8 & ((1u << width) - 1);
}

// So many bits of each of four bytes, from `shift` up.
uint32_t bits_of(const std::byte* bytes, int quad, int shift, int count) {
  return read_field<uint32_t>(bytes, quad) >> shift & kEachByte * ((1u << count) - 1);
}

// The fields of a stored block, as the formats order them:
//   Q8_0        scale, levels
//   Q4_*, Q5_*  scale, a minimum (_1 and _K), factors (_K), fifth bits (Q5), nibbles
//   Q6_K        nibbles, pairs of top bits, factors, scale
//   Q3_K        top bits, pairs of low bits, factors, scale
//   Q2_K        factors, levels, scale, minimum
//   IQ4_NL      as Q4_0
//   IQ4_XS      scale, the factors' top bits and their nibbles, and then each unit's as in Q4_0
template <Format format>
class StoredBlock {
 public:
  static constexpr Layout kLayout = layout_of(format);
  static constexpr size_t kBytes = stored_block_bytes(format);

  explicit StoredBlock(const std::byte* data) : data_(data) {}

  uint16_t scale() const { return read_field<uint16_t>(data_ + kScaleAt, 0); }
  // The K formats subtract theirs.
  uint16_t minimum() const {
    return read_field<uint16_t>(data_ + kScaleAt, 1) ^ kLayout.has_factors() << 15;
  }

  uint8_t factor(int run, bool of_minimum) const {
    if (format == Format::q6_k) return read_field<uint8_t>(data_ + 192, run);
    if (format == Format::q2_k) return packed_field(data_ + run, 4, of_minimum ? 1 : 0);
    if (format == Format::q3_k) {
      return (packed_field(data_ + 96 + run % 8, 4, run / 8) |
              packed_field(data_ + 104 + run % 4, 2, run / 4) << 4) -
             32;
    }
    if (format == Format::iq4_xs) {
      return (packed_field(data_ + 4, 4, run) | packed_field(data_ + 2, 2, run) << 4) - 32;
    }
    // In Q4_K and Q5_K, the last four of six bits each are scattered over the spare bits.
    const uint8_t own = read_field<uint8_t>(data_ + 4, 4 * of_minimum + run % 4);
    const uint8_t spare = read_field<uint8_t>(data_ + 4, 8 + run % 4);
    return run < 4 ? own & 63 : (spare >> 4 * of_minimum & 15) | own >> 6 << 4;
  }

  void write(int unit, std::byte* target, int column) const {
    Quads quads;
    for (int i = 0; i < kQuadsPerUnit; ++i) quads[i] = quad(unit, i);
    write_unit<kLayout.bits>(quads, target, column);
  }

 private:
  static constexpr size_t kScaleAt = format == Format::q6_k   ? 208
                                     : format == Format::q3_k ? 108
                                     : format == Format::q2_k ? 80
                                                              : 0;

  const std::byte* nibbles() const { return data_ + kBytes - kLayout.block / 2; }

  uint32_t quad(int unit, int index) const {
    if constexpr (format == Format::q8_0) {
      return read_field<uint32_t>(data_ + 2, index) ^ 128 * kEachByte;
    } else if constexpr (format == Format::q6_k) {
      const int half = unit / 4, part = unit % 4;
      return bits_of(data_ + 64 * half + 32 * (part % 2), index, 4 * (part / 2), 4) |
             bits_of(data_ + 128 + 32 * half, index, 2 * part, 2) << 4;
    } else if constexpr (format == Format::q3_k) {
      return bits_of(data_ + 32 + 32 * (unit / 4), index, 2 * (unit % 4), 2) |
             bits_of(data_, index, unit, 1) << 2;
    } else if constexpr (format == Format::q2_k) {
      return bits_of(data_ + 16 + 32 * (unit / 4), index, 2 * (unit % 4), 2);
    } else if constexpr (format == Format::q4_k || format == Format::q5_k) {
      const uint32_t low = bits_of(nibbles() + 32 * (unit / 2), index, 4 * (unit % 2), 4);
      return kLayout.bits == 4 ? low : low | bits_of(nibbles() - 32, index, unit, 1) << 4;
    } else {
      const uint32_t low = bits_of(nibbles() + 16 * unit, index % 4, 4 * (index / 4), 4);
      if constexpr (kLayout.bits == 4) return low;
      // The product moves bit i of the four to bit 8 * i.
      const uint32_t fifths = read_field<uint32_t>(nibbles() - 4, 0) >> 4 * index & 15;
      return low | (fifths * 0x00204081u & kEachByte) << 4;
    }
  }

  const std::byte* data_;
};

// The same for the formats with a codebook. After the scale, their fields are:
//   IQ3_S    the indices' low bytes, their top bits, signs, factors
//   IQ2_S    the indices' low bytes, signs, the indices' top bits, factors
//   IQ3_XXS  indices, and then a word for each unit with 4 times 7 signs and the factor
//   IQ2_XXS  for each unit, its indices and such a word
//   IQ2_XS   16 bits for each index and its 7 signs, and then factors
template <Format format>
class StoredIndices {
 public:
  explicit StoredIndices(const std::byte* data) : data_(data + 2) {}

  uint16_t scale() const { return read_field<uint16_t>(data_ - 2, 0); }

  uint8_t factor(int run, bool) const {
    if (format == Format::iq3_xxs || format == Format::iq2_xxs) return word(run) >> 28;
    return packed_field(data_ + (format == Format::iq3_s   ? 104
                                 : format == Format::iq2_s ? 72
                                                           : 64),
                        4, run);
  }

  void write(int unit, std::byte* target, int column) const {
    write_codebook_unit<format>([&](int i) { return index(unit, i); }, signs(unit), target, column);
  }

 private:
  static constexpr Layout kLayout = layout_of(format);

  uint32_t word(int unit) const {
    return read_field<uint32_t>(data_, format == Format::iq3_xxs ? 16 + unit : 2 * unit + 1);
  }

  uint32_t index(int unit, int i) const {
    if (format == Format::iq3_xxs || format == Format::iq2_xxs)
      return read_field<uint8_t>(data_, 8 * unit + i);
    const int number = unit * kUnitSize / kLayout.entry_size + i;
    if (format == Format::iq2_xs) return read_field<uint16_t>(data_, number) & 511;
    return read_field<uint8_t>(data_, number) |
           packed_field(data_ + 64, kLayout.index_bits - 8, number) << 8;
  }

  // Where 7 signs are stored, the eighth makes the number of negative weights even.
  uint32_t signs(int unit) const {
    if (format == Format::iq3_s) return read_field<uint32_t>(data_ + 72, unit);
    if (format == Format::iq2_s) return read_field<uint32_t>(data_ + 32, unit);
    uint32_t all = 0;
    for (int i = 0; i < 4; ++i) {
      const uint32_t seven = format == Format::iq2_xs
                                 ? read_field<uint16_t>(data_, 4 * unit + i) >> 9
                                 : word(unit) >> 7 * i & 127;
      all |= (seven | __builtin_parity(seven) << 7) << 8 * i;
    }
    return all;
  }

  const std::byte* data_;
};

template <Format format>
void repack(const std::byte* row, int depth, std::byte* panel, int column) {
  constexpr Layout layout = layout_of(format);
  using Block =
      std::conditional_t<layout.has_codebook(), StoredIndices<format>, StoredBlock<format>>;
  for (int k = 0; k < depth; k += layout.block, row += stored_block_bytes(format)) {
    const Block block(row);
    std::byte* header = panel + layout.header_at(k);
    const auto write_factors = [&](bool of_minimum) {
      for (int run = 0; run < layout.block / layout.run; run += 8 / layout.factor_bits) {
        uint8_t byte = block.factor(run, of_minimum);
        if (layout.factor_bits == 4) byte |= block.factor(run + 1, of_minimum) << 4;
        write_field(header + layout.factors_at(run, of_minimum), column, byte);
      }
    };
    write_field(header, column, block.scale());
    if (layout.has_factors()) write_factors(false);
    if constexpr (layout.has_minimum) {
      write_field(header + layout.kHalvesBytes, column, block.minimum());
      if (layout.has_factors()) write_factors(true);
    }
    for (int unit = 0; unit < layout.block / kUnitSize; ++unit) {
      block.write(unit, panel + layout.unit_at(k + unit * kUnitSize), column);
    }
  }
}

// The table's values are doubled, so the scale is halved. The two least, below 2^-125, become zero.
void write_mxfp4_unit(const Quads& quads, std::byte stored_exponent, int k, std::byte* panel,
                      int column) {
  constexpr Layout layout = layout_of(Format::mxfp4);
  const uint8_t exponent = static_cast<uint8_t>(stored_exponent);
  write_field<uint8_t>(
      panel + layout.header_at(k) + layout.factors_at(k % layout.block / layout.run, false), column,
      exponent - (exponent > 0));
  write_unit<layout.bits>(quads, panel + layout.unit_at(k), column);
}

// A block is an exponent and then nibbles, in the order of Q4_0's.
template <>
void repack<Format::mxfp4>(const std::byte* row, int depth, std::byte* panel, int column) {
  for (int k = 0; k < depth; k += kUnitSize, row += kMxfp4BlockBytes) {
    Quads quads;
    for (int i = 0; i < kQuadsPerUnit; ++i) quads[i] = bits_of(row + 1, i % 4, 4 * (i / 4), 4);
    write_mxfp4_unit(quads, row[0], k, panel, column);
  }
}

// Its two scales are FP8, halved here as MXFP4's are. The panel has no zero for one, so the levels
// are cleared in its place.
void write_nvfp4_unit(Quads quads, const std::byte* scales, int k, std::byte* panel, int column) {
  constexpr Layout layout = layout_of(Format::nvfp4);
  for (int run = 0; run < 2; ++run) {
    const uint32_t stored = read_field<uint8_t>(scales, run) & 127;
    const uint32_t bits = stored < 8 ? to_bits(static_cast<float>(stored) * 0x1p-10f) >> 20
                                     : stored + kSmallFloatOne - 8 * 8;
    if (stored == 0) std::fill_n(&quads[4 * run], 4, 0);
    const size_t place = layout.factors_at(k % layout.block / layout.run + run, false);
    write_field<uint8_t>(panel + layout.header_at(k) + place, column, bits - kSmallFloatOne);
  }
  write_unit<layout.bits>(quads, panel + layout.unit_at(k), column);
}

// A block is four scales, and then each run's nibbles in the order of Q4_0's.
template <>
void repack<Format::nvfp4>(const std::byte* row, int depth, std::byte* panel, int column) {
  for (int k = 0; k < depth; k += kUnitSize) {
    const std::byte* block = row + k / 64 * stored_block_bytes(Format::nvfp4);
    const int unit = k / kUnitSize % 2;
    Quads quads;
    for (int i = 0; i < kQuadsPerUnit; ++i) {
      quads[i] = bits_of(block + 4 + 16 * unit + i / 4 * 8, i % 2, i / 2 % 2 * 4, 4);
    }
    write_nvfp4_unit(quads, block + 2 * unit, k, panel, column);
  }
}

template <Format format>
void repack_apart(const std::byte* levels, const std::byte* scales, int depth, std::byte* panel,
                  int column) {
  constexpr Layout layout = layout_of(format);
  for (int k = 0; k < depth; k += kUnitSize, scales += scale_bytes_apart(format)) {
    Quads quads;
    for (int i = 0; i < kQuadsPerUnit; ++i) {
      if constexpr (layout.bits == 8) {
        quads[i] = read_field<uint32_t>(levels, k / 4 + i);
      } else {
        const uint32_t four = read_field<uint16_t>(levels, k / 4 + i);
        const uint32_t pairs = (four | four << 8) & 0x00ff00ffu;
        quads[i] = (pairs | pairs << 4) & 15 * kEachByte;
      }
    }
    if constexpr (format == Format::mxfp4) {
      write_mxfp4_unit(quads, *scales, k, panel, column);
    } else if constexpr (format == Format::nvfp4) {
      write_nvfp4_unit(quads, scales, k, panel, column);
    } else {
      for (int i = 0; i < 1 + layout.has_minimum; ++i) {
        write_field(panel + layout.header_at(k) + i * layout.kHalvesBytes, column,
                    read_field<uint16_t>(scales, i));
      }
      write_unit<layout.bits>(quads, panel + layout.unit_at(k), column);
    }
  }
}

}  // namespace

int gguf_block_size(Format format) {
  return format == Format::mxfp4 ? kUnitSize : layout_of(format).block;
}

size_t gguf_row_bytes(Format format, int depth) {
  return depth / gguf_block_size(format) * stored_block_bytes(format);
}

void repack_gguf_row(Format format, const std::byte* row, int depth, std::byte* panel, int column) {
  with_format(format, [&]<Format known>(FormatTag<known>) {
    if constexpr (is_gguf(known)) repack<known>(row, depth, panel, column);
  });
}

void repack_row_apart(Format format, const std::byte* levels, const std::byte* scales, int depth,
                      std::byte* panel, int column) {
  with_format(format, [&]<Format known>(FormatTag<known>) {
    if constexpr (scale_bytes_apart(known) > 0)
      repack_apart<known>(levels, scales, depth, panel, column);
  });
}

}  // namespace lockstep
