#include "model/linear.h"

#include <algorithm>

namespace lockstep {
namespace {

// A thread keeps one band of rows in L2 while the weights stream past it.
constexpr size_t kBandBytes = 256 << 10;
// Fewer rows would make the repeated reading of the weights the limit.
constexpr int kMinBandRows = 96;

constexpr float kNoBias[kPanelColumns] = {};

// Where part `index` starts, when `count` things are cut into `num_parts` even parts.
int part_start(int count, int num_parts, int index) {
  return static_cast<int>(int64_t{count} * index / num_parts);
}

}  // namespace

void apply_linear(Runtime& runtime, const Linear& linear, const Rows& input, int first_row,
                  const Rows* residual, Rows& output, Memory& scratch) {
  const int num_rows = output.num_rows();
  if (num_rows == 0) return;
  const Kernels& kernels = runtime.kernels;
  const Matrix& matrix = linear.matrix;
  const bool quantized = matrix.format() == Format::q8, rounded = matrix.format() == Format::bf16x2;
  const int depth = matrix.padded_depth(), num_panels = matrix.num_panels();

  const int tile_rows = quantized ? kernels.q8_tile_rows : kernels.float_tile_rows;
  const int num_tiles = ceil_div(num_rows, tile_rows);
  const size_t element_bytes = quantized ? kernels.level_bytes
                               : rounded ? kernels.rounded_bytes
                                         : sizeof(float);
  const size_t row_bytes = depth * element_bytes;
  // Rounded rows lie an odd number of cache lines apart, as float rows do.
  const size_t rounded_stride = depth + 64 / element_bytes;
  const size_t tile_bytes =
      quantized ? tile_rows * row_bytes + tile_scale_bytes({nullptr, tile_rows, depth})
                : tile_rows * rounded_stride * element_bytes;
  const auto row_of = [&](int tile) { return part_start(num_rows, num_tiles, tile); };
  const auto floats_of = [&](int tile) { return input.row(first_row + row_of(tile)); };
  const auto tile_at = [&](int tile) {
    const int height = row_of(tile + 1) - row_of(tile);
    if (quantized || rounded) {
      return Tile{scratch.data() + tile * tile_bytes, height, depth, rounded_stride};
    }
    return Tile{reinterpret_cast<std::byte*>(floats_of(tile)), height, depth, input.stride()};
  };

  // A NaN that an earlier request left in the padding would survive its zero weights.
  for (int row = 0; row < num_rows; ++row) input.clear_padding(first_row + row);
  if (quantized || rounded) {
    scratch.reserve(num_tiles * tile_bytes);
    const auto narrow = quantized ? kernels.quantize_rows : kernels.round_rows;
    runtime.pool.for_each(
        num_tiles, [&](int tile, int) { narrow(floats_of(tile), input.stride(), tile_at(tile)); });
  }

  const int band_rows = std::max(kMinBandRows, static_cast<int>(kBandBytes / row_bytes));
  const int num_bands = ceil_div(num_rows, band_rows);
  const auto multiply = kernels.multiply[static_cast<int>(matrix.format())];
  runtime.pool.for_each(num_bands * num_panels, [&](int task, int) {
    const int band = task / num_panels, index = task % num_panels;
    const int first_tile = part_start(num_tiles, num_bands, band);
    const int end_tile = part_start(num_tiles, num_bands, band + 1);
    const int column = index * (linear.gated ? kLanes : kPanelColumns);
    // The band's tiles share the job of fetching the next panel.
    Panel panel{matrix.panel(index), matrix.panel((index + 1) % num_panels),
                static_cast<size_t>(ceil_div(128, end_tile - first_tile))};
    if (num_rows < kernels.min_rows_to_fetch) panel = {panel.data, panel.data, 128};
    const float* bias = linear.bias.empty() ? kNoBias : &linear.bias[index * kPanelColumns];
    for (int tile = first_tile; tile < end_tile; ++tile) {
      alignas(64) float sums[kMaxTileRows * kPanelColumns];
      const Tile rows = tile_at(tile);
      const int row = row_of(tile);
      multiply(rows, panel, sums);
      kernels.finish(sums, rows.num_rows,
                     {bias, residual ? residual->row(row) + column : nullptr,
                      output.row(row) + column, output.stride(), linear.activation, linear.gated});
      panel.ahead += matrix.panel_bytes() * panel.pace / 128;
    }
  });
}

}  // namespace lockstep
