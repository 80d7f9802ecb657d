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

// Returns the sum of row(i) * factors[i] for each column, in the order of the reference's RowSum.
template <class Row>
inline Vec sum_rows(int num_rows, const float* factors, Row row) {
  Vec chains[kLanes];
  UNROLLED for (Vec& chain : chains) chain = 0.0f;
  for (int first = 0; first < num_rows; first += kLanes) {
    UNROLLED for (int i = 0; i < kLanes; ++i) {
      chains[i] = fused(row(first + i), Vec(factors[first + i]), chains[i]);
    }
  }
  UNROLLED for (int span = kLanes / 2; span > 0; span /= 2) {
    UNROLLED for (int i = 0; i < span; ++i) chains[i] = chains[i] + chains[i + span];
  }
  return chains[0];
}

// Columns do not meet, so a strip stays in the L1 cache for all of the tokens.
void scan(const ScanSizes& sizes, const float* tokens, int num_tokens, float* matrix,
          float* results, size_t stride) {
  const int num_rows = sizes.key_size;
  for_each_vec(sizes.value_size, [&](int column, auto lanes) {
    float* strip = matrix + column * num_rows;
    for (int t = 0; t < num_tokens; ++t) {
      const ScanToken<const float> token(tokens + t * token_floats(sizes), sizes);
      const Vec decay = *token.decay;
      const Vec known = sum_rows(sizes.recalls ? num_rows : 0, token.key,
                                 [&](int i) { return load(strip + i * kLanes); });
      const Vec change = (load(token.value + column, lanes) - known * decay) * Vec(*token.beta);
      const Vec result = sum_rows(num_rows, token.query, [&](int i) {
        const Vec row = fused(Vec(token.key[i]), change, load(strip + i * kLanes) * decay);
        store(strip + i * kLanes, row);
        return row;
      });
      if (results) store(results + t * stride + column, result, lanes);
    }
  });
}

}  // namespace
}  // namespace lockstep
