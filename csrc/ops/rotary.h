// All between a layer's projection and its attention: QK norm, RoPE, and the write to the KV cache.
#pragma once

#include <deque>
#include <optional>

#include "cache/kv_cache.h"
#include "ops/rows.h"
#include "ops/runtime.h"
#include "ops/segment.h"

namespace lockstep {

struct Rope {
  std::vector<float> frequencies;  // one for each rotated pair; none without RoPE
  float amplitude = 1;
  std::vector<float> long_frequencies = {};  // LongRoPE's, for the segments that are long
  int delay = 0;                             // a row turns as if it were so many positions earlier
  // Queries are scaled by 1 + query_growth * log(1 + floor(position / growth_period)).
  float query_growth = 0;
  int growth_period = 1;
  std::vector<int> axes = {};  // if any: which part of Segment::place_of turns each pair
  bool operator==(const Rope&) const = default;
};

struct RotaryLayer {
  int num_heads, head_size;        // of the queries, if there are any
  std::optional<int> cache_layer;  // without one, there are only queries
  Rope rope = {};
  // The weights of an RMS norm before RoPE: for queries, keys and values, as far as there are any.
  std::vector<std::vector<float>> gains = {};
  float epsilon = 0;
};

class Rotary {
 public:
  Rotary(Runtime& runtime, const KvCache& cache) : runtime_(runtime), cache_(cache) {}

  // Returns its number. `width` is that of the rows that it will get.
  int add_layer(RotaryLayer settings, int width);
  // The segments must outlive the step.
  void begin_step(std::span<const Segment> segments);
  // A row of `qkv` is all query heads, then key heads, then any value heads. It is rotated in
  // place.
  void apply(int layer, Rows& qkv) const;

 private:
  // Neighbouring positions of one segment.
  struct Block {
    const Segment* segment;
    int first_row, start, stop;
  };
  struct Angles {
    Rope rope;
    std::vector<float> rows = {};  // for each row of the step: cosines, then sines
    std::vector<float> query_scales = {};
  };
  struct Layer : RotaryLayer {
    int num_kv_heads;
    const Angles& angles;
  };

  void compute_angles(Angles& angles, int num_rows) const;
  void apply_block(const Layer& layer, const Block& block, int kv_head, Rows& qkv) const;

  Runtime& runtime_;
  const KvCache& cache_;
  std::vector<Layer> layers_;
  std::deque<Angles> angles_;  // layers share these; a deque, since they hold references
  std::vector<Block> blocks_;
};

}  // namespace lockstep
