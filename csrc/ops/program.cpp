#include "ops/program.h"

#include <algorithm>

#include "kernels/elementary.h"

namespace lockstep {
namespace {

// Scoring a long prompt makes its logits in slices of about this size. They are larger where the
// head would be read for too few rows, or where some threads would have none to score. Ranks must
// agree on it, whatever their threads.
constexpr size_t kLogitBytes = 16 << 20;
constexpr int kMinLogitRows = 24;

void check_columns(Columns columns, int width) {
  require(0 <= columns.begin && columns.begin < columns.end && columns.end <= width,
          "no such columns");
}

}  // namespace

Program::Program(Runtime& runtime, const std::vector<CacheLayer>& layers, Format kv_format,
                 int num_pages, RankGroup* group)
    : runtime_(runtime),
      group_(group),
      memory_(std::make_shared<std::pair<KvCache, StatePool>>(KvCache(layers, kv_format, num_pages),
                                                              StatePool())),
      all_rows_(runtime, cache_) {}

Program::Program(const Program* first)
    : runtime_(first->runtime_),
      group_(first->group_),
      memory_(first->memory_),
      all_rows_(runtime_, cache_) {}

int Program::add_buffer(int width) {
  require(width > 0, "a buffer cannot be empty");
  buffers_.emplace_back(width);
  return static_cast<int>(buffers_.size()) - 1;
}

void Program::add_embedding(const Matrix& tokens, int first_token, int vocab_size, float scale,
                            std::optional<Matrix> positions, int output,
                            std::optional<Matrix> types) {
  Rows& out = buffers_.at(output);
  require(tokens.padded_depth() == out.padded_width(), "wrong embedding width");
  require(group_ || (first_token == 0 && tokens.num_columns() == vocab_size), "tokens are missing");
  vocab_size_ = vocab_size;
  for (const auto& table : {positions, types}) {
    require(!table || table->padded_depth() == out.padded_width(), "wrong embedding width");
  }
  if (positions) max_position_ = positions->num_columns();
  Rows& addends = buffers_.emplace_back(out.width());
  ops_.push_back([this, tokens, first_token, scale, positions, types, &out, &addends] {
    const auto is_own = [&](int row) {
      return first_token <= step_.tokens[row] &&
             step_.tokens[row] - first_token < tokens.num_columns();
    };
    out.resize(static_cast<int>(step_.tokens.size()));
    if (positions || types) addends.resize(out.num_rows());
    for_each_row(runtime_, out.num_rows(), [&](int row) {
      if (!is_own(row)) return;
      tokens.read_column(runtime_.kernels, step_.tokens[row] - first_token, out.row(row));
      for (int i = 0; scale != 1 && i < out.width(); ++i) out.row(row)[i] *= scale;
      const auto add = [&](const Matrix& table, int column) {
        table.read_column(runtime_.kernels, column, addends.row(row));
        for (int i = 0; i < out.width(); ++i) out.row(row)[i] += addends.row(row)[i];
      };
      if (types) add(*types, step_.types[row] * (types->num_columns() - 1));
      if (positions) add(*positions, step_.positions[row]);
    });
    gather(runtime_, group_, out, [&](int row) { return Columns{0, is_own(row) * out.width()}; });
  });
}

void Program::add_convolution(int input, Convolution layer, int output) {
  Rows &in = buffers_.at(input), &out = buffers_.at(output);
  require(in.width() == layer.width() && out.width() == layer.width(), "wrong convolution width");
  require(layer.state_end() <= states_.slot_floats(), "a state lies outside its slot");
  ops_.push_back([this, layer, &in, &out]() mutable {
    require(in.num_rows() == std::ssize(step_.tokens), "a convolution needs every row");
    out.resize(in.num_rows());
    layer.apply(runtime_, step_.segments, states_, in, out);
  });
}

void Program::add_scan(int qkv, int gates, Scan layer, int output) {
  Rows &in = buffers_.at(qkv), &by = buffers_.at(gates), &out = buffers_.at(output);
  const ScanShape& shape = layer.shape();
  require(out.width() == shape.num_value_heads * shape.value_size &&
              in.width() == 2 * shape.num_key_heads * shape.key_size + out.width() &&
              by.width() == layer.num_gates(),
          "wrong width of a scan");
  require(layer.state_end() <= states_.slot_floats(), "a state lies outside its slot");
  ops_.push_back([this, layer, &in, &by, &out] {
    require(in.num_rows() == std::ssize(step_.tokens) && by.num_rows() == in.num_rows(),
            "a scan needs every row");
    out.resize(in.num_rows());
    layer.apply(runtime_, step_.segments, states_, in, by, out, scan_scratch_);
  });
}

int Program::append(Linear linear, int input_width, int output_width) {
  const Matrix& matrix = linear.matrix;
  require(matrix.depth() == input_width, "wrong input width");
  const int room = output_width - linear.first_column;
  require(linear.first_column >= 0 && room > 0 &&
              matrix.num_panels() <= ceil_div(room, linear.gated ? kLanes : kPanelColumns),
          "wrong output width");
  if (!linear.bias.empty()) linear.bias.resize(matrix.num_panels() * kPanelColumns);
  linears_.push_back(std::move(linear));
  return static_cast<int>(linears_.size()) - 1;
}

void Program::calibrate(int index, const Rows& input) {
  if (!fill_ || !linears_[index].matrix.input_scales()) return;
  linears_[index].matrix.balance(input);
  fill_(index);
}

// An expert's own few rows would say little, so each one sees them all.
void Program::calibrate(int index, const Mixture& mixture, const Rows& input) {
  if (!fill_) return;
  for (const Expert& expert : mixture.experts) {
    for (size_t i = 0; i < expert.up.size(); ++i) calibrate(index++, input);
    if (expert.down->matrix.input_scales()) {
      calibrate(index, mixer_->apply_up(mixture, expert, input, scratch_));
    }
    ++index;
  }
}

void Program::link(Linear& dense) {
  for (Linear* earlier : std::exchange(unlinked_, {&dense})) earlier->next = &dense.matrix;
}

void Program::add_linear(int input, Linear linear, std::optional<int> residual, int output) {
  Rows &in = buffers_.at(input), &out = buffers_.at(output);
  const Rows* addend = residual_for(residual, out);
  const int index = append(std::move(linear), in.width(), out.width());
  link(linears_[index]);
  ops_.push_back([this, index, addend, &in, &out] {
    require(!addend || addend->num_rows() == in.num_rows(), "wrong residual height");
    out.resize(in.num_rows());
    calibrate(index, in);
    apply_linear(runtime_, linears_[index], in, 0, addend, out, scratch_, adapt(index, in));
  });
}

void Program::add_adapter(int number, Adapter adapter) {
  for (const auto& [index, low_rank] : adapter) {
    require(low_rank.suits(linears_.at(index).matrix), "an adapter does not suit its product");
  }
  adapters_.add(number, std::move(adapter));
}

// A product has all of the step's rows, or else the selected ones.
const Adapters* Program::adapt(int index, const Rows& input) {
  if (!is_adapted_) return nullptr;
  const bool has_all = input.num_rows() == std::ssize(step_.tokens);
  const auto& numbers = has_all ? step_.adapters : selected_adapters_;
  if (!adapters_.group_rows(index, numbers)) return nullptr;
  require(input.num_rows() == std::ssize(numbers), "an adapter has other rows");
  return &adapters_;
}

// The heads become groups of rows, as experts do.
void Program::add_head_linears(int input, std::vector<Linear> linears, int first_head, int output) {
  Rows &in = buffers_.at(input), &out = buffers_.at(output);
  const int count = static_cast<int>(linears.size()),
            first_index = static_cast<int>(linears_.size());
  const int depth = linears.at(0).matrix.depth(), size = linears[0].matrix.num_columns();
  check_columns({first_head * depth, (first_head + count) * depth}, in.width());
  check_columns({first_head * size, (first_head + count) * size}, out.width());
  Rows& inputs = head_inputs_.try_emplace(depth, depth).first->second;
  Rows& outputs = head_outputs_.try_emplace(size, size).first->second;
  link(linears_[append(std::move(linears[0]), depth, size)]);
  for (int i = 1; i < count; ++i) append(std::move(linears[i]), depth, size);
  unlinked_ = {&linears_.back()};
  ops_.push_back([=, this, &in, &out, &inputs, &outputs] {
    const int height = in.num_rows();
    out.resize(height);
    if (height == 0) return;
    std::vector<RowGroup> groups;
    for (int i = 0; i < count; ++i) {
      groups.push_back({&linears_[first_index + i], i * height, i * height, height});
      if (!fill_) continue;
      inputs.resize(height);  // a head's own rows, which are the same with any number of ranks
      for (int row = 0; row < height; ++row) {
        std::copy_n(in.row(row) + (first_head + i) * depth, depth, inputs.row(row));
      }
      calibrate(first_index + i, inputs);
    }
    for (Rows* rows : {&inputs, &outputs}) rows->resize(count * height);
    for_each_row(runtime_, count * height, [&](int i) {
      std::copy_n(in.row(i % height) + (first_head + i / height) * depth, depth, inputs.row(i));
    });
    apply_linears(runtime_, groups, inputs, nullptr, outputs, scratch_);
    for_each_row(runtime_, count * height, [&](int i) {
      std::copy_n(outputs.row(i), size, out.row(i % height) + (first_head + i / height) * size);
    });
  });
}

void Program::add_mixture(int input, int scores, std::vector<Mlp> mlps, Routing routing,
                          Columns inner_columns, Columns output_columns,
                          std::optional<int> residual, int output) {
  Rows &in = buffers_.at(input), &out = buffers_.at(output);
  const Rows &by = buffers_.at(scores), *addend = residual_for(residual, out);
  const auto fits = [&](const std::vector<float>& x) {
    return x.empty() || x.size() == mlps.size();
  };
  require(by.width() == std::ssize(mlps) && 0 < routing.num_active &&
              routing.num_active <= by.width() && fits(routing.gains) && fits(routing.biases),
          "wrong number of experts");
  const int width = in.width(), inner_width = mlps[0].second.matrix.depth();
  if (!mixer_) mixer_.emplace(runtime_, group_, width, inner_width);
  require(mixer_->width() == width && mixer_->inner_width() == inner_width && out.width() == width,
          "wrong width of experts");
  const auto add = [&](Linear& linear, int input_width, int output_width, Columns own) {
    check_columns(own, output_width);
    require(linear.first_column == own.begin &&
                linear.matrix.num_panels() ==
                    ceil_div(own.end - own.begin, linear.gated ? kLanes : kPanelColumns),
            "experts differ in shape");
    return &linears_[append(std::move(linear), input_width, output_width)];
  };
  const int first_index = static_cast<int>(linears_.size());
  Mixture mixture{std::move(routing), {}, inner_columns, output_columns};
  unlinked_.clear();  // what follows the router is not known before it has run
  for (auto& [up, down] : mlps) {
    require((up.size() == 1 || up.size() == 2) && !down.gated, "wrong number of products");
    Expert& expert = mixture.experts.emplace_back();
    for (Linear& linear : up) {
      require(up.size() == 1 || !linear.gated, "an expert is gated twice");
      expert.up.push_back(add(linear, width, inner_width, inner_columns));
    }
    expert.down = unlinked_.emplace_back(add(down, inner_width, width, output_columns));
  }
  ops_.push_back([this, first_index, mixture, &in, &by, addend, &out] {
    require(by.num_rows() == in.num_rows() && (!addend || addend->num_rows() == in.num_rows()),
            "wrong height of scores or residual");
    out.resize(in.num_rows());
    calibrate(first_index, mixture, in);
    mixer_->apply(mixture, in, by, addend, out, scratch_);
  });
}

void Program::Attending::begin_step(std::span<const Segment> segments, size_t count) {
  num_rows = static_cast<int>(count);
  rotary.begin_step(segments);
  attention.begin_step(segments);
}

Program::Attending& Program::attending(bool is_selected) {
  if (is_selected && !selected_rows_) selected_rows_.emplace(runtime_, cache_);
  return is_selected ? *selected_rows_ : all_rows_;
}

void Program::add_rotary(int qkv, RotaryLayer settings, bool is_selected) {
  require(!is_selected || !settings.cache_layer, "the cache needs every row");
  Rows& rows = buffers_.at(qkv);
  Attending& own = attending(is_selected);
  const int layer = own.rotary.add_layer(std::move(settings), rows.width());
  ops_.push_back([layer, &own, &rows] {
    require(rows.num_rows() == own.num_rows, "RoPE has other rows");
    own.rotary.apply(layer, rows);
  });
}

void Program::add_attention(int queries, AttentionLayer settings, int output, bool is_selected,
                            std::optional<int> selection) {
  Rows &in = buffers_.at(queries), &out = buffers_.at(output);
  const Rows* groups = selection ? &buffers_.at(*selection) : nullptr;
  require(settings.num_selected == (groups ? groups->width() - 1 : 0), "wrong selection");
  Attending& own = attending(is_selected);
  sees_spans_ |= settings.sees_spans;
  const int layer = own.attention.add_layer(std::move(settings), in.width(), out.width());
  ops_.push_back([layer, groups, &own, &in, &out] {
    require(in.num_rows() == own.num_rows && (!groups || groups->num_rows() == own.num_rows),
            "attention has other rows");
    out.resize(in.num_rows());
    own.attention.apply(layer, in, groups, out);
  });
}

void Program::add_index(int queries, int cache_layer, int output) {
  Rows &in = buffers_.at(queries), &out = buffers_.at(output);
  const CacheLayer& stored = cache_.layer(cache_layer);
  if (!indexer_) indexer_.emplace(runtime_, cache_, stored.head_size);
  require(!stored.has_values && indexer_->head_size() == stored.head_size &&
              in.width() % stored.head_size == 0,
          "wrong keys for an index");
  ops_.push_back([this, cache_layer, &in, &out] {
    require(in.num_rows() == std::ssize(step_.tokens), "an index needs every row");
    out.resize(in.num_rows());
    indexer_->apply(step_.segments, cache_layer, in, out);
  });
}

void Program::add_gather(int buffer, Columns own) {
  const Rows& rows = buffers_.at(buffer);
  check_columns(own, rows.width());
  if (group_) ops_.push_back([this, own, &rows] { gather(runtime_, group_, rows, own); });
}

void Program::add_selection(int input, int output) {
  Rows &in = buffers_.at(input), &out = buffers_.at(output);
  require(in.width() == out.width(), "wrong selection width");
  ops_.push_back([this, &in, &out] {
    require(in.num_rows() == std::ssize(step_.tokens), "a selection needs every row");
    out.resize(static_cast<int>(step_.read_rows.size()));
    for_each_row(runtime_, out.num_rows(), [&](int row) {
      std::copy_n(in.row(step_.read_rows[row]), in.width(), out.row(row));
    });
  });
}

void Program::add_pooling(int input, Pooling pooling, int output) {
  Rows &in = buffers_.at(input), &out = buffers_.at(output);
  require(in.width() == out.width(), "wrong pooling width");
  pooling_ = pooling;
  samplers_.emplace_back(runtime_.kernels, vocab_size_);  // it checks the tokens
  ops_.push_back([this, pooling, &in, &out] {
    require(in.num_rows() == std::ssize(step_.read_rows), "pooling needs the selected rows");
    std::vector<int> starts{0};
    for (const Segment& run : step_.selected_segments()) {
      starts.push_back(starts.back() + run.stop - run.start);
    }
    out.resize(static_cast<int>(starts.size()) - 1);
    runtime_.pool.for_each(out.num_rows(), [&](int row, int) {
      float *begin = out.row(row), *end = std::copy_n(in.row(starts[row]), in.width(), begin);
      for (int i = starts[row] + 1; i < starts[row + 1]; ++i) {
        if (pooling == Pooling::max) {
          std::transform(begin, end, in.row(i), begin,
                         [](float x, float y) { return x < y || y != y ? y : x; });
        } else {
          std::transform(begin, end, in.row(i), begin, std::plus());
        }
      }
      const auto count = static_cast<float>(starts[row + 1] - starts[row]);
      for (float* x = begin; pooling == Pooling::mean && x < end; ++x) *x /= count;
    });
  });
}

void Program::set_head(int input, Linear head, int num_logits, float scale) {
  head_input_ = &buffers_.at(input);
  require(num_logits <= vocab_size_ && (group_ || head.matrix.num_columns() == num_logits),
          "the head does not suit the embedding");
  check_columns({head.first_column, head.first_column + head.matrix.num_columns()}, num_logits);
  num_logits_ = num_logits;
  logit_scale_ = scale;
  head_ = append(std::move(head), head_input_->width(), num_logits);
  link(linears_[*head_]);
  logits_ = Rows(vocab_size_);
  samplers_.clear();
  for (int thread = 0; thread < runtime_.pool.num_threads(); ++thread) {
    samplers_.emplace_back(runtime_.kernels, vocab_size_);
  }
}

void Program::check_page(int page) const {
  require(0 <= page && page < cache_.num_pages(), "no such page");
}

void Program::check_slot(int slot) const {
  require(0 <= slot && slot < states_.num_slots(), "no such state");
}

void Program::check_state(const Segment& s) const {
  const StateUse& use = s.state;
  check_slot(use.slot);
  require(0 <= use.position && use.position <= least(s.start, use.commit) && use.commit <= s.stop &&
              s.start - use.position <= kMaxUncommitted && s.stop - use.commit <= kMaxUncommitted,
          "a state is too far from its segment");
  for (const auto& [position, slot] : use.snapshots) {
    check_slot(slot);
    require(slot != use.slot && use.position < position && position <= use.commit,
            "wrong snapshot");
  }
}

void Program::check(const Segment& s) const {
  const int num_tokens = static_cast<int>(s.tokens.size());
  require(0 <= s.start && s.start < s.stop && s.stop <= least(num_tokens, max_position_),
          "a segment lies outside its sequence");
  require(s.score_start >= s.score_stop ||
              (s.start < s.score_start && s.score_stop <= least(s.stop + 1, num_tokens)),
          "a score needs the row before it");
  require(!s.sampler || s.stop == num_tokens, "sampling needs the last row");
  require(s.num_drafts == 0 || (s.sampler && 0 < s.num_drafts && s.num_drafts < s.stop - s.start &&
                                s.score_start >= s.score_stop),
          "drafts need a sampler and the row before them, and no scores");
  require(s.masks.empty() || std::ssize(s.masks) == (s.num_drafts + 1) * samplers_[0].mask_words(),
          "each pick needs a mask of the vocabulary's size");
  require(std::ssize(s.pages) >= cache_.num_groups(), "a segment lacks a page table");
  for (const auto& table : s.pages) {
    require(std::ssize(table) >= ceil_div(s.stop, kPageSize), "a segment lacks pages");
    for (const int page : table) check_page(page);
  }
  require(!pooling_ || (!s.sampler && s.score_start >= s.score_stop), "pooling gives no logits");
  require(!pooling_ || pooling_ == Pooling::last || s.stop - s.start == num_tokens,
          "this pooling needs a whole sequence");
  require(s.adapter == 0 || adapters_.has(s.adapter), "no such adapter");
  int end = 0;
  for (const Span& span : s.spans) {
    require(end <= span.start && span.height > 0 && span.width > 0 &&
                span.start + int64_t{span.height} * span.width <= num_tokens,
            "an image lies outside its sequence");
    end = span.stop();
    require(!sees_spans_ || s.stop <= span.start || end <= s.stop, "a segment ends in an image");
  }
  if (states_.num_slots() > 0) check_state(s);
  samplers_[0].check(s.tokens, s.sampler);
}

bool Program::is_read(const Segment& segment, int position) const {
  const int next = position + 1;
  if (!pooling_) {
    return (segment.score_start <= next && next < segment.score_stop) || segment.picks(next);
  }
  if (fill_ || pooling_ == Pooling::mean || pooling_ == Pooling::max) return true;
  return pooling_ == Pooling::first ? position == 0 : next == std::ssize(segment.tokens);
}

std::vector<TokenScore> Program::step(std::span<const Segment> segments, Copies page_copies,
                                      Copies state_copies) {
  require((head_ || pooling_) && (!group_ || group_->rank() == 0), "this program cannot lead");
  for (auto* list :
       {&step_.tokens, &step_.positions, &step_.types, &step_.adapters, &step_.read_rows}) {
    list->clear();
  }
  step_.image_rows.clear();
  readings_.clear();
  for (const Segment& segment : segments) {
    check(segment);
    for (int position = segment.start; position < segment.stop; ++position) {
      if (is_read(segment, position)) {
        readings_.push_back({&segment, position + 1});
        step_.read_rows.push_back(static_cast<int32_t>(step_.tokens.size()));
      }
      const bool is_image = num_image_parts_ > 0 && segment.span_at(position);
      if (is_image) step_.image_rows.push_back(static_cast<int32_t>(step_.tokens.size()));
      step_.tokens.push_back(is_image ? filler_id_ : segment.tokens[position]);
      step_.positions.push_back(position);
      step_.adapters.push_back(segment.adapter);
      step_.types.push_back(0 < segment.second_start && segment.second_start <= position);
    }
  }
  for (const auto& [source, target] : page_copies) {
    check_page(source);
    check_page(target);
  }
  for (const auto& [source, target] : state_copies) {
    check_slot(source);
    check_slot(target);
  }
  step_.segments = segments;
  step_.page_copies = std::move(page_copies);
  step_.state_copies = std::move(state_copies);
  if (group_) {
    step_.write(words_);
    group_->broadcast(words_);
  }
  run_ops();
  return head_ ? read_logits() : std::vector<TokenScore>();
}

void Program::copy_state(int source, int target) {
  constexpr size_t kChunk = 1 << 16;
  const size_t size = states_.slot_floats();
  runtime_.pool.for_each(static_cast<int>((size + kChunk - 1) / kChunk), [&](int task, int) {
    const size_t first = task * kChunk;
    std::copy_n(states_.slot(source) + first, std::min(kChunk, size - first),
                states_.slot(target) + first);
  });
}

void Program::run_ops() {
  // In order, since one copy's source may be a later copy's target.
  for (const auto& [source, target] : step_.page_copies) cache_.copy_page(source, target);
  for (const auto& [source, target] : step_.state_copies) copy_state(source, target);
  all_rows_.begin_step(step_.segments, step_.tokens.size());
  if (selected_rows_) {
    selected_segments_ = step_.selected_segments();
    for (Segment& segment : selected_segments_) {
      if (!stays_) break;
      require(segment.stop - segment.start == 1 && 0 < segment.num_stored &&
                  segment.num_stored <= segment.stop,
              "a row has no stored position");
      segment.stop = segment.num_stored;
      segment.start = segment.stop - 1;
    }
    selected_rows_->begin_step(selected_segments_, step_.read_rows.size());
  }
  is_adapted_ = std::ranges::any_of(step_.adapters, [](int number) { return number > 0; });
  selected_adapters_.clear();
  for (const int row : step_.read_rows) selected_adapters_.push_back(step_.adapters[row]);
  for (const auto& op : ops_) op();
}

// Calls use_slice(first row) each time that rank 0's logits_ hold the next rows.
void Program::compute_logits(auto use_slice) {
  const int count = static_cast<int>(step_.read_rows.size());
  require(head_input_->num_rows() == count, "the head needs the selected rows");
  calibrate(*head_, *head_input_);
  const Linear& head = linears_[*head_];
  const Columns own{head.first_column, head.first_column + head.matrix.num_columns()};
  const int slice_rows =
      std::max({kMinLogitRows, group_ ? 0 : 2 * runtime_.pool.num_threads(),
                static_cast<int>(kLogitBytes / (logits_.stride() * sizeof(float)))});
  for (int first = 0; first < count; first += slice_rows) {
    logits_.resize(least(slice_rows, count - first));
    apply_linear(runtime_, head, *head_input_, first, nullptr, logits_, scratch_);
    gather(runtime_, group_, logits_, own, group_ && group_->rank() == 0);
    use_slice(first);
  }
}

bool Program::follow() {
  require((head_ || pooling_) && group_ && group_->rank() > 0, "this program cannot follow");
  group_->broadcast(words_);
  if (words_.empty()) return false;
  step_.read(words_);
  run_ops();
  if (head_) compute_logits([](int) {});
  return true;
}

std::vector<TokenScore> Program::read_logits() {
  const int count = static_cast<int>(readings_.size());
  const auto is_sampled = [](const Reading& r) { return r.segment->picks(r.position); };
  std::vector<TokenScore> scores(count);
  for (int i = 0; i < count; ++i) {
    const Segment& segment = *readings_[i].segment;
    const int wanted = is_sampled(readings_[i]) ? segment.sampler->num_alternatives
                                                : segment.num_score_alternatives;
    scores[i].alternatives.resize(std::clamp(wanted, 0, logits_.width()));
  }

  compute_logits([&](int first) {
    runtime_.pool.for_each(logits_.num_rows(), [&](int row, int thread) {
      const Reading& reading = readings_[first + row];
      const Segment& segment = *reading.segment;
      Sampler& sampler = samplers_[thread];
      TokenScore& score = scores[first + row];
      if (const float scale = logit_scale_; scale != 1) {
        for (float& logit : std::span(logits_.row(row), num_logits_)) logit *= scale;
      }
      std::fill(logits_.row(row) + num_logits_, logits_.row(row) + vocab_size_, -kInfinity);
      if (is_sampled(reading)) {
        const int pick = reading.position - (segment.stop - segment.num_drafts);
        sampler.sample(
            logits_.row(row), segment.tokens.first(reading.position), *segment.sampler,
            segment.masks.empty() ? nullptr : &segment.masks[pick * sampler.mask_words()], score);
      } else {
        sampler.score(logits_.row(row), segment.tokens[reading.position], score);
      }
    });
  });
  return scores;
}

}  // namespace lockstep
