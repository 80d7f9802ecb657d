// The ops that each instruction set implements, and the memory layouts that they share.
// reference.cpp defines the arithmetic; every other table must give its bits.
#pragma once

#include "kernels/formats.h"

namespace lockstep {

// Part of every fingerprint. Raise it with any change that moves a bit of any answer.
constexpr int kArithmeticVersion = 1;

constexpr int kMaxTileRows = 16;   // no kernel multiplies more rows at once
constexpr int kPageSize = kLanes;  // tokens in a KV page
constexpr int kSplitSize = 256;    // keys that attention reduces from an empty state
constexpr int kPagesPerSplit = kSplitSize / kPageSize;
// With a q8 cache a split is longer, since a GPU needs that, and is taken a tile at a time.
constexpr int kLevelSplitSize = 1024, kKeyTile = 64;
constexpr int kMaxHeadSize = 576;
constexpr int kMaxTaps = 16;  // of a convolution

// The capped ones are gpt-oss's, for gates and for what they multiply.
enum class Activation {
  identity,
  relu,
  silu,
  gelu,
  gelu_tanh,
  quick_gelu,
  capped_silu,
  capped_plus_one,
  sigmoid,
  tanh,
  relu_squared
};
constexpr int kNumActivations = static_cast<int>(Activation::relu_squared) + 1;

// Some rows of a product's left side, for one call of `multiply`. Floats stay where they are,
// `stride` elements apart. Other formats get a prepared copy, whose elements have whatever type the
// instruction set multiplies best:
//   bf16x2   rows that lie `rounded_stride` apart
//   rotated  BlockScale [blocks][rows], padded to 64 bytes, then levels as [depth / 64][rows][64]
//   GGUF     RowUnit [depth / 32][rows]
struct Tile {
  std::byte* data;
  int num_rows;
  int depth;
  size_t stride;
  // `prepare` takes (x - centre) * scale for each input x. Either may be null.
  const float *input_centres, *input_scales;
};

struct BlockScale {
  float scale;
  int32_t offset;  // -128 times the sum of the levels: cancels the 128 added to the weights
};

template <class Level, class Offset = int32_t, int num_totals = 1>
struct RowUnit {
  Level levels[kUnitSize];
  float scale;
  float totals[num_totals];  // the scale times the sum of a run's levels, for the weights' minimum
  Offset offsets[2];  // where each run's integer sum starts: less what the weights' zero will add
};

struct Panel {
  const std::byte* data;
  // A hint: while reading `data`, fetch from `ahead` on, at `pace` bytes for each 128 read.
  const std::byte* ahead;
  size_t pace;
  // A tile of up to `most_fed_rows` that has the panel to itself feeds the hardware's prefetcher
  // instead, from `num_streams` places by turns.
  int most_fed_rows, num_streams;
  size_t stream_bytes;
};

struct Product;

// With enough rows, it pays to rewrite each panel first, in a form that is quicker to multiply.
struct Expansion {
  int min_rows = 0;
  size_t (*num_bytes)(int depth) = nullptr;
  void (*write)(const std::byte* panel, int depth, std::byte* expanded) = nullptr;
  const Product* product = nullptr;  // of that form. If null, it is a q8 panel.
};

// How an instruction set multiplies one format.
struct Product {
  int tile_rows;
  size_t group_bytes;  // of 64 prepared activations, with their scales
  void (*prepare)(const float* const* rows, const Tile& tile);          // or null
  void (*multiply)(const Tile& tile, const Panel& panel, float* sums);  // writes [rows][32]
  // For measuring the machine: does nothing but multiply so, and returns how many times. Or null.
  uint64_t (*spin)(int num_rounds) = nullptr;
  Expansion expansion = {};  // none, unless it has a `write`
  // For a rotated format, the sum of squared errors if `weights` were stored with that scale.
  float (*rounding_error)(const float* weights, int count, float scale) = nullptr;
};

// A panel of f32 or bf16, whose two halves read a row from different places. LoRA's matrices are
// too narrow to fill a panel otherwise.
struct SplitPanel {
  Format format;
  const std::byte* data;
  int depth;  // even
  int first_inputs[2];
};

struct RowPair {
  const float* inputs;
  float* sums;  // 32 of them
};

// output = activation(sums + bias) + residual. A gated panel yields 16 columns: the activation of
// its first half times its second, as `beside_gate` changes that.
struct Epilogue {
  const float* bias;      // 32 values
  const float* residual;  // or null
  float* output;
  size_t stride;
  Activation activation;
  bool gated;
  bool multiplies_residual;  // in place of adding it
};

struct Norm {
  const float* weight;  // both are padded with zeros
  const float* bias;
  int width;
  float epsilon;
  bool centered;  // layer norm if set, else RMS norm
};

// Softmax attention over some keys, before the division by `total`.
struct alignas(64) Partial {
  float maximum, total;
  // The weighted sum of values follows, from the next cache line on.
};

// Query rows of one KV head against the keys of one split.
struct Split {
  const float* queries;  // [rows][head_size]
  // Each row sees the keys from its first up to its end: at least one. Both ascend.
  const int *first_keys, *end_keys;
  int num_rows;
  int head_size;  // padded to a multiple of 16
  float scale;
  // Each is keys [head_size][16], then values [16][head_size]. There are kPagesPerSplit valid ones
  // however few the keys, so that kernels may read past the last.
  const std::byte* const* pages;
  const std::byte* const* next_pages;  // as many: a hint of what this thread will read next
  std::byte* partials;                 // one for each row, partial_bytes(head_size) apart
};

// A q8 page's head is these, then keys + 128 as [head_size / 4][16][4], and then values as
// [4][head_size][4]. So four steps of either sum lie side by side. Both are rotated.
struct LevelScales {
  float keys[kPageSize];
  float value_logs[kPageSize];  // a value's scale is two to this power
  float value_inverses[kPageSize];
};

// One head of a recurrent layer. Its matrix is strips of 16 columns: [strips][key_size][16].
struct ScanSizes {
  int key_size;  // padded to a multiple of 16
  int value_size;
  bool recalls;  // as the delta rule does, a token writes only what the matrix does not know yet
};

struct Noise {
  uint32_t first, second;
};

struct Kernels {
  const char* name;

