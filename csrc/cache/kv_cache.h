// The pool of KV pages. Python decides who owns a page; this only knows where its bytes lie.
#pragma once

#include "base/memory.h"
#include "ops/runtime.h"

namespace lockstep {

struct AttentionShape {
  int num_layers, num_heads, num_kv_heads, head_size;
  int padded_head_size() const { return round_up(head_size, kLanes); }
  int group_size() const { return num_heads / num_kv_heads; }
};

// A page holds all layers and heads of 16 tokens, so memory is touched only as pages are used.
class KvCache {
 public:
  static size_t page_bytes(const AttentionShape& shape, Format format);

  KvCache(const AttentionShape& shape, Format format, int num_pages);

  Format format() const { return format_; }
  int num_pages() const { return num_pages_; }
  // One head's keys and values, laid out as `Split::pages` says.
  std::byte* head(int page, int layer, int kv_head) const {
    return memory_.data() + page * page_bytes_ +
           (layer * shape_.num_kv_heads + kv_head) * head_bytes_;
  }

  void store(const Kernels& kernels, std::byte* head, int slot, const float* key,
             const float* value) const;
  void copy_page(int source, int target) const;

 private:
  AttentionShape shape_;
  Format format_;
  int num_pages_;
  size_t head_bytes_, page_bytes_;
  Memory memory_;
};

}  // namespace lockstep
