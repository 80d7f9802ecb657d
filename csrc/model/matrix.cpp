#include "model/matrix.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/elementary.h"

namespace lockstep {
namespace {

// The rounding error of a block varies by about 8% from one scale to the next, so trying a few
// neighbours of the obvious scale lowers it at no cost in size or speed.
constexpr int kNumScalesTried = 8;

size_t element_bytes(Format format) { return format == Format::f32 ? 4 : 2; }

size_t bytes_per_panel(Format format, int depth) {
  const int padded = round_up(depth, kGroupSize);
  const size_t num_elements = static_cast<size_t>(padded) * kPanelColumns;
  return format == Format::q8 ? ceil_div(padded, kBlockSize) * kQ8ScaleBytes + num_elements
                              : num_elements * element_bytes(format);
}

// A checkpoint need not align its tensors.
template <class T>
T read_unaligned(const std::byte* data, int64_t index) {
  T value;
  std::memcpy(&value, data + index * sizeof(T), sizeof(T));
  return value;
}

template <class Index>
void widen(Format format, const std::byte* data, int count, Index index, float* output) {
  if (format == Format::f32) {
    for (int k = 0; k < count; ++k) output[k] = read_unaligned<float>(data, index(k));
  } else if (format == Format::f16) {
    for (int k = 0; k < count; ++k) output[k] = from_half(read_unaligned<uint16_t>(data, index(k)));
  } else {
    for (int k = 0; k < count; ++k)
      output[k] = from_bfloat(read_unaligned<uint16_t>(data, index(k)));
  }
}

// Copies a row into one column of a panel, a T at a time.
template <class T>
void scatter(const std::byte* row, size_t num_bytes, std::byte* panel, int lane) {
  std::byte* column = panel + lane * sizeof(T);
  const size_t whole = num_bytes / sizeof(T) * sizeof(T);
  for (size_t i = 0; i < whole; i += sizeof(T))
    std::memcpy(column + i * kPanelColumns, row + i, sizeof(T));
  std::memcpy(column + whole * kPanelColumns, row + whole, num_bytes - whole);
}

// Copies bf16 weights as a bf16x2 product takes them. `output` may be `row`.
void write_operands(const std::byte* row, int count, std::byte* output) {
  for (int k = 0; k < count; ++k) {
    const float weight = bfloat_operand(from_bfloat(read_unaligned<uint16_t>(row, k)));
    const uint16_t bits = static_cast<uint16_t>(to_bits(weight) >> 16);
    std::memcpy(output + k * sizeof bits, &bits, sizeof bits);
  }
}

// As bf16 bits. A block with an infinity or a NaN gets a NaN, so that the fault shows.
uint16_t choose_scale(const Kernels& kernels, const float* block, int count) {
  int32_t largest_bits = 0;
  for (int i = 0; i < count; ++i) {
    largest_bits = std::max(largest_bits, static_cast<int32_t>(to_bits(magnitude(block[i]))));
  }
  const float largest = from_bits(static_cast<uint32_t>(largest_bits));
  if (!(largest < kInfinity)) return 0x7fc0;
  const uint16_t first = static_cast<uint16_t>(to_bits(larger(largest / 127.0f, 0x1p-100f)) >> 16);
  uint16_t best = first;
  float least_error = kInfinity;
  for (uint16_t scale = first; scale < first + kNumScalesTried; ++scale) {
    const float error = kernels.rounding_error(block, count, from_bfloat(scale));
    if (error < least_error) {
      least_error = error;
      best = scale;
    }
  }
  return best;
}

}  // namespace

size_t Matrix::packed_bytes(Format format, int num_columns, int depth) {
  require(num_columns > 0 && depth > 0, "a matrix cannot be empty");
  return bytes_per_panel(format, depth) * ceil_div(num_columns, kPanelColumns);
}

Matrix::Matrix(Format format, int num_columns, int depth, std::span<std::byte> storage)
    : format_(format),
      num_columns_(num_columns),
      depth_(depth),
      panel_bytes_(bytes_per_panel(format, depth)),
      data_(storage.data()) {
  require(storage.size() == packed_bytes(format, num_columns, depth), "wrong size of storage");
  require(reinterpret_cast<uintptr_t>(data_) % 64 == 0, "storage must start on a cache line");
}

void Matrix::copy_column(const std::byte* row, int column) {
  const size_t num_bytes = depth_ * element_bytes(format_);
  if (format_ == Format::f16) {
    scatter<uint16_t>(row, num_bytes, panel(column / kPanelColumns), column % kPanelColumns);
  } else {
    scatter<uint32_t>(row, num_bytes, panel(column / kPanelColumns), column % kPanelColumns);
  }
}

void Matrix::quantize_column(const Kernels& kernels, float* row, int column) {
  const int depth = padded_depth(), lane = column % kPanelColumns;
  std::fill(row + depth_, row + depth, 0.0f);
  kernels.hadamard(row, depth);
  std::byte* data = panel(column / kPanelColumns);
  for (int begin = 0; begin < depth; begin += kBlockSize) {
    const int count = least(kBlockSize, depth - begin);
    const uint16_t scale = choose_scale(kernels, row + begin, count);
    reinterpret_cast<uint16_t*>(data)[scale_index(begin, lane)] = scale;
    const float inverse_scale = 1.0f / from_bfloat(scale);
    std::byte levels[kBlockSize];
    for (int i = 0; i < count; ++i) {
      levels[i] = std::byte(static_cast<int>(nearest_level(row[begin + i], inverse_scale)) + 128);
    }
    scatter<uint32_t>(levels, count, data + panel_index(Format::q8, begin, 0), lane);
  }
}

void Matrix::fill(Runtime& runtime, const StoredMatrix& source, std::span<const int32_t> columns) {
  require(source.depth == depth_ && std::ssize(columns) == source.num_rows, "wrong source shape");
  require(source.format != Format::q8, "the source must hold floats");
  const bool is_copy = source.format == (format_ == Format::bf16x2 ? Format::bf16 : format_);
  require(is_copy || format_ == Format::f32 || format_ == Format::q8,
          "packing must not round floats");
  for (const int column : columns) require(0 <= column && column < num_columns_, "no such column");

  std::vector<float> scratch(static_cast<size_t>(runtime.pool.num_threads()) * padded_depth());
  const int64_t size = static_cast<int64_t>(element_bytes(source.format));
  runtime.pool.for_each(ceil_div(source.num_rows, kPanelColumns), [&](int task, int thread) {
    float* floats = scratch.data() + static_cast<size_t>(thread) * padded_depth();
    std::byte* bytes = reinterpret_cast<std::byte*>(floats);
    for (int i = task * kPanelColumns; i < least(source.num_rows, (task + 1) * kPanelColumns);
         ++i) {
      const std::byte* row = source.data + i * source.row_stride * size;
      const int64_t stride = source.step_stride;
      if (!is_copy || (format_ == Format::f32 && stride != 1)) {
        widen(source.format, row, depth_, [stride](int k) { return k * stride; }, floats);
        row = bytes;
      } else if (stride != 1) {
        for (int k = 0; k < depth_; ++k) std::memcpy(bytes + 2 * k, row + 2 * k * stride, 2);
        row = bytes;
      }
      if (format_ == Format::bf16x2) {
        write_operands(row, depth_, bytes);
        row = bytes;
      }
      if (format_ == Format::q8) {
        quantize_column(runtime.kernels, floats, columns[i]);
      } else {
        copy_column(row, columns[i]);
      }
    }
  });
}

void Matrix::read_column(const Kernels& kernels, int column, float* output) const {
  const int depth = padded_depth(), lane = column % kPanelColumns;
  const std::byte* data = panel(column / kPanelColumns);
  if (format_ != Format::q8) {
    return widen(
        format_, data, depth, [&](int k) { return panel_index(format_, k, lane); }, output);
  }
  const uint16_t* scales = reinterpret_cast<const uint16_t*>(data);
  const uint8_t* levels = reinterpret_cast<const uint8_t*>(data);
  for (int k = 0; k < depth; ++k) {
    // The transform is its own inverse, but for a factor of 64.
    const float scale = from_bfloat(scales[scale_index(k, lane)]) / kGroupSize;
    output[k] = static_cast<float>(levels[panel_index(Format::q8, k, lane)] - 128) * scale;
  }
  kernels.hadamard(output, depth);
  std::fill(output + depth_, output + depth, 0.0f);
}

}  // namespace lockstep
