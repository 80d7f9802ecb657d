#include "ops/quantize.h"

#include <algorithm>
#include <utility>

#include "kernels/elementary.h"
#include "kernels/levels.h"

namespace lockstep {
namespace {

// The scales that are tried, in steps of bf16 from the one that just holds the largest weight. The
// error varies enough between neighbours that this lowers it at no cost in size or speed.
struct Search {
  int first, end, stride;
};
constexpr Search search_for(Format format) {
  return format == Format::q8   ? Search{0, 8, 1}
         : format == Format::q6 ? Search{-12, 4, 1}
                                : Search{-40, 28, 4};
}

// As bf16 bits. A block with an infinity or a NaN gets a NaN, so that the fault shows.
uint16_t choose_scale(const Product& product, Search search, const float* block, int count) {
  int32_t largest_bits = 0;
  for (int i = 0; i < count; ++i) {
    largest_bits = std::max(largest_bits, static_cast<int32_t>(to_bits(magnitude(block[i]))));
  }
  const float largest = from_bits(static_cast<uint32_t>(largest_bits));
  if (!(largest < kInfinity)) return 0x7fc0;
  const uint16_t obvious =
      static_cast<uint16_t>(to_bits(larger(largest / 127.0f, 0x1p-100f)) >> 16);
  uint16_t best = obvious;
  float least_error = kInfinity;
  for (int distance = search.first; distance < search.end; distance += search.stride) {
    const uint16_t scale = static_cast<uint16_t>(obvious + distance);
    const float error = product.rounding_error(block, count, from_bfloat(scale));
    if (error < least_error) {
      least_error = error;
      best = scale;
    }
  }
  return best;
}

// The level that stands for a value of `nearest_weight`.
template <Format format>
uint8_t level_of(float weight) {
  int level = static_cast<int>(weight) + 128;
  if constexpr (format == Format::q6) level /= kQ6Step;
  if constexpr (format == Format::q4) {
    const int byte = std::exchange(level, 0);
    for (const int lower : kQ4Bytes) level += lower < byte;
  }
  return static_cast<uint8_t>(level);
}

template <Format format>
void quantize(const Kernels& kernels, const float* row, int depth, std::byte* panel, int column) {
  constexpr Layout layout = layout_of(format);
  for (int begin = 0; begin < depth; begin += kBlockSize) {
    const int count = least(kBlockSize, depth - begin);
    const uint16_t scale =
        choose_scale(kernels.products[index_of(format)], search_for(format), row + begin, count);
    write_field(panel + layout.header_at(begin), column, scale);
    const float inverse_scale = 1.0f / from_bfloat(scale);
    for (int k = begin; k < begin + count; k += kUnitSize) {
      Levels levels;
      for (int i = 0; i < kUnitSize; ++i) {
        levels[i] = level_of<format>(nearest_weight<format>(row[k + i], inverse_scale));
      }
      write_unit<layout.bits>(__builtin_bit_cast(Quads, levels), panel + layout.unit_at(k), column);
    }
  }
}

}  // namespace

void quantize_row(const Kernels& kernels, Format format, float* row, int depth, std::byte* panel,
                  int column) {
  kernels.hadamard(row, depth);
  with_format(format, [&]<Format known>(FormatTag<known>) {
    if constexpr (is_rotated(known)) quantize<known>(kernels, row, depth, panel, column);
  });
}

}  // namespace lockstep
