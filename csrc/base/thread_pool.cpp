#include "base/thread_pool.h"

#include <stdexcept>

#include "base/float_mode.h"

namespace lockstep {
namespace {

// Spins briefly, then sleeps, until `value` differs from `old`.
template <class T>
void await_change(const std::atomic<T>& value, T old) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 64; ++i) {
      if (value.load(std::memory_order_acquire) != old) return;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  value.wait(old);
}

}  // namespace

ThreadPool::ThreadPool(int num_threads) {
  if (num_threads < 1) throw std::invalid_argument("a pool needs at least one thread");
  shares_ = std::vector<Share>(num_threads);
  even_starts_.resize(num_threads + 1);
  try {
    for (int thread = 1; thread < num_threads; ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

void ThreadPool::stop() {
  stopping_ = true;
  ++epoch_;
  epoch_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(std::span<const int> starts, const void* context, Call call) {
  const int num_tasks = starts.back();
  if (num_tasks == 0) return;
  context_ = context;
  call_ = call;
  num_unfinished_.store(num_tasks, std::memory_order_relaxed);
  for (int share = 0; share < num_threads(); ++share) {
    shares_[share].tasks.store({starts[share], starts[share + 1]}, std::memory_order_release);
  }
  ++epoch_;
  epoch_.notify_all();
  drain(0);
  while (const int left = num_unfinished_.load(std::memory_order_acquire)) {
    await_change(num_unfinished_, left);
  }
}

void ThreadPool::drain(int thread) {
  int num_done = 0;
  for (int offset = 0; offset < num_threads(); offset = next_offset(thread, offset)) {
    std::atomic<Range>& tasks = shares_[(thread + offset) % num_threads()].tasks;
    Range range = tasks.load(std::memory_order_relaxed);
    while (range.begin < range.end) {
      const auto [claimed, rest] = claim(range, offset == 0);
      if (!tasks.compare_exchange_weak(range, rest, std::memory_order_acquire)) continue;
      for (int task = claimed.begin; task < claimed.end; ++task) call_(context_, task, thread);
      num_done += claimed.end - claimed.begin;
      range = rest;
    }
  }
  if (num_done > 0 && (num_unfinished_ -= num_done) == 0) num_unfinished_.notify_one();
}

void ThreadPool::serve(int thread) {
  const FloatMode mode;
  for (uint32_t seen = 0;;) {
    await_change(epoch_, seen);
    seen = epoch_;
    if (stopping_) return;
    drain(thread);
  }
}

}  // namespace lockstep
