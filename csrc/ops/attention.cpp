#include "ops/attention.h"

#include <algorithm>

#include "base/precise.h"
#include "kernels/elementary.h"

namespace lockstep {
namespace {

constexpr float kNoBias[kMaxHeadSize] = {};

}  // namespace

Attention::Attention(Runtime& runtime, const AttentionShape& shape, Format kv_format, int num_pages)
    : runtime_(runtime), shape_(shape), cache_(shape, kv_format, num_pages) {
  require(shape.num_kv_heads > 0 && shape.num_heads % shape.num_kv_heads == 0,
          "uneven head groups");
  require(0 < shape.head_size && shape.head_size <= kMaxHeadSize, "unsupported head size");
  const size_t max_rows = AttentionPlan::kBlockPositions * shape.group_size();
  for (int thread = 0; thread < runtime.pool.num_threads(); ++thread) {
    scratch_.push_back({std::vector<float>(max_rows * shape.padded_head_size()),
                        std::vector<int>(max_rows), std::vector<int>(max_rows),
                        Memory(2 * max_rows * partial_bytes(shape.padded_head_size()))});
  }
}

int Attention::add_layer(AttentionLayer settings) {
  const int index = static_cast<int>(layers_.size());
  require(index < shape_.num_layers, "too many layers");
  require(2 * std::ssize(settings.rope.frequencies) <= shape_.head_size,
          "too many RoPE frequencies");
  require(settings.rope.long_frequencies.empty() ||
              settings.rope.long_frequencies.size() == settings.rope.frequencies.size(),
          "each RoPE frequency needs a long one");
  require(settings.window > 0, "a window cannot be empty");
  require(settings.sinks.empty() || std::ssize(settings.sinks) == shape_.num_heads,
          "each head needs a sink");
  for (std::vector<float>* gains : {&settings.query_gains, &settings.key_gains}) {
    if (gains->empty()) continue;
    require(std::ssize(*gains) == shape_.head_size, "wrong norm width");
    gains->resize(shape_.padded_head_size());
  }
  auto plan = std::ranges::find(plans_, settings.window, &AttentionPlan::window);
  auto angles = std::ranges::find(angles_, settings.rope, &Angles::rope);
  layers_.push_back(
      {settings, index, plan == plans_.end() ? plans_.emplace_back(settings.window) : *plan,
       angles == angles_.end() ? angles_.emplace_back(Angles{settings.rope}) : *angles});
  return index;
}

void Attention::begin_step(std::span<const Segment> segments) {
  for (AttentionPlan& plan : plans_) plan.make(segments, shape_, runtime_.pool.num_threads());
  for (Angles& angles : angles_) compute_angles(angles);
}

void Attention::compute_angles(Angles& angles) const {
  const std::vector<Block>& blocks = plans_.front().blocks;
  if (blocks.empty()) return;
  const Rope& rope = angles.rope;
  const size_t num_pairs = rope.frequencies.size();
  const Block& last = blocks.back();
  angles.rows.resize((last.first_row + last.stop - last.start) * 2 * num_pairs);
  runtime_.pool.for_each(static_cast<int>(blocks.size()), [&](int index, int) {
    const Block& block = blocks[index];
    const bool is_long = block.segment->is_long && !rope.long_frequencies.empty();
    const std::vector<float>& frequencies = is_long ? rope.long_frequencies : rope.frequencies;
    float* row = angles.rows.data() + block.first_row * 2 * num_pairs;
    for (int position = block.start; position < block.stop; ++position, row += 2 * num_pairs) {
      for (size_t i = 0; i < num_pairs; ++i) {
        // The angle is rounded to a float, as it was when these models were trained.
        const auto [sin, cos] = precise::sincos(static_cast<float>(position) * frequencies[i]);
        row[i] = static_cast<float>(cos) * rope.amplitude;
        row[num_pairs + i] = static_cast<float>(sin) * rope.amplitude;
      }
    }
  });
}

void Attention::apply(int index, Rows& qkv, Rows& output) {
  ThreadPool& pool = runtime_.pool;
  const Layer& layer = layers_[index];
  const AttentionPlan& plan = layer.plan;
  const int num_blocks = static_cast<int>(plan.blocks.size());
  pool.for_each(num_blocks * shape_.num_kv_heads, [&](int task, int) {
    store_block(layer, plan.blocks[task % num_blocks], task / num_blocks, qkv);
  });
  pool.for_each(static_cast<int>(plan.tasks.size()),
                [&](int task, int thread) { run_task(layer, task, qkv, output, thread); });
  pool.for_each(static_cast<int>(plan.merges.size()), [&](int merge, int) {
    const Task& task = plan.merges[merge];
    const Block& block = *task.block;
    for (int i = 1; i < block.num_splits(); ++i) {
      merge_rows(block, task.partials, task.partials + i * block.bytes_per_split);
    }
    write_rows(layer, task, task.partials, output);
  });
}

void Attention::store_block(const Layer& layer, const Block& block, int kv_head, Rows& qkv) const {
  const Kernels& kernels = runtime_.kernels;
  const int size = shape_.head_size, group = shape_.group_size();
  const int num_pairs = static_cast<int>(layer.rope.frequencies.size());
  for (int position = block.start; position < block.stop; ++position) {
    const int row = block.first_row + position - block.start;
    const float* cos = layer.angles.rows.data() + static_cast<size_t>(row) * 2 * num_pairs;
    const auto prepare = [&](float* head, const std::vector<float>& gains) {
      if (!gains.empty()) {
        kernels.normalize(head, {gains.data(), kNoBias, size, layer.epsilon, false}, head);
      }
      kernels.rotate(head, cos, cos + num_pairs, num_pairs);
    };
    for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      prepare(qkv.row(row) + head * size, layer.query_gains);
    }
    if (position < block.segment->num_stored) continue;
    float* key = qkv.row(row) + (shape_.num_heads + kv_head) * size;
    prepare(key, layer.key_gains);
    const int page = block.segment->pages[position / kPageSize];
    cache_.store(kernels, cache_.head(page, layer.index, kv_head), position % kPageSize, key,
                 key + shape_.num_kv_heads * size);
  }
}

