// One sequence's share of a step. It mirrors `Segment` in lockstep/engine/plan.py.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace lockstep {

struct SamplerOptions;

// The most tokens that a recurrent layer keeps beside its state, as MAX_UNCOMMITTED in Python.
constexpr int kMaxUncommitted = 8;

struct StateUse {
  int slot = -1;
  int position = 0;  // of the slot's state. The tokens from there to `start` are replayed.
  int commit = 0;    // its position after the step
  std::vector<std::pair<int, int>> snapshots = {};  // (position, slot), in (position, commit]
};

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
  StateUse state = {};                   // for a model with recurrent layers
  int second_start = 0;                  // if the tokens are a pair of texts
  int adapter = 0;                       // its number in the program, if it has one

  bool picks(int position) const { return sampler && position >= stop - num_drafts; }
};

}  // namespace lockstep
