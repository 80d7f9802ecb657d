// A matrix product with its epilogue, cut into tasks. Each output belongs to exactly one task.
#pragma once

#include <vector>

#include "model/matrix.h"
#include "model/rows.h"

namespace lockstep {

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

struct LinearScratch {
  Memory tiles, panels;
};

// Fills all rows of `output` from as many rows of `input`, starting at `first_row`.
void apply_linear(Runtime& runtime, const Linear& linear, const Rows& input, int first_row,
                  const Rows* residual, Rows& output, LinearScratch& scratch);

}  // namespace lockstep
