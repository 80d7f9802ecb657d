// The AVX-VNNI and AMX kernels on any AVX2 machine, with plain loops in place of their
// instructions, written from Intel's descriptions. This tests the kernels' logic, and not the
// instructions.
#include <cstdlib>
#include <cstring>

#include "kernels/avx2_vectors.h"

namespace lockstep {
namespace {

[[gnu::noinline]] void add_byte_dots(Ints& sums, Ints unsigned_bytes, Ints signed_bytes) {
  int32_t lanes[16];
  uint8_t left[64];
  int8_t right[64];
  std::memcpy(lanes, &sums, 64);
  std::memcpy(left, &unsigned_bytes, 64);
  std::memcpy(right, &signed_bytes, 64);
  for (int i = 0; i < 64; ++i) lanes[i / 4] += left[i] * right[i];
  sums = load_ints(lanes);
}

// Where the hardware would fault.
void insist(bool condition) {
  if (!condition) std::abort();
}

struct TileRegister {
  int num_rows, row_bytes;
  uint8_t bytes[16][64];
};
thread_local TileRegister tiles[8];

void configure_tiles(const void* config) {
  const uint8_t* bytes = static_cast<const uint8_t*>(config);
  for (int i = 0; i < 64; ++i) {
    const bool is_shape = (16 <= i && i < 32) || (48 <= i && i < 56);
    insist(is_shape || bytes[i] == (i == 0));
  }
  for (int t = 0; t < 8; ++t) {
    tiles[t] = {bytes[48 + t], bytes[16 + 2 * t] + 256 * bytes[17 + 2 * t], {}};
    insist(tiles[t].num_rows <= 16 && tiles[t].row_bytes <= 64);
  }
}

void release_tiles() {
  for (TileRegister& each : tiles) each.num_rows = 0;
}

template <int t>
TileRegister& tile() {
  insist(tiles[t].num_rows > 0 && tiles[t].row_bytes > 0);
  return tiles[t];
}

template <int t>
void zero_tile() {
  std::memset(tile<t>().bytes, 0, sizeof tile<t>().bytes);
}

template <int t>
void load_tile(const void* rows, size_t stride) {
  for (int row = 0; row < tile<t>().num_rows; ++row) {
    std::memcpy(tile<t>().bytes[row], static_cast<const char*>(rows) + row * stride,
                tile<t>().row_bytes);
  }
}

template <int t>
void store_tile(void* rows, size_t stride) {
  for (int row = 0; row < tile<t>().num_rows; ++row) {
    std::memcpy(static_cast<char*>(rows) + row * stride, tile<t>().bytes[row], tile<t>().row_bytes);
  }
}

template <int sums, int rows, int columns>
void multiply_tiles() {
  static_assert(sums != rows && sums != columns && rows != columns);
  TileRegister &c = tile<sums>(), &a = tile<rows>(), &b = tile<columns>();
  insist(c.num_rows == a.num_rows && c.row_bytes == b.row_bytes && a.row_bytes == 4 * b.num_rows);
  for (int m = 0; m < c.num_rows; ++m) {
    int32_t lanes[16];
    std::memcpy(lanes, c.bytes[m], 64);
    for (int k = 0; k < a.row_bytes; ++k) {
      for (int n = 0; n < c.row_bytes / 4; ++n) {
        lanes[n] += static_cast<int8_t>(a.bytes[m][k]) * b.bytes[k / 4][4 * n + k % 4];
      }
    }
    std::memcpy(c.bytes[m], lanes, 64);
  }
}

}  // namespace
}  // namespace lockstep

#include "kernels/avx_vnni.h"
// This builds on it.
#include "kernels/amx_matmul.h"

extern const lockstep::Kernels kEmulatedKernels[2] = {lockstep::simd_kernels(),
                                                      lockstep::with_amx(lockstep::simd_kernels())};
