// Runs numbered tasks on a fixed set of threads. Which thread runs a task never changes its result.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <span>
#include <thread>
#include <vector>

namespace lockstep {

// Outlasts the scheduler's turn between two steps, since waking a halted virtual core can take as
// long as a layer. An idle engine is asleep right after.
constexpr std::chrono::microseconds kSpinTime{500};

inline void relax() {
#if defined(__x86_64__)
  asm volatile("pause");
#else
  asm volatile("yield");
#endif
}

// Each thread starts on its own contiguous share of the tasks, so it can fetch the next task's
// weights ahead, and then steals from the far end of other shares. A loop ends when its tasks are
// done, not when every thread has shown up: a thread that lost its core delays no one.
class ThreadPool {
 public:
  // The calling thread counts as one of `num_threads`.
  explicit ThreadPool(int num_threads);
  ~ThreadPool() { stop(); }

  int num_threads() const { return static_cast<int>(shares_.size()); }

  // The first of the tasks that a thread starts on.
  int share_start(int num_tasks, int thread) const {
    return static_cast<int>((int64_t{num_tasks} * thread + num_threads() - 1) / num_threads());
  }

  // Calls body(task, thread) for each task below `num_tasks`. The body must not throw.
  template <class Body>
  void for_each(int num_tasks, const Body& body) {
    if (num_tasks == 1) return body(0, 0);
    for (int i = 0; i <= num_threads(); ++i) even_starts_[i] = share_start(num_tasks, i);
    for_each(even_starts_, body);
  }
  // For tasks that differ in size. `starts` has each thread's first, and then their number.
  template <class Body>
  void for_each(std::span<const int> starts, const Body& body) {
    if (starts.back() == 1) return body(0, 0);
    run(starts, &body, [](const void* context, int task, int thread) {
      (*static_cast<const Body*>(context))(task, thread);
    });
  }

 private:
  using Call = void (*)(const void* context, int task, int thread);
  struct alignas(8) Range {  // aligned, or clang would lock to swap it
    int32_t begin, end;
  };
  struct alignas(128) Share {
    std::atomic<Range> tasks{};
  };

  // Claimed tasks cannot be stolen, so a thread that loses its core holds up no more than this
  // many.
  static constexpr int kMaxClaim = 16;

  // How far from its own lies the next share that a thread looks at. A worker sees only a few, near
  // and far, to bound the traffic on a large machine.
  static int next_offset(int thread, int offset) {
    return thread && offset ? 2 * offset : offset + 1;
  }

  // Returns the tasks to take, and the rest. The owner takes up to half of what is left, since each
  // claim stalls its stream of weights.
  static std::pair<Range, Range> claim(Range range, bool is_own) {
    if (!is_own) return {{range.end - 1, range.end}, {range.begin, range.end - 1}};
    const int middle = range.begin + std::min(kMaxClaim, (range.end - range.begin + 1) / 2);
    return {{range.begin, middle}, {middle, range.end}};
  }

  void run(std::span<const int> starts, const void* context, Call call);
  void drain(int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<int> even_starts_;
  std::vector<std::thread> workers_;
  alignas(128) std::atomic<uint32_t> epoch_{0};
  std::atomic<bool> stopping_{false};
  const void* context_ = nullptr;  // read only after claiming a task, which keeps it alive
  Call call_ = nullptr;
  alignas(128) std::atomic<int> num_unfinished_{0};
};

}  // namespace lockstep
