#include "kernels/dispatch.h"

#include <stdexcept>
#include <string>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

namespace lockstep {

std::vector<const Kernels*> available_kernels() {
  std::vector<const Kernels*> tables{&kScalarKernels};
#if defined(__x86_64__)
  // The builtin also checks that the system saves the registers. Older clangs lack it for F16C.
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (!(has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))) return tables;
  tables.push_back(&kAvx2Kernels);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vnni")) {
    tables.push_back(&kAvx512Kernels);
    if (__builtin_cpu_supports("avx512bf16")) tables.push_back(&kAvx512Bf16Kernels);
  }
#elif defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) tables.push_back(&kNeonKernels);
#elif defined(__APPLE__)
  tables.push_back(&kNeonKernels);
#endif
  return tables;
}

const Kernels& find_kernels(std::string_view name) {
  for (const Kernels* kernels : available_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this CPU cannot run the " + std::string(name) + " kernels");
}

}  // namespace lockstep
