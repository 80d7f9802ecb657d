// The gated delta rule and Mamba-2, token by token in prompts too, so that no chunk's size can
// change a bit.
#pragma once

#include "cache/state_pool.h"
#include "ops/gather.h"
#include "ops/segment.h"

namespace lockstep {

struct ScanShape {
  int num_key_heads, num_value_heads, key_size, value_size;
  bool is_tiled;  // value head h uses key head h % num_key_heads, and not that of its run
  Columns heads;  // the value heads that this rank computes
};

// Each head's state is its matrix, and then a ring of the tokens that are not committed to it yet.
// A later step replays those that proved right.
class Scan {
 public:
  static size_t state_floats(const ScanShape& shape);

  // A head's decay is exp(rate * softplus(a + bias)). `offset` is its state's in a slot.
  // With `skips` it is Mamba-2, which adds each head's values times its skip to the result.
  Scan(const ScanShape& shape, std::vector<float> rates, std::vector<float> biases,
       std::vector<float> skips, size_t offset);

  const ScanShape& shape() const { return shape_; }
  int num_gates() const { return (skips_.empty() ? 2 : 1) * shape_.num_value_heads; }
  size_t state_end() const { return offset_ + state_floats(shape_); }
  // A row of `qkv` is all queries, keys and values, and one of `gates` is each head's b, then a.
  // Mamba-2 has the values first and the queries last, and no b.
  void apply(Runtime& runtime, std::span<const Segment> segments, const StatePool& states,
             const Rows& qkv, const Rows& gates, Rows& output, std::vector<Memory>& scratch) const;

 private:
  void prepare(const Kernels& kernels, const float* qkv, const float* gates, int head,
               float* token) const;

  ScanShape shape_;
  std::vector<float> rates_, biases_, skips_, query_gains_, key_gains_;
  size_t offset_;
};

}  // namespace lockstep
