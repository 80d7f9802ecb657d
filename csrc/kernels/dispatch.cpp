#include "kernels/dispatch.h"

#include <stdexcept>
#include <string>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

namespace lockstep {

#if defined(__x86_64__)
namespace {

// For what older compilers' __builtin_cpu_supports does not know.
struct CpuId {
  CpuId(unsigned leaf, unsigned subleaf) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

// The builtin also checks that the system saves the registers.
bool has_avx2() {
  const bool has_f16c = CpuId(1, 0).ecx >> 29 & 1;
  return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}
// Zen, Zen+ and Zen 2 have one integer multiplier, and later ones two.
bool is_early_zen() { return __builtin_cpu_is("amdfam17h"); }
bool has_avx_vnni() { return has_avx2() && CpuId(7, 0).eax >= 1 && CpuId(7, 1).eax >> 4 & 1; }
bool has_avx512_bw() { return has_avx2() && __builtin_cpu_supports("avx512bw"); }
bool has_avx512() { return has_avx512_bw() && __builtin_cpu_supports("avx512vnni"); }
bool has_avx512_bf16() { return has_avx512() && __builtin_cpu_supports("avx512bf16"); }

// Linux lets a process use the tiles only once it has asked, and refuses if it cannot save them.
bool may_use_amx() {
#ifdef __linux__
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  constexpr unsigned kTileAndInt8 = 3u << 24;
  return has_avx512_bf16() && (CpuId(7, 0).edx & kTileAndInt8) == kTileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace
#endif

std::vector<const Kernels*> available_kernels(std::string_view last) {
  std::vector<const Kernels*> tables{&kScalarKernels};
  const auto add = [&](const Kernels& kernels, bool (*can_run)()) {
    if (tables.back()->name != last && can_run()) tables.push_back(&kernels);
  };
#if defined(__x86_64__)
  add(is_early_zen() ? kAvx2Kernels : kAvx2ZenKernels, has_avx2);
  add(is_early_zen() ? kAvx2ZenKernels : kAvx2Kernels, has_avx2);
  add(kAvxVnniKernels, has_avx_vnni);
  add(kAvx512BwKernels, has_avx512_bw);
  add(kAvx512Kernels, has_avx512);
  add(kAvx512Bf16Kernels, has_avx512_bf16);
  add(kAmxKernels, may_use_amx);
#elif defined(__linux__)
  add(kNeonKernels, [] { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; });
#elif defined(__APPLE__)
  add(kNeonKernels, [] { return true; });
#endif
  return tables;
}

// With few rows memory is the limit, and each CPU has its best way to read it. For one request:
// - Ice Lake gains 10 to 35% from eight streams. Its two cores read 18 GB/s with one, and 27 so.
// - Zen 3 gains 12 to 14% from four, except in Q4_0.
// - Zen 4 gains 7 to 17% if rows touch their own panel in order, and its prefetcher runs ahead.
// - Zen 5 is 2 to 19% faster without that. None of these helps at 16 rows.
Feeding best_feeding() {
#if defined(__x86_64__)
  if (__builtin_cpu_is("intel")) return {kMaxTileRows, 8};
  if (__builtin_cpu_is("amdfam19h")) {
    const bool is_zen_4 = __builtin_cpu_supports("avx512f");  // else Zen 3
    return is_zen_4 ? Feeding{4, 1} : Feeding{kMaxTileRows, 4};
  }
#endif
  return {0, 1};
}

const Kernels& find_kernels(std::string_view name) {
  for (const Kernels* kernels : available_kernels(name)) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this CPU cannot run the " + std::string(name) + " kernels");
}

}  // namespace lockstep
