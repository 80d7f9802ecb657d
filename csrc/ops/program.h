// A model's forward pass as a list of ops, recorded once. One call then runs a whole step.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "ops/adapters.h"
#include "ops/attention.h"
#include "ops/convolution.h"
#include "ops/experts.h"
#include "ops/indexer.h"
#include "ops/rotary.h"
#include "ops/scan.h"
#include "ops/step.h"
#include "sampler/sampler.h"

namespace lockstep {

enum class Pooling { first, last, mean, max };
enum class Combination { at_least, at_most, minus, times };

// Ops name their inputs and outputs by buffer number. An output must not also be an input,
// but for a product's residual.
// In a group, each rank has a program of the same ops over its own share of the weights.
class Program {
 public:
  using Mlp = std::pair<std::vector<Linear>, Linear>;  // as in Expert
  struct Piece {
    int input, first_column, step, count;
  };

  Program(Runtime& runtime, const std::vector<CacheLayer>& layers, Format kv_format, int num_pages,
          RankGroup* group = nullptr);
  // A second program on the threads, the pages and the states of the first.
  explicit Program(const Program* first);

  // Comes before any recurrent layer is added.
  void add_states(int num_slots, size_t slot_floats) { states_ = {num_slots, slot_floats}; }
  // For a program that stores no keys: each segment is one selected row, which RoPE and attention
  // take to be at the last stored position.
  void stay_at_stored_keys() { stays_ = true; }
  int add_buffer(int width);
  const Rows& buffer(int index) const { return buffers_.at(index); }
  // `tokens` has the vocabulary's rows from `first_token` on. A pair's second text takes the last
  // of `types`, and all else the first.
  void add_embedding(const Matrix& tokens, int first_token, int vocab_size, float scale,
                     std::optional<Matrix> positions, int output, std::optional<Matrix> types = {});
  // Its rows are given to the first rank before each step. Inputs count in the order of adding.
  void add_input(int output);
  void set_input(int index, std::span<const float> rows) {
    inputs_.at(index).assign(rows.begin(), rows.end());
  }
  // Normalises each `run` columns, or else each run of as many as `weight` has.
  void add_norm(int input, std::vector<float> weight, std::vector<float> bias, float epsilon,
                bool centered, std::optional<int> residual, int output, int run = 0);
  void add_linear(int input, Linear linear, std::optional<int> residual, int output);
  // output = input * factor + any residual.
  void add_scale(int input, float factor, std::optional<int> residual, int output);
  // Multiplies each head of the input by its own matrix.
  void add_head_linears(int input, std::vector<Linear> linears, int first_head, int output);
  void add_take(std::vector<Piece> pieces, int output);
  // Adds up the input's runs that are as wide as the output.
  void add_sum(int input, int output);
  // For each run, the signed root of the scaled dot product of the keys and the queries.
  void add_match(int keys, int queries, int output);
  // output = input * activation(gates) + any residual. With fewer gates, each serves a run.
  void add_gate(int input, int gates, Activation activation, std::optional<int> residual,
                int output);
  void add_convolution(int input, Convolution layer, int output);
  void add_scan(int qkv, int gates, Scan layer, int output);
  void add_mixture(int input, int scores, std::vector<Mlp> mlps, Routing routing,
                   Columns inner_columns, Columns output_columns, std::optional<int> residual,
                   int output);
  // Works in place, and leaves the queries at the start of each row.
  // With `is_selected`, this and the next get only the rows whose logits are read.
  void add_rotary(int qkv, RotaryLayer settings, bool is_selected = false);
  void add_attention(int queries, AttentionLayer settings, int output, bool is_selected = false,
                     std::optional<int> selection = {});
  void add_index(int queries, int cache_layer, int output);
  // Fills the other columns from the other ranks.
  void add_gather(int buffer, Columns own);
  // Keeps only the rows whose logits are read.
  void add_selection(int input, int output);
  // In place of a head. It makes one row of each sequence that the step ends, from selected rows.
  void add_pooling(int input, Pooling pooling, int output);
  // Tokens from `num_logits` on can be read, but never predicted. `scale` multiplies the logits.
  void set_head(int input, Linear head, int num_logits, float scale = 1);

