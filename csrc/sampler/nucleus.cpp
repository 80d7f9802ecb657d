#include "sampler/nucleus.h"

#include <algorithm>

namespace lockstep {

// A radix selection: each round keeps the buckets before the boundary, drops those after it, and
// looks into the boundary's own. Keys are distinct, so the last digit leaves a single candidate.
void keep_prefix(std::vector<Candidate>& candidates, uint64_t needed) {
  constexpr int kDigitBits = 11, kNumBuckets = 1 << kDigitBits, kFewEnoughToSort = 64;
  needed = std::max<uint64_t>(needed, 1);
  auto begin = candidates.begin(), end = candidates.end();
  for (int shift = 64 - kDigitBits; end - begin > kFewEnoughToSort;
       shift = std::max(0, shift - kDigitBits)) {
    const auto digit = [shift](const Candidate& c) {
      return static_cast<int>(c.key >> shift & (kNumBuckets - 1));
    };
    uint64_t masses[kNumBuckets] = {};
    for (auto c = begin; c != end; ++c) masses[digit(*c)] += c->mass;
    int boundary = 0;
    while (boundary < kNumBuckets && masses[boundary] < needed) needed -= masses[boundary++];
    end = std::partition(begin, end, [&](const Candidate& c) { return digit(c) <= boundary; });
    begin = std::partition(begin, end, [&](const Candidate& c) { return digit(c) < boundary; });
  }
  std::sort(begin, end, [](const Candidate& a, const Candidate& b) { return a.key < b.key; });
  for (uint64_t mass = 0; begin != end && mass < needed; ++begin) mass += begin->mass;
  candidates.erase(begin, candidates.end());
}

}  // namespace lockstep
