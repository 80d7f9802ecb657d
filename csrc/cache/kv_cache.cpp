#include "cache/kv_cache.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>

#include "base/require.h"

namespace lockstep {
namespace {

// The padding is cleared too, since a group of another shape may have had the page before.
template <class T>
void write_slot(T* head, int slot, const T* key, const T* value, int size, int padded_size) {
  for (int d = 0; d < size; ++d) head[d * kPageSize + slot] = key[d];
  for (int d = size; d < padded_size; ++d) head[d * kPageSize + slot] = 0;
  T* values = head + (kPageSize + slot) * padded_size;
  std::fill(std::copy_n(value, size, values), values + padded_size, T{0});
}

}  // namespace

std::vector<KvCache::PlacedLayer> KvCache::place(const std::vector<CacheLayer>& layers,
                                                 Format format) {
  require(format == Format::f16 || format == Format::f32, "the KV cache holds f16 or f32");
  require(!layers.empty(), "the KV cache needs a layer");
  std::vector<PlacedLayer> placed;
  std::map<int, size_t> ends;  // by group
  for (const CacheLayer& layer : layers) {
    require(layer.group >= 0 && layer.num_heads > 0, "a layer needs a group and a head");
    require(0 < layer.head_size && layer.head_size <= kMaxHeadSize, "unsupported head size");
    const size_t head_bytes =
        size_t{2} * kPageSize * layer.padded_head_size() * (format == Format::f16 ? 2 : 4);
    placed.push_back({layer, ends[layer.group], head_bytes});
    ends[layer.group] += layer.num_heads * head_bytes;
  }
  return placed;
}

// An odd count of heads, or one head's pages would all compete for the same cache sets.
size_t KvCache::page_bytes(const std::vector<CacheLayer>& layers, Format format) {
  size_t end = 0, unit = SIZE_MAX;
  for (const PlacedLayer& layer : place(layers, format)) {
    end = std::max(end, layer.offset + layer.num_heads * layer.head_bytes);
    unit = std::min(unit, layer.head_bytes);
  }
  return ((end + unit - 1) / unit | 1) * unit;
}

KvCache::KvCache(const std::vector<CacheLayer>& layers, Format format, int num_pages)
    : layers_(place(layers, format)),
      format_(format),
      num_pages_(num_pages),
      page_bytes_(page_bytes(layers, format)),
      memory_(num_pages * page_bytes_) {
  for (const CacheLayer& layer : layers) num_groups_ = std::max(num_groups_, layer.group + 1);
}

void KvCache::store(const Kernels& kernels, int page, int layer, int kv_head, int slot,
                    const float* key, const float* value) const {
  std::byte* target = head(page, layer, kv_head);
  const int size = layers_[layer].head_size, padded = layers_[layer].padded_head_size();
  if (format_ == Format::f32) {
    return write_slot(reinterpret_cast<float*>(target), slot, key, value, size, padded);
  }
  uint16_t half_key[kMaxHeadSize], half_value[kMaxHeadSize];
  kernels.to_halves(key, size, half_key);
  kernels.to_halves(value, size, half_value);
  write_slot(reinterpret_cast<uint16_t*>(target), slot, half_key, half_value, size, padded);
}

void KvCache::copy_page(int source, int target) const {
  std::memcpy(memory_.data() + target * page_bytes_, memory_.data() + source * page_bytes_,
              page_bytes_);
}

}  // namespace lockstep
