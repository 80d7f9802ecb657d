// AMX's instructions, as assembly, so that the compiler cannot use them anywhere else.
// tests/native/emulated.cpp stands in for this file.
#pragma once

#include <cstddef>

namespace lockstep {
namespace {

inline void configure_tiles(const void* config) {
  asm volatile("ldtilecfg (%0)" : : "r"(config) : "memory");
}
// Or the system would save 8 KB more at each switch of threads.
inline void release_tiles() { asm volatile("tilerelease"); }
template <int tile>
inline void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(tile));
}
template <int tile>
inline void load_tile(const void* rows, size_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(rows), "r"(stride), "i"(tile) : "memory");
}
template <int tile>
inline void store_tile(void* rows, size_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(rows), "r"(stride), "i"(tile) : "memory");
}
// sums += signed rows times unsigned columns
template <int sums, int rows, int columns>
inline void multiply_tiles() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(sums), "i"(rows), "i"(columns));
}

}  // namespace
}  // namespace lockstep
