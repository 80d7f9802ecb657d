// Finds the kernel tables that this CPU can run.
#pragma once

#include <string_view>
#include <vector>

#include "kernels/kernels.h"

namespace lockstep {

// Slowest first.
std::vector<const Kernels*> available_kernels();

// From how many places at once a thread should fetch weights. It changes no bit.
int most_streams();

// Throws std::invalid_argument if the CPU lacks that instruction set.
const Kernels& find_kernels(std::string_view name);

}  // namespace lockstep
