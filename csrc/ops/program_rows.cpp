// The program's ops that make each row of their output from the same row of their inputs.
#include <algorithm>

#include "kernels/elementary.h"
#include "ops/program.h"

namespace lockstep {

void Program::add_input(int output) {
  Rows& out = buffers_.at(output);
  const std::vector<float>& given = inputs_.emplace_back();
  const Columns own{0, group_ && group_->rank() > 0 ? 0 : out.width()};
  ops_.push_back([this, own, &given, &out] {
    out.resize(static_cast<int>(step_.tokens.size()));
    require(given.size() == step_.tokens.size() * own.end, "an input lacks rows");
    for (int row = 0; row < out.num_rows(); ++row) {
      std::copy_n(given.begin() + size_t{1} * row * own.end, own.end, out.row(row));
    }
    gather(runtime_, group_, out, own);
  });
}

const Rows* Program::residual_for(std::optional<int> residual, const Rows& output) const {
  const Rows* rows = residual ? &buffers_.at(*residual) : nullptr;
  require(!rows || rows->width() == output.width(), "wrong residual width");
  return rows;
}

void Program::add_norm(int input, std::vector<float> weight, std::vector<float> bias, float epsilon,
                       bool centered, std::optional<int> residual, int output, int run) {
  Rows &in = buffers_.at(input), &out = buffers_.at(output);
  const Rows* addend = residual_for(residual, out);
  const int period = static_cast<int>(weight.size()), size = run ? run : period;
  require(in.width() == out.width() && size > 0 && period > 0 && period % size == 0 &&
              in.width() % period == 0,
          "wrong norm width");
  weight.resize(period + kLanes);
  bias.resize(period + kLanes);
  ops_.push_back([this, period, size, weight, bias, epsilon, centered, addend, &in, &out] {
    require(!addend || addend->num_rows() == in.num_rows(), "wrong residual height");
    out.resize(in.num_rows());
    for_each_row(runtime_, in.num_rows(), [&](int row) {
      float* normed = out.row(row);
      for (int first = 0; first < in.width(); first += size) {
        const Norm norm{&weight[first % period], &bias[first % period], size, epsilon, centered};
        runtime_.kernels.normalize(in.row(row) + first, norm, normed + first);
      }
      if (!addend) return;
      std::transform(normed, normed + in.width(), addend->row(row), normed, std::plus());
    });
  });
}

void Program::add_scale(int input, float factor, std::optional<int> residual, int output) {
  Rows &in = buffers_.at(input), &out = buffers_.at(output);
  const Rows* addend = residual_for(residual, out);
  require(in.width() == out.width(), "wrong scaled width");
  ops_.push_back([this, factor, addend, &in, &out] {
    require(!addend || addend->num_rows() == in.num_rows(), "wrong residual height");
    out.resize(in.num_rows());
    for_each_row(runtime_, in.num_rows(), [&](int row) {
      float *begin = out.row(row), *end = begin + out.width();
      std::transform(in.row(row), in.row(row) + in.width(), begin,
                     [factor](float x) { return x * factor; });
      if (addend) std::transform(begin, end, addend->row(row), begin, std::plus());
    });
  });
}

void Program::add_take(std::vector<Piece> pieces, int output) {
  Rows& out = buffers_.at(output);
  int width = 0;
  for (const auto [input, first, step, count] : pieces) {
    require(first >= 0 && step > 0 && count > 0 &&
                first + int64_t{step} * (count - 1) < buffers_.at(input).width(),
            "no such columns");
    width += count;
  }
  require(width == out.width(), "wrong width of pieces");
  ops_.push_back([this, pieces, &out] {
    out.resize(buffers_[pieces[0].input].num_rows());
    for (const Piece& piece : pieces) {
      require(buffers_[piece.input].num_rows() == out.num_rows(), "pieces differ in height");
    }
    for_each_row(runtime_, out.num_rows(), [&](int row) {
      float* target = out.row(row);
      for (const auto [input, first, step, count] : pieces) {
        const float* source = buffers_[input].row(row) + first;
        if (step == 1) std::copy_n(source, count, target);
        for (int i = 0; step > 1 && i < count; ++i) target[i] = source[i * step];
        target += count;
      }
    });
  });
}

void Program::add_sum(int input, int output) {
  Rows &in = buffers_.at(input), &out = buffers_.at(output);
  require(in.width() % out.width() == 0, "wrong width of a sum");
  ops_.push_back([this, &in, &out] {
    out.resize(in.num_rows());
    for_each_row(runtime_, in.num_rows(), [&](int row) {
      float *begin = out.row(row), *end = std::copy_n(in.row(row), out.width(), begin);
      for (int first = out.width(); first < in.width(); first += out.width()) {
        std::transform(begin, end, in.row(row) + first, begin, std::plus());
      }
    });
  });
}

void Program::add_match(int keys, int queries, int output) {
  Rows &x = buffers_.at(keys), &y = buffers_.at(queries), &out = buffers_.at(output);
  require(x.width() == y.width() && x.width() % out.width() == 0, "wrong width of a match");
  ops_.push_back([this, &x, &y, &out] {
    require(x.num_rows() == y.num_rows(), "keys and queries differ in height");
    out.resize(x.num_rows());
    const int size = x.width() / out.width();
    for_each_row(runtime_, x.num_rows(), [&](int row) {
      for (int run = 0; run < out.width(); ++run) {
        const float *key = x.row(row) + run * size, *query = y.row(row) + run * size;
        RowSum dot;
        for (int i = 0; i < size; ++i) dot.add(i, key[i] * query[i]);
        const float score = dot.total() / __builtin_sqrtf(static_cast<float>(size));
        const float root = __builtin_sqrtf(larger(1e-6f, magnitude(score)));
        out.row(row)[run] = score > 0 ? root : score < 0 ? -root : score;
      }
    });
  });
}

void Program::add_gate(int input, int gates, Activation activation, std::optional<int> residual,
                       int output) {
  Rows &in = buffers_.at(input), &by = buffers_.at(gates), &out = buffers_.at(output);
  const Rows* addend = residual_for(residual, out);
  require(in.width() == out.width() && in.width() % by.width() == 0, "wrong gate width");
  ops_.push_back([this, activation, addend, &in, &by, &out] {
    require(by.num_rows() == in.num_rows() && (!addend || addend->num_rows() == in.num_rows()),
            "wrong height of gates or residual");
    out.resize(in.num_rows());
    for_each_row(runtime_, in.num_rows(), [&](int row) {
      float *begin = out.row(row), *end = begin + out.width();
      if (const int run = in.width() / by.width(); run > 1) {
        for (int i = 0; i < by.width(); ++i) {
          const float factor = activate(activation, by.row(row)[i]), *from = in.row(row) + i * run;
          std::transform(from, from + run, begin + i * run,
                         [factor](float x) { return x * factor; });
        }
      } else {
        runtime_.kernels.gate(in.row(row), by.row(row), in.width(), activation, begin);
      }
      if (addend) std::transform(begin, end, addend->row(row), begin, std::plus());
    });
  });
}

}  // namespace lockstep
