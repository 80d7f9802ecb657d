// Loops that do nothing but multiply or read, to find out what the machine can give.
#pragma once

#include "kernels/simd_common.h"

namespace lockstep {
namespace {

uint64_t spin_floats(int num_rounds) {
  Vec sums[kFloatAccumulators], factor = 0.5f;
  pin(factor);
  UNROLLED for (Vec& sum : sums) {
    sum = 0.0f;
    pin(sum);
  }
  for (int round = 0; round < num_rounds; ++round) {
    UNROLLED for (Vec& sum : sums) sum = fused(factor, factor, sum);
  }
  UNROLLED for (Vec& sum : sums) pin(sum);
  return uint64_t{kFloatAccumulators} * kLanes * num_rounds;
}

template <int bits>
uint64_t spin_integers(int num_rounds) {
  alignas(64) Level<bits> data[kIntegerAccumulators * kGroupSize] = {};
  const Level<bits>* levels = data;
  asm volatile("" : "+r"(levels) : : "memory");
  const WeightQuad<bits> weights(load_ints(levels));
  Ints sums[kIntegerAccumulators];
  UNROLLED for (Ints& sum : sums) {
    sum = 0u;
    pin(sum);
  }
  for (int round = 0; round < num_rounds; ++round) {
    asm volatile("" : "+r"(levels));
    UNROLLED for (int i = 0; i < kIntegerAccumulators; ++i)
        add_dot(sums[i], weights, levels + 4 * i);
  }
  UNROLLED for (Ints& sum : sums) pin(sum);
  return uint64_t{kIntegerAccumulators} * kLanes * 4 * num_rounds;
}

void read_streams(const std::byte* data, size_t stream_bytes, int num_streams) {
  with_constant<8>(num_streams, [&]<int count>(Constant<count>) {
    Ints seen = 0u;
    for (size_t offset = 0; offset < stream_bytes; offset += 64) {
      UNROLLED for (int s = 0; s < count; ++s) {
        seen = seen ^ load_ints(data + s * stream_bytes + offset);
      }
    }
    pin(seen);
  });
}

}  // namespace
}  // namespace lockstep
