// What all native work runs on: one kernel table and one pool of threads.
#pragma once

#include "base/require.h"
#include "base/thread_pool.h"
#include "kernels/dispatch.h"

namespace lockstep {

// One thread at a time may use a runtime.
struct Runtime {
  Runtime(const Kernels& table, int num_threads) : kernels(table), pool(num_threads) {}
  const Kernels& kernels;
  ThreadPool pool;
};

// Calls body(row) for each row, for work so light that a few rows make one task.
template <class Body>
void for_each_row(Runtime& runtime, int num_rows, const Body& body) {
  const int size = num_rows > 32 && num_rows < 32 * runtime.pool.num_threads() ? 2 : 8;
  runtime.pool.for_each(ceil_div(num_rows, size), [&](int task, int) {
    const int end = least(num_rows, (task + 1) * size);
    for (int row = task * size; row < end; ++row) body(row);
  });
}

}  // namespace lockstep
