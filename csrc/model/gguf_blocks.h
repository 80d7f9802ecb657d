// Moves rows of GGUF's blocks into panels. No level and no scale changes.
#pragma once

#include "kernels/formats.h"

namespace lockstep {

// Of a row as the file stores it. `depth` is a whole number of blocks.
size_t gguf_row_bytes(Format format, int depth);

void repack_gguf_row(Format format, const std::byte* row, int depth, std::byte* panel, int column);

}  // namespace lockstep