void Attention::list_pages(const Layer& layer, const Task& task, int split,
                           const std::byte** pages) const {
  const int first_page = layer.plan.first_key(task.block->start) / kPageSize;
  const int last_page = (task.block->stop - 1) / kPageSize;
  for (int i = 0; i < kPagesPerSplit; ++i) {
    const int index = std::clamp(split * kPagesPerSplit + i, first_page, last_page);
    pages[i] = cache_.head(task.block->segment->pages[index], layer.index, task.kv_head);
  }
}

void Attention::run_task(const Layer& layer, int index, const Rows& qkv, Rows& output, int thread) {
  const std::vector<Task>& tasks = layer.plan.tasks;
  const Task &task = tasks[index], &next_task = tasks[(index + 1) % tasks.size()];
  const Block& block = *task.block;
  Scratch& scratch = scratch_[thread];
  const int size = shape_.head_size, padded = shape_.padded_head_size();
  const int group = shape_.group_size(), num_rows = block.num_query_rows;
  for (int row = 0; row < num_rows; ++row) {
    const int head = task.kv_head * group + row % group;
    std::copy_n(qkv.row(block.first_row + row / group) + head * size, size,
                &scratch.queries[row * padded]);
  }

  const auto attend = [&](int split, std::byte* partials) {
    const std::byte *pages[kPagesPerSplit], *next_pages[kPagesPerSplit];
    list_pages(layer, task, split, pages);
    if (task.partials || split + 1 == block.end_split) {
      list_pages(layer, next_task, next_task.split, next_pages);
    } else {
      list_pages(layer, task, split + 1, next_pages);
    }
    for (int row = 0; row < num_rows; ++row) {
      const int position = block.start + row / group, origin = split * kSplitSize;
      scratch.first_keys[row] = std::max(0, layer.plan.first_key(position) - origin);
      scratch.end_keys[row] = least(kSplitSize, position + 1 - origin);
    }
    runtime_.kernels.attend[static_cast<int>(cache_.format())](
        {scratch.queries.data(), scratch.first_keys.data(), scratch.end_keys.data(), num_rows,
         padded, layer.scale, pages, next_pages, partials});
  };

  if (task.partials) return attend(task.split, task.partials);
  std::byte *state = scratch.partials.data(), *next = state + block.bytes_per_split;
  attend(task.split, state);
  for (int split = task.split + 1; split < block.end_split; ++split) {
    attend(split, next);
    merge_rows(block, state, next);
  }
  write_rows(layer, task, state, output);
}

void Attention::merge_rows(const Block& block, std::byte* state, std::byte* next) const {
  const int size = shape_.padded_head_size();
  for (int row = 0; row < block.num_query_rows; ++row) {
    runtime_.kernels.merge(partial_at(state, row, size), partial_at(next, row, size), size);
  }
}

void Attention::write_rows(const Layer& layer, const Task& task, std::byte* state,
                           Rows& output) const {
  const int size = shape_.head_size, group = shape_.group_size();
  for (int row = 0; row < task.block->num_query_rows; ++row) {
    const Partial& partial = partial_at(state, row, shape_.padded_head_size());
    const int head = task.kv_head * group + row % group;
    float total = partial.total;
    if (!layer.sinks.empty()) total += exponential(layer.sinks[head] - partial.maximum);
    const float inverse = 1.0f / total;
    float* target =
        output.row(task.block->first_row + row / group) + layer.first_column + head * size;
    for (int d = 0; d < size; ++d) target[d] = values_of(partial)[d] * inverse;
  }
}

}  // namespace lockstep
