// Vector kernels for products of floats, and what all products share. A lane is an output column,
// so no tile shape changes a sum.
#pragma once

#include "kernels/simd_common.h"

namespace lockstep {
namespace {

// A pass covers both halves of the panel if their sums fit in registers, else one.
constexpr int halves_per_pass(int num_rows, int num_accumulators) {
  return 2 * num_rows <= num_accumulators ? 2 : 1;
}

// Fetches a pass's share of what lies ahead into L2, as the pass reads its panel.
template <int num_halves>
class Fetcher {
 public:
  static constexpr int kHalves = num_halves;

  Fetcher(const Panel& panel, int first_half)
      : next_(panel.ahead + first_half * 64), pace_(panel.pace) {}

  template <size_t num_bytes = 128>
  void follow() {
    UNROLLED for (size_t read = 128; read <= num_bytes; read += 128) {
      UNROLLED for (int h = 0; h < num_halves; ++h) fetch_to_l2(next_ + h * 64);
      next_ += pace_;
    }
    if constexpr (num_bytes % 128 != 0) {
      fetch_to_l2(next_);
      next_ += pace_ / 2;
    }
  }

 private:
  const std::byte* next_;
  size_t pace_;
};

// The two feeds are for a pass that memory holds back. They fetch into L1, since only that keeps
// the hardware's prefetcher going. This one takes several streams of the next panel by turns.
class StreamsFeed {
 public:
  static constexpr int kHalves = 2;

  explicit StreamsFeed(const Panel& panel)
      : next_(panel.ahead),
        to_next_stream_(panel.stream_bytes),
        to_first_stream_(128 - (panel.num_streams - 1) * to_next_stream_),
        last_stream_(next_ + (panel.num_streams - 1) * to_next_stream_) {}

  template <size_t num_bytes = 128>
  void follow() {
    UNROLLED for (size_t read = 0; read < num_bytes; read += 128) {
      fetch_to_l1(next_);
      fetch_to_l1(next_ + 64);
      next_ += next_ < last_stream_ ? to_next_stream_ : to_first_stream_;
    }
  }

 private:
  const std::byte* next_;
  ptrdiff_t to_next_stream_, to_first_stream_;
  const std::byte* last_stream_;
};

// Touches the pass's own lines in order. As a StreamsFeed of one stream, whose steps are not
// constants, it would cost Q4_K a tenth of its speed on Zen 4.
class InOrderFeed {
 public:
  static constexpr int kHalves = 2;
  static constexpr int kMaxRows = 4;  // taller tiles do not gain

  explicit InOrderFeed(const Panel& panel) : next_(panel.data) {}

  template <size_t num_bytes = 128>
  void follow() {
    UNROLLED for (size_t read = 0; read < num_bytes; read += 64) fetch_to_l1(next_ + read);
    next_ += num_bytes;
  }

