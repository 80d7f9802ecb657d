// The gated delta rule, token by token in prompts too, so that no chunk's size can change a bit.
#pragma once

#include "cache/state_pool.h"
#include "ops/gather.h"
#include "ops/segment.h"

namespace lockstep {

struct DeltaShape {
  int num_key_heads, num_value_heads, key_size, value_size;
  bool is_tiled;  // value head h uses key head h % num_key_heads, and not that of its run
  Columns heads;  // the value heads that this rank computes
};

// Each head's state is its matrix, and then a ring of the tokens that are not committed to it yet.
// A later step replays those that proved right.
class DeltaRule {
 public:
  static size_t state_floats(const DeltaShape& shape);

  // A head's decay is exp(rate * softplus(a + bias)). `offset` is its state's in a slot.
  DeltaRule(const DeltaShape& shape, std::vector<float> rates, std::vector<float> biases,
            size_t offset);

  const DeltaShape& shape() const { return shape_; }
  size_t state_end() const { return offset_ + state_floats(shape_); }
  // A row of `qkv` is all queries, keys and values, and one of `gates` is each head's b, then a.
  void apply(Runtime& runtime, std::span<const Segment> segments, const StatePool& states,
             const Rows& qkv, const Rows& gates, Rows& output, std::vector<Memory>& scratch) const;

 private:
  void prepare(const Kernels& kernels, const float* qkv, const float* gates, int head,
               float* token) const;

  DeltaShape shape_;
  std::vector<float> rates_, biases_, query_gains_, key_gains_;
  size_t offset_;
};

}  // namespace lockstep
