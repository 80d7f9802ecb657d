// Turns rows of keys into the columns that the kernels multiply by.
#pragma once

#include <cstring>
#include <span>
#include <utility>

#include "kernels/formats.h"

namespace lockstep {

// Element d of rows[r] goes to columns[d * rows.size() + r]. Both sizes are multiples of 8.
template <class T>
void transpose(std::span<const std::byte* const> rows, int depth, std::byte* columns) {
  typedef T Line __attribute__((vector_size(16)));
  constexpr size_t kSide = sizeof(Line) / sizeof(T);
  const auto interleave = []<size_t... i>(Line a, Line b, size_t from, std::index_sequence<i...>) {
    return Line{(i % 2 ? b : a)[from + i / 2]...};
  };
  for (size_t r = 0; r < rows.size(); r += kSide) {
    for (int d = 0; d < depth; d += kSide) {
      Line lines[kSide], next[kSide];
      for (size_t i = 0; i < kSide; ++i) std::memcpy(&lines[i], rows[r + i] + d * sizeof(T), 16);
      // So many perfect shuffles transpose a square.
      for (size_t round = 1; round < kSide; round *= 2) {
        for (size_t i = 0; i < kSide; ++i) {
          next[i] = interleave(lines[i / 2], lines[(kSide + i) / 2], i % 2 * kSide / 2,
                               std::make_index_sequence<kSide>());
        }
        for (size_t i = 0; i < kSide; ++i) lines[i] = next[i];
      }
      for (size_t i = 0; i < kSide; ++i) {
        std::memcpy(columns + ((d + i) * rows.size() + r) * sizeof(T), &lines[i], 16);
      }
    }
  }
}

inline void transpose(Format format, std::span<const std::byte* const> rows, int depth,
                      std::byte* columns) {
  (format == Format::f16 ? transpose<uint16_t> : transpose<uint32_t>)(rows, depth, columns);
}

}  // namespace lockstep
