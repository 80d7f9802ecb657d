// Vector kernels for recurrent layers: the short convolution and the scan.
#pragma once

#include "kernels/simd_common.h"

namespace lockstep {
namespace {

void convolve(const float* const* taps, const float* weights, int num_taps, int width,
              Activation activation, float* output) {
  for_each_vec(width, [&](int i, auto lanes) {
    Vec sum = load(weights + i, lanes);
    for (int tap = 0; tap < num_taps; ++tap) {
      sum = fused(load(taps[tap] + i, lanes), load(weights + (1 + tap) * width + i, lanes), sum);
    }
    store(output + i, activate(activation, sum), lanes);
  });
}

// Strips that share each load of a key or a query.
constexpr int kScanStrips = kFloatAccumulators >= 24 ? 2 : 1;

// Makes `count` sums over the rows, each in the order of the reference's RowSum. Four of its chains
// are taken at a time: those that it folds first. add_row(row, chains) adds one row to each sum.
template <int count>
inline void sum_rows(int num_rows, Vec (&totals)[count], auto add_row) {
  Vec quarters[4][count];
#pragma GCC unroll 1
  for (int quarter = 0; quarter < 4; ++quarter) {
    Vec chains[4][count];
    UNROLLED for (auto& own : chains) { UNROLLED for (Vec& chain : own) chain = 0.0f; }
    for (int first = quarter; first < num_rows; first += kLanes) {
      UNROLLED for (int i = 0; i < 4; ++i) add_row(first + 4 * i, chains[i]);
    }
    UNROLLED for (int i = 0; i < count; ++i) {
      quarters[quarter][i] = (chains[0][i] + chains[2][i]) + (chains[1][i] + chains[3][i]);
    }
  }
  UNROLLED for (int i = 0; i < count; ++i) {
    totals[i] = (quarters[0][i] + quarters[2][i]) + (quarters[1][i] + quarters[3][i]);
  }
}

// Columns do not meet, so strips stay in the L1 cache for all of the tokens. The pass that writes a
// token also recalls what the matrix then knows of the next one's key.
template <int num_strips>
[[gnu::flatten]] void scan_strips(const ScanSizes& sizes, const float* tokens, int num_tokens,
                                  float* matrix, float* results, size_t stride, int column,
                                  auto lanes) {
  const int num_rows = sizes.key_size;
  const size_t token_size = token_floats(sizes);
  const auto at = [=](int strip, int row) {
    return matrix + (column + strip * kLanes) * num_rows + row * kLanes;
  };
  const float* first_key = ScanToken<const float>(tokens, sizes).key;
  Vec known[num_strips];
  sum_rows(sizes.recalls ? num_rows : 0, known, [&](int row, Vec* chains) {
    UNROLLED for (int s = 0; s < num_strips; ++s) {
      chains[s] = fused(load(at(s, row)), Vec(first_key[row]), chains[s]);
    }
  });
  for (int t = 0; t < num_tokens; ++t) {
    const ScanToken<const float> token(tokens + t * token_size, sizes);
    const Vec decay = *token.decay;
    Vec changes[num_strips];
    UNROLLED for (int s = 0; s < num_strips; ++s) {
      const Vec value = load(token.value + column + s * kLanes, lanes);
      changes[s] = (value - known[s] * decay) * Vec(*token.beta);
    }
    with_constant<2>(1 + (sizes.recalls && t + 1 < num_tokens),
                     [&]<int num_sums>(Constant<num_sums>) {
                       Vec sums[num_sums * num_strips];
                       sum_rows(num_rows, sums, [&](int row, Vec* chains) {
                         const Vec key = token.key[row], query = token.query[row];
                         const Vec next_key = token.key[row + (num_sums - 1) * token_size];
                         UNROLLED for (int s = 0; s < num_strips; ++s) {
                           const Vec x = fused(key, changes[s], load(at(s, row)) * decay);
                           store(at(s, row), x);
                           chains[s] = fused(x, query, chains[s]);
                           if constexpr (num_sums == 2)
                             chains[num_strips + s] = fused(x, next_key, chains[num_strips + s]);
                         }
                       });
                       UNROLLED for (int s = 0; s < num_strips; ++s) {
                         if (results)
                           store(results + t * stride + column + s * kLanes, sums[s], lanes);
                         if constexpr (num_sums == 2) known[s] = sums[num_strips + s];
                       }
                     });
  }
}

void scan(const ScanSizes& sizes, const float* tokens, int num_tokens, float* matrix,
          float* results, size_t stride) {
  int column = 0;
  for (; column + kScanStrips * kLanes <= sizes.value_size; column += kScanStrips * kLanes) {
    scan_strips<kScanStrips>(sizes, tokens, num_tokens, matrix, results, stride, column,
                             AllLanes{});
  }
  for (; column < sizes.value_size; column += kLanes) {
    const Mask lanes = first_lanes(least(kLanes, sizes.value_size - column));
    scan_strips<1>(sizes, tokens, num_tokens, matrix, results, stride, column, lanes);
  }
}

}  // namespace
}  // namespace lockstep
