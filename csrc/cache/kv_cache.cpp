#include "cache/kv_cache.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>

#include "base/require.h"
#include "cache/transpose.h"
#include "kernels/elementary.h"

namespace lockstep {
namespace {

// The padding is cleared too, since a group of another shape may have had the page before.
template <class T>
void write_row(T* target, const T* row, int size, int padded_size) {
  std::fill(std::copy_n(row, size, target), target + padded_size, T{0});
}

template <class T>
void write_slot(T* head, int slot, const T* key, const T* value, int size, int padded_size) {
  for (int d = 0; d < size; ++d) head[d * kPageSize + slot] = key[d];
  for (int d = size; d < padded_size; ++d) head[d * kPageSize + slot] = 0;
  write_row(head + (kPageSize + slot) * padded_size, value, size, padded_size);
}

// Returns the bits of the largest magnitude, which are infinity's or above if any is not finite.
uint32_t rotate_head(const Kernels& kernels, const float* head, int size, int padded_size,
                     float* rotated) {
  write_row(rotated, head, size, padded_size);
  kernels.hadamard(rotated, padded_size);
  int32_t largest = 0;
  for (int d = 0; d < padded_size; ++d) {
    largest = std::max(largest, static_cast<int32_t>(to_bits(magnitude(rotated[d]))));
  }
  return largest;
}

// A value's scale is a power of two, whose exponent is read off the float's bits as a straight
// line between whole ones. That falls short of the logarithm by at most 0.087.
void write_levels(const Kernels& kernels, std::byte* head, int slot, const float* key,
                  const float* value, int size, int padded_size) {
  LevelScales& scales = *reinterpret_cast<LevelScales*>(head);
  float keys[kMaxHeadSize], values[kMaxHeadSize];
  const BlockRange range(rotate_head(kernels, key, size, padded_size, keys), Format::q8_0);
  const float largest = from_bits(rotate_head(kernels, value, size, padded_size, values));
  const float exponent = static_cast<float>(to_bits(largest / 127.0f)) * 0x1p-23f - 126.913f;
  // Only a score can carry a fault onward.
  scales.keys[slot] = largest < kInfinity ? range.scale : __builtin_nanf("");
  scales.value_logs[slot] = larger(-24.0f, smaller(24.0f, exponent));
  const float inverse = scales.value_inverses[slot] = rough_power_of_two(-scales.value_logs[slot]);
  uint8_t key_levels[kMaxHeadSize], value_levels[kMaxHeadSize];
  const auto low_byte = [](float level) {
    return static_cast<uint8_t>(to_bits(level + kRoundingShift));
  };
  for (int d = 0; d < padded_size; ++d) {
    key_levels[d] = low_byte(nearest_level(keys[d], range.inverse_scale)) ^ 128;
    value_levels[d] = low_byte(nearest_level(values[d], inverse));
  }
  auto* bytes = reinterpret_cast<uint8_t*>(&scales + 1);
  for (int d = 0; d < padded_size; d += 4)
    std::memcpy(bytes + d * kPageSize + slot * 4, key_levels + d, 4);
  bytes += (kPageSize + slot / 4 * 4) * padded_size + slot % 4;
  for (int d = 0; d < padded_size; ++d) bytes[4 * d] = value_levels[d];
}

}  // namespace

std::vector<KvCache::PlacedLayer> KvCache::place(const std::vector<CacheLayer>& layers,
                                                 Format format) {
  require(format == Format::f16 || format == Format::f32 || format == Format::q8,
          "the KV cache holds f16, f32 or q8");
  require(!layers.empty(), "the KV cache needs a layer");
  std::vector<PlacedLayer> placed;
  std::map<int, size_t> ends;  // by group
  for (const CacheLayer& layer : layers) {
    require(layer.group >= 0 && layer.num_heads > 0, "a layer needs a group and a head");
    require(0 < layer.head_size && layer.head_size <= kMaxHeadSize, "unsupported head size");
    require(layer.pool > 0 && kPageSize % layer.pool == 0, "a pool must divide a page");
    const int num_rows = layer.has_values ? 2 * kPageSize : round_up(kPageSize / layer.pool, 2);
    require(layer.has_values || format != Format::q8, "q8 needs values");
    const size_t num_elements = num_rows * layer.padded_head_size(format);
    const size_t head_bytes = format == Format::q8 ? sizeof(LevelScales) + num_elements
                                                   : num_elements * element_bytes(format);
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
  const int size = layers_[layer].head_size, padded = layers_[layer].padded_head_size(format_);
  if (format_ == Format::q8) {
    return write_levels(kernels, head(page, layer, kv_head), slot, key, value, size, padded);
  }
  const auto write = [&]<class T>(const T* own_key, const T* own_value) {
    if (layers_[layer].has_values) {
      T* target = reinterpret_cast<T*>(head(page, layer, kv_head));
      return write_slot(target, slot, own_key, own_value, size, padded);
    }
    write_row(reinterpret_cast<T*>(this->key(page, layer, kv_head, slot)), own_key, size, padded);
  };
  if (format_ == Format::f32) return write(key, value);
  uint16_t half_key[kMaxHeadSize], half_value[kMaxHeadSize];
  kernels.to_halves(key, size, half_key);
  if (layers_[layer].has_values) kernels.to_halves(value, size, half_value);
  write(half_key, half_value);
}

void KvCache::unfold(int page, int layer, int kv_head, std::byte* target) const {
  const std::byte* rows[kPageSize];
  for (int slot = 0; slot < kPageSize; ++slot) rows[slot] = key(page, layer, kv_head, slot);
  transpose(format_, rows, layers_[layer].padded_head_size(format_), target);
  const size_t num_bytes = kPageSize * row_bytes(layer);
  std::memcpy(target + num_bytes, rows[0], num_bytes);
}

void KvCache::copy_slots(int page, int layer, int kv_head, int slot, int count, std::byte* target,
                         int target_slot) const {
  const std::byte* source = head(page, layer, kv_head);
  const size_t element = element_bytes(format_), row = row_bytes(layer);
  const auto copy_keys = [&](auto num_bytes) {
    for (size_t line = 0; line < kPageSize * row; line += kPageSize * element) {
      std::memcpy(target + line + target_slot * element, source + line + slot * element, num_bytes);
    }
  };
  // The usual size, as a constant, makes each copy one move.
  if (count * element == 8) {
    copy_keys(std::integral_constant<size_t, 8>());
  } else {
    copy_keys(count * element);
  }
  std::memcpy(target + (kPageSize + target_slot) * row, source + (kPageSize + slot) * row,
              count * row);
}

void KvCache::copy_page(int source, int target) const {
  std::memcpy(memory_.data() + target * page_bytes_, memory_.data() + source * page_bytes_,
              page_bytes_);
}

}  // namespace lockstep
