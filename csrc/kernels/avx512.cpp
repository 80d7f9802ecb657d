// The kernels on AVX-512 with VNNI.
#include "kernels/avx512_vectors.h"

namespace lockstep {
namespace {

constexpr const char* kName = "avx512";
// A tile keeps this many vectors of sums in registers.
constexpr int kFloatAccumulators = 24, kIntegerAccumulators = 24;
constexpr int kFloatTileRows = 12;
// Taller ones would fit, but are slower on Zen 4. GGUF's keep their float sums in registers too.
constexpr int kRotatedTileRows = 8, kGgufTileRows = 6;

inline void add_byte_dots(Ints& sums, Ints unsigned_bytes, Ints signed_bytes) {
  // GCC copies the accumulator around the intrinsic, and a full tile then spills.
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums.v) : "v"(unsigned_bytes.v), "v"(signed_bytes.v));
}

}  // namespace
}  // namespace lockstep

#include "kernels/vnni.h"
// These build on it.
#include "kernels/amx_instructions.h"
#include "kernels/amx_matmul.h"
#include "kernels/avx512_bf16.h"

const lockstep::Kernels lockstep::kAvx512Kernels = lockstep::simd_kernels();
const lockstep::Kernels lockstep::kAvx512Bf16Kernels = lockstep::kernels_with_bf16();
// AMX's own bf16 instruction sums in another order than the reference, so it is not used.
const lockstep::Kernels lockstep::kAmxKernels = lockstep::with_amx(lockstep::kernels_with_bf16());
