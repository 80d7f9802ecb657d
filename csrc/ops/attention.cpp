#include "ops/attention.h"

#include <algorithm>

#include "kernels/elementary.h"

namespace lockstep {

Attention::Attention(Runtime& runtime, const KvCache& cache)
    : runtime_(runtime), cache_(cache), scratch_(runtime.pool.num_threads()) {}

int Attention::add_layer(AttentionLayer settings, int query_width, int output_width) {
  const CacheLayer& stored = cache_.layer(settings.cache_layer);
  const bool has_levels = cache_.format() == Format::q8;
  const AttentionShape shape{.num_heads = settings.num_heads,
                             .num_kv_heads = stored.num_heads,
                             .head_size = stored.head_size,
                             .padded_head_size = stored.padded_head_size(cache_.format()),
                             .split_size = has_levels ? kLevelSplitSize : kSplitSize,
                             .window = settings.window,
                             .num_selected = settings.num_selected,
                             .pool = settings.pool,
                             .is_causal = settings.is_causal,
                             .sees_spans = settings.sees_spans};
  const int width = shape.num_heads * shape.head_size;
  require(shape.num_heads > 0 && shape.num_heads % shape.num_kv_heads == 0, "uneven head groups");
  require(width <= query_width && 0 <= settings.first_column &&
              settings.first_column + width <= output_width,
          "wrong attention width");
  require(settings.window > 0, "a window cannot be empty");
  require(stored.pool == 1 && shape.pool > 0 && kPageSize % shape.pool == 0 &&
              (!shape.num_selected ||
               (stored.has_values && !has_levels && shape.window == settings.kNoWindow)),
          "this layer cannot select keys");
  require(stored.has_values || shape.window == settings.kNoWindow, "a window needs values");
  require(shape.is_causal || (shape.window == settings.kNoWindow && !shape.num_selected),
          "only causal attention leaves keys out");
  require(settings.sinks.empty() || std::ssize(settings.sinks) == shape.num_heads,
          "each head needs a sink");
  const size_t max_rows = AttentionPlan::kBlockPositions * shape.queries_per_kv_head();
  const auto grow = [](auto& items, size_t size) { items.resize(std::max(items.size(), size)); };
  for (Scratch& scratch : scratch_) {
    grow(scratch.queries, max_rows * shape.padded_head_size);
    grow(scratch.first_keys, max_rows);
    grow(scratch.end_keys, max_rows);
    const size_t num_bytes = 2 * max_rows * partial_bytes(shape.padded_head_size);
    scratch.partials.reserve(std::max(scratch.partials.num_bytes(), num_bytes));
    if (stored.has_values && !shape.num_selected) continue;
    const size_t split_bytes = 2 * kSplitSize * cache_.row_bytes(settings.cache_layer);
    scratch.pages.reserve(std::max(scratch.pages.num_bytes(), split_bytes));
  }
  const auto plan = std::ranges::find(plans_, shape, &AttentionPlan::shape);
  layers_.push_back(
      {settings, stored.group, plan == plans_.end() ? plans_.emplace_back(shape) : *plan});
  return static_cast<int>(layers_.size()) - 1;
}

void Attention::begin_step(std::span<const Segment> segments) {
  for (AttentionPlan& plan : plans_) plan.make(segments, runtime_.pool.num_threads());
}

void Attention::apply(int index, const Rows& queries, const Rows* selection, Rows& output) {
  selection_ = selection;
  ThreadPool& pool = runtime_.pool;
  const Layer& layer = layers_[index];
  const AttentionPlan& plan = layer.plan;
  pool.for_each(static_cast<int>(plan.tasks.size()),
                [&](int task, int thread) { run_task(layer, task, queries, output, thread); });
  pool.for_each(static_cast<int>(plan.merges.size()), [&](int merge, int) {
    const Task& task = plan.merges[merge];
    const Block& block = *task.block;
    for (int i = 1; i < block.num_splits(); ++i) {
      merge_rows(layer, block, task.partials, task.partials + i * block.bytes_per_split);
    }
    write_rows(layer, task, task.partials, output);
  });
}

// Pages that the window has left may be another sequence's by now, so none of them is listed.
void Attention::list_pages(const Layer& layer, const Task& task, int split, int count,
                           const std::byte** pages) const {
  const int first_page = layer.plan.shape.first_key(task.block->start) / kPageSize;
  const int last_page = (layer.plan.end_position(*task.block) - 1) / kPageSize;
  const std::vector<int32_t>& table = task.block->segment->pages[layer.cache_group];
  for (int i = 0; i < count; ++i) {
    const int index =
        std::clamp(split * (layer.plan.shape.split_size / kPageSize) + i, first_page, last_page);
    pages[i] = cache_.head(table[index], layer.cache_layer, task.kv_head);
  }
}

// Lays a split out as the kernels read it, from selected keys or from keys that are the values too.
void Attention::stage_pages(const Layer& layer, const Task& task, int split,
                            const std::byte** pages, Scratch& scratch) const {
  const AttentionShape& shape = layer.plan.shape;
  const Block& block = *task.block;
  const std::vector<int32_t>& table = block.segment->pages[layer.cache_group];
  const size_t page_bytes = 2 * kPageSize * cache_.row_bytes(layer.cache_layer);
  const int origin = split * kSplitSize;
  const int end = least(origin + kSplitSize, shape.end_key(*block.segment, block.stop - 1));
  const auto staged = [&](int key) {
    return scratch.pages.data() + (least(key, end - 1) - origin) / kPageSize * page_bytes;
  };
  for (int i = 0; i < kPagesPerSplit; ++i) pages[i] = staged(origin + i * kPageSize);
  if (!shape.selects(block.start)) {
    for (int key = origin; key < end; key += kPageSize) {
      cache_.unfold(table[key / kPageSize], layer.cache_layer, task.kv_head, staged(key));
    }
    return;
  }
  const float* groups = selection_->row(block.first_row);
  for (int key = origin; key < end; key += shape.pool) {
    const int position = static_cast<int>(groups[key / shape.pool]) * shape.pool;
    cache_.copy_slots(table[position / kPageSize], layer.cache_layer, task.kv_head,
                      position % kPageSize, shape.pool, staged(key), key % kPageSize);
  }
}

void Attention::run_task(const Layer& layer, int index, const Rows& queries, Rows& output,
                         int thread) {
  const std::vector<Task>& tasks = layer.plan.tasks;
  const Task &task = tasks[index], &next_task = tasks[(index + 1) % tasks.size()];
  const Block& block = *task.block;
  Scratch& scratch = scratch_[thread];
  const AttentionShape& shape = layer.plan.shape;
  const int size = shape.head_size, padded = shape.padded_head_size;
  const int group = shape.queries_per_kv_head(), num_rows = block.num_query_rows;
  for (int row = 0; row < num_rows; ++row) {
    const int head = task.kv_head * group + row % group;
    float* own = &scratch.queries[row * padded];
    std::copy_n(queries.row(block.first_row + row / group) + head * size, size, own);
    std::fill(own + size, own + padded, 0.0f);  // a layer of another shape may have left some
  }

  const auto attend = [&](int split, std::byte* partials) {
    const std::byte *pages[kLevelSplitSize / kPageSize], *next_pages[kLevelSplitSize / kPageSize];
    const bool has_levels = cache_.format() == Format::q8;
    const int origin = split * shape.split_size;
    const int num_keys = round_up(layer.plan.end_position(block) - origin, kKeyTile);
    const int count = has_levels ? least(kLevelSplitSize, num_keys) / kPageSize : kPagesPerSplit;
    const bool is_staged =
        shape.selects(block.start) || !cache_.layer(layer.cache_layer).has_values;
    is_staged ? stage_pages(layer, task, split, pages, scratch)
              : list_pages(layer, task, split, count, pages);
    if (is_staged) {
      std::copy_n(pages, count, next_pages);
    } else if (task.partials || split + 1 == block.end_split) {
      list_pages(layer, next_task, next_task.split, count, next_pages);
    } else {
      list_pages(layer, task, split + 1, count, next_pages);
    }
    for (int row = 0; row < num_rows; ++row) {
      const int position = block.start + row / group;
      scratch.first_keys[row] = std::max(0, shape.first_key(position) - origin);
      scratch.end_keys[row] =
          least(shape.split_size, shape.end_key(*block.segment, position) - origin);
    }
    const Kernels& kernels = runtime_.kernels;
    (has_levels ? kernels.attend_levels : kernels.attend[index_of(cache_.format())])(
        {scratch.queries.data(), scratch.first_keys.data(), scratch.end_keys.data(), num_rows,
         padded, layer.scale, pages, next_pages, partials});
  };

  if (task.partials) return attend(task.split, task.partials);
  std::byte *state = scratch.partials.data(), *next = state + block.bytes_per_split;
  attend(task.split, state);
  for (int split = task.split + 1; split < block.end_split; ++split) {
    attend(split, next);
    merge_rows(layer, block, state, next);
  }
  write_rows(layer, task, state, output);
}

void Attention::merge_rows(const Layer& layer, const Block& block, std::byte* state,
                           std::byte* next) const {
  const int size = layer.plan.shape.padded_head_size;
  for (int row = 0; row < block.num_query_rows; ++row) {
    runtime_.kernels.merge(partial_at(state, row, size), partial_at(next, row, size), size);
  }
}

void Attention::write_rows(const Layer& layer, const Task& task, std::byte* state,
                           Rows& output) const {
  const AttentionShape& shape = layer.plan.shape;
  const int size = shape.head_size, group = shape.queries_per_kv_head();
  // In q8 a whole weight is 255, and the sums are rotated. Doing that again multiplies them by 64.
  const bool has_levels = cache_.format() == Format::q8;
  const float unit = has_levels ? 255 : 1;
  for (int row = 0; row < task.block->num_query_rows; ++row) {
    Partial& partial = partial_at(state, row, shape.padded_head_size);
    const int head = task.kv_head * group + row % group;
    float total = partial.total;
    if (!layer.sinks.empty()) total += unit * exponential(layer.sinks[head] - partial.maximum);
    if (has_levels) runtime_.kernels.hadamard(values_of(partial), shape.padded_head_size);
    const float inverse = 1.0f / (has_levels ? total * kGroupSize : total);
    float* target =
        output.row(task.block->first_row + row / group) + layer.first_column + head * size;
    for (int d = 0; d < size; ++d) target[d] = values_of(partial)[d] * inverse;
  }
}

}  // namespace lockstep
