#include "base/memory.h"

#include <sys/mman.h>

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
