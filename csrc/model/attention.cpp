#include "model/attention.h"

#include <algorithm>

#include "base/precise.h"

namespace lockstep {
namespace {

constexpr int kBlockPositions = 32;
static_assert(kSplitSize % kBlockPositions == 0 && kBlockPositions % kPageSize == 0);
// With fewer tasks for each thread than this, short blocks share out their splits as well.
constexpr int kTasksPerThread = 8;
constexpr int kShortBlock = 4;

}  // namespace

Attention::Attention(Runtime& runtime, const AttentionShape& shape, Rope rope, Format kv_format,
                     int num_pages)
    : runtime_(runtime),
      shape_(shape),
      rope_(std::move(rope)),
      cache_(shape, kv_format, num_pages) {
  require(shape.num_kv_heads > 0 && shape.num_heads % shape.num_kv_heads == 0,
          "uneven head groups");
  require(0 < shape.head_size && shape.head_size <= kMaxHeadSize, "unsupported head size");
  require(2 * std::ssize(rope_.frequencies) <= shape.head_size, "too many RoPE frequencies");
  const size_t max_rows = kBlockPositions * shape.group_size();
  for (int thread = 0; thread < runtime.pool.num_threads(); ++thread) {
    scratch_.push_back({std::vector<float>(max_rows * shape.padded_head_size()),
                        std::vector<int>(max_rows),
                        Memory(2 * max_rows * partial_bytes(shape.padded_head_size()))});
  }
}

void Attention::begin_step(std::span<const Segment> segments) {
  blocks_.clear();
  int num_rows = 0;
  for (const Segment& segment : segments) {
    for (int start = segment.start; start < segment.stop;) {
      const int stop = least(segment.stop, round_up(start + 1, kBlockPositions));
      blocks_.push_back({&segment, num_rows, start, stop});
      num_rows += stop - start;
      start = stop;
    }
  }
  plan_tasks();

  const size_t num_pairs = rope_.frequencies.size();
  angles_.resize(num_rows * 2 * num_pairs);
  runtime_.pool.for_each(static_cast<int>(blocks_.size()), [&](int index, int) {
    const Block& block = blocks_[index];
    float* angles = angles_.data() + block.first_row * 2 * num_pairs;
    for (int position = block.start; position < block.stop; ++position, angles += 2 * num_pairs) {
      for (size_t i = 0; i < num_pairs; ++i) {
        // The angle is rounded to a float, as it was when these models were trained.
        const auto [sin, cos] =
            precise::sincos(static_cast<float>(position) * rope_.frequencies[i]);
        angles[i] = static_cast<float>(cos) * rope_.amplitude;
        angles[num_pairs + i] = static_cast<float>(sin) * rope_.amplitude;
      }
    }
  });
}

void Attention::plan_tasks() {
  const bool few_tasks =
      std::ssize(blocks_) * shape_.num_kv_heads < kTasksPerThread * runtime_.pool.num_threads();
  const auto is_shared_out = [&](const Block& block) {
    return few_tasks && block.stop - block.start <= kShortBlock && block.num_splits() > 1;
  };
  size_t num_bytes = 0;
  for (const Block& block : blocks_) {
    if (is_shared_out(block)) num_bytes += block.num_splits() * bytes_per_split(block);
  }
  shared_partials_.reserve(num_bytes * shape_.num_kv_heads);

  tasks_.clear();
  merges_.clear();
  std::byte* partials = shared_partials_.data();
  for (const Block& block : blocks_) {
    if (!is_shared_out(block)) continue;
    // A page's heads lie side by side, so a split's follow each other.
    const size_t bytes_per_head = block.num_splits() * bytes_per_split(block);
    for (int split = 0; split < block.num_splits(); ++split) {
      for (int kv_head = 0; kv_head < shape_.num_kv_heads; ++kv_head) {
        std::byte* own = partials + kv_head * bytes_per_head + split * bytes_per_split(block);
        tasks_.push_back({&block, kv_head, split, own});
        if (split == 0) merges_.push_back(tasks_.back());
      }
    }
    partials += shape_.num_kv_heads * bytes_per_head;
  }
  // A prompt's blocks follow each other, since they read the same keys.
  for (int kv_head = 0; kv_head < shape_.num_kv_heads; ++kv_head) {
    for (const Block& block : blocks_) {
      if (!is_shared_out(block)) tasks_.push_back({&block, kv_head, 0, nullptr});
    }
  }
}

void Attention::apply(int layer, float scale, Rows& qkv, Rows& output) {
  ThreadPool& pool = runtime_.pool;
  const int num_blocks = static_cast<int>(blocks_.size());
  pool.for_each(num_blocks * shape_.num_kv_heads, [&](int task, int) {
    store_block(layer, blocks_[task % num_blocks], task / num_blocks, qkv);
  });
  pool.for_each(static_cast<int>(tasks_.size()),
                [&](int task, int thread) { run_task(layer, scale, task, qkv, output, thread); });
  pool.for_each(static_cast<int>(merges_.size()), [&](int index, int) {
    const Task& task = merges_[index];
    const Block& block = *task.block;
    for (int split = 1; split < block.num_splits(); ++split) {
      merge_rows(block, task.partials, task.partials + split * bytes_per_split(block));
    }
    write_rows(block, task.kv_head, task.partials, output);
  });
}

void Attention::store_block(int layer, const Block& block, int kv_head, Rows& qkv) const {
  const Kernels& kernels = runtime_.kernels;
  const int size = shape_.head_size, group = shape_.group_size();
  const int num_pairs = static_cast<int>(rope_.frequencies.size());
  for (int position = block.start; position < block.stop; ++position) {
    const int row = block.first_row + position - block.start;
    const float* cos = angles_.data() + static_cast<size_t>(row) * 2 * num_pairs;
    for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      kernels.rotate(qkv.row(row) + head * size, cos, cos + num_pairs, num_pairs);
    }
    if (position < block.segment->num_stored) continue;
    float* key = qkv.row(row) + (shape_.num_heads + kv_head) * size;
    kernels.rotate(key, cos, cos + num_pairs, num_pairs);
    cache_.store(kernels, cache_.head(block.segment->pages[position / kPageSize], layer, kv_head),
                 position % kPageSize, key, key + shape_.num_kv_heads * size);
  }
}