  Product products[kNumFormats];
  // Goes on with each sum's chain, through the panel.
  void (*accumulate)(const SplitPanel& panel, const RowPair* rows, int num_rows);
  void (*finish)(const float* sums, int num_rows, const Epilogue& epilogue);
  // The unscaled Hadamard transform of each 64 values, in place.
  void (*hadamard)(float* values, int count);
  // Rounds a panel of floats to q8 or q4 at the speed of memory, for drafts, whose bits are free.
  // It is null in the reference.
  void (*shrink)(Format from, const std::byte* panel, int depth, const float* input_scales,
                 Format to, std::byte* shrunk);

  void (*normalize)(const float* row, const Norm& norm, float* output);
  // Turns each pair (head[i], head[i + count]) by the angle with cos[i] and sin[i].
  void (*rotate)(float* head, const float* cos, const float* sin, int count);
  // output = row * activation(gates).
  void (*gate)(const float* row, const float* gates, int width, Activation activation,
               float* output);
  // Each output is one chain from its bias over the taps. `weights` is [bias and taps][width].
  void (*convolve)(const float* const* taps, const float* weights, int num_taps, int width,
                   Activation activation, float* output);
  // Takes `matrix` through some ScanTokens. Unless null, `results` gets a row for each.
  void (*scan)(const ScanSizes& sizes, const float* tokens, int num_tokens, float* matrix,
               float* results, size_t stride);
  // May write up to the next multiple of 16.
  void (*to_halves)(const float* values, int count, uint16_t* halves);
  // Indexed by Format: f32 or f16.
  void (*attend[2])(const Split& split);
  // For a q8 cache, whose heads are padded to 64. It gives rotated sums, and reads only the pages
  // of tiles that some row sees.
  void (*attend_levels)(const Split& split);
  void (*merge)(Partial& state, const Partial& next, int head_size);

  float (*maximum)(const float* values, int count);
  // weights = exp((logits - maximum) / temperature). Returns their sum.
  float (*exponentiate)(const float* logits, int count, float maximum, float temperature,
                        float* weights);
  // The sum of mass_of(weight). `count` is at most 2048.
  uint64_t (*total_mass)(const float* weights, int count);
  // The first index from `begin` whose value exceeds the floor, or `count`.
  int (*find_above)(const float* values, int begin, int count, float floor);
  // The same, with floor * coarse_uniform(noise, index) as each index's floor.
  int (*find_above_noise)(const float* weights, int begin, int count, float floor, Noise noise);

  // For measuring the machine.
  void (*read_streams)(const std::byte* data, size_t stream_bytes, int num_streams);
};

extern const Kernels kScalarKernels, kAvx2Kernels, kAvx2ZenKernels, kAvxVnniKernels,
    kAvx512BwKernels, kAvx512Kernels, kAvx512Bf16Kernels, kAmxKernels, kNeonKernels;

// Internal linkage, for the reason given in base/floats.h.
namespace {

constexpr int index_of(Format format) { return static_cast<int>(format); }

constexpr Activation beside_gate(Activation gate) {
  return gate == Activation::capped_silu ? Activation::capped_plus_one : Activation::identity;
}

// In elements: an odd number of cache lines, as between rows of floats.
template <class T>
constexpr size_t rounded_stride(const Tile& tile) {
  return tile.depth + 64 / sizeof(T);
}

constexpr int tile_scale_bytes(const Tile& tile) {
  return round_up(ceil_div(tile.depth, kBlockSize) * tile.num_rows * int{sizeof(BlockScale)}, 64);
}

constexpr size_t matrix_floats(const ScanSizes& sizes) {
  return static_cast<size_t>(sizes.key_size) * round_up(sizes.value_size, kLanes);
}
constexpr size_t token_floats(const ScanSizes& sizes) {
  return 2 * sizes.key_size + round_up(sizes.value_size, kLanes) + kLanes;
}

// Where the parts lie in the floats that one token gives one head.
template <class Float>
struct ScanToken {
  ScanToken(Float* data, const ScanSizes& sizes)
      : query(data),
        key(query + sizes.key_size),
        value(key + sizes.key_size),
        decay(value + round_up(sizes.value_size, kLanes)),
        beta(decay + 1) {}
  Float *query, *key, *value, *decay, *beta;
};

constexpr size_t partial_bytes(int head_size) {
  return sizeof(Partial) + head_size * sizeof(float);
}
inline Partial& partial_at(std::byte* partials, int row, int head_size) {
  return *reinterpret_cast<Partial*>(partials + row * partial_bytes(head_size));
}
inline float* values_of(Partial& partial) { return reinterpret_cast<float*>(&partial + 1); }
inline const float* values_of(const Partial& partial) {
  return reinterpret_cast<const float*>(&partial + 1);
}

}  // namespace
}  // namespace lockstep
