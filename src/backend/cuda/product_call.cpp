#include "backend/cuda/product_call.h"

#include <algorithm>

#include "backend/cuda/few_rows_plan.h"
#include "backend/cuda/regions.h"
#include "backend/cuda/step_input.h"
#include "backend/cuda/streamed_plan.h"

namespace lanner::cuda {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);
// From here on, the kernel for few rows measured faster for one too, although it leaves the norm to another.
constexpr int kLargeMatrixSide = 2048;

}  // namespace

Route route_of(const Product& product, int rows, const Processor& processor) {
  if (processor.streams) {
    if (processor.deterministic) return Route::kStreamed;
    const bool few_rows = plan_few_rows(product, rows, processor).has_value();
    const bool large = std::min(product.inputs, product.weight_rows()) >= kLargeMatrixSide;
    if (rows == 1 && !(few_rows && large) && plan_single_row(product, processor)) return Route::kSingleRow;
    if (few_rows) return Route::kFewRows;
    if (is_packed(product) && route_packed(rows, product.bytes) != Route::kBytes) return Route::kStreamed;
  }
  if (processor.deterministic) return Route::kTiled;
  if (is_packed(product)) return route_packed(rows, product.bytes);
  return rows <= kMaxThinRows ? Route::kThin : Route::kUnpacked;
}

Tiling tiling_of(const Product& product, int rows, const Processor& processor) {
  if (processor.deterministic) {
    return plan_deterministic_tiles(rows, product.weight_rows(), product.inputs, product.packed.coding,
                                    processor);
  }
  const auto row_bytes = static_cast<int64_t>(WeightFormat{product.packed.coding}.row_bytes(product.inputs));
  return plan_tiles(padded_rows(rows), product.weight_rows(), row_bytes, processor);
}

LibraryCall::LibraryCall(const Product& product, int rows, Route route) {
  const bool in_bytes = route == Route::kBytes;
  const bool unscaled = in_bytes && product.bytes == ByteProduct::kUnscaled;
  problem = {.rows = padded_rows(rows),
             .inputs = product.inputs,
             .outputs = product.weight_rows(),
             .bias = product.bias != nullptr && !unscaled,
             .wide_out = product.float32_out || unscaled,
             .coding = in_bytes ? product.packed.coding : Coding::kFloat,
             .bytes = in_bytes ? product.bytes : ByteProduct::kNone};
  RegionCounter regions;
  regions.add(Blas::kWorkspaceBytes);
  if (in_bytes) {
    in = regions.add(int64_t{problem.rows} * problem.inputs);
    input_scales = regions.add(kFloatBytes * problem.rows * product.packed.groups);
  } else if (is_packed(product)) {
    weight = regions.add(int64_t{kElementBytes} * problem.outputs * problem.inputs);
  }
  if (unscaled || product.gated()) {
    out = regions.add((unscaled ? kFloatBytes : kElementBytes) * problem.rows * problem.outputs);
  }
  scratch_bytes = regions.bytes();
}

Blas::Operands LibraryCall::operands(const Product& product, std::byte* scratch) const {
  return {.weight = weight != 0 ? scratch + weight : product.weight,
          .in = in != 0 ? scratch + in : product.in,
          .bias = product.bias,
          .weight_scales = product.bytes == ByteProduct::kBlockScaled ? product.packed.block_scales
                                                                      : product.packed.row_scales,
          .input_scales = reinterpret_cast<const float*>(scratch + input_scales),
          .out = out != 0 ? scratch + out : product.out,
          .add = out == 0 && product.epilogue == op::Epilogue::kAdd,
          .workspace = scratch};
}

int64_t streamed_scratch_bytes(const Product& product, int max_rows, const Processor& processor) {
  return processor.streams && !processor.deterministic
             ? std::min(kMostPartialBytes,
                        kFloatBytes * kMostStreamedSplits * padded_rows(max_rows) * product.weight_rows())
             : 0;
}

int64_t product_scratch_bytes(const Product& product, int max_rows, const Processor& processor) {
  int64_t bytes = streamed_scratch_bytes(product, max_rows, processor);
  for (int rows = 1; rows <= padded_rows(max_rows); rows = padded_rows(rows + 1)) {
    const Route route = route_of(product, rows, processor);
    if (uses_library(route)) bytes = std::max(bytes, LibraryCall(product, rows, route).scratch_bytes);
    if (route != Route::kTiled) continue;
    const int splits = tiling_of(product, rows, processor).splits;
    if (splits > 1)
      bytes = std::max(bytes, kFloatBytes * splits * std::min(rows, kMaxTiledRows) * product.weight_rows());
  }
  return bytes;
}

}  // namespace lanner::cuda
