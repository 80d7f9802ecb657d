#include "ops/experts.h"

#include <algorithm>
#include <numeric>

#include "kernels/elementary.h"

namespace lockstep {

// Ties go to the lowest number. Any score that is not finite makes the weights NaN.
void Mixer::route(const Mixture& mixture, const float* scores, Pick* picks) const {
  const int num_experts = static_cast<int>(mixture.experts.size()), count = mixture.num_active;
  const bool is_softmax = mixture.biases.empty();
  const auto rank = [&](int expert) {
    return is_softmax ? scores[expert] : scores[expert] + mixture.biases[expert];
  };
  float total = 0;
  for (int expert = 0; expert < num_experts; ++expert) {
    total += scores[expert] - scores[expert];
    int place = least(expert, count);
    for (; place > 0 && rank(expert) > rank(picks[place - 1].expert); --place) {
      if (place < count) picks[place] = picks[place - 1];
    }
    if (place < count) picks[place].expert = expert;
  }
  const float best = scores[picks[0].expert];
  const auto weight = [&](int expert) {
    return is_softmax ? exponential(scores[expert] - best) : scores[expert];
  };
  if (mixture.renormalizes) {
    for (int i = 0; i < count; ++i) total += weight(picks[i].expert);
    if (!is_softmax) total += mixture.epsilon;
  } else if (is_softmax) {
    for (int expert = 0; expert < num_experts; ++expert) total += weight(expert);
  } else {
    total += 1;
  }
  for (Pick& pick : std::span(picks, count)) {
    pick.weight = weight(pick.expert) / total;
    if (!mixture.gains.empty()) pick.weight *= mixture.gains[pick.expert];
  }
}

void Mixer::group_rows(const Mixture& mixture) {
  first_rows_.assign(mixture.experts.size() + 1, 0);
  for (Pick& pick : picks_) pick.row = first_rows_[pick.expert + 1]++;
  std::partial_sum(first_rows_.begin(), first_rows_.end(), first_rows_.begin());
  sources_.resize(picks_.size());
  for (int row = 0, i = 0; i < std::ssize(picks_); ++row) {
    for (const int end = i + mixture.num_active; i < end; ++i) {
      sources_[picks_[i].row += first_rows_[picks_[i].expert]] = row;
    }
  }
}

void Mixer::apply(const Mixture& mixture, const Rows& input, const Rows& scores,
                  const Rows* residual, Rows& output, LinearScratch& scratch) {
  const int num_rows = input.num_rows(), count = mixture.num_active;
  if (num_rows == 0) return;
  picks_.resize(static_cast<size_t>(num_rows) * count);
  const auto picks_of = [&](int row) { return std::span(picks_).subspan(row * count, count); };
  for_each_row(runtime_, num_rows,
               [&](int row) { route(mixture, scores.row(row), picks_of(row).data()); });
  group_rows(mixture);
  for (Rows* rows : {&inner_, &outputs_}) rows->resize(num_rows * count);

  std::vector<RowGroup> groups;
  const auto multiply = [&](auto linear_of, const Rows& from, const Rows* gates, Rows& to) {
    const int* sources = &from == &input ? sources_.data() : nullptr;
    groups.clear();
    for (size_t i = 0; i < mixture.experts.size(); ++i) {
      const int first = first_rows_[i], height = first_rows_[i + 1] - first;
      const Linear* linear = linear_of(mixture.experts[i]);
      if (linear && height > 0) groups.push_back({linear, first, first, height, sources});
    }
    if (!groups.empty()) apply_linears(runtime_, groups, from, gates, to, scratch);
  };
  // A gated product has twice the columns of a half, so it goes apart.
  const auto whole = [](const Expert& x) { return x.up.size() == 1 ? x.up[0] : nullptr; };
  const auto gates = [](const Expert& x) { return x.up.size() == 2 ? x.up[0] : nullptr; };
  const auto values = [](const Expert& x) { return x.up.size() == 2 ? x.up[1] : nullptr; };
  multiply(whole, input, nullptr, inner_);
  multiply(gates, input, nullptr, inner_);
  multiply(values, input, &inner_, inner_);
  gather(runtime_, group_, inner_, mixture.inner_columns);
  multiply([](const Expert& x) { return x.down; }, inner_, nullptr, outputs_);

  for_each_row(runtime_, num_rows, [&](int row) {
    const auto [begin, end] = mixture.output_columns;
    float* __restrict sums = output.row(row);
    std::fill(sums + begin, sums + end, 0.0f);
    for (const auto [expert, weight, own_row] : picks_of(row)) {
      const float* __restrict result = outputs_.row(own_row);
      for (int i = begin; i < end; ++i) sums[i] += weight * result[i];
    }
    if (!residual) return;
    const float* __restrict addends = residual->row(row);
    for (int i = begin; i < end; ++i) sums[i] += addends[i];
  });
}

const Rows& Mixer::apply_up(const Mixture& mixture, const Expert& expert, const Rows& input,
                            LinearScratch& scratch) {
  inner_.resize(input.num_rows());
  for (const Linear* linear : expert.up) {
    const Rows* gates = linear->multiplies_residual ? &inner_ : nullptr;
    apply_linear(runtime_, *linear, input, 0, gates, inner_, scratch);
  }
  gather(runtime_, group_, inner_, mixture.inner_columns);
  return inner_;
}

}  // namespace lockstep
