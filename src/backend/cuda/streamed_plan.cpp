#include "backend/cuda/streamed_plan.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "backend/cuda/page_layout.h"

namespace lanner::cuda {
namespace {

constexpr int kKiB = 1024;
constexpr int kFloatBytes = sizeof(float);
constexpr int kMostStages = 12;

int input_stage_bytes(Coding coding, int rows) {
  return input_stage_batches(coding, rows) * rows * kBatchColumns * kElementBytes;
}

// Roughly, on an H100. The constants are fitted to timings of the Llama-3.1-8B shape.
double estimate_microseconds(const Product& product, int rows, const Streaming& plan, int multiprocessors) {
  // Bytes in a microsecond.
  constexpr double kMemoryRate = 3e6;
  constexpr double kCacheRate = 5e6;
  constexpr double kMultiprocessorRate = 6e4;
  constexpr double kPartialRate = 2.5e6;
  const Coding coding = product.packed.coding;
  const int columns = streamed_stage_columns(coding);
  const int batches = ceil_div(ceil_div(product.inputs, columns), plan.splits) * columns / kBatchColumns;
  const int blocks =
      ceil_div(rows, plan.rows) * ceil_div(product.weight_rows(), plan.weight_rows) * plan.splits;
  const double waves = ceil_div(blocks, multiprocessors);
  const double row_bytes = kBatchColumns * 16.0 / chunk_columns(coding);  // of weights, in a batch
  const double batch_bytes =
      plan.weight_rows * row_bytes + std::min(rows, plan.rows) * kBatchColumns * kElementBytes;
  const double warpgroup = (coding == Coding::kFloat ? 0.02 : 0.055) + 0.0011 * plan.rows;
  // A warpgroup that is alone has nothing to hide its latency behind.
  const double batch = std::max(
      {warpgroup * plan.weight_rows / kWarpgroupRows, warpgroup + 0.07, batch_bytes / kMultiprocessorRate});
  const double computing = waves * batches * batch;
  const double reading =
      std::max(product.weight_rows() * row_bytes * product.inputs / kBatchColumns / kMemoryRate,
               batch_bytes * batches * blocks / kCacheRate);
  const double writing = waves * (2 + 1e-4 * plan.rows * plan.weight_rows);
  const double adding =
      plan.splits == 1 ? 0
                       : 1 + double{kFloatBytes} * plan.splits * rows * product.weight_rows() / kPartialRate;
  // The lesser of the first two is never quite hidden.
  return std::max(reading, computing) + 0.2 * std::min(reading, computing) + writing + adding;
}

// Deeper rings measured no faster.
Streaming with_stages(Coding coding, Streaming plan) {
  const auto stages = [](int kibibytes, int stage_bytes) {
    return std::min(kibibytes * kKiB / stage_bytes, kMostStages);
  };
  const bool largest = plan.rows == kMostStreamedRows;
  plan.depths.weight_stages = stages(largest || (coding != Coding::kFloat && plan.rows >= 64) ? 64 : 96,
                                     plan.weight_rows * kStreamedRowBytes);
  plan.depths.input_stages = stages(largest            ? 128
                                    : plan.rows >= 128 ? 96
                                                       : 64,
                                    input_stage_bytes(coding, plan.rows));
  const bool decoding_bounds_it = coding == Coding::kInt4 && plan.rows >= 64;
  plan.depths.flying_stages = stages(decoding_bounds_it ? 32 : 64, plan.weight_rows * kStreamedRowBytes);
  return plan;
}

}  // namespace

int streamed_block_rows(int rows) {
  return std::clamp(static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows))), kLeastStreamedRows,
                    kMostStreamedRows);
}

int stage_groups(const Product& product, int columns) {
  if (product.packed.coding == Coding::kFloat) return 0;
  return std::max(columns >> product.packed.group_shift, 1);
}

