// The program's ops for images: those of a vision tower, and the one that puts its rows in a
// prompt.
#include <algorithm>
#include <numeric>

#include "ops/program.h"

namespace lockstep {

void Program::add_image_rows(int buffer, int index, int filler_id) {
  Rows &rows = buffers_.at(buffer), &given = buffers_.emplace_back(rows.width());
  require(index == num_image_parts_++ && 0 <= filler_id && filler_id < vocab_size_,
          "wrong rows of an image");
  filler_id_ = filler_id;
  const Columns own{0, group_ && group_->rank() > 0 ? 0 : rows.width()};
  ops_.push_back([this, index, own, &rows, &given] {
    if (step_.image_rows.empty()) return;
    const size_t stride = size_t{1} * num_image_parts_ * own.end;
    require(rows.num_rows() == std::ssize(step_.tokens) &&
                image_values_.size() == step_.image_rows.size() * stride,
            "an image lacks rows");
    given.resize(static_cast<int>(step_.image_rows.size()));
    for (int row = 0; row < given.num_rows(); ++row) {
      std::copy_n(image_values_.data() + row * stride + index * own.end, own.end, given.row(row));
    }
    gather(runtime_, group_, given, own);
    for_each_row(runtime_, given.num_rows(), [&](int row) {
      float *from = given.row(row), *to = rows.row(step_.image_rows[row]);
      index ? std::transform(from, from + rows.width(), to, to, std::plus())
            : std::copy_n(from, rows.width(), to);
    });
  });
}

void Program::add_merge(int input, int side, int output) {
  Rows &in = buffers_.at(input), &out = buffers_.at(output);
  require(side > 0 && int64_t{side} * side * in.width() == out.width(), "wrong merged width");
  ops_.push_back([this, side, &in, &out] {
    const auto [start, height, width] = image_.spans.at(0);
    require(in.num_rows() == height * width && height % side == 0 && width % side == 0,
            "the patches do not make whole squares");
    out.resize(in.num_rows() / (side * side));
    for_each_row(runtime_, out.num_rows(), [&, width](int row) {
      const int corner = (row / (width / side) * width + row % (width / side)) * side;
      for (int i = 0; i < side * side; ++i) {
        std::copy_n(in.row(corner + i / side * width + i % side), in.width(),
                    out.row(row) + i * in.width());
      }
    });
  });
}

void Program::add_combination(int input, Combination how, std::vector<float> values, int output) {
  Rows &in = buffers_.at(input), &out = buffers_.at(output);
  if (values.size() == 1) values = std::vector<float>(in.width(), values[0]);
  require(in.width() == out.width() && std::ssize(values) == in.width(), "wrong combined width");
  ops_.push_back([this, how, values, &in, &out] {
    out.resize(in.num_rows());
    for_each_row(runtime_, in.num_rows(), [&](int row) {
      const auto apply = [&](auto combine) {
        std::transform(in.row(row), in.row(row) + in.width(), values.begin(), out.row(row),
                       combine);
      };
      if (how == Combination::at_least) apply([](float x, float y) { return x < y ? y : x; });
      if (how == Combination::at_most) apply([](float x, float y) { return x > y ? y : x; });
      if (how == Combination::minus) apply(std::minus());
      if (how == Combination::times) apply(std::multiplies());
    });
  });
}

void Program::begin_image(int height, int width) {
  require(!group_ && height > 0 && width > 0 &&
              int64_t{height} * width <= int64_t{cache_.num_pages()} * kPageSize,
          "an image has too many patches");
  image_ = {};
  image_.stop = height * width;
  image_.spans = {{0, height, width}};
  std::vector<int32_t>& pages = image_.pages.emplace_back(ceil_div(image_.stop, kPageSize));
  std::iota(pages.begin(), pages.end(), 0);
  step_.tokens.assign(image_.stop, 0);
  all_rows_.begin_step({&image_, 1}, step_.tokens.size());
  next_op_ = 0;
}

bool Program::advance() {
  require(image_.stop > 0 && next_op_ < ops_.size(), "no image is under way");
  ops_[next_op_++]();
  return next_op_ == ops_.size();
}

}  // namespace lockstep
