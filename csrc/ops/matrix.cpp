#include "ops/matrix.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/elementary.h"
#include "kernels/levels.h"
#include "ops/gguf_blocks.h"
#include "ops/quantize.h"

namespace lockstep {
namespace {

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

template <class T>
void gather(const std::byte* row, int count, int64_t stride, std::byte* output) {
  for (int k = 0; k < count; ++k) write_field(output, k, read_unaligned<T>(row, k * stride));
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

// Adding zero makes the sign of a zero independent of the library's way to sort.
float median(std::vector<float> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle + 0.0f;
}

template <Format format>
void dequantize(const Kernels& kernels, const std::byte* panel, int column, int depth,
                float* output) {
  constexpr Layout layout = layout_of(format);
  constexpr int kPiece = least(layout.run, kUnitSize);
  for (int k = 0; k < depth; k += kPiece) {
    const Levels levels = read_unit<format>(panel, k, column);
    // The rotation is its own inverse, but for a factor of 64.
    const float scale =
        read_scale<format>(panel, k, column) / (is_rotated(format) ? kGroupSize : 1);
    const float minimum = read_scale<format>(panel, k, column, layout.has_minimum);
    for (int i = k; i < k + kPiece; ++i) {
      output[i] = static_cast<float>(levels[i % kUnitSize] - layout.zero) * scale;
      if (layout.has_minimum) output[i] += minimum;
    }
  }
  if (is_rotated(format)) kernels.hadamard(output, depth);
}

}  // namespace

size_t Matrix::packed_bytes(Format format, int num_columns, int depth) {
  require(num_columns > 0 && depth > 0, "a matrix cannot be empty");
  require(!is_gguf(format) || depth % gguf_block_size(format) == 0, "rows must be whole blocks");
  const int padded = round_up(depth, kGroupSize);
  const size_t num_floats =
      scales_inputs(format) * padded +
      scales_outputs(format) * round_up(num_columns, kPanelColumns) +
      centres_inputs(format) * (padded + round_up(num_columns, kPanelColumns));
  return panel_bytes_of(format, padded) * ceil_div(num_columns, kPanelColumns) +
         num_floats * sizeof(float);
}

Matrix::Matrix(Format format, int num_columns, int depth, std::span<std::byte> storage)
    : format_(format),
      num_columns_(num_columns),
      depth_(depth),
      panel_bytes_(panel_bytes_of(format, padded_depth())),
      data_(storage.data()) {
  require(storage.size() == packed_bytes(format, num_columns, depth), "wrong size of storage");
  require(reinterpret_cast<uintptr_t>(data_) % 64 == 0, "storage must start on a cache line");
  if (input_scales()) std::fill_n(input_scales(), padded_depth(), 1.0f);
}

// After the rotation, every weight of a block is off by about as much. An output's squared error is
// then in proportion to sum((x * s)^2) * sum((w / s)^2), which is least at s = 1 / sqrt(|x|). A
// floor under |x| keeps an input that the sample leaves idle from losing its weights.
//
// A head's inputs can be mostly constant, as Pythia's are, so their medians are taken out and
// multiplied exactly. A text's medians differ from the sample's, too much for this to help inside
// the layers, and enough that |x| is best measured from zero.
void Matrix::balance(const Rows& sample) {
  require(input_scales() && sample.width() == depth_ && sample.num_rows() > 0,
          "this matrix cannot be balanced so");
  std::vector<float> squares(depth_), values(sample.num_rows());
  for (int row = 0; row < sample.num_rows(); ++row) {
    for (int k = 0; k < depth_; ++k) squares[k] += sample.row(row)[k] * sample.row(row)[k];
  }
  if (!std::ranges::all_of(squares, [](float x) { return x < kInfinity; })) return;
  for (int k = 0; input_centres() && k < depth_; ++k) {
    for (int row = 0; row < sample.num_rows(); ++row) values[row] = sample.row(row)[k];
    input_centres()[k] = median(values);
  }
  const float floor = larger(median(squares), std::ranges::max(squares) * 0x1p-32f);
  for (int k = 0; floor > 0 && k < depth_; ++k) {
    input_scales()[k] = 1.0f / __builtin_sqrtf(__builtin_sqrtf(squares[k] / floor + 1.0f));
  }
}

void Matrix::fill(Runtime& runtime, const StoredMatrix& source, std::span<const int32_t> columns) {
  require(std::ssize(columns) == source.num_rows, "wrong source shape");
  const bool is_copy = source.format == (format_ == Format::bf16x2 ? Format::bf16 : format_);
  require(source.format <= Format::bf16 || (is_gguf(source.format) && is_copy),
          "wrong source format");
  require(is_copy || is_rotated(format_), "packing must not round floats");
  for (const int column : columns) require(column < num_columns_, "no such column");

  const size_t depth = padded_depth();
  std::vector<float> scratch(runtime.pool.num_threads() * depth);
  runtime.pool.for_each(ceil_div(source.num_rows, kPanelColumns), [&](int task, int thread) {
    const int end = least(source.num_rows, (task + 1) * kPanelColumns);
    for (int i = task * kPanelColumns; i < end; ++i) {
      if (columns[i] < 0) continue;
      fill_column(runtime.kernels, source, i, columns[i], &scratch[thread * depth]);
    }
  });
}

void Matrix::shrink_from(Runtime& runtime, const Matrix& source) {
  require(runtime.kernels.shrink && holds_floats(source.format_) && source.depth_ == depth_ &&
              source.num_columns_ == num_columns_ &&
              (format_ == Format::q8 || format_ == Format::q4),
          "this matrix cannot be shrunk so");
  runtime.pool.for_each(num_panels(), [&](int index, int) {
    runtime.kernels.shrink(source.format_, source.panel(index), padded_depth(), input_scales(),
                           format_, panel(index));
  });
}

void Matrix::fill_column(const Kernels& kernels, const StoredMatrix& source, int row_index,
                         int column, float* scratch) {
  const int64_t size = is_gguf(source.format) ? 1 : element_bytes(source.format);
  const std::byte* row = source.data + row_index * source.row_stride * size;
  const int64_t stride = source.step_stride;
  std::byte* target = panel(column / kPanelColumns);
  const int lane = column % kPanelColumns;
  if (output_scales()) output_scales()[column] = source.factor;
  if (source.scales) {
    const int64_t row_bytes = depth_ / kUnitSize * scale_bytes_apart(format_);
    return repack_row_apart(format_, row, source.scales + row_index * row_bytes, depth_, target,
                            lane);
  }
  if (is_gguf(format_)) return repack_gguf_row(format_, row, depth_, target, lane);
  if (is_rotated(format_)) {
    widen(source.format, row, depth_, [stride](int k) { return k * stride; }, scratch);
    std::fill(scratch + depth_, scratch + padded_depth(), 0.0f);
    if (const float* centres = input_centres()) {
      double offset = 0;
      for (int k = 0; k < depth_; ++k) offset += double{scratch[k]} * centres[k];
      output_offsets()[column] = static_cast<float>(offset);
    }
    if (const float* scales = input_scales()) {
      for (int k = 0; k < depth_; ++k) scratch[k] /= scales[k];
    }
    return quantize_row(kernels, format_, scratch, padded_depth(), target, lane);
  }
  std::byte* copy = reinterpret_cast<std::byte*>(scratch);
  if (stride != 1) {
    (size == 4 ? gather<uint32_t> : gather<uint16_t>)(row, depth_, stride, copy);
    row = copy;
  }
  if (format_ == Format::bf16x2) {
    write_operands(row, depth_, copy);
    row = copy;
  }
  (format_ == Format::f16 ? scatter<uint16_t> : scatter<uint32_t>)(row, depth_ * size, target,
                                                                   lane);
}

void Matrix::read_column(const Kernels& kernels, int column, float* output) const {
  const int depth = padded_depth(), lane = column % kPanelColumns;
  const std::byte* data = panel(column / kPanelColumns);
  with_format(format_, [&]<Format format>(FormatTag<format>) {
    if constexpr (holds_floats(format)) {
      widen(format, data, depth, [&](int k) { return panel_index(format, k, lane); }, output);
    } else {
      dequantize<format>(kernels, data, lane, depth, output);
    }
  });
  if (const float* scales = input_scales()) {
    for (int k = 0; k < depth_; ++k) output[k] *= scales[k];
  }
  for (int k = 0; output_scales() && k < depth_; ++k) output[k] *= output_scales()[column];
  std::fill(output + depth_, output + depth, 0.0f);
}

std::vector<int> table_of(Format format) {
  const Layout layout = layout_of(format);
  std::vector<int> table(layout.bits <= 4 ? 16 : 0);
  for (int i = 0; i < std::ssize(table); ++i) {
    table[i] = (layout.has_table() ? layout.table[i] : i) - layout.zero;
  }
  return table;
}

void Matrix::unpack(Runtime& runtime, int depth, int8_t* values, float* scales) const {
  const std::vector<int> table = table_of(format_);
  uint8_t codes[256] = {};
  for (int i = 0; i < std::ssize(table); ++i) codes[table[i] + layout_of(format_).zero] = i;
  with_format(format_, [&]<Format format>(FormatTag<format>) {
    constexpr Layout layout = layout_of(format);
    constexpr int kPiece = is_rotated(format) ? kGroupSize : kUnitSize;
    const auto unpack_unit = [&](const std::byte* data, int column, int k) {
      const int lane = column % kPanelColumns;
      const Levels levels = read_unit<format>(data, k, lane);
      const size_t row = static_cast<size_t>(column) * depth;
      int8_t* pair = values + row / 2 + k / (2 * kPiece) * kPiece + k % kPiece;
      for (int i = 0; i < kUnitSize; ++i) {
        if constexpr (layout.bits > 4) values[row + k + i] = levels[i] - layout.zero;
        if constexpr (layout.bits <= 4) pair[i] |= codes[levels[i]] << k / kPiece % 2 * 4;
      }
      for (int at = round_up(k, layout.run); at < k + kUnitSize; at += layout.run) {
        for (int part = 0; part <= layout.has_minimum; ++part) {
          const size_t run = (part * depth + at) / layout.run;
          scales[run * num_columns_ + column] = read_scale<format>(data, at, lane, part);
        }
      }
    };
    runtime.pool.for_each(holds_floats(format) ? 0 : num_panels(), [&](int index, int) {
      const int end = least(num_columns_, (index + 1) * kPanelColumns);
      for (int column = index * kPanelColumns; column < end; ++column) {
        for (int k = 0; k < padded_depth(); k += kUnitSize) unpack_unit(panel(index), column, k);
      }
    });
  });
}

void decode_rows(const StoredMatrix& source, int depth, float* output) {
  std::vector<std::byte> panel(panel_bytes_of(source.format, round_up(depth, kGroupSize)));
  for (int row = 0; row < source.num_rows; ++row, output += depth) {
    repack_gguf_row(source.format, source.data + row * source.row_stride, depth, panel.data(), 0);
    with_format(source.format, [&]<Format format>(FormatTag<format>) {
      if constexpr (is_gguf(format))
        dequantize<format>(kScalarKernels, panel.data(), 0, depth, output);
    });
  }
}

}  // namespace lockstep
