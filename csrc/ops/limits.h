// Measures what the machine can do, with the runtime's own threads and instruction set.
#pragma once

#include <optional>

#include "ops/runtime.h"

namespace lockstep {

// Each gives nothing for the scalar reference, which no limit of the machine holds back.

// Multiply-adds a second, with the instructions that weights of this format get.
std::optional<double> measure_multiply_rate(Runtime& runtime, Format format);

// Bytes a second for one pass over `data`, each thread reading 1 to 8 streams at once.
std::optional<double> measure_bandwidth(Runtime& runtime, const std::byte* data, size_t num_bytes,
                                        int num_streams);

}  // namespace lockstep
