// Pins the floating-point mode, which any other library in the process may have changed.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#elif !defined(__aarch64__)
#error "Lockstep runs on x86-64 and AArch64."
#endif

namespace lockstep {

// While one lives, this thread rounds to nearest, keeps denormals and traps on nothing.
class FloatMode {
 public:
  FloatMode() : saved_(read()) { write(kStandard); }
  ~FloatMode() { write(saved_); }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kStandard = 0x1f80;
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#else
  static constexpr uint64_t kStandard = 0;
  static uint64_t read() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif
  uint64_t saved_;
};

}  // namespace lockstep
