#include "ops/linear.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "ops/adapters.h"

namespace lockstep {
namespace {

// A thread keeps one band of rows in L2 while the weights stream past it.
constexpr size_t kBandBytes = 512 << 10;
// Fewer rows would make the repeated reading of the weights the limit.
constexpr int kMinBandRows = 96;
constexpr int kPlentyOfTasks = 8;  // for each thread
// The hardware's prefetcher follows one stream in each 4 KiB.
constexpr int kLinesPerPage = 64;

// Where part `index` starts, when `count` things are cut into `num_parts` even parts.
int part_start(int count, int num_parts, int index) {
  return static_cast<int>(int64_t{count} * index / num_parts);
}

// Returns the number of bands, from `least_bands` on, with which the busiest thread has least to
// do. A task's own costs count as those of one more tile, and some task takes twice its time.
int count_bands(int least_bands, int num_tiles, int num_panels, int num_threads) {
  const auto busiest = [&](int num_bands) {
    return (ceil_div(num_bands * num_panels, num_threads) + 1) *
           (ceil_div(num_tiles, num_bands) + 1);
  };
  int best = least_bands;
  if (least_bands * num_panels >= kPlentyOfTasks * num_threads) return best;
  for (int count = best + 1; count <= least(num_tiles, num_threads); ++count) {
    if (busiest(count) < busiest(best)) best = count;
  }
  return best;
}

// One group's product. Its rows are cut into tiles, and a task is a band of tiles and a panel.
struct Cut {
  Cut(const Kernels& kernels, const RowGroup& rows, const Cut* before, int num_threads)
      : group(rows),
        matrix(rows.linear->matrix),
        expansion(kernels.products[index_of(matrix.format())].expansion),
        expands(expansion.write && rows.num_rows >= expansion.min_rows),
        product(expands && expansion.product
                    ? *expansion.product
                    : kernels.products[index_of(expands ? Format::q8 : matrix.format())]),
        panel_bytes(expands ? expansion.num_bytes(matrix.padded_depth()) : matrix.panel_bytes()),
        is_prepared(product.prepare || rows.sources),
        num_tiles(ceil_div(rows.num_rows, product.tile_rows)) {
    const size_t row_bytes = matrix.padded_depth() / kGroupSize * product.group_bytes;
    const int band_rows = std::max(kMinBandRows, static_cast<int>(kBandBytes / row_bytes));
    num_bands = count_bands(ceil_div(rows.num_rows, band_rows), num_tiles, matrix.num_panels(),
                            num_threads);
    // Two more cache lines for each row cover every kind of padding.
    tile_bytes = is_prepared ? product.tile_rows * (row_bytes / 64 + 2) * 64 : 0;
    const int num_lines = static_cast<int>(matrix.panel_bytes() / 64);
    num_streams = least(feeding.most_streams, ceil_div(num_lines, kLinesPerPage));
    stream_bytes = size_t{64} * ceil_div(num_lines, num_streams);
    if (!before) return;
    first_prepared = before->end_prepared();
    first_task = before->end_task();
    first_byte = before->end_byte();
    first_work = before->end_work();
  }

  int end_prepared() const { return first_prepared + (is_prepared ? num_tiles : 0); }
  int end_task() const { return first_task + num_bands * matrix.num_panels(); }
  size_t end_byte() const { return first_byte + num_tiles * tile_bytes; }
  // A task's own costs count as those of one more tile.
  int64_t end_work() const {
    const int num_rows = group.num_rows + num_bands * product.tile_rows;
    return first_work + int64_t{num_rows} * matrix.num_panels();
  }
  int tile_start(int index) const { return part_start(group.num_rows, num_tiles, index); }
  int input_row(int row) const {
    return group.sources ? group.sources[group.first_input + row] : group.first_input + row;
  }
  Tile tile(const Rows& input, std::byte* prepared, int index) const {
    return {is_prepared ? prepared + first_byte + index * tile_bytes
                        : reinterpret_cast<std::byte*>(input.row(input_row(tile_start(index)))),
            tile_start(index + 1) - tile_start(index),
            matrix.padded_depth(),
            is_prepared ? matrix.padded_depth() + size_t{kLanes} : input.stride(),
            matrix.input_centres(),
            matrix.input_scales()};
  }
  // Floats need no preparing, but must lie together.
  void prepare(const Rows& input, const Tile& target, int index) const {
    const float* rows[kMaxTileRows];
    for (int i = 0; i < target.num_rows; ++i) rows[i] = input.row(input_row(tile_start(index) + i));
    if (product.prepare) return product.prepare(rows, target);
    for (int i = 0; i < target.num_rows; ++i) {
      std::copy_n(rows[i], target.depth, reinterpret_cast<float*>(target.data) + i * target.stride);
    }
  }

