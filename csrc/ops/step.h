// What the ops need to know of a step. Rank 0 works it out, and passes it to the others as words.
#pragma once

#include <utility>

#include "ops/segment.h"

namespace lockstep {

struct Step {
  std::vector<int32_t> tokens, positions;  // of each row
  std::vector<int32_t> read_rows;          // those whose logits are wanted
  std::span<const Segment> segments;       // attention needs only their pages and positions
  std::span<const std::pair<int, int>> page_copies;

  void write(std::vector<int32_t>& words) const;
  void read(std::span<const int32_t> words);

 private:
  std::vector<Segment> read_segments_;
  std::vector<std::pair<int, int>> read_copies_;
};

}  // namespace lockstep