void Attention::list_pages(int layer, const Task& task, int split, const std::byte** pages) const {
  const int last_page = (task.block->stop - 1) / kPageSize;
  for (int i = 0; i < kPagesPerSplit; ++i) {
    const int page = task.block->segment->pages[least(split * kPagesPerSplit + i, last_page)];
    pages[i] = cache_.head(page, layer, task.kv_head);
  }
}

void Attention::run_task(int layer, float scale, int index, const Rows& qkv, Rows& output,
                         int thread) {
  const Task &task = tasks_[index], &next_task = tasks_[(index + 1) % tasks_.size()];
  const Block& block = *task.block;
  Scratch& scratch = scratch_[thread];
  const int size = shape_.head_size, padded = shape_.padded_head_size();
  const int group = shape_.group_size(), num_rows = num_query_rows(block);
  for (int row = 0; row < num_rows; ++row) {
    const int head = task.kv_head * group + row % group;
    std::copy_n(qkv.row(block.first_row + row / group) + head * size, size,
                &scratch.queries[row * padded]);
  }

  const auto attend = [&](int split, std::byte* partials) {
    const std::byte *pages[kPagesPerSplit], *next_pages[kPagesPerSplit];
    list_pages(layer, task, split, pages);
    if (task.partials || split + 1 == block.num_splits()) {
      list_pages(layer, next_task, next_task.split, next_pages);
    } else {
      list_pages(layer, task, split + 1, next_pages);
    }
    for (int row = 0; row < num_rows; ++row) {
      scratch.num_keys[row] = least(kSplitSize, block.start + row / group + 1 - split * kSplitSize);
    }
    runtime_.kernels.attend[static_cast<int>(cache_.format())](
        {scratch.queries.data(), scratch.num_keys.data(), num_rows, padded, scale, pages,
         next_pages, partials});
  };

  if (task.partials) return attend(task.split, task.partials);
  std::byte *state = scratch.partials.data(), *next = state + bytes_per_split(block);
  attend(0, state);
  for (int split = 1; split < block.num_splits(); ++split) {
    attend(split, next);
    merge_rows(block, state, next);
  }
  write_rows(block, task.kv_head, state, output);
}

void Attention::merge_rows(const Block& block, std::byte* state, std::byte* next) const {
  const int size = shape_.padded_head_size();
  for (int row = 0; row < num_query_rows(block); ++row) {
    runtime_.kernels.merge(partial_at(state, row, size), partial_at(next, row, size), size);
  }
}

void Attention::write_rows(const Block& block, int kv_head, std::byte* state, Rows& output) const {
  const int size = shape_.head_size, group = shape_.group_size();
  for (int row = 0; row < num_query_rows(block); ++row) {
    const Partial& partial = partial_at(state, row, shape_.padded_head_size());
    const float inverse = 1.0f / partial.total;
    float* head =
        output.row(block.first_row + row / group) + (kv_head * group + row % group) * size;
    for (int d = 0; d < size; ++d) head[d] = values_of(partial)[d] * inverse;
  }
}

}  // namespace lockstep
