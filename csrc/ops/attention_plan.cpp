#include "ops/attention_plan.h"

namespace lockstep {
namespace {

static_assert(kSplitSize % AttentionPlan::kBlockPositions == 0);
// With fewer tasks for each thread than this, blocks are cut shorter, and short ones share out
// their splits as well. Longer ones do only if threads would idle, since their partials are large.
constexpr int kTasksPerThread = 8;
constexpr int kShortBlock = 4;
constexpr int kFewQueries = 24;  // fewer would not repay the reading of their keys

}  // namespace

void AttentionPlan::cut_blocks(std::span<const Segment> segments, int size) {
  blocks.clear();
  int num_rows = 0;
  for (const Segment& segment : segments) {
    for (int start = segment.start; start < segment.stop;) {
      const int first_split = shape.first_key(start) / shape.split_size;
      int stop = least(segment.stop, round_up(start + 1, size));
      while (shape.first_key(stop - 1) / shape.split_size > first_split) --stop;
      while (stop > start + 1 && shape.selects(stop - 1)) --stop;
      const auto end_split_of = [&](int position) {
        return ceil_div(shape.end_key(segment, position), shape.split_size);
      };
      const int end_split = end_split_of(start);
      while (end_split_of(stop - 1) > end_split) --stop;
      const int num_query_rows = (stop - start) * shape.queries_per_kv_head();
      blocks.push_back({&segment, num_rows, start, stop, first_split, end_split, num_query_rows,
                        num_query_rows * partial_bytes(shape.padded_head_size)});
      num_rows += stop - start;
      start = stop;
    }
  }
}

void AttentionPlan::make(std::span<const Segment> segments, int num_threads) {
  bool few_tasks = true;
  for (int size = kBlockPositions; few_tasks && size >= kShortBlock; size /= 2) {
    cut_blocks(segments, size);
    few_tasks = std::ssize(blocks) * shape.num_kv_heads < kTasksPerThread * num_threads;
    if (size * shape.queries_per_kv_head() <= kFewQueries) break;
  }
  const bool has_idle_threads = std::ssize(blocks) * shape.num_kv_heads < 2 * num_threads;
  const auto is_shared_out = [&](const Block& block) {
    const bool is_short = block.stop - block.start <= kShortBlock;
    return few_tasks && (is_short || has_idle_threads) && block.num_splits() > 1;
  };
  size_t num_bytes = 0;
  for (const Block& block : blocks) {
    if (is_shared_out(block)) num_bytes += block.num_splits() * block.bytes_per_split;
  }
  shared_partials_.reserve(num_bytes * shape.num_kv_heads);

  tasks.clear();
  merges.clear();
  std::byte* partials = shared_partials_.data();
  for (const Block& block : blocks) {
    if (!is_shared_out(block)) continue;
    // A page's heads lie side by side, so a split's follow each other.
    const size_t bytes_per_head = block.num_splits() * block.bytes_per_split;
    for (int i = 0; i < block.num_splits(); ++i) {
      for (int kv_head = 0; kv_head < shape.num_kv_heads; ++kv_head) {
        std::byte* own = partials + kv_head * bytes_per_head + i * block.bytes_per_split;
        tasks.push_back({&block, kv_head, block.first_split + i, own});
        if (i == 0) merges.push_back(tasks.back());
      }
    }
    partials += shape.num_kv_heads * bytes_per_head;
  }
  // A prompt's blocks follow each other, since they read the same keys. They come from both ends by
  // turns, so that any run of them is about the same work.
  for (int kv_head = 0; kv_head < shape.num_kv_heads; ++kv_head) {
    for (size_t i = 0; i < blocks.size(); ++i) {
      const Block& block = blocks[i % 2 ? i / 2 : blocks.size() - 1 - i / 2];
      if (!is_shared_out(block)) tasks.push_back({&block, kv_head, block.first_split, nullptr});
    }
  }
}

}  // namespace lockstep
