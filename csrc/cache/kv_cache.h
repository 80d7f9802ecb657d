// The pool of KV pages. Python decides who owns a page; this only knows where its bytes lie.
#pragma once

#include <vector>

#include "base/memory.h"
#include "kernels/kernels.h"

namespace lockstep {

// One layer's share of the cache. It mirrors `Paged` in lockstep/graph/ops.py.
struct CacheLayer {
  int group;  // whose page table it uses
  int num_heads, head_size;
  bool has_values = true;  // without them, a page has a row for each key
  int pool = 1;            // such a key may stand for so many tokens
  int padded_head_size(Format format) const {
    return round_up(head_size, format == Format::q8 ? kGroupSize : kLanes);
  }
};

// A page holds 16 tokens of all the layers in one group, so memory is touched only as pages are
// used. Any page can serve any group.
class KvCache {
 public:
  static size_t page_bytes(const std::vector<CacheLayer>& layers, Format format);

  KvCache(const std::vector<CacheLayer>& layers, Format format, int num_pages);

  Format format() const { return format_; }
  int num_pages() const { return num_pages_; }
  int num_groups() const { return num_groups_; }
  const CacheLayer& layer(int index) const { return layers_.at(index); }
  // Returns one head's keys and values, laid out as `Split::pages` says.
  std::byte* head(int page, int layer, int kv_head) const {
    const PlacedLayer& placed = layers_[layer];
    return memory_.data() + page * page_bytes_ + placed.offset + kv_head * placed.head_bytes;
  }

  // Returns the row of a layer without values.
  std::byte* key(int page, int layer, int kv_head, int slot) const {
    return head(page, layer, kv_head) + slot / layers_[layer].pool * row_bytes(layer);
  }
  size_t row_bytes(int layer) const {
    return layers_[layer].padded_head_size(format_) * element_bytes(format_);
  }

  void store(const Kernels& kernels, int page, int layer, int kv_head, int slot, const float* key,
             const float* value) const;
  // These fill a head that lies outside the cache. One takes a page's keys for the values too.
  void unfold(int page, int layer, int kv_head, std::byte* target) const;
  void copy_slots(int page, int layer, int kv_head, int slot, int count, std::byte* target,
                  int target_slot) const;
  void copy_page(int source, int target) const;

 private:
  struct PlacedLayer : CacheLayer {
    size_t offset, head_bytes;
  };

  static std::vector<PlacedLayer> place(const std::vector<CacheLayer>& layers, Format format);

  std::vector<PlacedLayer> layers_;
  Format format_;
  int num_pages_, num_groups_ = 0;
  size_t page_bytes_;
  Memory memory_;
};

}  // namespace lockstep
