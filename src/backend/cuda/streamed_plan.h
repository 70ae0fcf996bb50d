// How Hopper's product kernels share out their work and their shared memory. Pure functions: no device is
// needed.
#pragma once

#include <optional>

#include "backend/cuda/product.h"

namespace lanner::cuda {

// A BoxRing's, for each stage.
constexpr int kStageBarrierBytes = 16;

// The groups that a stage's columns touch.
int stage_groups(const Product& product, int columns);

// single_row_product.cu. A stage has 16 rows of codes, then their terms.
constexpr int kThinTileRows = 2 * kSetRows;
constexpr int kSingleRowWarps = 16;
constexpr int kSingleRowBytes = kSingleRowWarps * 64;

LANNER_HOST_DEVICE constexpr int single_row_stage_columns(Coding coding) {
  return kSingleRowBytes / 16 * chunk_columns(coding);
}

// The stages come first in shared memory.
struct SingleRowPlan {
  int blocks = 0;
  int groups = 0;  // in a stage
  int stage_bytes = 0;
  int stages = 0;
  int flying_stages = 0;
  int input_at = 0;
  int sums_at = 0;
  int barriers_at = 0;
  int shared_bytes = 0;
};

// Nothing if the input leaves no room for a ring.
std::optional<SingleRowPlan> plan_single_row(const Product& product, const Processor& processor);

// streamed_product.cu. A stage of weights has this much of each of a block's rows.
constexpr int kStreamedRowBytes = 128;
// The columns that are decoded and multiplied at a time.
constexpr int kBatchColumns = 64;
constexpr int kWarpgroupRows = 64;  // of weights
constexpr int kLeastStreamedRows = 8;
constexpr int kMostStreamedRows = 256;
constexpr int kMostStreamedSplits = 8;
// Of the splits' sums, which are worth making only while L2 holds them.
constexpr int64_t kMostPartialBytes = int64_t{32} << 20;

LANNER_HOST_DEVICE constexpr int streamed_stage_columns(Coding coding) {
  return kStreamedRowBytes / 16 * chunk_columns(coding);
}

// The fewest rows of a block that hold these, or else the most.
int streamed_block_rows(int rows);

// Decoding takes four warpgroups to hide its latency, but only two have registers for the sums of many rows.
LANNER_HOST_DEVICE constexpr int most_streamed_weight_rows(Coding coding, int rows) {
  return (coding != Coding::kFloat && rows <= 64 ? 4 : 2) * kWarpgroupRows;
}
// Spreads a warp's sums over the banks.
LANNER_HOST_DEVICE constexpr int streamed_sum_stride(Coding coding, int rows) {
  return most_streamed_weight_rows(coding, rows) + 4;
}

// A stage of inputs has 16 KB where it can, and never outlasts a stage of weights.
LANNER_HOST_DEVICE constexpr int input_stage_batches(Coding coding, int rows) {
  const int most = streamed_stage_columns(coding) / kBatchColumns;
  return rows >= 128 ? 1 : 128 / rows < most ? 128 / rows : most;
}

// A block's two rings.
struct RingDepths {
  int weight_stages = 0;
  int input_stages = 0;
  // Of weights, asked for and not yet there. Whatever else is read waits behind them.
  int flying_stages = 0;
};

// They start its shared memory: codes, inputs, then terms.
struct RingLayout {
  // Of a stage of weights.
  int groups;
  int code_bytes;
  int term_bytes;

  int inputs_at;
  int terms_at;
  int rings_end;

  RingLayout(const Product& product, int weight_rows, const RingDepths& depths, int input_stage_bytes);
};

// A block takes `rows` of the input by `weight_rows`, for one of `splits` ranges of columns.
struct Streaming {
  int rows = 0;  // a power of two
  int weight_rows = 0;
  int splits = 0;
  RingDepths depths{};
};

// A block's sums take the place of its rings in the end.
struct StreamedLayout : RingLayout {
  int barriers_at;
  int shared_bytes;

  StreamedLayout(const Product& product, const Streaming& streaming);
};

// A deterministic processor gets no splits.
Streaming plan_streaming(const Product& product, int rows, const Processor& processor);

}  // namespace lanner::cuda
