// Zeroed, page-aligned memory that the system hands over only when it is first touched.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

namespace lockstep {

class Memory {
 public:
  Memory() = default;
  // Asks for huge pages, which spare a stream of weights its TLB misses. Throws std::bad_alloc.
  explicit Memory(size_t num_bytes);
  Memory(Memory&& other) noexcept { *this = std::move(other); }
  Memory& operator=(Memory&& other) noexcept;
  ~Memory();

  // Spreads large memory that is made from now on over those NUMA nodes, unless the user has set
  // a policy. With none, a page goes to the node that first touches it.
  static void interleave_over(const std::vector<int>& nodes);

  // Makes room for `num_bytes`. The contents are zero again if it had to grow.
  void reserve(size_t num_bytes);

  template <class T = std::byte>
  T* data() const {
    return reinterpret_cast<T*>(data_);
  }
  size_t num_bytes() const { return num_bytes_; }

 private:
  std::byte* data_ = nullptr;
  size_t num_bytes_ = 0;
  void* mapping_ = nullptr;
};

}  // namespace lockstep
