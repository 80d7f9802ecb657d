// Cuts a step's attention into tasks, for all layers with one shape and window.
#pragma once

#include <span>
#include <vector>

#include "base/memory.h"
#include "kernels/kernels.h"
#include "ops/segment.h"

namespace lockstep {

struct AttentionShape {
  int num_heads, num_kv_heads, head_size, padded_head_size, split_size;
  int window;  // a position sees so many keys, its own included
  // If set, it sees only so many groups of `pool` keys and its own unfinished group, closed up.
  int num_selected = 0, pool = 1;
  bool is_causal = true;    // or else a position sees its whole segment
  bool sees_spans = false;  // a position in an image sees all of it
  int queries_per_kv_head() const { return num_heads / num_kv_heads; }
  int first_key(int position) const { return position < window ? 0 : position + 1 - window; }
  bool selects(int position) const { return num_selected && (position + 1) / pool > num_selected; }
  int end_key(const Segment& segment, int position) const {
    if (!is_causal) return segment.stop;
    if (const Span* span = sees_spans ? segment.span_at(position) : nullptr) return span->stop();
    return selects(position) ? num_selected * pool + (position + 1) % pool : position + 1;
  }
  bool operator==(const AttentionShape&) const = default;
};

class AttentionPlan {
 public:
  static constexpr int kBlockPositions = 32;

  // Neighbouring positions of one segment. Their keys begin in one split, and end in one.
  // A position that selects its keys is alone.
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

  explicit AttentionPlan(const AttentionShape& layers_shape) : shape(layers_shape) {}

  void make(std::span<const Segment> segments, int num_threads);
  // Returns the position after the last key that the block may see.
  int end_position(const Block& block) const {
    return shape.num_selected ? block.stop : shape.end_key(*block.segment, block.stop - 1);
  }

  const AttentionShape shape;
  std::vector<Block> blocks;
  std::vector<Task> tasks;
  std::vector<Task> merges;  // the first task of each block and head whose splits are shared out

 private:
  void cut_blocks(std::span<const Segment> segments, int size);

  Memory shared_partials_;
};

}  // namespace lockstep
