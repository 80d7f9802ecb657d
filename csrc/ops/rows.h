// Activations: rows of floats, padded to a multiple of 64 so that kernels need no tails.
#pragma once

#include <algorithm>

#include "base/memory.h"
#include "kernels/kernels.h"

namespace lockstep {

class Rows {
 public:
  explicit Rows(int width) : width_(width) {}

  // The old contents are lost, unless the number stays.
  void resize(int num_rows) {
    memory_.reserve(num_rows * stride() * sizeof(float));
    num_rows_ = num_rows;
  }

  float* row(int index) const { return memory_.data<float>() + index * stride(); }
  void clear_padding(int index) const {
    std::fill(row(index) + width_, row(index) + padded_width(), 0.0f);
  }
  int num_rows() const { return num_rows_; }
  int width() const { return width_; }
  int padded_width() const { return round_up(width_, kGroupSize); }
  // An odd number of cache lines, so that a column of rows spreads over the cache's sets. It has
  // room for a panel that starts at the last column.
  size_t stride() const { return padded_width() + kPanelColumns + kLanes; }

 private:
  int width_, num_rows_ = 0;
  Memory memory_;
};

}  // namespace lockstep
