// Chooses how a product runs. Pure functions: no device is needed.
#pragma once

#include <cstdint>

#include "base/math.h"
#include "program/formats.h"

namespace lanner::cuda {

// What the choices depend on.
struct Processor {
  int multiprocessors = 0;
  int capability = 0;          // 90 for 9.0
  int cuda_version = 0;        // 12090 for 12.9
  bool deterministic = false;  // no sum's order may depend on the batch
  bool streams = false;        // the kernels that need sm_90a were built, and this GPU runs them
};

// How cuBLASLt multiplies a weight's own codes by inputs of 8 bits, if it does.
enum class ByteProduct : uint8_t {
  kNone,
  kUnscaled,     // it gives 32-bit sums, which a kernel of ours scales
  kRowScaled,    // it applies a scale for each row of either side
  kBlockScaled,  // or for each kScaledBlock columns of each row
};
constexpr int kScaledBlock = 128;

ByteProduct byte_product(const WeightFormat& format, int columns, const Processor& processor);

enum class Route : uint8_t {
  kThin,       // packed_thin.cu
  kTiled,      // packed_tiled.cu
  kSingleRow,  // single_row_product.cu
  kFewRows,    // few_rows_product.cu
  kStreamed,   // streamed_product.cu
  kUnpacked,   // the whole matrix to 16 bits, then cuBLASLt
  kBytes,      // the inputs to 8 bits, then cuBLASLt
};

Route route_packed(int rows, ByteProduct bytes);

// A block's share of a tiled product: `rows` of the input by kTileWeightRows, for one of `splits`
// ranges of columns.
struct Tiling {
  int rows = 0;
  int splits = 0;
};

// The bytes of each row of weights that a block takes at a time.
constexpr int kStageRowBytes = 64;
constexpr int kTileWeightRows = 128;

// The blocks that an H100's multiprocessor holds.
LANNER_HOST_DEVICE constexpr int resident_tiles(int rows) { return rows < 64 ? 4 : rows == 64 ? 3 : 2; }

// More rows go in several launches, which bounds the splits' partial sums and lets L2 hold the inputs.
constexpr int kMaxTiledRows = 1024;

Tiling plan_tiles(int rows, int weight_rows, int64_t row_bytes, const Processor& processor);
// Its splits, and so the order of each sum, are the same for any `rows`.
Tiling plan_deterministic_tiles(int rows, int weight_rows, int columns, Coding coding,
                                const Processor& processor);

}  // namespace lanner::cuda
