// Causal attention over paged keys and values, with RoPE, windows and sinks.
//
// Keys are reduced in splits of 256 at absolute positions, and splits merge left to right. That is
// the same recurrence for a prompt token and a generated one, on one thread or on many.
#pragma once

#include <deque>
#include <limits>

#include "ops/attention_plan.h"
#include "ops/rows.h"

namespace lockstep {

struct Rope {
  std::vector<float> frequencies;  // one for each rotated pair; none without RoPE
  float amplitude = 1;
  std::vector<float> long_frequencies = {};  // LongRoPE's, for the segments that are long
  bool operator==(const Rope&) const = default;
};

struct AttentionLayer {
  static constexpr int kNoWindow = std::numeric_limits<int>::max();

  float scale;
  Rope rope = {};
  int window = kNoWindow;
  // Unless empty, each query and key head passes an RMS norm with these weights, before RoPE.
  std::vector<float> query_gains = {}, key_gains = {};
  float epsilon = 0;
  // Unless empty, a score for each query head that joins its softmax, and has no value.
  std::vector<float> sinks = {};
  int first_column = 0;  // of the output, which other ranks' heads may share
};

class Attention {
 public:
  Attention(Runtime& runtime, const AttentionShape& shape, Format kv_format, int num_pages);

  const AttentionShape& shape() const { return shape_; }
  const KvCache& cache() const { return cache_; }

  // Returns its number.
  int add_layer(AttentionLayer settings);
  // The segments must outlive the step.
  void begin_step(std::span<const Segment> segments);
  // A row of `qkv` is all query heads, then key heads, then value heads. It is rotated in place.
  // All of the step's keys are stored before any is read, so a segment may use another's new pages.
  void apply(int layer, Rows& qkv, Rows& output);

 private:
  using Block = AttentionPlan::Block;
  using Task = AttentionPlan::Task;

  struct Angles {
    Rope rope;
    std::vector<float> rows = {};  // for each row of the step: cosines, then sines
  };
  struct Layer : AttentionLayer {
    int index;
    const AttentionPlan& plan;
    const Angles& angles;
  };
  struct Scratch {
    std::vector<float> queries;
    std::vector<int> first_keys, end_keys;
    Memory partials;
  };

  void compute_angles(Angles& angles) const;
  void store_block(const Layer& layer, const Block& block, int kv_head, Rows& qkv) const;
  void list_pages(const Layer& layer, const Task& task, int split, const std::byte** pages) const;
  void run_task(const Layer& layer, int index, const Rows& qkv, Rows& output, int thread);
  void merge_rows(const Block& block, std::byte* state, std::byte* next) const;
  void write_rows(const Layer& layer, const Task& task, std::byte* state, Rows& output) const;

  Runtime& runtime_;
  AttentionShape shape_;
  KvCache cache_;
  std::vector<Layer> layers_;
  // Layers share these. Deques, since they hold references.
  std::deque<AttentionPlan> plans_;
  std::deque<Angles> angles_;
  std::vector<Scratch> scratch_;  // one for each thread
};

}  // namespace lockstep
