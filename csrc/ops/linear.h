// Matrix products with their epilogues, cut into tasks. Each output belongs to exactly one task.
#pragma once

#include <vector>

#include "ops/matrix.h"
#include "ops/rows.h"

namespace lockstep {

class Adapters;

struct Linear {
  Matrix matrix;
  std::vector<float> bias;  // padded to whole panels, or empty
  Activation activation = Activation::identity;
  bool gated = false;
  bool multiplies_residual = false;
  // Parts of differing formats fill one output from left to right, each over the last one's excess.
  int first_column = 0;
  const Matrix* next = nullptr;  // a hint: the one that is multiplied after this
};

// Some rows of an input, and the matrix that makes as many rows of an output from them.
struct RowGroup {
  const Linear* linear;
  int first_input, first_output, num_rows;
  const int* sources = nullptr;  // if set, the input's row for each, from `first_input` on
};

struct LinearScratch {
  Memory tiles, panels, sums;
  std::vector<int> share_starts;
};

// The groups' matrices have one shape. `residual` has the rows of `output`, and may be it.
// Any `adapters` have grouped the rows, which are then all of one group here.
void apply_linears(Runtime& runtime, std::span<const RowGroup> groups, const Rows& input,
                   const Rows* residual, Rows& output, LinearScratch& scratch,
                   const Adapters* adapters = nullptr);

// Fills all rows of `output` from as many rows of `input`, starting at `first_row`.
inline void apply_linear(Runtime& runtime, const Linear& linear, const Rows& input, int first_row,
                         const Rows* residual, Rows& output, LinearScratch& scratch,
                         const Adapters* adapters = nullptr) {
  const RowGroup all{&linear, first_row, 0, output.num_rows()};
  if (all.num_rows > 0)
    apply_linears(runtime, {&all, 1}, input, residual, output, scratch, adapters);
}

}  // namespace lockstep
