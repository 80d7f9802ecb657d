// A causal convolution of each channel over the last few tokens, and its activation.
#pragma once

#include "cache/state_pool.h"
#include "ops/rows.h"
#include "ops/runtime.h"
#include "ops/segment.h"

namespace lockstep {

// Its state is a ring of the last inputs, by position. The ring has room for draft tokens too, so
// those that prove wrong are simply written over.
class Convolution {
 public:
  static size_t state_floats(int width, int reach);

  // `weights` is the bias and then [taps][width], the oldest token's first. The taps lie
  // `dilation` tokens apart. `offset` is its state's in a slot.
  Convolution(std::span<const float> weights, int width, int dilation, Activation activation,
              size_t offset);

  int width() const { return width_; }
  size_t state_end() const { return offset_ + state_floats(width_, reach_); }
  void apply(Runtime& runtime, std::span<const Segment> segments, const StatePool& states,
             const Rows& input, Rows& output);

 private:
  struct Place {
    const Segment* segment;
    int position;
  };

  float* in_ring(const StatePool& states, int slot, int position) const;

  int width_, num_taps_, dilation_;
  int reach_;  // how many tokens back the oldest tap is
  Activation activation_;
  size_t offset_;
  std::vector<float> weights_, zeros_;
  std::vector<Place> places_;    // of each row of the step
  std::vector<int> first_rows_;  // of each segment
};

}  // namespace lockstep