  // Works in place on the rows of images, whose tokens are looked up as `filler_id`. Part 0 of
  // what the first rank was given replaces them, and each later part is added.
  void add_image_rows(int buffer, int index, int filler_id);
  void set_image_rows(std::span<const float> rows) {
    image_values_.assign(rows.begin(), rows.end());
  }
  // In a vision tower, lays the rows of each square of patches side by side.
  void add_merge(int input, int side, int output);
  // `values` has one for each column, or one for all.
  void add_combination(int input, Combination how, std::vector<float> values, int output);
  // A tower takes no steps. It runs an op at a time, until `advance` returns true.
  void begin_image(int height, int width);
  bool advance();

  // From now on a step balances each matrix on its input, and calls `fill` before it multiplies.
  // That gets the product's number, counted in the order of adding.
  void calibrate_with(std::function<void(int)> fill) { fill_ = std::move(fill); }

  // Its products count as for `calibrate_with`, and come from `add_linear`.
  void add_adapter(int number, Adapter adapter);
  void remove_adapter(int number) { adapters_.remove(number); }

  // Copies pages and states, then computes the segments. Returns, segment by segment, the
  // scores that were asked for and then the sampled tokens.
  std::vector<TokenScore> step(std::span<const Segment> segments, Copies page_copies,
                               Copies state_copies = {});
  // On every rank but the first: waits for its next step, and takes part in it. Returns false if
  // the first rank broadcasts nothing instead, to get the caller's attention.
  bool follow();

 private:
  // A row whose logits say something about the token at `position`.
  struct Reading {
    const Segment* segment;
    int position;
  };

  // What the layers of attention need to know of some of the step's rows.
  struct Attending {
    Attending(Runtime& runtime, const KvCache& cache)
        : rotary(runtime, cache), attention(runtime, cache) {}
    void begin_step(std::span<const Segment> segments, size_t count);

    Rotary rotary;
    Attention attention;
    int num_rows = 0;
  };

  Attending& attending(bool is_selected);
  void check(const Segment& segment) const;
  void check_state(const Segment& segment) const;
  bool is_read(const Segment& segment, int position) const;
  void check_page(int page) const;
  void check_slot(int slot) const;
  void copy_state(int source, int target);
  const Rows* residual_for(std::optional<int> residual, const Rows& output) const;
  int append(Linear linear, int input_width, int output_width);
  void link(Linear& dense);
  void calibrate(int index, const Rows& input);
  void calibrate(int first_index, const Mixture& mixture, const Rows& input);
  const Adapters* adapt(int index, const Rows& input);
  void run_ops();
  void compute_logits(auto use_slice);
  std::vector<TokenScore> read_logits();

  Runtime& runtime_;
  RankGroup* group_;
  std::shared_ptr<std::pair<KvCache, StatePool>> memory_;
  KvCache& cache_ = memory_->first;
  StatePool& states_ = memory_->second;
  Attending all_rows_;
  std::optional<Attending> selected_rows_;
  std::deque<Rows> buffers_;  // a deque, since ops hold references
  std::vector<std::function<void()>> ops_;
  std::deque<Linear> linears_;     // likewise
  std::vector<Linear*> unlinked_;  // their `next` is the next one outside a mixture
  std::optional<Mixer> mixer_;
  std::optional<Indexer> indexer_;
  Adapters adapters_{runtime_.kernels};
  std::map<int, Rows> head_inputs_, head_outputs_;  // by width
  std::deque<std::vector<float>> inputs_;
  std::function<void(int)> fill_;
  std::optional<int> head_;  // among the linears
  const Rows* head_input_ = nullptr;
  std::optional<Pooling> pooling_;
  int vocab_size_ = 0, num_logits_ = 0, max_position_ = 1 << 24;
  float logit_scale_ = 1;
  bool stays_ = false, sees_spans_ = false;
  std::vector<float> image_values_;
  int num_image_parts_ = 0, filler_id_ = 0;
  Segment image_ = {};  // in a tower
  size_t next_op_ = 0;
  Rows logits_{0};
  LinearScratch scratch_;
  std::vector<Memory> scan_scratch_;
  std::vector<Sampler> samplers_;  // one for each thread

  // The current step.
  Step step_;
  std::vector<Segment> selected_segments_;
  std::vector<int32_t> selected_adapters_;
  bool is_adapted_ = false;
  std::vector<int32_t> words_;
  std::vector<Reading> readings_;
};

}  // namespace lockstep
