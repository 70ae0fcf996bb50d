#include "backend/cpu/linear.h"

#include <algorithm>

namespace lanner::cpu {
namespace {

// A task's sums and a stretch of its inputs fit in a second-level cache of 512 KiB.
constexpr int kTaskRows = 96;
constexpr int kTaskColumns = 256;
// Enough that the wait for the last one is short, even when a thread runs slowly.
constexpr int kTasksPerThread = 8;
// The kernels stream up to this many panels at once.
constexpr int kStreams = 4;

int tile_count(const Product& product) { return ceil_div(product.rows, product.tile_rows); }

int rows_per_task(const Product& product) {
  return even_part(tile_count(product), kTaskRows / product.tile_rows) * product.tile_rows;
}

}  // namespace

LinearRunner::LinearRunner(const Kernels& kernels, ThreadPool& pool, int64_t input_bytes,
                           std::atomic<uint64_t>* progress)
    : kernels_(kernels),
      pool_(pool),
      progress_(progress),
      packed_inputs_(input_bytes + kInputOverreadBytes, Reservation::Pages::kHuge),
      sums_(pool.size(), scratch_bytes_per_thread()) {}

int64_t LinearRunner::scratch_bytes_per_thread() { return kFloatBytes * kTaskRows * kTaskColumns; }

int LinearRunner::panels_per_task(const Product& product, int row_blocks) const {
  const int panels = product.matrix->panels();
  const int most = kTaskColumns / product.matrix->panel_width();
  const int share = std::clamp(panels * row_blocks / (kTasksPerThread * pool_.size()), 1, most);
  if (share >= kStreams) return share / kStreams * kStreams;
  // A lone panel reuses no inputs and keeps few loads in flight, so it is only for feeding idle threads.
  for (int group = kStreams; group > 1; group /= 2) {
    if (panels * row_blocks >= 3 * group * pool_.size()) return group;
  }
  return 1;
}

void LinearRunner::choose_tiles(Product& product) const {
  product.tile_rows = even_part(product.rows, kernels_.max_tile_rows(*product.matrix));
}

void LinearRunner::run(Product product) {
  if (product.rows == 0) return;
  choose_tiles(product);
  product.packed_in = packed_inputs_.at<float>();
  pool_.run(tile_count(product), [&](int tile, int) { kernels_.pack_inputs(product, tile); });

  const Range rows{0, product.rows};
  const Range panels{0, product.matrix->panels()};
  const int block_rows = rows_per_task(product);
  const int row_blocks = ceil_div(product.rows, block_rows);
  const int block_panels = panels_per_task(product, row_blocks);
  // Neighbouring tasks share their weights, which then come from memory once.
  pool_.run(row_blocks * ceil_div(panels.size(), block_panels), [&](int task, int thread) {
    kernels_.multiply(product, rows.part(task % row_blocks, block_rows),
                      panels.part(task / row_blocks, block_panels), sums_.of(thread));
    if (progress_ != nullptr) ++*progress_;
  });
}

void LinearRunner::run_group(std::span<Product> products) {
  tiles_.clear();
  int64_t packed_bytes = 0;
  int row_blocks = 0;
  for (Product& product : products) {
    choose_tiles(product);
    product.packed_in = packed_inputs_.at<float>(packed_bytes);
    packed_bytes += packed_input_bytes(*product.matrix, product.rows);
    row_blocks += ceil_div(product.rows, rows_per_task(product));
    for (int tile = 0; tile < tile_count(product); ++tile) tiles_.push_back({&product, tile});
  }
  pool_.run(static_cast<int>(tiles_.size()),
            [&](int tile, int) { kernels_.pack_inputs(*tiles_[tile].product, tiles_[tile].index); });

  tasks_.clear();
  for (const Product& product : products) {
    const Range panels{0, product.matrix->panels()};
    const int block_rows = rows_per_task(product);
    const int block_panels = panels_per_task(product, row_blocks);
    for (int column = 0; column < ceil_div(panels.size(), block_panels); ++column) {
      for (int row = 0; row < ceil_div(product.rows, block_rows); ++row) {
        tasks_.push_back(
            {&product, Range{0, product.rows}.part(row, block_rows), panels.part(column, block_panels)});
      }
    }
  }
  pool_.run(static_cast<int>(tasks_.size()), [&](int index, int thread) {
    const Task& task = tasks_[index];
    kernels_.multiply(*task.product, task.rows, task.panels, sums_.of(thread));
  });
}

}  // namespace lanner::cpu
