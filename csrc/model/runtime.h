// What all native work runs on: one kernel table and one pool of threads.
#pragma once

#include <stdexcept>

#include "base/thread_pool.h"
#include "kernels/dispatch.h"

namespace lockstep {

// One thread at a time may use a runtime.
struct Runtime {
  Runtime(const Kernels& table, int num_threads) : kernels(table), pool(num_threads) {}
  const Kernels& kernels;
  ThreadPool pool;
};

// Guards memory safety against a caller's mistake. Users' input is checked, and explained, in
// Python.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace lockstep
