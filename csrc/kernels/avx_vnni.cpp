// The one instruction that AVX-VNNI adds to AVX2. tests/native/emulated.cpp stands in for this
// file.
#include "kernels/avx2_vectors.h"

namespace lockstep {
namespace {

// As assembly, for the reason given in avx512.cpp. Without the prefix it would need AVX-512.
inline void add_byte_dots(Ints& sums, Ints unsigned_bytes, Ints signed_bytes) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums.lo) : "x"(unsigned_bytes.lo), "x"(signed_bytes.lo));
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums.hi) : "x"(unsigned_bytes.hi), "x"(signed_bytes.hi));
}

}  // namespace
}  // namespace lockstep

#include "kernels/avx_vnni.h"

const lockstep::Kernels lockstep::kAvxVnniKernels = lockstep::simd_kernels();
