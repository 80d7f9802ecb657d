// Stands in for csrc/base/thread_pool.cpp. It runs a loop's tasks one after the other, and replays
// their times on a model of the real pool with a core for each thread. See cores.py.
#include <algorithm>
#include <map>
#include <numeric>
#include <queue>

#include "base/thread_pool.h"

// What all loops so far took here, what they would have taken, and how many they were.
extern "C" {
[[gnu::visibility("default")]] double measured_seconds, simulated_seconds, num_loops;
}

namespace lockstep {
namespace {

constexpr double kJoinSeconds = 5e-6;  // to wake the threads and to hear from the last

// Each task's least time in all runs of the same work, by the pool and the loop's number. Any
// interruption by the host would otherwise hold up all of the simulated cores.
std::map<std::pair<const void*, double>, std::vector<double>> least_seconds;

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

ThreadPool::ThreadPool(int num_threads) : shares_(num_threads), even_starts_(num_threads + 1) {}

void ThreadPool::stop() { least_seconds.clear(); }

void ThreadPool::run(std::span<const int> starts, const void* context, Call call) {
  if (starts.back() == 0) return;
  const double started = now();
  std::vector<double>& seconds = least_seconds[{this, num_loops++}];
  seconds.resize(starts.back(), 1e9);
  std::vector<Range> left;
  std::priority_queue<std::pair<double, int>, std::vector<std::pair<double, int>>, std::greater<>>
      idle;
  for (int thread = 0; thread < num_threads(); ++thread) {
    left.push_back({starts[thread], starts[thread + 1]});
    idle.emplace(0, thread);
    for (int task = left.back().begin; task < left.back().end; ++task) {
      const double before = now();
      call(context, task, thread);
      seconds[task] = std::min(seconds[task], now() - before);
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
      const auto first = seconds.begin();
      idle.emplace(std::accumulate(first + claimed.begin, first + claimed.end, time + 1e-9),
                   thread);
      range = rest;
      break;
    }
  }
  simulated_seconds += last + kJoinSeconds;
  measured_seconds += now() - started;
}

}  // namespace lockstep
