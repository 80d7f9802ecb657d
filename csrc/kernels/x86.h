// The intrinsics, and the unaligned loads and stores that the x86 kernels share.
#pragma once

// GCC 12 warns about the operands that its own intrinsics leave undefined on purpose.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>

namespace lockstep {
namespace {

inline __m128i load_128(const void* p, int index = 0) {
  return _mm_loadu_si128(static_cast<const __m128i*>(p) + index);
}
inline __m256i load_256(const void* p) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(p));
}
inline void store_256(void* p, __m256i x) { _mm256_storeu_si256(static_cast<__m256i*>(p), x); }

inline uint32_t load_32(const void* p) {
  uint32_t x;
  __builtin_memcpy(&x, p, sizeof x);
  return x;
}

}  // namespace
}  // namespace lockstep
