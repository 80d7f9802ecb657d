// One sequence's share of a step. It mirrors `Segment` in lockstep/engine/plan.py.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace lockstep {

struct SamplerOptions;

struct Segment {
  std::span<const int32_t> tokens;          // every token known so far
  std::vector<std::vector<int32_t>> pages;  // a table for each group of the KV cache
  int start, stop;                          // the positions to compute
  int num_stored;  // keys and values below this position are in the pages already
  int score_start, score_stop, num_score_alternatives;  // the known tokens to score
  int num_drafts;  // the last tokens are guesses, and the sampler picks in their places too
  const SamplerOptions* sampler;         // picks the next token, unless null
  std::span<const uint32_t> masks = {};  // for each pick, a bit for each token that it may be
  bool is_long = false;                  // the sequence uses LongRoPE's long factors

  bool picks(int position) const { return sampler && position >= stop - num_drafts; }
};

}  // namespace lockstep
