// Causal attention over paged keys and values, with RoPE, cut into tasks.
//
// Keys are reduced in splits of 256 at absolute positions, and splits merge left to right. That is
// the same recurrence for a prompt token and a generated one, on one thread or on many.
#pragma once

#include <span>
#include <vector>

#include "model/kv_cache.h"
#include "model/rows.h"
#include "model/segment.h"

namespace lockstep {

struct Rope {
  std::vector<float> frequencies;  // one for each rotated pair; none without RoPE
  float amplitude = 1;
};

class Attention {
 public:
  Attention(Runtime& runtime, const AttentionShape& shape, Rope rope, Format kv_format,
            int num_pages);

  const AttentionShape& shape() const { return shape_; }
  const KvCache& cache() const { return cache_; }

  // Plans the tasks that every layer of this step runs. The segments must outlive the step.
  void begin_step(std::span<const Segment> segments);
  // A row of `qkv` is all query heads, then key heads, then value heads. It is rotated in place.
  // All of the step's keys are stored before any is read, so a segment may use another's new pages.
  void apply(int layer, float scale, Rows& qkv, Rows& output);

 private:
  // Neighbouring positions of one segment. They all end in the same split.
  struct Block {
    const Segment* segment;
    int first_row, start, stop;
    int num_splits() const { return ceil_div(stop, kSplitSize); }
  };
  // One KV head of a block, over all its splits or, if `partials` is set, a single one.
  struct Task {
    const Block* block;
    int kv_head, split;
    std::byte* partials;
  };

  void plan_tasks();
  void store_block(int layer, const Block& block, int kv_head, Rows& qkv) const;
  void list_pages(int layer, const Task& task, int split, const std::byte** pages) const;
  void run_task(int layer, float scale, int index, const Rows& qkv, Rows& output, int thread);
  void merge_rows(const Block& block, std::byte* state, std::byte* next) const;
  void write_rows(const Block& block, int kv_head, std::byte* state, Rows& output) const;
  int num_query_rows(const Block& block) const {
    return (block.stop - block.start) * shape_.group_size();
  }
  size_t bytes_per_split(const Block& block) const {
    return num_query_rows(block) * partial_bytes(shape_.padded_head_size());
  }

  Runtime& runtime_;
  AttentionShape shape_;
  Rope rope_;
  KvCache cache_;
  std::vector<Block> blocks_;
  std::vector<Task> tasks_, merges_;
  std::vector<float> angles_;  // for each row: cosines, then sines
  Memory shared_partials_;
  struct Scratch {
    std::vector<float> queries;
    std::vector<int> num_keys;
    Memory partials;
  };
  std::vector<Scratch> scratch_;  // one for each thread
};

}  // namespace lockstep
