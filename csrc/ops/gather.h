// Tensor parallelism: each rank computes some of a value, and then copies the rest from the others.
// No sum crosses ranks, so their number changes no bit.
#pragma once

#include "base/rank_group.h"
#include "ops/rows.h"
#include "ops/runtime.h"

namespace lockstep {

struct Columns {
  int begin, end;
};

// `own(row)` gives the columns that this rank has computed. Does nothing without a group.
void gather(Runtime& runtime, RankGroup* group, const Rows& rows, auto own, bool is_wanted = true) {
  if (!group) return;
  const size_t stride = round_up(rows.width(), kLanes);
  const int room = static_cast<int>(RankGroup::kBoardBytes / sizeof(float) / stride);
  require(room > 0, "a row is too wide to pass between ranks");
  for (int first = 0; first < rows.num_rows(); first += room) {
    const int count = least(room, rows.num_rows() - first);
    group->exchange<float>(
        [&](float* board) {
          for_each_row(runtime, count, [&](int i) {
            const auto [begin, end] = own(first + i);
            std::copy_n(rows.row(first + i) + begin, end - begin, board + i * stride + begin);
          });
        },
        [&](const float* board) {
          for_each_row(runtime, is_wanted ? count : 0, [&](int i) {
            const auto [begin, end] = own(first + i);
            std::copy_n(board + i * stride, begin, rows.row(first + i));
            std::copy_n(board + i * stride + end, rows.width() - end, rows.row(first + i) + end);
          });
        });
  }
}

inline void gather(Runtime& runtime, RankGroup* group, const Rows& rows, Columns own,
                   bool is_wanted = true) {
  gather(runtime, group, rows, [own](int) { return own; }, is_wanted);
}

}  // namespace lockstep
