#include "ops/adapters.h"

#include <algorithm>

namespace lockstep {
namespace {

constexpr int kRowsPerCall = 32;

}  // namespace

bool LowRank::suits(const Matrix& matrix) const {
  const auto is_inside = [&](int first) { return 0 <= first && first <= width() - depth; };
  return (a.format() == Format::f32 || a.format() == Format::bf16) && b.format() == a.format() &&
         2 * a.depth() == matrix.padded_depth() && depth > 0 && depth % 2 == 0 &&
         b.depth() == int64_t{depth} * matrix.num_panels() &&
         std::ssize(first_inputs) == 2 * matrix.num_panels() &&
         std::ranges::all_of(first_inputs, is_inside);
}

void Adapters::add(int number, Adapter adapter) {
  require(number > 0 && !has(number), "an adapter needs a number of its own");
  for (const auto& [product, low_rank] : adapter) {
    if (low_rank.width() > reduced_.width()) reduced_ = Rows(low_rank.width());
  }
  adapters_[number] = std::move(adapter);
}

bool Adapters::group_rows(int product, std::span<const int32_t> numbers) {
  present_.clear();
  for (const int number : numbers) {
    if (number && std::ranges::find(present_, number) == present_.end()) present_.push_back(number);
  }
  rows_.clear();
  groups_.clear();
  tasks_.clear();
  for (const int number : present_) {
    const Adapter& adapter = adapters_.at(number);
    const auto found = adapter.find(product);
    if (found == adapter.end()) continue;
    const LowRank* low_rank = &found->second;
    const int begin = static_cast<int>(rows_.size());
    for (int row = 0; row < std::ssize(numbers); ++row) {
      if (numbers[row] == number) rows_.push_back(row);
    }
    const int end = static_cast<int>(rows_.size());
    groups_.push_back({low_rank, begin, end});
    for (int first = begin; first < end; first += kRowsPerCall) {
      for (int panel = 0; panel < low_rank->a.num_panels(); ++panel) {
        tasks_.push_back({{low_rank, first, least(end, first + kRowsPerCall)}, panel});
      }
    }
  }
  reduced_.resize(static_cast<int>(rows_.size()));
  return !groups_.empty();
}

void Adapters::reduce(int task, const Rows& input) const {
  const auto [low_rank, begin, end] = tasks_[task].rows;
  const Matrix& a = low_rank->a;
  const int panel = tasks_[task].panel, count = end - begin;
  alignas(64) float sums[kRowsPerCall][kPanelColumns];
  RowPair pairs[kRowsPerCall];
  std::fill_n(sums[0], count * kPanelColumns, 0.0f);
  for (int i = 0; i < count; ++i) pairs[i] = {input.row(rows_[begin + i]), sums[i]};
  kernels_.accumulate({a.format(), a.panel(panel), a.depth(), {0, a.depth()}}, pairs, count);
  for (int i = 0; i < count; ++i) {
    float* own = reduced_.row(begin + i) + panel * kLanes;
    for (int lane = 0; lane < kLanes; ++lane) own[lane] = sums[i][lane] + sums[i][kLanes + lane];
  }
}

void Adapters::fetch(int panel) const {
  for (const Group& group : groups_) {
    const Matrix& b = group.low_rank->b;
    const size_t num_bytes = panel_bytes_of(b.format(), group.low_rank->depth);
    for (size_t i = 0; i < num_bytes; i += 64)
      __builtin_prefetch(b.panel(0) + panel * num_bytes + i, 0, 2);
  }
}

void Adapters::add_to(float* sums, int panel, int first_row, int end_row) const {
  for (const auto [low_rank, begin, end] : groups_) {
    const Matrix& b = low_rank->b;
    const int* firsts = &low_rank->first_inputs[2 * panel];
    const SplitPanel weights{b.format(),
                             b.panel(0) + panel * panel_bytes_of(b.format(), low_rank->depth),
                             low_rank->depth,
                             {firsts[0], firsts[1]}};
    int place = begin;
    while (place < end && rows_[place] < first_row) ++place;
    while (place < end && rows_[place] < end_row) {
      RowPair pairs[kRowsPerCall];
      int count = 0;
      for (; count < kRowsPerCall && place < end && rows_[place] < end_row; ++place) {
        pairs[count++] = {reduced_.row(place), sums + (rows_[place] - first_row) * kPanelColumns};
      }
      kernels_.accumulate(weights, pairs, count);
    }
  }
}

}  // namespace lockstep
