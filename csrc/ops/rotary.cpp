#include "ops/rotary.h"

#include <algorithm>

#include "base/precise.h"

namespace lockstep {
namespace {

enum Role : size_t { kQuery, kKey, kValue };

constexpr float kNoBias[kMaxHeadSize] = {};
constexpr int kBlockPositions = kPageSize;  // so that no two threads share one

}  // namespace

int Rotary::add_layer(RotaryLayer settings, int width) {
  const int size = settings.head_size;
  int num_kv_heads = 0, num_heads = settings.num_heads;
  if (settings.cache_layer) {
    const CacheLayer& stored = cache_.layer(*settings.cache_layer);
    num_kv_heads = stored.num_heads;
    num_heads += (1 + stored.has_values) * num_kv_heads;
    require(size == stored.head_size && settings.num_heads % num_kv_heads == 0,
            "the queries do not suit the cache");
  }
  require(0 < size && size <= kMaxHeadSize, "unsupported head size");
  require(width == num_heads * size, "wrong projection width");
  const Rope& rope = settings.rope;
  require(2 * std::ssize(rope.frequencies) <= size, "too many RoPE frequencies");
  require(rope.growth_period > 0, "a period cannot be empty");
  require(rope.long_frequencies.empty() || rope.long_frequencies.size() == rope.frequencies.size(),
          "each RoPE frequency needs a long one");
  require(rope.axes.empty() || rope.axes.size() == rope.frequencies.size(), "a pair has no axis");
  for (const int axis : rope.axes) require(0 <= axis && axis < 3, "no such axis");
  for (std::vector<float>& gains : settings.gains) {
    require(std::ssize(gains) == size, "wrong norm width");
    gains.resize(round_up(size, kLanes));
  }
  const auto angles = std::ranges::find(angles_, rope, &Angles::rope);
  layers_.push_back({settings, num_kv_heads,
                     angles == angles_.end() ? angles_.emplace_back(Angles{rope}) : *angles});
  return static_cast<int>(layers_.size()) - 1;
}

void Rotary::begin_step(std::span<const Segment> segments) {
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
  for (Angles& angles : angles_) compute_angles(angles, num_rows);
}

void Rotary::compute_angles(Angles& angles, int num_rows) const {
  const Rope& rope = angles.rope;
  const size_t num_pairs = rope.frequencies.size();
  angles.rows.resize(num_rows * 2 * num_pairs);
  angles.query_scales.resize(rope.query_growth ? num_rows : 0);
  runtime_.pool.for_each(static_cast<int>(blocks_.size()), [&](int index, int) {
    const Block& block = blocks_[index];
    const bool is_long = block.segment->is_long && !rope.long_frequencies.empty();
    const std::vector<float>& frequencies = is_long ? rope.long_frequencies : rope.frequencies;
    float* row = angles.rows.data() + block.first_row * 2 * num_pairs;
    for (int position = block.start; position < block.stop; ++position, row += 2 * num_pairs) {
      if (rope.query_growth) {
        const double growth = rope.query_growth * precise::log(1 + position / rope.growth_period);
        angles.query_scales[block.first_row + position - block.start] =
            static_cast<float>(1 + growth);
      }
      const float place = static_cast<float>(std::max(0, position - rope.delay));
      const auto places = block.segment->place_of(position);
      for (size_t i = 0; i < num_pairs; ++i) {
        const float own = rope.axes.empty() ? place : static_cast<float>(places[rope.axes[i]]);
        // The angle is rounded to a float, as it was when these models were trained.
        const auto [sin, cos] = precise::sincos(own * frequencies[i]);
        row[i] = static_cast<float>(cos) * rope.amplitude;
        row[num_pairs + i] = static_cast<float>(sin) * rope.amplitude;
      }
    }
  });
}

void Rotary::apply(int index, Rows& qkv) const {
  const Layer& layer = layers_[index];
  const int num_blocks = static_cast<int>(blocks_.size());
  runtime_.pool.for_each(num_blocks * std::max(1, layer.num_kv_heads), [&](int task, int) {
    apply_block(layer, blocks_[task % num_blocks], task / num_blocks, qkv);
  });
}

void Rotary::apply_block(const Layer& layer, const Block& block, int kv_head, Rows& qkv) const {
  const Kernels& kernels = runtime_.kernels;
  const int size = layer.head_size, group = layer.num_heads / std::max(1, layer.num_kv_heads);
  const int num_pairs = static_cast<int>(layer.rope.frequencies.size());
  for (int position = block.start; position < block.stop; ++position) {
    const int row = block.first_row + position - block.start;
    const float* cos = layer.angles.rows.data() + static_cast<size_t>(row) * 2 * num_pairs;
    const auto prepare = [&](float* head, Role role) {
      if (role < layer.gains.size()) {
        const Norm norm{layer.gains[role].data(), kNoBias, size, layer.epsilon, false};
        kernels.normalize(head, norm, head);
      }
      if (role != kValue) kernels.rotate(head, cos, cos + num_pairs, num_pairs);
    };
    for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      prepare(qkv.row(row) + head * size, kQuery);
    }
    if (layer.rope.query_growth) {
      const float scale = layer.angles.query_scales[row];
      for (float& x : std::span(qkv.row(row) + kv_head * group * size, group * size)) x *= scale;
    }
    if (!layer.cache_layer || position < block.segment->num_stored) continue;
    const CacheLayer& stored = cache_.layer(*layer.cache_layer);
    if ((position + 1) % stored.pool) continue;
    float* key = qkv.row(row) + (layer.num_heads + kv_head) * size;
    float* value = key + layer.num_kv_heads * size;
    prepare(key, kKey);
    if (stored.has_values) prepare(value, kValue);
    const auto& pages = block.segment->pages[stored.group];
    cache_.store(kernels, pages[position / kPageSize], *layer.cache_layer, kv_head,
                 position % kPageSize, key, value);
  }
}

}  // namespace lockstep
