#include "ops/limits.h"

#include <chrono>

namespace lockstep {
namespace {

// Runs tasks that each return an amount of work. Gives the amount a second.
template <class Task>
double rate_of(Runtime& runtime, int num_tasks, const Task& task) {
  std::atomic<uint64_t> amount = 0;
  const auto start = std::chrono::steady_clock::now();
  runtime.pool.for_each(num_tasks, [&](int index, int) { amount += task(index); });
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  return static_cast<double>(amount) / elapsed.count();
}

}  // namespace

std::optional<double> measure_multiply_rate(Runtime& runtime, Format format) {
  const auto spin = runtime.kernels.products[index_of(format)].spin;
  if (!spin) return std::nullopt;
  return rate_of(runtime, 128 * runtime.pool.num_threads(), [&](int) { return spin(100'000); });
}

std::optional<double> measure_bandwidth(Runtime& runtime, const std::byte* data, size_t num_bytes,
                                        int num_streams) {
  if (!runtime.kernels.read_streams) return std::nullopt;
  require(1 <= num_streams && num_streams <= 8, "1 to 8 streams");
  // Not a power of two, or the streams would share cache sets.
  constexpr size_t kStreamBytes = (256 << 10) + 1024;
  const size_t task_bytes = kStreamBytes * num_streams;
  return rate_of(runtime, static_cast<int>(num_bytes / task_bytes), [&](int task) {
    runtime.kernels.read_streams(data + task * task_bytes, kStreamBytes, num_streams);
    return task_bytes;
  });
}

}  // namespace lockstep
