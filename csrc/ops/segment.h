// One sequence's share of a step. It mirrors `Segment` in lockstep/engine/plan.py.
#pragma once

#include <array>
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

// The tokens of an image, row by row.
struct Span {
  int start, height, width;
  int stop() const { return start + height * width; }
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
  std::vector<Span> spans = {};          // of the whole sequence, in order

  const Span* span_at(int position) const {
    for (const Span& span : spans) {
      if (span.start <= position && position < span.stop()) return &span;
    }
    return nullptr;
  }
  // Returns a token's time, row and column. An image moves all three on by its longer side.
  std::array<int, 3> place_of(int position) const {
    int time = position;
    for (const Span& span : spans) {
      const int index = position - span.start;
      if (index < 0) break;
      if (position < span.stop()) {
        time -= index;
        return {time, time + index / span.width, time + index % span.width};
      }
      time -= span.height * span.width - (span.height > span.width ? span.height : span.width);
    }
    return {time, time, time};
  }
  bool picks(int position) const { return sampler && position >= stop - num_drafts; }
};

}  // namespace lockstep
