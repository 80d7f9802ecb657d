#include "ops/gguf_blocks.h"

#include "kernels/levels.h"

namespace lockstep {
namespace {

constexpr uint32_t kEachByte = 0x01010101u;
constexpr size_t kMxfp4BlockBytes = 1 + kUnitSize / 2;

constexpr size_t stored_block_bytes(const Layout& layout) {
  const size_t factor_bytes = !layout.has_factors() ? 0 : layout.has_minimum ? 12 : 16;
  return 2 * (1 + layout.has_minimum) + factor_bytes + layout.block * layout.bits / 8;
}

// So many bits of each of four bytes, from `shift` up.
uint32_t bits_of(const std::byte* bytes, int quad, int shift, int count) {
  return read_field<uint32_t>(bytes, quad) >> shift & kEachByte * ((1u << count) - 1);
}

// The fields of a stored block, as the formats order them:
//   Q8_0        scale, levels
//   Q4_*, Q5_*  scale, a minimum (_1 and _K), factors (_K), fifth bits (Q5), nibbles
//   Q6_K        nibbles, pairs of top bits, factors, scale
template <Format format>
class StoredBlock {
 public:
  static constexpr Layout kLayout = layout_of(format);
  static constexpr size_t kBytes = stored_block_bytes(kLayout);

  explicit StoredBlock(const std::byte* data) : data_(data) {}

  uint16_t scale() const { return read_field<uint16_t>(data_, format == Format::q6_k ? 104 : 0); }
  // The K formats subtract theirs.
  uint16_t minimum() const { return read_field<uint16_t>(data_, 1) ^ kLayout.has_factors() << 15; }

  // In Q4_K and Q5_K, the last four of six bits each are scattered over the spare bits.
  uint8_t factor(int run, bool of_minimum) const {
    if (format == Format::q6_k) return read_field<uint8_t>(data_ + 192, run);
    const uint8_t own = read_field<uint8_t>(data_ + 4, 4 * of_minimum + run % 4);
    const uint8_t spare = read_field<uint8_t>(data_ + 4, 8 + run % 4);
    return run < 4 ? own & 63 : (spare >> 4 * of_minimum & 15) | own >> 6 << 4;
  }

  uint32_t quad(int unit, int index) const {
    const std::byte* nibbles = data_ + kBytes - kLayout.block / 2;
    if constexpr (format == Format::q8_0) {
      return read_field<uint32_t>(data_ + 2, index) ^ 128 * kEachByte;
    } else if constexpr (format == Format::q6_k) {
      const int half = unit / 4, part = unit % 4;
      return bits_of(data_ + 64 * half + 32 * (part % 2), index, 4 * (part / 2), 4) |
             bits_of(data_ + 128 + 32 * half, index, 2 * part, 2) << 4;
    } else if constexpr (kLayout.has_factors()) {
      const uint32_t low = bits_of(nibbles + 32 * (unit / 2), index, 4 * (unit % 2), 4);
      return kLayout.bits == 4 ? low : low | bits_of(nibbles - 32, index, unit, 1) << 4;
    } else {
      const uint32_t low = bits_of(nibbles, index % 4, 4 * (index / 4), 4);
      if constexpr (kLayout.bits == 4) return low;
      // The product moves bit i of the four to bit 8 * i.
      const uint32_t fifths = read_field<uint32_t>(nibbles - 4, 0) >> 4 * index & 15;
      return low | (fifths * 0x00204081u & kEachByte) << 4;
    }
  }

 private:
  const std::byte* data_;
};

template <Format format>
void repack(const std::byte* row, int depth, std::byte* panel, int column) {
  constexpr Layout layout = layout_of(format);
  for (int k = 0; k < depth; k += layout.block, row += StoredBlock<format>::kBytes) {
    const StoredBlock<format> block(row);
    std::byte* header = panel + layout.header_at(k);
    write_field(header, column, block.scale());
    if (layout.has_minimum) write_field(header + layout.kHalvesBytes, column, block.minimum());
    for (int run = 0; layout.has_factors() && run < layout.block / layout.run; ++run) {
      for (int of_minimum = 0; of_minimum <= layout.has_minimum; ++of_minimum) {
        write_field(header + layout.factors_at(run, of_minimum), column,
                    block.factor(run, of_minimum));
      }
    }
    for (int unit = 0; unit < layout.block / kUnitSize; ++unit) {
      Quads quads;
      for (int i = 0; i < kQuadsPerUnit; ++i) quads[i] = block.quad(unit, i);
      write_unit<layout.bits>(quads, panel + layout.unit_at(k + unit * kUnitSize), column);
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

}  // namespace

int gguf_block_size(Format format) {
  return format == Format::mxfp4 ? kUnitSize : layout_of(format).block;
}

size_t gguf_row_bytes(Format format, int depth) {
  if (format == Format::mxfp4) return depth / kUnitSize * kMxfp4BlockBytes;
  return depth / layout_of(format).block * stored_block_bytes(layout_of(format));
}

void repack_gguf_row(Format format, const std::byte* row, int depth, std::byte* panel, int column) {
  with_format(format, [&]<Format known>(FormatTag<known>) {
    if constexpr (is_gguf(known)) repack<known>(row, depth, panel, column);
  });
}

void repack_mxfp4_row(const std::byte* codes, const std::byte* exponents, int depth,
                      std::byte* panel, int column) {
  for (int k = 0; k < depth; k += kUnitSize, codes += kUnitSize / 2) {
    Quads quads;
    for (int i = 0; i < kQuadsPerUnit; ++i) {
      const uint32_t four = read_field<uint16_t>(codes, i),
                     pairs = (four | four << 8) & 0x00ff00ffu;
      quads[i] = (pairs | pairs << 4) & 15 * kEachByte;
    }
    write_mxfp4_unit(quads, exponents[k / kUnitSize], k, panel, column);
  }
}

}  // namespace lockstep
