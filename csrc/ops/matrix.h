// A weight matrix packed into panels, as stored or quantised. kernels/formats.h gives the layouts.
#pragma once

#include <span>

#include "base/memory.h"
#include "ops/rows.h"
#include "ops/runtime.h"

namespace lockstep {

// A matrix as a checkpoint holds it: a row for each output. Strides count elements, or bytes
// for GGUF's formats.
struct StoredMatrix {
  const std::byte* data;
  Format format;
  int num_rows;
  int64_t row_stride, step_stride;
  const std::byte* scales = nullptr;  // if they are apart from `data`; see gguf_blocks.h
  float factor = 1;                   // on every weight, if the format scales its outputs
};

class Matrix {
 public:
  static size_t packed_bytes(Format format, int num_columns, int depth);

  // A view of `packed_bytes` of zeroed memory, which starts on a cache line.
  Matrix(Format format, int num_columns, int depth, std::span<std::byte> storage);

  // For a format that scales its inputs, before `fill`: fits it to inputs like those of `sample`.
  void balance(const Rows& sample);
  // Row i of `source` becomes column columns[i], if that is not negative. It is copied, unless
  // the format is rotated.
  void fill(Runtime& runtime, const StoredMatrix& source, std::span<const int32_t> columns);
  // Fills it, if it is q8 or q4, with roughly the weights of a matrix of floats; see Kernels.
  void shrink_from(Runtime& runtime, const Matrix& source);
  // Writes padded_depth() floats: an embedding lookup.
  void read_column(const Kernels& kernels, int column, float* output) const;

  // Writes a quantised matrix as backends/cuda/kernels/levels.py lays it out, at a greater `depth`.
  // `scales` is [runs][columns], and then likewise any minimums. Both start as zeros.
  void unpack(Runtime& runtime, int depth, int8_t* values, float* scales) const;

  Format format() const { return format_; }
  int num_columns() const { return num_columns_; }
  int depth() const { return depth_; }
  int padded_depth() const { return round_up(depth_, kGroupSize); }
  int num_panels() const { return ceil_div(num_columns_, kPanelColumns); }
  size_t panel_bytes() const { return panel_bytes_; }
  std::byte* panel(int index) const { return data_ + index * panel_bytes_; }
  // These follow the panels, and are null for formats without them. An offset is what a column's
  // exact weights make of the centres.
  float* input_scales() const { return scales_inputs(format_) ? tail() : nullptr; }
  float* input_centres() const {
    return centres_inputs(format_) ? tail() + padded_depth() : nullptr;
  }
  float* output_offsets() const {
    return centres_inputs(format_) ? tail() + 2 * padded_depth() : nullptr;
  }
  float* output_scales() const { return scales_outputs(format_) ? tail() : nullptr; }

 private:
  float* tail() const { return reinterpret_cast<float*>(panel(num_panels())); }
  void fill_column(const Kernels& kernels, const StoredMatrix& source, int row_index, int column,
                   float* scratch);

  Format format_;
  int num_columns_, depth_;
  size_t panel_bytes_;
  std::byte* data_;
};

// Returns what each level of a format stands for, if there are no more than 16.
std::vector<int> table_of(Format format);

// Writes the weights of rows in one of GGUF's formats, end to end.
void decode_rows(const StoredMatrix& source, int depth, float* output);

}  // namespace lockstep