  RowGroup group;
  const Matrix& matrix;
  const Expansion& expansion;
  bool expands;
  Feeding feeding = best_feeding();
  const Product& product;
  size_t panel_bytes;  // as it is multiplied
  bool is_prepared;
  int num_tiles, num_bands, num_streams;
  size_t tile_bytes, stream_bytes;
  // Counted over all groups: tiles that need preparing, tasks, prepared bytes and work.
  int first_prepared = 0, first_task = 0;
  size_t first_byte = 0;
  int64_t first_work = 0;
};

const Cut& cut_with(std::span<const Cut> cuts, int number, int (Cut::*end)() const) {
  return *std::ranges::upper_bound(cuts, number, {}, end);
}

// Gives each thread as much work, since the groups' tasks differ in size.
void share_out(std::span<const Cut> cuts, int num_threads, std::vector<int>& starts) {
  starts.assign(num_threads + 1, cuts.back().end_task());
  const Cut* cut = cuts.data();
  for (int thread = 0; thread < num_threads; ++thread) {
    const double work = static_cast<double>(cuts.back().end_work()) * thread / num_threads;
    while (cut->end_work() <= work) ++cut;
    const double part = (work - cut->first_work) / (cut->end_work() - cut->first_work);
    starts[thread] =
        cut->first_task + static_cast<int>(std::ceil(part * (cut->end_task() - cut->first_task)));
  }
}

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

void scale_columns(float* __restrict sums, int num_rows, const float* scales) {
  for (int row = 0; row < num_rows; ++row, sums += kPanelColumns) {
    for (int i = 0; i < kPanelColumns; ++i) sums[i] *= scales[i];
  }
}

// The panel that a thread will most likely read after this task's.
const std::byte* panel_after(const ThreadPool& pool, std::span<const Cut> cuts, const Cut& cut,
                             int task, int thread, int share_end) {
  const Matrix* next = cuts.back().group.linear->next;
  if (next && task + 1 == share_end) {
    return next->panel(pool.share_start(next->num_panels(), thread) % next->num_panels());
  }
  const Cut& later = task + 1 < cut.end_task() ? cut : &cut == &cuts.back() ? cuts[0] : (&cut)[1];
  return later.matrix.panel((task + 1) % later.matrix.num_panels());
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

void apply_linears(Runtime& runtime, std::span<const RowGroup> groups, const Rows& input,
                   const Rows* residual, Rows& output, LinearScratch& scratch,
                   const Adapters* adapters) {
  std::vector<Cut> cuts;
  cuts.reserve(groups.size());
  size_t expanded_bytes = 0;
  const int threads_each = ceil_div(runtime.pool.num_threads(), static_cast<int>(groups.size()));
  for (const RowGroup& group : groups) {
    const Cut& cut = cuts.emplace_back(runtime.kernels, group,
                                       cuts.empty() ? nullptr : &cuts.back(), threads_each);
    if (cut.expands) expanded_bytes = cut.panel_bytes;
    if (input.width() == input.padded_width()) continue;
    // A NaN that an earlier request left in the padding would survive its zero weights.
    for (int row = 0; row < group.num_rows; ++row) input.clear_padding(cut.input_row(row));
  }
  scratch.panels.reserve(runtime.pool.num_threads() * expanded_bytes);
  scratch.tiles.reserve(cuts.back().end_byte());
  std::byte* prepared = scratch.tiles.data();
  const int num_prepared = cuts.back().end_prepared();
  if (const int count = num_prepared + (adapters ? adapters->num_tasks() : 0)) {
    runtime.pool.for_each(count, [&](int number, int) {
      if (number >= num_prepared) return adapters->reduce(number - num_prepared, input);
      const Cut& cut = cut_with(cuts, number, &Cut::end_prepared);
      const int index = number - cut.first_prepared;
      cut.prepare(input, cut.tile(input, prepared, index), index);
    });
  }

  // An adapter's rows may lie anywhere in a band, so then all of its sums are kept until the end.
  const size_t band_floats = adapters ? (cuts[0].group.num_rows + kMaxTileRows) * kPanelColumns : 0;
  scratch.sums.reserve(runtime.pool.num_threads() * band_floats * sizeof(float));
  std::vector<int>& starts = scratch.share_starts;
  share_out(cuts, runtime.pool.num_threads(), starts);
  runtime.pool.for_each(starts, [&](int task, int thread) {
    const Cut& cut = cut_with(cuts, task, &Cut::end_task);
    const Linear& linear = *cut.group.linear;
    const Matrix& matrix = linear.matrix;
    const int band = (task - cut.first_task) / matrix.num_panels();
    const int index = task % matrix.num_panels();
    const int first_tile = part_start(cut.num_tiles, cut.num_bands, band);
    const int end_tile = part_start(cut.num_tiles, cut.num_bands, band + 1);
    // The band's tiles share the job of fetching the next panel.
    const size_t bytes_read = (end_tile - first_tile) * cut.panel_bytes;
    Panel panel{matrix.panel(index),
                panel_after(runtime.pool, cuts, cut, task, thread, starts[thread + 1]),
                (128 * matrix.panel_bytes() + bytes_read - 1) / bytes_read,
                cut.feeding.most_rows,
                cut.num_streams,
                cut.stream_bytes};
    if (cut.expands) {
      std::byte* expanded = scratch.panels.data() + thread * expanded_bytes;
      cut.expansion.write(panel.data, matrix.padded_depth(), expanded);
      panel.data = expanded;
    }
    const int column = linear.first_column + index * (linear.gated ? kLanes : kPanelColumns);
    const Bias bias = bias_of(linear, index);
    const auto epilogue_of = [&](int tile) {
      const int row = cut.group.first_output + cut.tile_start(tile);
      return Epilogue{bias.data(),
                      residual ? residual->row(row) + column : nullptr,
                      output.row(row) + column,
                      output.stride(),
                      linear.activation,
                      linear.gated,
                      linear.multiplies_residual};
    };
    float* band_sums = scratch.sums.data<float>() + thread * band_floats;
    const int first_row = cut.tile_start(first_tile);
    int num_kept = 0;
    if (adapters) adapters->fetch(index);
    for (int i = first_tile; i < end_tile; ++i) {
      alignas(64) float own_sums[kMaxTileRows * kPanelColumns];
      float* sums = adapters ? band_sums + num_kept * kPanelColumns : own_sums;
      const Tile tile = cut.tile(input, prepared, i);
      const Epilogue epilogue = epilogue_of(i);
      fetch_outputs(epilogue, tile.num_rows);
      cut.product.multiply(tile, panel, sums);
      if (const float* scales = matrix.output_scales())
        scale_columns(sums, tile.num_rows, scales + index * kPanelColumns);
      if (!adapters) runtime.kernels.finish(sums, tile.num_rows, epilogue);
      num_kept += tile.num_rows;
      panel.ahead += cut.panel_bytes * panel.pace / 128;
    }
    if (!adapters) return;
    adapters->add_to(band_sums, index, first_row, first_row + num_kept);
    runtime.kernels.finish(band_sums, num_kept, epilogue_of(first_tile));
  });
}

}  // namespace lockstep
