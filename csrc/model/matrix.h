// A weight matrix packed into panels, as stored or quantised to q8. kernels.h gives the layouts.
#pragma once

#include <span>

#include "base/memory.h"
#include "model/runtime.h"

namespace lockstep {

// A matrix as a checkpoint holds it: a row for each output. Strides count elements.
struct StoredMatrix {
  const std::byte* data;
  Format format;
  int num_rows, depth;
  int64_t row_stride, step_stride;
};

class Matrix {
 public:
  static size_t packed_bytes(Format format, int num_columns, int depth);

  // A view of `packed_bytes` of zeroed memory, which starts on a cache line.
  Matrix(Format format, int num_columns, int depth, std::span<std::byte> storage);

  // Row i of `source` becomes column columns[i]. Floats are copied or widened, never narrowed.
  void fill(Runtime& runtime, const StoredMatrix& source, std::span<const int32_t> columns);
  // Writes padded_depth() floats: an embedding lookup.
  void read_column(const Kernels& kernels, int column, float* output) const;

  Format format() const { return format_; }
  int num_columns() const { return num_columns_; }
  int padded_depth() const { return round_up(depth_, kGroupSize); }
  int num_panels() const { return ceil_div(num_columns_, kPanelColumns); }
  size_t panel_bytes() const { return panel_bytes_; }
  std::byte* panel(int index) const { return data_ + index * panel_bytes_; }

 private:
  void copy_column(const std::byte* row, int column);
  void quantize_column(const Kernels& kernels, float* row, int column);

  Format format_;
  int num_columns_, depth_;
  size_t panel_bytes_;
  std::byte* data_;
};

}  // namespace lockstep
