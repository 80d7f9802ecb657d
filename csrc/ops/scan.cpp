#include "ops/scan.h"

#include "kernels/elementary.h"

namespace lockstep {
namespace {

constexpr int kTokensAtOnce = 16;  // with a strip of the state, they fit the L1 cache
constexpr float kNoBias[kMaxHeadSize] = {};
constexpr float kEpsilon = 1e-6f;  // of the L2 norms

ScanSizes sizes_of(const ScanShape& shape, bool recalls = true) {
  return {round_up(shape.key_size, kLanes), shape.value_size, recalls};
}

size_t head_floats(const ScanSizes& sizes) {
  return matrix_floats(sizes) + kMaxUncommitted * token_floats(sizes);
}

// Returns the first place after `position` at which a run of tokens has to end.
int end_of_run(const Segment& segment, int position) {
  int end = least(segment.stop, position + kTokensAtOnce);
  const auto stop_at = [&](int place) { end = position < place ? least(end, place) : end; };
  stop_at(segment.start);
  stop_at(segment.state.commit);
  for (const auto& snapshot : segment.state.snapshots) stop_at(snapshot.first);
  return end;
}

}  // namespace

size_t Scan::state_floats(const ScanShape& shape) {
  return (shape.heads.end - shape.heads.begin) * head_floats(sizes_of(shape));
}

Scan::Scan(const ScanShape& shape, std::vector<float> rates, std::vector<float> biases,
           std::vector<float> skips, size_t offset)
    : shape_(shape),
      rates_(std::move(rates)),
      biases_(std::move(biases)),
      skips_(std::move(skips)),
      offset_(offset) {
  require(0 < shape.key_size && shape.key_size <= kMaxHeadSize && 0 < shape.value_size,
          "unsupported head size");
  require(shape.num_key_heads > 0 && shape.num_value_heads % shape.num_key_heads == 0,
          "uneven head groups");
  require(0 <= shape.heads.begin && shape.heads.begin < shape.heads.end &&
              shape.heads.end <= shape.num_value_heads,
          "no such heads");
  require(std::ssize(rates_) == shape.num_value_heads && biases_.size() == rates_.size() &&
              (skips_.empty() || skips_.size() == rates_.size()),
          "each head needs a rate and a bias");
  // An L2 norm is an RMS norm over the root of the size. Queries are divided by that root again.
  const float size = static_cast<float>(shape.key_size);
  key_gains_.assign(sizes_of(shape).key_size, 1.0f / __builtin_sqrtf(size));
  query_gains_.assign(key_gains_.size(), 1.0f / size);
}

void Scan::prepare(const Kernels& kernels, const float* qkv, const float* gates, int head,
                   float* token) const {
  const auto [num_key_heads, num_heads, size, value_size, is_tiled, own] = shape_;
  const int key_head = is_tiled ? head % num_key_heads : head / (num_heads / num_key_heads);
  const ScanToken<float> parts(token, sizes_of(shape_));
  const auto normalize = [&, size = size](const float* x, const float* gains, float* target) {
    kernels.normalize(x, {gains, kNoBias, size, kEpsilon / static_cast<float>(size), false},
                      target);
  };
  for (float* part : {parts.query, parts.key})
    std::fill(part + size, part + round_up(size, kLanes), 0.0f);
  if (!skips_.empty()) {
    const float* key = qkv + num_heads * value_size + key_head * size;
    std::copy_n(qkv + head * value_size, value_size, parts.value);
    std::copy_n(key, size, parts.key);
    std::copy_n(key + num_key_heads * size, size, parts.query);
    *parts.beta = softplus(gates[head] + biases_[head]);
    *parts.decay = exponential(rates_[head] * *parts.beta);
    return;
  }
  normalize(qkv + key_head * size, query_gains_.data(), parts.query);
  normalize(qkv + (num_key_heads + key_head) * size, key_gains_.data(), parts.key);
  std::copy_n(qkv + 2 * num_key_heads * size + head * value_size, value_size, parts.value);
  *parts.beta = activate(Activation::sigmoid, gates[head]);
  *parts.decay = exponential(rates_[head] * softplus(gates[num_heads + head] + biases_[head]));
}

void Scan::apply(Runtime& runtime, std::span<const Segment> segments, const StatePool& states,
                 const Rows& qkv, const Rows& gates, Rows& output,
                 std::vector<Memory>& scratch) const {
  const ScanSizes sizes = sizes_of(shape_, skips_.empty());
  const size_t matrix_size = matrix_floats(sizes), token_size = token_floats(sizes);
  scratch.resize(runtime.pool.num_threads());
  for (Memory& own : scratch)
    own.reserve((matrix_size + kTokensAtOnce * token_size) * sizeof(float));
  std::vector<int> first_rows{0};
  for (const Segment& s : segments) first_rows.push_back(first_rows.back() + s.stop - s.start);

  // Each thread's share is some heads of every segment, however their lengths differ.
  const int num_segments = static_cast<int>(segments.size());
  const int num_heads = shape_.heads.end - shape_.heads.begin;
  runtime.pool.for_each(num_heads * num_segments, [&](int task, int thread) {
    const Segment& segment = segments[task % num_segments];
    const StateUse& use = segment.state;
    const int head = shape_.heads.begin + task / num_segments;
    const int row_of_zero = first_rows[task % num_segments] - segment.start;
    const size_t offset = offset_ + task / num_segments * head_floats(sizes);
    float *matrix = states.slot(use.slot) + offset, *ring = matrix + matrix_size;
    float *spare_matrix = scratch[thread].data<float>(), *tokens = spare_matrix + matrix_size;

    if (use.position == 0) std::fill_n(matrix, matrix_size, 0.0f);
    for (int begin = use.position, end; begin < segment.stop; begin = end) {
      end = end_of_run(segment, begin);
      if (begin == use.commit) {  // the rest must leave the sequence's matrix as it is
        std::copy_n(matrix, matrix_size, spare_matrix);
        matrix = spare_matrix;
      }
      const bool is_replay = begin < segment.start;
      for (int position = begin; position < end; ++position) {
        float* token = tokens + (position - begin) * token_size;
        float* kept = ring + position % kMaxUncommitted * token_size;
        if (is_replay) {
          std::copy_n(kept, token_size, token);
          continue;
        }
        const int row = row_of_zero + position;
        prepare(runtime.kernels, qkv.row(row), gates.row(row), head, token);
        if (position >= use.commit) std::copy_n(token, token_size, kept);
      }
      float* results =
          is_replay ? nullptr : output.row(row_of_zero + begin) + head * sizes.value_size;
      runtime.kernels.scan(sizes, tokens, end - begin, matrix, results, output.stride());
      for (int t = 0; results && !skips_.empty() && t < end - begin; ++t) {
        const float* value = ScanToken<float>(tokens + t * token_size, sizes).value;
        float* __restrict result = results + t * output.stride();
        for (int j = 0; j < sizes.value_size; ++j) result[j] += skips_[head] * value[j];
      }
      for (const auto& [place, slot] : use.snapshots) {
        if (place == end) std::copy_n(matrix, matrix_size, states.slot(slot) + offset);
      }
    }
  });
}

}  // namespace lockstep
