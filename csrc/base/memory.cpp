#include "base/memory.h"

#include <sys/mman.h>

#include <cstdint>
#include <new>

namespace lockstep {

constexpr size_t kHugePage = size_t{2} << 20;

Memory::Memory(size_t num_bytes) : num_bytes_(num_bytes) {
  mapping_ = mmap(nullptr, num_bytes + kHugePage, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  data_ = static_cast<std::byte*>(mapping_) + (-reinterpret_cast<uintptr_t>(mapping_) % kHugePage);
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
  if (mapping_) munmap(mapping_, num_bytes_ + kHugePage);
}

}  // namespace lockstep
