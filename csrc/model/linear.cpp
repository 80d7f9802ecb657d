#include "model/linear.h"

#include <algorithm>
#include <array>

namespace lockstep {
namespace {

// A thread keeps one band of rows in L2 while the weights stream past it.
constexpr size_t kBandBytes = 512 << 10;
// Fewer rows would make the repeated reading of the weights the limit.
constexpr int kMinBandRows = 96;

// Where part `index` starts, when `count` things are cut into `num_parts` even parts.
int part_start(int count, int num_parts, int index) {
  return static_cast<int>(int64_t{count} * index / num_parts);
}

// The left side of a product, cut into tiles and prepared.
class Tiles {
 public:
  Tiles(ThreadPool& pool, const Product& product, const Matrix& matrix, const Rows& input,
        int first_row, int num_rows, Memory& scratch)
      : num_rows_(num_rows),
        count_(ceil_div(num_rows, product.tile_rows)),
        row_bytes_(matrix.padded_depth() / kGroupSize * product.group_bytes),
        // Two more cache lines for each row cover every kind of padding.
        tile_bytes_(product.prepare ? product.tile_rows * (row_bytes_ / 64 + 2) * 64 : 0),
        whole_{reinterpret_cast<std::byte*>(input.row(first_row)),
               num_rows,
               matrix.padded_depth(),
               input.stride(),
               matrix.input_centres(),
               matrix.input_scales()} {
    // A NaN that an earlier request left in the padding would survive its zero weights.
    for (int row = 0; row < num_rows; ++row) input.clear_padding(first_row + row);
    if (!product.prepare) return;
    scratch.reserve(count_ * tile_bytes_);
    whole_.data = scratch.data();
    pool.for_each(count_, [&](int index, int) {
      product.prepare(input.row(first_row + start(index)), input.stride(), (*this)[index]);
    });
  }

  int count() const { return count_; }
  int start(int index) const { return part_start(num_rows_, count_, index); }
  int num_bands() const {
    return ceil_div(num_rows_, std::max(kMinBandRows, static_cast<int>(kBandBytes / row_bytes_)));
  }

  Tile operator[](int index) const {
    Tile tile = whole_;
    tile.data += tile_bytes_ ? index * tile_bytes_ : start(index) * tile.stride * sizeof(float);
    tile.num_rows = start(index + 1) - start(index);
    return tile;
  }

 private:
  int num_rows_, count_;
  size_t row_bytes_, tile_bytes_;
  Tile whole_;
};

using Bias = std::array<float, kPanelColumns>;

Bias bias_of(const Linear& linear, int panel) {
  Bias bias{};
  if (!linear.bias.empty())
    std::copy_n(&linear.bias[panel * kPanelColumns], kPanelColumns, bias.data());
  if (const float* offsets = linear.matrix.output_offsets()) {
    for (int i = 0; i < kPanelColumns; ++i) bias[i] += offsets[panel * kPanelColumns + i];
  }
  return bias;
}

// The panel that a thread will most likely read after this task's.
const std::byte* panel_after(const ThreadPool& pool, const Linear& linear, int task, int num_tasks,
                             int thread) {
  const bool goes_on = !linear.next || task + 1 != pool.share_start(num_tasks, thread + 1);
  const Matrix& matrix = goes_on ? linear.matrix : *linear.next;
  const int index = goes_on ? task + 1 : pool.share_start(matrix.num_panels(), thread);
  return matrix.panel(index % matrix.num_panels());
}

// These lines are far apart, and often in another core's cache.
void fetch_outputs(const Epilogue& epilogue, int num_rows) {
  for (int row = 0; row < num_rows; ++row) {
    for (int i = 0; i < (epilogue.gated ? kLanes : kPanelColumns); i += kLanes) {
      __builtin_prefetch(epilogue.output + row * epilogue.stride + i, 1, 2);
      if (epilogue.residual)
        __builtin_prefetch(epilogue.residual + row * epilogue.stride + i, 0, 2);
    }
  }
}

}  // namespace

void apply_linear(Runtime& runtime, const Linear& linear, const Rows& input, int first_row,
                  const Rows* residual, Rows& output, LinearScratch& scratch) {
  const int num_rows = output.num_rows();
  if (num_rows == 0) return;
  const Kernels& kernels = runtime.kernels;
  const Matrix& matrix = linear.matrix;
  const Product& own = kernels.products[index_of(matrix.format())];
  const bool expands = own.expand && num_rows >= own.rows_to_expand;
  const Format format = expands ? Format::q8 : matrix.format();
  const Product& product = kernels.products[index_of(format)];
  const size_t panel_bytes = panel_bytes_of(format, matrix.padded_depth());
  if (expands) scratch.panels.reserve(runtime.pool.num_threads() * panel_bytes);

  const Tiles tiles(runtime.pool, product, matrix, input, first_row, num_rows, scratch.tiles);
  const int num_bands = tiles.num_bands(), num_panels = matrix.num_panels();
  runtime.pool.for_each(num_bands * num_panels, [&](int task, int thread) {
    const int band = task / num_panels, index = task % num_panels;
    const int first_tile = part_start(tiles.count(), num_bands, band);
    const int end_tile = part_start(tiles.count(), num_bands, band + 1);
    // The band's tiles share the job of fetching the next panel.
    const size_t bytes_read = (end_tile - first_tile) * panel_bytes;
    Panel panel{matrix.panel(index),
                panel_after(runtime.pool, linear, task, num_bands * num_panels, thread),
                (128 * matrix.panel_bytes() + bytes_read - 1) / bytes_read};
    if (expands) {
      std::byte* expanded = scratch.panels.data() + thread * panel_bytes;
      own.expand(panel.data, matrix.padded_depth(), expanded);
      panel.data = expanded;
    }
    const int column = linear.first_column + index * (linear.gated ? kLanes : kPanelColumns);
    const Bias bias = bias_of(linear, index);
    for (int i = first_tile; i < end_tile; ++i) {
      alignas(64) float sums[kMaxTileRows * kPanelColumns];
      const Tile tile = tiles[i];
      const int row = tiles.start(i);
      const Epilogue epilogue{bias.data(),
                              residual ? residual->row(row) + column : nullptr,
                              output.row(row) + column,
                              output.stride(),
                              linear.activation,
                              linear.gated,
                              linear.multiplies_residual};
      fetch_outputs(epilogue, tile.num_rows);
      product.multiply(tile, panel, sums);
      kernels.finish(sums, tile.num_rows, epilogue);
      panel.ahead += panel_bytes * panel.pace / 128;
    }
  });
}

}  // namespace lockstep
