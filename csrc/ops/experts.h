// A mixture of experts: each row passes the few MLPs that a router scores best.
//
// Rows are grouped by expert, so each matrix is read once in a step. A row's results are then added
// in the order of their scores, so that no other row has a say.
#pragma once

#include "ops/gather.h"
#include "ops/linear.h"

namespace lockstep {

struct Expert {
  // One product or, where gates and values differ in format, the gates' and then the values'.
  std::vector<const Linear*> up;
  const Linear* down;
};

struct Routing {
  int num_active;
  bool renormalizes;  // the weights of the active experts add up to 1
  // The rest are empty, or have a value for each expert.
  std::vector<float> gains = {};  // factors on the weights
  // If given, the weights are the scores and not their softmax, and these are added to choose by.
  std::vector<float> biases = {};
  float epsilon = 0;  // is added to the sum of those weights, since all may be zero
};

struct Mixture : Routing {
  std::vector<Expert> experts;
  Columns inner_columns, output_columns;  // those that this rank computes
};

// Holds the buffers, which all layers share.
class Mixer {
 public:
  Mixer(Runtime& runtime, RankGroup* group, int width, int inner_width)
      : runtime_(runtime), group_(group), inner_(inner_width), outputs_(width) {}

  int width() const { return outputs_.width(); }
  int inner_width() const { return inner_.width(); }

  // output = the weighted sum of what the active experts make of the input + any residual.
  void apply(const Mixture& mixture, const Rows& input, const Rows& scores, const Rows* residual,
             Rows& output, LinearScratch& scratch);
  // What one expert's first product makes of all rows.
  const Rows& apply_up(const Mixture& mixture, const Expert& expert, const Rows& input,
                       LinearScratch& scratch);

 private:
  struct Pick {
    int expert;
    float weight;
    int row;  // in the buffers
  };

  void route(const Mixture& mixture, const float* scores, Pick* picks) const;
  void group_rows(const Mixture& mixture);

  Runtime& runtime_;
  RankGroup* group_;
  Rows inner_, outputs_;
  std::vector<Pick> picks_;      // `num_active` for each row, best first
  std::vector<int> first_rows_;  // of each expert, and then their number
  std::vector<int> sources_;     // the input's row for each of the buffers'
};

}  // namespace lockstep
