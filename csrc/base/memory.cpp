#include "base/memory.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <new>

// AddressSanitizer knows no bounds within a mapping until it is told. In other builds these are
// empty.
#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, num_bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, num_bytes)
#endif

namespace lockstep {

constexpr size_t kHugePage = size_t{2} << 20;
// Room to align the data, and to leave some on either side of it. None of that is ever touched.
constexpr size_t kMargin = 64 << 10, kSlack = kHugePage + 2 * kMargin;

namespace {

constexpr size_t kLargeBytes = 32 << 20;  // less may be one thread's scratch
std::atomic<uint64_t> interleaved_nodes = 0;

// It is only a matter of speed, so a refusal is ignored, as a container's may be.
void interleave([[maybe_unused]] void* data, [[maybe_unused]] size_t num_bytes) {
#ifdef SYS_mbind
  constexpr long kDefault = 0, kInterleave = 3, kMaskBits = 64;
  const uint64_t nodes = interleaved_nodes;
  int policy = -1;
  if (!nodes || syscall(SYS_get_mempolicy, &policy, nullptr, 0L, nullptr, 0L) != 0) return;
  if (policy == kDefault)
    syscall(SYS_mbind, data, num_bytes, kInterleave, &nodes, kMaskBits + 1, 0L);
#endif
}

}  // namespace

void Memory::interleave_over(const std::vector<int>& nodes) {
  uint64_t mask = 0;
  for (const int node : nodes) mask |= node < 64 ? uint64_t{1} << node : 0;
  interleaved_nodes = mask;
}

Memory::Memory(size_t num_bytes) : num_bytes_(num_bytes) {
  mapping_ = mmap(nullptr, num_bytes + kSlack, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  const size_t offset = kMargin + -(reinterpret_cast<uintptr_t>(mapping_) + kMargin) % kHugePage;
  data_ = static_cast<std::byte*>(mapping_) + offset;
  ASAN_POISON_MEMORY_REGION(mapping_, offset);
  ASAN_POISON_MEMORY_REGION(data_ + num_bytes, kSlack - offset);
#ifdef MADV_HUGEPAGE
  madvise(data_, num_bytes, MADV_HUGEPAGE);
#endif
  if (num_bytes >= kLargeBytes) interleave(data_, num_bytes);
}

Memory& Memory::operator=(Memory&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(num_bytes_, other.num_bytes_);
  std::swap(mapping_, other.mapping_);
  return *this;
}

Memory::~Memory() {
  if (!mapping_) return;
  ASAN_UNPOISON_MEMORY_REGION(mapping_, num_bytes_ + kSlack);
  munmap(mapping_, num_bytes_ + kSlack);
}

void Memory::reserve(size_t num_bytes) {
  if (num_bytes > num_bytes_) *this = Memory(num_bytes);
  ASAN_UNPOISON_MEMORY_REGION(data_, num_bytes);
  ASAN_POISON_MEMORY_REGION(data_ + num_bytes, num_bytes_ - num_bytes);
}

}  // namespace lockstep
