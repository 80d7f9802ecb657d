#include "ops/indexer.h"

#include <algorithm>
#include <functional>

#include "base/floats.h"
#include "cache/transpose.h"

namespace lockstep {
namespace {

constexpr int kBlockPositions = 32;
constexpr size_t kScoresAtOnce = 1 << 20;

}  // namespace

void Indexer::apply(std::span<const Segment> segments, int cache_layer, const Rows& queries,
                    Rows& output) {
  const int size = head_size(), num_heads = queries.width() / size;
  const int pool = cache_.layer(cache_layer).pool, first_to_choose = output.width() * pool - 1;
  heads_.resize(queries.num_rows() * num_heads);
  for_each_row(runtime_, heads_.num_rows(), [&](int row) {
    std::copy_n(queries.row(row / num_heads) + row % num_heads * size, size, heads_.row(row));
    heads_.clear_padding(row);
  });
  int first_row = 0;
  for (const Segment& segment : segments) {
    for (int start = std::max(segment.start, first_to_choose); start < segment.stop;) {
      const int stop = least(segment.stop, start + kBlockPositions);
      const Block& block = blocks_.emplace_back(Block{&segment, first_row + start - segment.start,
                                                      start, stop, stop / pool, scores_.size()});
      scores_.resize(scores_.size() + (stop - start) * block.stride());
      if (scores_.size() > kScoresAtOnce) choose(cache_layer, num_heads, output);
      start = stop;
    }
    first_row += segment.stop - segment.start;
  }
  choose(cache_layer, num_heads, output);
}

// Scores the blocks that have been listed, writes their rows, and forgets them.
void Indexer::choose(int cache_layer, int num_heads, Rows& output) {
  std::vector<std::pair<const Block*, int>> panels, rows;
  for (const Block& block : blocks_) {
    for (int g = 0; g < block.num_groups; g += kPanelColumns) panels.emplace_back(&block, g);
    for (int i = 0; i < block.stop - block.start; ++i) rows.emplace_back(&block, i);
  }
  const size_t panel_bytes = panel_bytes_of(cache_.format(), heads_.padded_width());
  for (Scratch& scratch : scratch_) scratch.panel.reserve(panel_bytes);
  runtime_.pool.for_each(static_cast<int>(panels.size()), [&](int task, int thread) {
    score(*panels[task].first, cache_layer, num_heads, panels[task].second, thread);
  });
  runtime_.pool.for_each(static_cast<int>(rows.size()), [&](int task, int thread) {
    const auto [block, index] = rows[task];
    const int num_groups = (block->start + index + 1) / cache_.layer(cache_layer).pool;
    const float* scores = &scores_[block->first_score + index * block->stride()];
    // No score is negative, so its bits sort as it does.
    std::vector<uint64_t>& ranks = scratch_[thread].ranks;
    ranks.resize(num_groups);
    for (int g = 0; g < num_groups; ++g) ranks[g] = uint64_t{~to_bits(scores[g])} << 32 | g;
    const int count = output.width() - 1;
    std::ranges::nth_element(ranks, ranks.begin() + count);
    const uint64_t first_left_out = ranks[count];
    float* chosen = output.row(block->first_row + index);
    for (int g = 0; g < num_groups; ++g) {
      if ((uint64_t{~to_bits(scores[g])} << 32 | g) < first_left_out)
        *chosen++ = static_cast<float>(g);
    }
    *chosen = static_cast<float>(num_groups);
  });
  blocks_.clear();
  scores_.clear();
}

// The keys of 32 groups make a panel, which the queries multiply as they would weights.
void Indexer::score(const Block& block, int cache_layer, int num_heads, int first_group,
                    int thread) {
  const CacheLayer& stored = cache_.layer(cache_layer);
  const std::byte* keys[kPanelColumns];
  for (int i = 0; i < kPanelColumns; ++i) {
    const int position = least(first_group + i, block.num_groups - 1) * stored.pool;
    const int page = block.segment->pages[stored.group][position / kPageSize];
    keys[i] = cache_.key(page, cache_layer, 0, position % kPageSize);
  }
  // The product reads past the keys' width, where the panel keeps the zeros that it began with.
  std::byte* columns = scratch_[thread].panel.data();
  transpose(cache_.format(), keys, stored.padded_head_size(cache_.format()), columns);

  const Product& product = runtime_.kernels.products[index_of(cache_.format())];
  const int num_rows = (block.stop - block.start) * num_heads;
  for (int first = 0; first < num_rows; first += product.tile_rows) {
    alignas(64) float dots[kMaxTileRows * kPanelColumns];
    const Tile tile{reinterpret_cast<std::byte*>(heads_.row(block.first_row * num_heads + first)),
                    least(product.tile_rows, num_rows - first),
                    heads_.padded_width(),
                    heads_.stride(),
                    nullptr,
                    nullptr};
    product.multiply(tile, {columns, columns, 0, 0, 1, 0}, dots);
    for (int row = 0; row < tile.num_rows; ++row) {
      const size_t own = block.first_score + (first + row) / num_heads * block.stride();
      float* __restrict scores = &scores_[own + first_group];
      const float* dot = dots + row * kPanelColumns;
      for (int i = 0; i < kPanelColumns; ++i) scores[i] += dot[i] > 0 ? dot[i] : 0.0f;
    }
  }
}

}  // namespace lockstep
