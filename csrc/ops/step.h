// What the ops need to know of a step. Rank 0 works it out, and passes it to the others as words.
#pragma once

#include <utility>

#include "ops/segment.h"

namespace lockstep {

using Copies = std::vector<std::pair<int, int>>;  // (source, target)

struct Step {
  std::vector<int32_t> tokens, positions;  // of each row
  std::vector<int32_t> types;              // likewise: 1 in the second text of a pair
  std::vector<int32_t> adapters;           // likewise: the adapter's number, or 0
  std::vector<int32_t> read_rows;          // those whose logits are wanted
  std::vector<int32_t> image_rows;         // those that an image fills
  std::span<const Segment> segments;       // ops need only their memory and positions
  Copies page_copies, state_copies;

  // Returns the runs of `read_rows`, as segments of which only pages and positions are valid.
  std::vector<Segment> selected_segments() const;
  void write(std::vector<int32_t>& words) const;
  void read(std::span<const int32_t> words);

 private:
  std::vector<Segment> read_segments_;
};

}  // namespace lockstep
