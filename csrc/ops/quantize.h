// Rounds rows of weights to q8, q6 or q4, searching for the scales with the least squared error.
#pragma once

#include "kernels/kernels.h"

namespace lockstep {

// `row` has `depth` floats, padding included, and is overwritten.
void quantize_row(const Kernels& kernels, Format format, float* row, int depth, std::byte* panel,
                  int column);

}  // namespace lockstep