 private:
  const std::byte* next_;
};

// Calls pass(Constant<rows>, fetcher, first_half) until both halves of the panel are covered.
template <int max_rows, int num_accumulators, bool may_feed = true>
inline void for_each_pass(const Tile& tile, const Panel& panel, auto pass) {
  with_constant<max_rows>(tile.num_rows, [&]<int num_rows>(Constant<num_rows> rows) {
    constexpr int kHalves = halves_per_pass(num_rows, num_accumulators);
    if constexpr (may_feed && kHalves == 2) {
      // Few rows, if they are all there are, are fastest on the hardware's prefetcher.
      if (panel.pace >= 128 && num_rows <= panel.most_fed_rows) {
        if (panel.num_streams > 1) return pass(rows, StreamsFeed(panel), 0);
        if constexpr (num_rows <= InOrderFeed::kMaxRows) return pass(rows, InOrderFeed(panel), 0);
      }
    }
    for (int half = 0; half < 2; half += kHalves) pass(rows, Fetcher<kHalves>(panel, half), half);
  });
}

template <Format format>
constexpr int kStepsPerAdvance = 64 / kVecBytes<format>;

// 16 columns of one step of the depth.
template <Format format>
inline Vec widen(const std::byte* data, int step, int half) {
  if constexpr (holds_bfloats(format)) {
    const Ints pairs = load_ints(data + half * 64);
    return from_bits(step == 0 ? pairs << 16 : pairs & Ints(0xffff0000u));
  } else {
    return load_vec<format>(data, 2 * step + half);
  }
}

template <Format format, int num_rows, class Fetch, int num_halves = Fetch::kHalves>
void float_pass(const Tile& tile, const Panel& panel, Fetch fetcher, int first_half,
                float* output) {
  const size_t half_bytes = format == Format::f16 ? 32 : 64;
  const std::byte* data = panel.data + first_half * half_bytes;
  Vec sums[num_rows][num_halves];
  UNROLLED for (int r = 0; r < num_rows; ++r) {
    UNROLLED for (int h = 0; h < num_halves; ++h) sums[r][h] = 0.0f;
  }
  const float* inputs = reinterpret_cast<const float*>(tile.data);
  const size_t stride = format == Format::bf16x2 ? rounded_stride<float>(tile) : tile.stride;
  for (const float* end = inputs + tile.depth; inputs < end;
       inputs += kStepsPerAdvance<format>, data += 128, fetcher.follow()) {
    UNROLLED for (int turn = 0; turn < kStepsPerAdvance<format>; ++turn) {
      const int step = format == Format::bf16x2 ? turn ^ 1 : turn;
      Vec weights[num_halves];
      UNROLLED for (int h = 0; h < num_halves; ++h) weights[h] = widen<format>(data, step, h);
      UNROLLED for (int r = 0; r < num_rows; ++r) {
        const Vec input = inputs[r * stride + step];
        UNROLLED for (int h = 0; h < num_halves; ++h) sums[r][h] =
            fused(input, weights[h], sums[r][h]);
      }
    }
  }
  UNROLLED for (int r = 0; r < num_rows; ++r) {
    UNROLLED for (int h = 0; h < num_halves; ++h) {
      store(output + r * kPanelColumns + (first_half + h) * kLanes, sums[r][h]);
    }
  }
}

template <Format format>
void multiply_floats(const Tile& tile, const Panel& panel, float* sums) {
  for_each_pass<kFloatTileRows, kFloatAccumulators>(
      tile, panel, [&](auto rows, auto fetcher, int half) {
        float_pass<format, rows.value>(tile, panel, fetcher, half, sums);
      });
}

template <Format format, int num_rows>
void split_pass(const SplitPanel& panel, const RowPair* rows) {
  constexpr size_t kAheadBytes = 4096;
  Vec sums[num_rows][2];
  UNROLLED for (int r = 0; r < num_rows; ++r) {
    UNROLLED for (int h = 0; h < 2; ++h) sums[r][h] = load(rows[r].sums + h * kLanes);
  }
  const std::byte* data = panel.data;
  for (ptrdiff_t k = 0; k < panel.depth; k += kStepsPerAdvance<format>, data += 128) {
    UNROLLED for (int h = 0; h < 2; ++h) {
      fetch_to_l2(data + kAheadBytes + h * 64);
      UNROLLED for (int step = 0; step < kStepsPerAdvance<format>; ++step) {
        const Vec weights = widen<format>(data, step, h);
        UNROLLED for (int r = 0; r < num_rows; ++r) {
          const Vec input = rows[r].inputs[panel.first_inputs[h] + k + step];
          sums[r][h] = fused(input, weights, sums[r][h]);
        }
      }
    }
  }
  UNROLLED for (int r = 0; r < num_rows; ++r) {
    UNROLLED for (int h = 0; h < 2; ++h) store(rows[r].sums + h * kLanes, sums[r][h]);
  }
}

void accumulate(const SplitPanel& panel, const RowPair* rows, int num_rows) {
  constexpr int kMaxRows = least(kFloatAccumulators / 2, 6);  // each takes two of the pointers
  for (int first = 0; first < num_rows; first += kMaxRows) {
    with_constant<kMaxRows>(least(kMaxRows, num_rows - first), [&](auto count) {
      (panel.format == Format::f32 ? split_pass<Format::f32, count.value>
                                   : split_pass<Format::bf16, count.value>)(panel, rows + first);
    });
  }
}

// Stores each activation as a T, by whichever `store` takes one.
template <class T>
void round_rows(const float* const* rows, const Tile& tile) {
  for (int row = 0; row < tile.num_rows; ++row) {
    T* rounded = reinterpret_cast<T*>(tile.data) + row * rounded_stride<T>(tile);
    for (int k = 0; k < tile.depth; k += kLanes) {
      store(rounded + k, bfloat_operand(load(rows[row] + k)));
    }
  }
}

// The epilogue is a copy, which the stores cannot alias.
template <Activation activation, bool gated>
[[gnu::flatten]] void finish_rows(const float* sums, int num_rows, const Epilogue epilogue) {
  const Vec biases[] = {load(epilogue.bias), load(epilogue.bias + kLanes)};
  for (int row = 0; row < num_rows; ++row, sums += kPanelColumns) {
    const auto biased = [&](int half) { return load(sums + half * kLanes) + biases[half]; };
    UNROLLED for (int half = 0; half < (gated ? 1 : 2); ++half) {
      Vec value = activate(activation, biased(half));
      if (gated) value = value * activate(beside_gate(activation), biased(1));
      const size_t place = row * epilogue.stride + half * kLanes;
      if (epilogue.residual) {
        const Vec residual = load(epilogue.residual + place);
        value = epilogue.multiplies_residual ? value * residual : value + residual;
      }
      store(epilogue.output + place, value);
    }
  }
}

void finish(const float* sums, int num_rows, const Epilogue& epilogue) {
  with_constant<kNumActivations>(static_cast<int>(epilogue.activation) + 1, [&](auto number) {
    constexpr auto activation = static_cast<Activation>(number.value - 1);
    (epilogue.gated ? finish_rows<activation, true>
                    : finish_rows<activation, false>)(sums, num_rows, epilogue);
  });
}

}  // namespace
}  // namespace lockstep
