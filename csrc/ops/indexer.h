// Chooses the keys of sparse attention: the groups of tokens whose pooled keys score best.
//
// A score is the sum over the heads of relu(query . key). Ties go to the lowest position.
#pragma once

#include "cache/kv_cache.h"
#include "ops/rows.h"
#include "ops/runtime.h"
#include "ops/segment.h"

namespace lockstep {

// Holds the buffers, which all layers share.
class Indexer {
 public:
  Indexer(Runtime& runtime, const KvCache& cache, int head_size)
      : runtime_(runtime), cache_(cache), heads_(head_size), scratch_(runtime.pool.num_threads()) {}

  int head_size() const { return heads_.width(); }
  // A row of `output` is the best groups' numbers in ascending order, and then that of the row's
  // unfinished group. Rows that have no more groups than that are left out.
  void apply(std::span<const Segment> segments, int cache_layer, const Rows& queries, Rows& output);

 private:
  // Neighbouring positions of one segment.
  struct Block {
    const Segment* segment;
    int first_row, start, stop, num_groups;
    size_t first_score;
    size_t stride() const { return round_up(num_groups, kPanelColumns); }
  };
  struct Scratch {
    Memory panel;
    std::vector<uint64_t> ranks;
  };

  void choose(int cache_layer, int num_heads, Rows& output);
  void score(const Block& block, int cache_layer, int num_heads, int first_group, int thread);

  Runtime& runtime_;
  const KvCache& cache_;
  Rows heads_;  // a row for each head of each query
  std::vector<Block> blocks_;
  std::vector<float> scores_;
  std::vector<Scratch> scratch_;  // one for each thread
};

}  // namespace lockstep
