// Moves rows of GGUF's blocks into panels. No level and no scale changes.
#pragma once

#include "kernels/formats.h"

namespace lockstep {

// Of a row as the file stores it. `depth` is a whole number of blocks.
// In weights.
int gguf_block_size(Format format);
size_t gguf_row_bytes(Format format, int depth);

void repack_gguf_row(Format format, const std::byte* row, int depth, std::byte* panel, int column);
// From safetensors, where each byte holds two neighbouring codes, the first in its low half.
void repack_mxfp4_row(const std::byte* codes, const std::byte* exponents, int depth,
                      std::byte* panel, int column);

}  // namespace lockstep
