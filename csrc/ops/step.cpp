#include "ops/step.h"

namespace lockstep {

std::vector<Segment> Step::selected_segments() const {
  std::vector<Segment> selected;
  auto row = read_rows.begin();
  int end_row = 0;
  for (const Segment& segment : segments) {
    end_row += segment.stop - segment.start;
    for (int next = -1; row != read_rows.end() && *row < end_row; ++row) {
      if (positions[*row] != next) selected.emplace_back(segment).start = positions[*row];
      next = selected.back().stop = positions[*row] + 1;
    }
  }
  return selected;
}

// Each list follows its length.
void Step::write(std::vector<int32_t>& words) const {
  words.clear();
  const auto put_size = [&](size_t size) { words.push_back(static_cast<int32_t>(size)); };
  const auto put_list = [&](const std::vector<int32_t>& list) {
    put_size(list.size());
    words.insert(words.end(), list.begin(), list.end());
  };
  const auto put_pairs = [&](const Copies& pairs) {
    put_size(pairs.size());
    for (const auto& [first, second] : pairs) words.insert(words.end(), {first, second});
  };
  for (const auto* list : {&tokens, &positions, &types, &adapters, &read_rows, &image_rows}) {
    put_list(*list);
  }
  put_size(segments.size());
  for (const Segment& segment : segments) {
    for (const int word : {segment.start, segment.stop, segment.num_stored}) words.push_back(word);
    words.push_back(segment.is_long);
    put_size(segment.pages.size());
    for (const auto& table : segment.pages) put_list(table);
    words.insert(words.end(), {segment.state.slot, segment.state.position, segment.state.commit});
    put_pairs(segment.state.snapshots);
    put_size(segment.spans.size());
    for (const Span& x : segment.spans) words.insert(words.end(), {x.start, x.height, x.width});
  }
  put_pairs(page_copies);
  put_pairs(state_copies);
}

void Step::read(std::span<const int32_t> words) {
  auto next = words.begin();
  const auto take_list = [&](std::vector<int32_t>& list) {
    const int size = *next++;
    list.assign(next, next + size);
    next += size;
  };
  const auto take_pairs = [&](Copies& pairs) {
    pairs.resize(*next++);
    for (auto& [first, second] : pairs) {
      first = *next++;
      second = *next++;
    }
  };
  for (auto* list : {&tokens, &positions, &types, &adapters, &read_rows, &image_rows}) {
    take_list(*list);
  }
  read_segments_.resize(*next++);
  for (Segment& segment : read_segments_) {
    for (int* word : {&segment.start, &segment.stop, &segment.num_stored}) *word = *next++;
    segment.is_long = *next++;
    segment.pages.resize(*next++);
    for (auto& table : segment.pages) take_list(table);
    StateUse& state = segment.state;
    for (int* word : {&state.slot, &state.position, &state.commit}) *word = *next++;
    take_pairs(state.snapshots);
    segment.spans.resize(*next++);
    for (Span& span : segment.spans) span = {*next++, *next++, *next++};
  }
  take_pairs(page_copies);
  take_pairs(state_copies);
  segments = read_segments_;
}

}  // namespace lockstep
