// Cuts a step's attention into tasks, for all layers with one window.
#pragma once

#include <span>
#include <vector>

#include "cache/kv_cache.h"
#include "ops/segment.h"

namespace lockstep {

class AttentionPlan {
 public:
  static constexpr int kBlockPositions = 32;

  // Neighbouring positions of one segment. Their keys begin in one split, and end in one.
  struct Block {
    const Segment* segment;
    int first_row, start, stop;
    int first_split, end_split;
    int num_query_rows;
    size_t bytes_per_split;  // of its partials
    int num_splits() const { return end_split - first_split; }
  };
  // One KV head of a block: all its splits from `split` on or, if `partials` is set, that one.
  struct Task {
    const Block* block;
    int kv_head, split;
    std::byte* partials;
  };

  // A position sees so many keys, its own included.
  explicit AttentionPlan(int window) : window_(window) {}

  int window() const { return window_; }
  int first_key(int position) const { return position < window_ ? 0 : position + 1 - window_; }
  void make(std::span<const Segment> segments, const AttentionShape& shape, int num_threads);

  std::vector<Block> blocks;
  std::vector<Task> tasks;
  std::vector<Task> merges;  // the first task of each block and head whose splits are shared out

 private:
  void cut_blocks(std::span<const Segment> segments, const AttentionShape& shape);

  int window_;
  Memory shared_partials_;
};

}  // namespace lockstep
