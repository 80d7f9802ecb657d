#include "cache/kv_cache.h"

#include <algorithm>
#include <cstring>

namespace lockstep {
namespace {

size_t bytes_per_head(const AttentionShape& shape, Format format) {
  require(format == Format::f16 || format == Format::f32, "the KV cache holds f16 or f32");
  return size_t{2} * kPageSize * shape.padded_head_size() * (format == Format::f16 ? 2 : 4);
}

template <class T>
void write_slot(T* head, int slot, const T* key, const T* value, int size, int padded_size) {
  for (int d = 0; d < size; ++d) head[d * kPageSize + slot] = key[d];
  std::copy_n(value, size, head + (kPageSize + slot) * padded_size);
}

}  // namespace

// An odd count of heads, or one head's pages would all compete for the same cache sets.
size_t KvCache::page_bytes(const AttentionShape& shape, Format format) {
  return (shape.num_layers * shape.num_kv_heads | 1) * bytes_per_head(shape, format);
}

KvCache::KvCache(const AttentionShape& shape, Format format, int num_pages)
    : shape_(shape),
      format_(format),
      num_pages_(num_pages),
      head_bytes_(bytes_per_head(shape, format)),
      page_bytes_(page_bytes(shape, format)),
      memory_(num_pages * page_bytes_) {}

void KvCache::store(const Kernels& kernels, std::byte* head, int slot, const float* key,
                    const float* value) const {
  const int size = shape_.head_size, padded = shape_.padded_head_size();
  if (format_ == Format::f32) {
    return write_slot(reinterpret_cast<float*>(head), slot, key, value, size, padded);
  }
  uint16_t half_key[kMaxHeadSize], half_value[kMaxHeadSize];
  kernels.to_halves(key, size, half_key);
  kernels.to_halves(value, size, half_value);
  write_slot(reinterpret_cast<uint16_t*>(head), slot, half_key, half_value, size, padded);
}

void KvCache::copy_page(int source, int target) const {
  std::memcpy(head(target, 0, 0), head(source, 0, 0), page_bytes_);
}

}  // namespace lockstep
