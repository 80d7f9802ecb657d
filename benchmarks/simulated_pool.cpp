// Stands in for csrc/base/thread_pool.cpp. It runs a loop's tasks one after the other, and replays
// their times on a model of the real pool with a core for each thread. See cores.py.
#include <algorithm>
#include <queue>

#include "base/thread_pool.h"

// What all loops so far took here, what they would have taken, and what the replaying took.
extern "C" {
[[gnu::visibility("default")]] double measured_seconds, simulated_seconds, overhead_seconds;
}

namespace lockstep {
namespace {

constexpr double kJoinSeconds = 5e-6;  // to wake the threads and to hear from the last

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

ThreadPool::ThreadPool(int num_threads) : shares_(num_threads) {}

void ThreadPool::stop() {}

void ThreadPool::run(int num_tasks, const void* context, Call call) {
  if (num_tasks == 0) return;
  const double started = now();
  std::vector<Range> left;
  std::vector<double> ends{started};
  std::priority_queue<std::pair<double, int>, std::vector<std::pair<double, int>>, std::greater<>>
      idle;
  for (int thread = 0; thread < num_threads(); ++thread) {
    left.push_back({share_start(num_tasks, thread), share_start(num_tasks, thread + 1)});
    idle.emplace(0, thread);
    for (int task = left.back().begin; task < left.back().end; ++task) {
      call(context, task, thread);
      ends.push_back(now());
    }
  }
  double last = 0;
  for (; !idle.empty(); idle.pop()) {
    const auto [time, thread] = idle.top();
    last = time;
    for (int offset = 0; offset < num_threads(); offset = next_offset(thread, offset)) {
      Range& range = left[(thread + offset) % num_threads()];
      if (range.begin == range.end) continue;
      const auto [claimed, rest] = claim(range, offset == 0);
      idle.emplace(time + ends[claimed.end] - ends[claimed.begin] + 1e-9, thread);
      range = rest;
      break;
    }
  }
  simulated_seconds += last + kJoinSeconds;
  measured_seconds += ends.back() - started;
  overhead_seconds += now() - ends.back();
}

}  // namespace lockstep