std::optional<SingleRowPlan> plan_single_row(const Product& product, const Processor& processor) {
  constexpr int kMostBlockTiles = 32;
  constexpr int kMostFlyingStages = 4;
  // Products that add take turns with the others, which are the longer ones. One of each fits a
  // multiprocessor, but no two of the others do, so their blocks spread evenly.
  const int room = (product.epilogue == op::Epilogue::kAdd ? 110 : 116) * kKiB;
  const int tiles = ceil_div(product.weight_rows(), kThinTileRows);
  SingleRowPlan plan{
      .blocks = std::min(tiles, round_up(ceil_div(tiles, kMostBlockTiles), processor.multiprocessors))};
  const int columns = single_row_stage_columns(product.packed.coding);
  plan.groups = stage_groups(product, columns);
  plan.stage_bytes = round_up(kThinTileRows * (kSingleRowBytes + plan.groups * int{sizeof(GroupTerms)}), 128);
  const int input_bytes = round_up(product.inputs, columns) * kElementBytes;
  const int sum_bytes = kSingleRowWarps * ceil_div(tiles, plan.blocks) * kThinTileRows * kFloatBytes;
  plan.stages = (room - input_bytes - sum_bytes) / (plan.stage_bytes + kStageBarrierBytes);
  if (plan.stages < 2) return std::nullopt;
  plan.flying_stages = std::min(plan.stages, kMostFlyingStages);
  plan.input_at = plan.stages * plan.stage_bytes;
  plan.sums_at = plan.input_at + input_bytes;
  plan.barriers_at = plan.sums_at + sum_bytes;
  plan.shared_bytes = room;
  return plan;
}

RingLayout::RingLayout(const Product& product, int weight_rows, const RingDepths& depths,
                       int input_stage_bytes)
    : groups(stage_groups(product, streamed_stage_columns(product.packed.coding))),
      code_bytes(weight_rows * kStreamedRowBytes),
      term_bytes(weight_rows * groups * int{sizeof(GroupTerms)}),
      inputs_at(depths.weight_stages * code_bytes),
      terms_at(inputs_at + depths.input_stages * input_stage_bytes),
      rings_end(terms_at + depths.weight_stages * term_bytes) {}

StreamedLayout::StreamedLayout(const Product& product, const Streaming& streaming)
    : RingLayout(product, streaming.weight_rows, streaming.depths,
                 input_stage_bytes(product.packed.coding, streaming.rows)),
      barriers_at(std::max(
          rings_end,
          streaming.rows * streamed_sum_stride(product.packed.coding, streaming.rows) * kFloatBytes)),
      shared_bytes(barriers_at +
                   (streaming.depths.weight_stages + streaming.depths.input_stages) * kStageBarrierBytes) {}

Streaming plan_streaming(const Product& product, int rows, const Processor& processor) {
  const Coding coding = product.packed.coding;
  const int most_splits =
      processor.deterministic
          ? 1
          : std::clamp(
                static_cast<int>(kMostPartialBytes / kFloatBytes / rows / product.weight_rows()), 1,
                std::min(kMostStreamedSplits, ceil_div(product.inputs, streamed_stage_columns(coding))));
  const int most_rows = streamed_block_rows(rows);
  Streaming best;
  double least = INFINITY;
  for (int block_rows = most_rows; block_rows >= std::max(most_rows / 4, kLeastStreamedRows);
       block_rows /= 2) {
    // The largest blocks trade registers, which takes all of their warpgroups.
    const int least_weight_rows = block_rows == kMostStreamedRows ? 2 * kWarpgroupRows : kWarpgroupRows;
    for (int weight_rows = most_streamed_weight_rows(coding, block_rows); weight_rows >= least_weight_rows;
         weight_rows -= kWarpgroupRows) {
      for (Streaming plan{block_rows, weight_rows, 1}; plan.splits <= most_splits; ++plan.splits) {
        const double estimate = estimate_microseconds(product, rows, plan, processor.multiprocessors);
        if (estimate >= least) continue;
        least = estimate;
        best = plan;
      }
    }
  }
  return with_stages(coding, best);
}

}  // namespace lanner::cuda
