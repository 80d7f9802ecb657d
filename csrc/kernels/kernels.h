// The ops that each instruction set implements, and the memory layouts that they share.
// reference.cpp defines the arithmetic; every other table must give its bits.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lockstep {

// Part of every fingerprint. Raise it with any change that moves a bit of any answer.
constexpr int kArithmeticVersion = 1;

constexpr int kLanes = 16;                 // floats in a vector; partial sums in a reduction
constexpr int kPanelColumns = 2 * kLanes;  // outputs of a matmul task
constexpr int kMaxTileRows = 12;           // no kernel multiplies more rows at once
constexpr int kGroupSize = 64;             // q8 rotates this many values; rows are padded to it
constexpr int kBlockSize = 128;            // q8 values that share a scale
constexpr int kPageSize = kLanes;          // tokens in a KV page
constexpr int kSplitSize = 256;            // keys that attention reduces from an empty state
constexpr int kPagesPerSplit = kSplitSize / kPageSize;
constexpr int kMaxHeadSize = 512;

// A panel holds 32 output columns for the whole depth of the product, and panels follow each other,
// so a thread reads its share of a matrix as one stream:
//   f32, f16  [depth][32]
//   bf16      [depth / 2][32][2], so that a shift and a mask widen two steps
//   q8        for each block, bf16 scales [32], then levels + 128 as [steps / 4][32][4]
//   bf16x2    as bf16, and the activations are rounded to bf16 too
enum class Format { f32, f16, bf16, q8, bf16x2 };
enum class Activation { identity, relu, silu, gelu, gelu_tanh };

// Some rows of a product's left side, for one call of `multiply`. Floats stay where they are,
// `stride` elements apart, and for bf16x2 a rounded copy lies likewise. For q8 they are packed:
// BlockScale [blocks][rows], padded to 64 bytes, then levels as [depth / 64][rows][64]. Copies and
// levels have whatever type the instruction set multiplies best.
struct Tile {
  std::byte* data;
  int num_rows;
  int depth;
  size_t stride = 0;
};

struct BlockScale {
  float scale;
  int32_t offset;  // -128 times the sum of the levels: cancels the 128 added to the weights
};

struct Panel {
  const std::byte* data;
  // A hint: while reading `data`, fetch from `ahead` on, at `pace` bytes for each 128 read.
  const std::byte* ahead;
  size_t pace;
};

// output = activation(sums + bias) + residual. A gated panel yields 16 columns: the activation of
// its first half times its second.
struct Epilogue {
  const float* bias;      // 32 values
  const float* residual;  // or null
  float* output;
  size_t stride;
  Activation activation;
  bool gated;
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
  const int* num_keys;   // how many of the split's keys each row sees: at least 1, ascending
  int num_rows;
  int head_size;  // padded to a multiple of 16
  float scale;
  // Each is keys [head_size][16], then values [16][head_size]. The list goes on, with valid pages,
  // for twice kPagesPerSplit entries, so that kernels may read and fetch ahead.
  const std::byte* const* pages;
  std::byte* partials;  // one for each row, partial_bytes(head_size) apart
};

struct Noise {
  uint32_t first, second;
};

struct Kernels {
  const char* name;
  int float_tile_rows, q8_tile_rows;
  int min_rows_to_fetch;  // with fewer rows, the hardware's own prefetcher does better
  size_t level_bytes;     // the size of an activation level in a q8 tile
  size_t rounded_bytes;   // the size of an activation in a bf16x2 tile

  void (*quantize_rows)(const float* rows, size_t stride, const Tile& tile);
  void (*round_rows)(const float* rows, size_t stride, const Tile& tile);
  // Indexed by Format. Writes sums as [rows][32].
  void (*multiply[5])(const Tile& tile, const Panel& panel, float* sums);
  void (*finish)(const float* sums, int num_rows, const Epilogue& epilogue);
  // The unscaled Hadamard transform of each 64 values, in place.
  void (*hadamard)(float* values, int count);
  // The sum of squared errors if `values` were stored as multiples of `scale`.
  float (*rounding_error)(const float* values, int count, float scale);

  void (*normalize)(const float* row, const Norm& norm, float* output);
  // Turns each pair (head[i], head[i + count]) by the angle with cos[i] and sin[i].
  void (*rotate)(float* head, const float* cos, const float* sin, int count);
  // May write up to the next multiple of 16.
  void (*to_halves)(const float* values, int count, uint16_t* halves);
  // Indexed by Format: f32 or f16.
  void (*attend[2])(const Split& split);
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

  // For measuring the machine. The first three return how many multiplications they did.
  uint64_t (*spin_floats)(int num_rounds);
  uint64_t (*spin_integers)(int num_rounds);
  uint64_t (*spin_bfloats)(int num_rounds);
  void (*read_streams)(const std::byte* data, size_t stream_bytes, int num_streams);
};

extern const Kernels kScalarKernels, kAvx2Kernels, kAvx512Kernels, kAvx512Bf16Kernels, kNeonKernels;

// Internal linkage, for the reason given in base/floats.h.
namespace {

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }
constexpr int least(int a, int b) { return a < b ? a : b; }

constexpr bool holds_bfloats(Format format) {
  return format == Format::bf16 || format == Format::bf16x2;
}

constexpr int tile_scale_bytes(const Tile& tile) {
  return round_up(ceil_div(tile.depth, kBlockSize) * tile.num_rows * int{sizeof(BlockScale)}, 64);
}

constexpr size_t kQ8ScaleBytes = kPanelColumns * sizeof(uint16_t);
constexpr size_t kQ8BlockBytes = kQ8ScaleBytes + kPanelColumns * kBlockSize;

// Where step k of a column lies among a panel's elements. For q8 those are bytes.
constexpr size_t panel_index(Format format, int k, int column) {
  const int run = format == Format::q8 ? 4 : holds_bfloats(format) ? 2 : 1;
  const size_t index = (static_cast<size_t>(k / run) * kPanelColumns + column) * run + k % run;
  return format == Format::q8 ? index + (k / kBlockSize + 1) * kQ8ScaleBytes : index;
}
// Where the scale for step k of a column lies in a q8 panel, in 16-bit elements.
constexpr size_t scale_index(int k, int column) {
  return k / kBlockSize * kQ8BlockBytes / sizeof(uint16_t) + column;
}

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
