// Vector kernels for attention over a q8 cache. For scores a lane is a key; for outputs it is a
// dimension.
//
// An instruction set supplies ValueQuad, four keys' values of 16 dimensions; store_weights; and
// start_weighted, add_weighted and end_weighted, which sum a tile.
#pragma once

#include "kernels/simd_quantize.h"
#include "kernels/simd_rotated.h"

namespace lockstep {
namespace {

constexpr int kLevelRows = least(6, kIntegerAccumulators);
constexpr int kTilePages = kKeyTile / kPageSize, kSplitTiles = kLevelSplitSize / kKeyTile;
static_assert(kSplitTiles == kLanes, "a vector has a lane for each tile");

// What one row has of a split between the two products.
struct alignas(64) LevelRow {
  float scores[kLevelSplitSize];
  Level<8> weights[kLevelSplitSize], query[kMaxHeadSize];
  float kept[kSplitTiles], added[kSplitTiles];
  BlockScale scale;
};

constexpr int level_vecs_per_row(int num_rows) {
  return 4 * num_rows <= kIntegerAccumulators ? 4 : 2 * num_rows <= kIntegerAccumulators ? 2 : 1;
}

inline const LevelScales& scales_at(const std::byte* page) {
  return *reinterpret_cast<const LevelScales*>(page);
}

inline void quantize_query(const Split& split, int index, LevelRow& row) {
  const int size = split.head_size;
  alignas(64) float rotated[kMaxHeadSize];
  for (int i = 0; i < size; i += kGroupSize) {
    hadamard_group([&](int j) { return load(split.queries + index * size + i + j); }, rotated + i);
  }
  const BlockRange range = range_of(rotated, size, Format::q8);
  Ints sum = 0u;
  for (int i = 0; i < size; i += kLanes) {
    const Ints levels = levels_of(rotated + i, range.inverse_scale);
    store_levels(row.query + i, levels);
    sum = sum + levels;
  }
  row.scale = {range.scale * (split.scale * kLog2E), -128 * static_cast<int32_t>(sum_lanes(sum))};
}

// The first rows to pass over a split `fetch` the values into L2, and the next keys into L1.
template <int num_rows, bool fetch>
[[gnu::flatten]] void score_levels(const Split& split, int first_tile, int end_tile,
                                   LevelRow* rows) {
  constexpr int kPages = level_vecs_per_row(num_rows);
  const int size = split.head_size, end_page = end_tile * kTilePages;
  for (int page = first_tile * kTilePages; page < end_page; page += kPages) {
    const std::byte *keys[kPages], *soon[kPages];
    UNROLLED for (int p = 0; p < kPages; ++p) {
      keys[p] = split.pages[page + p] + sizeof(LevelScales);
      soon[p] = split.pages[least(page + kPages + p, end_page - 1)];
      UNROLLED for (size_t i = 0; fetch && i < sizeof(LevelScales); i += 64)
          fetch_to_l1(soon[p] + i);
    }
    Ints dots[num_rows][kPages];
    UNROLLED for (int r = 0; r < num_rows; ++r) {
      UNROLLED for (int p = 0; p < kPages; ++p) dots[r][p] = start_dot<8>(rows[r].scale.offset);
    }
    int d = 0;
    do {
      UNROLLED for (int p = 0; p < kPages; ++p) {
        if (fetch) fetch_to_l2(keys[p] + (size + d) * kPageSize);
        if (fetch) fetch_to_l1(soon[p] + sizeof(LevelScales) + d * kPageSize);
        const WeightQuad<8> quad(load_ints(keys[p] + d * kPageSize));
        UNROLLED for (int r = 0; r < num_rows; ++r) add_dot(dots[r][p], quad, rows[r].query + d);
      }
    } while ((d += 4) < size);
    UNROLLED for (int p = 0; p < kPages; ++p) {
      const LevelScales& scales = scales_at(split.pages[page + p]);
      UNROLLED for (int r = 0; r < num_rows; ++r) {
        const Vec dot = to_floats(end_dot<8>(dots[r][p], rows[r].scale.offset));
        store(rows[r].scores + (page + p) * kPageSize,
              fused(dot * rows[r].scale.scale, load(scales.keys), load(scales.value_logs)));
      }
    }
  }
}

// Gives the keys outside a row's range the value `hidden`.
struct Seen {
  int first, end;
  Vec operator()(int key, Vec x, float hidden) const {
    const Vec keys = to_floats(lane_numbers() + static_cast<uint32_t>(key));
    const Vec from_first = select(keys < Vec(static_cast<float>(first)), hidden, x);
    return select(keys < Vec(static_cast<float>(end)), from_first, hidden);
  }
};

// Rounds a row's weights, and works out how each tile joins the sums. A tile that the row does not
// see leaves them as they are.
inline Partial weigh_levels(const Split& split, int first_tile, int end_tile, Seen seen,
                            LevelRow& row) {
  const auto for_each_tile = [&](auto body) {
    for (int tile = first_tile; tile < end_tile; ++tile) {
      if (seen.first <= tile * kKeyTile && (tile + 1) * kKeyTile <= seen.end) {
        body(tile, [](int, Vec x, float) { return x; });
      } else {
        body(tile, seen);
      }
    }
  };
  // The bests come first, so that no tile's weights wait for one.
  alignas(64) float bests[kSplitTiles] = {}, before[kSplitTiles] = {}, after[kSplitTiles] = {};
  float best = -kInfinity;
  for_each_tile([&](int tile, auto hide) {
    Vec largest = -kInfinity;
    UNROLLED for (int p = 0; p < kTilePages; ++p) {
      const int key = tile * kKeyTile + p * kPageSize;
      largest = larger(hide(key, load(row.scores + key), -kInfinity), largest);
    }
    bests[tile] = largest_lane(largest) + 0.0f;
    before[tile] = best;
    after[tile] = best = larger(bests[tile], best);
  });
  const Mask has_begun = Vec(-kInfinity) < load(after);
  store(row.kept, select(has_begun, rough_power_of_two(load(before) - load(after)), 1.0f));
  store(row.added, select(has_begun, rough_power_of_two(load(bests) - load(after)), 0.0f));
  Vec totals = 0.0f;
  for_each_tile([&](int tile, auto hide) {
    Vec own = 0.0f;
    UNROLLED for (int p = 0; p < kTilePages; ++p) {
      const int key = tile * kKeyTile + p * kPageSize;
      const Vec weights = hide(key, rough_power_of_two(load(row.scores + key) - bests[tile]), 0.0f);
      const Vec inverses = load(scales_at(split.pages[key / kPageSize]).value_inverses);
      own = fused(weights, hide(key, inverses, 0.0f), own);
      store_weights(row.weights + key, to_bits(fused(weights, 255.0f, kRoundingShift)));
    }
    totals = fused(own, row.added[tile], totals * row.kept[tile]);
  });
  return {best * kLn2, sum_lanes(totals) * 255.0f};
}

template <int num_rows, bool fetch>
[[gnu::flatten]] void add_level_values(const Split& split, int first_row, int first_tile,
                                       int end_tile, const LevelRow* rows) {
  constexpr int kVecs = level_vecs_per_row(num_rows);
  const int size = split.head_size;
  const size_t values_at = sizeof(LevelScales) + size * kPageSize;
  for (int tile = first_tile; tile < end_tile; ++tile) {
    for (int d = 0; d < size; d += kVecs * kLanes) {
      Ints sums[num_rows][kVecs];
      UNROLLED for (int r = 0; r < num_rows; ++r) {
        const Ints start = start_weighted(rows[r].weights + tile * kKeyTile);
        UNROLLED for (int v = 0; v < kVecs; ++v) sums[r][v] = start;
      }
#pragma GCC unroll 1
      for (int page = tile * kTilePages; page < (tile + 1) * kTilePages; ++page) {
        const std::byte* soon = split.pages[least(page + kTilePages, end_tile * kTilePages - 1)];
        UNROLLED for (int quad = 0; quad < kPageSize / 4; ++quad) {
          UNROLLED for (int v = 0; v < kVecs; ++v) {
            const size_t offset = (quad * size + d + v * kLanes) * 4;
            if (fetch) fetch_to_l2(split.next_pages[page] + offset);
            if (fetch) fetch_to_l1(soon + values_at + offset);
            const ValueQuad values(load_ints(split.pages[page] + values_at + offset));
            UNROLLED for (int r = 0; r < num_rows; ++r) {
              add_weighted(sums[r][v], values, rows[r].weights + page * kPageSize + 4 * quad);
            }
          }
        }
      }
      UNROLLED for (int r = 0; r < num_rows; ++r) {
        float* output = values_of(partial_at(split.partials, first_row + r, size)) + d;
        const Vec kept = rows[r].kept[tile], added = rows[r].added[tile];
        UNROLLED for (int v = 0; v < kVecs; ++v) {
          float* sum = output + v * kLanes;
          store(sum, fused(end_weighted(sums[r][v]), added, load(sum) * kept));
        }
      }
    }
  }
}

template <int num_rows, bool fetch>
void attend_level_rows(const Split& split, int first_row) {
  const int *firsts = split.first_keys + first_row, *ends = split.end_keys + first_row;
  const int first_tile = firsts[0] / kKeyTile, end_tile = ceil_div(ends[num_rows - 1], kKeyTile);
  LevelRow rows[num_rows];
  for (int r = 0; r < num_rows; ++r) quantize_query(split, first_row + r, rows[r]);
  score_levels<num_rows, fetch>(split, first_tile, end_tile, rows);
  for (int r = 0; r < num_rows; ++r) {
    Partial& partial = partial_at(split.partials, first_row + r, split.head_size);
    partial = weigh_levels(split, first_tile, end_tile, {firsts[r], ends[r]}, rows[r]);
    for (int d = 0; d < split.head_size; d += kLanes) store(values_of(partial) + d, 0.0f);
  }
  add_level_values<num_rows, fetch>(split, first_row, first_tile, end_tile, rows);
}

void attend_levels(const Split& split) {
  for (int row = 0; row < split.num_rows; row += kLevelRows) {
    with_constant<kLevelRows>(least(kLevelRows, split.num_rows - row),
                              [&]<int num_rows>(Constant<num_rows>) {
                                row ? attend_level_rows<num_rows, false>(split, row)
                                    : attend_level_rows<num_rows, true>(split, row);
                              });
  }
}

}  // namespace
}  // namespace lockstep
