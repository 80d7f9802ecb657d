#include "ops/convolution.h"

namespace lockstep {

size_t Convolution::state_floats(int width, int reach) {
  return static_cast<size_t>(reach + kMaxUncommitted) * round_up(width, kLanes);
}

Convolution::Convolution(std::span<const float> weights, int width, int dilation,
                         Activation activation, size_t offset)
    : width_(width),
      num_taps_(static_cast<int>(weights.size()) / width - 1),
      dilation_(dilation),
      reach_((num_taps_ - 1) * dilation),
      activation_(activation),
      offset_(offset),
      weights_(weights.begin(), weights.end()),
      zeros_(width) {
  require(0 < num_taps_ && num_taps_ <= kMaxTaps && dilation > 0, "unsupported number of taps");
}

float* Convolution::in_ring(const StatePool& states, int slot, int position) const {
  const size_t index = position % (reach_ + kMaxUncommitted);
  return states.slot(slot) + offset_ + index * round_up(width_, kLanes);
}

void Convolution::apply(Runtime& runtime, std::span<const Segment> segments,
                        const StatePool& states, const Rows& input, Rows& output) {
  places_.clear();
  first_rows_.clear();
  for (const Segment& segment : segments) {
    first_rows_.push_back(static_cast<int>(places_.size()));
    for (int p = segment.start; p < segment.stop; ++p) places_.push_back({&segment, p});
  }
  const auto input_at = [&](const Segment& segment, int position) -> const float* {
    if (position < 0) return zeros_.data();
    if (position < segment.start) return in_ring(states, segment.state.slot, position);
    return input.row(first_rows_[&segment - segments.data()] + position - segment.start);
  };

  for_each_row(runtime, input.num_rows(), [&](int row) {
    const auto [segment, position] = places_[row];
    const float* taps[kMaxTaps];
    for (int i = 0; i < num_taps_; ++i)
      taps[i] = input_at(*segment, position - reach_ + i * dilation_);
    runtime.kernels.convolve(taps, weights_.data(), num_taps_, width_, activation_,
                             output.row(row));
  });

  runtime.pool.for_each(static_cast<int>(segments.size()), [&](int index, int) {
    const Segment& segment = segments[index];
    const auto keep = [&](int slot, int begin, int end) {
      for (int position = std::max(0, begin); position < end; ++position) {
        std::copy_n(input_at(segment, position), width_, in_ring(states, slot, position));
      }
    };
    // Snapshots go first, since they may need what the sequence's own ring is about to lose.
    for (const auto& [end, slot] : segment.state.snapshots) keep(slot, end - reach_, end);
    const int oldest = segment.state.commit - reach_;
    keep(segment.state.slot, std::max(segment.start, oldest), segment.stop);
  });
}

}  // namespace lockstep
