// Attention over paged keys and values, with sliding windows, sinks and selected keys.
//
// Keys are reduced in splits of 256 (1,024 in q8) at absolute positions, and splits merge left to
// right. That is the same recurrence for a prompt token and a generated one, on one thread or on
// many.
#pragma once

#include <deque>
#include <limits>

#include "cache/kv_cache.h"
#include "ops/attention_plan.h"
#include "ops/rows.h"
#include "ops/runtime.h"

namespace lockstep {

struct AttentionLayer {
  static constexpr int kNoWindow = std::numeric_limits<int>::max();

  int num_heads, cache_layer;
  float scale;
  int window = kNoWindow;
  // Unless empty, one extra logit for each query head, in the softmax's denominator.
  std::vector<float> sinks = {};
  int first_column = 0;            // of the output, which other ranks' heads may share
  int num_selected = 0, pool = 1;  // see AttentionShape
  bool is_causal = true, sees_spans = false;
};

class Attention {
 public:
  Attention(Runtime& runtime, const KvCache& cache);

  // Returns its number. The widths are those of the rows that it will get.
  int add_layer(AttentionLayer settings, int query_width, int output_width);
  // The segments must outlive the step.
  void begin_step(std::span<const Segment> segments);
  // All of the step's keys are stored by now, so a segment may use another's new pages.
  // `selection` is an Indexer's result, for a layer that selects.
  void apply(int layer, const Rows& queries, const Rows* selection, Rows& output);

 private:
  using Block = AttentionPlan::Block;
  using Task = AttentionPlan::Task;

  struct Layer : AttentionLayer {
    int cache_group;
    const AttentionPlan& plan;
  };
  struct Scratch {
    std::vector<float> queries;
    std::vector<int> first_keys, end_keys;
    Memory partials, pages;
  };

  void list_pages(const Layer& layer, const Task& task, int split, int count,
                  const std::byte** pages) const;
  void stage_pages(const Layer& layer, const Task& task, int split, const std::byte** pages,
                   Scratch& scratch) const;
  void run_task(const Layer& layer, int index, const Rows& queries, Rows& output, int thread);
  void merge_rows(const Layer& layer, const Block& block, std::byte* state, std::byte* next) const;
  void write_rows(const Layer& layer, const Task& task, std::byte* state, Rows& output) const;

  Runtime& runtime_;
  const KvCache& cache_;
  const Rows* selection_ = nullptr;  // of the layer that is running
  std::vector<Layer> layers_;
  std::deque<AttentionPlan> plans_;  // layers share these; a deque, since they hold references
  std::vector<Scratch> scratch_;     // one for each thread
};

}  // namespace lockstep
