#include "backend/cuda/linear.h"

#include <algorithm>

#include "backend/cuda/product_call.h"

namespace lanner::cuda {

void Multiplier::prepare(const Product& product, int max_rows, std::byte* scratch) {
  for (int rows = 1; rows <= padded_rows(max_rows); rows = padded_rows(rows + 1)) {
    const Route route = route_of(product, rows, processor_);
    if (!uses_library(route)) continue;
    const LibraryCall call(product, rows, route);
    blas_.prepare(call.problem, call.operands(product, scratch));
  }
}

void Multiplier::run(const Queue& queue, const Product& product, int rows, std::byte* scratch) {
  const Route route = route_of(product, rows, processor_);
  if (uses_library(route)) {
    run_in_library(queue, product, rows, route, scratch);
  } else if (route == Route::kStreamed) {
    multiply_streamed(queue, rows, product, plan_streaming(product, rows, processor_),
                      reinterpret_cast<float*>(scratch));
  } else if (route == Route::kFewRows) {
    multiply_few_rows(queue, rows, product, plan_few_rows(product, rows, processor_).value());
  } else if (route == Route::kSingleRow) {
    multiply_single_row(queue, product, plan_single_row(product, processor_).value(), {});
  } else if (route == Route::kTiled) {
    run_tiled(queue, product, rows, scratch);
  } else if (is_packed(product)) {
    multiply_packed_thin(queue, rows, product, processor_.multiprocessors);
  } else {
    multiply_thin(queue, rows, product);
  }
}

bool Multiplier::run_with_norm(const Queue& queue, const NormArguments& norm, const Product& product,
                               int rows) const {
  if (route_of(product, rows, processor_) != Route::kSingleRow) return false;
  // Blocks read the norm's input, and some write its output, while others have finished.
  const auto bytes = [&](int width) { return int64_t{width} * kElementBytes; };
  const auto in = reinterpret_cast<intptr_t>(norm.in);
  const auto overwrites_input = [&](const void* out, int64_t size) {
    const auto start = reinterpret_cast<intptr_t>(out);
    return start < in + bytes(norm.width) && in < start + size;
  };
  if (overwrites_input(norm.out, bytes(norm.width)) ||
      overwrites_input(product.out, bytes(product.outputs) * (product.float32_out ? 2 : 1))) {
    return false;
  }
  multiply_single_row(queue, product, plan_single_row(product, processor_).value(), norm);
  return true;
}

bool Multiplier::run_sharing(const Queue& queue, const Product& product, int rows, std::byte* scratch) const {
  // Inputs that could have been rounded to 8 bits keep their 16.
  if (!processor_.streams || rows > kMostSharingRows) return false;
  multiply_streamed(queue, rows, product, plan_streaming(product, rows, processor_),
                    reinterpret_cast<float*>(scratch));
  return true;
}

void Multiplier::run_tiled(const Queue& queue, const Product& product, int rows, std::byte* scratch) const {
  const int64_t in_row_bytes = int64_t{kElementBytes} * product.inputs;
  const int64_t out_row_bytes =
      (product.float32_out ? int64_t{sizeof(float)} : kElementBytes) * product.outputs;
  for (int first = 0; first < rows; first += kMaxTiledRows) {
    const int count = std::min(rows - first, kMaxTiledRows);
    Product part = product;
    part.in = static_cast<const std::byte*>(product.in) + first * in_row_bytes;
    part.out = static_cast<std::byte*>(product.out) + first * out_row_bytes;
    multiply_packed_tiled(queue, count, part, tiling_of(product, count, processor_),
                          reinterpret_cast<float*>(scratch));
  }
}

void Multiplier::run_in_library(const Queue& queue, const Product& product, int rows, Route route,
                                std::byte* scratch) {
  const LibraryCall call(product, rows, route);
  const Blas::Problem& problem = call.problem;
  const Blas::Operands operands = call.operands(product, scratch);
  const bool integers = problem.coding == Coding::kInt8;
  if (call.weight != 0) unpack_weight(queue, product, scratch + call.weight);
  if (call.in != 0) {
    round_inputs(queue, rows,
                 {.in = product.in,
                  .width = product.inputs,
                  .integers = integers,
                  .block_stride = problem.bytes == ByteProduct::kBlockScaled ? problem.rows : 0,
                  .out = scratch + call.in,
                  .scales = reinterpret_cast<float*>(scratch + call.input_scales)});
  }
  blas_.multiply(queue.stream, problem, operands);
  if (problem.bytes == ByteProduct::kUnscaled) {
    finish_product(queue, {.product = product,
                           .rows = rows,
                           .sums = operands.out,
                           .integers = integers,
                           .input_scales = operands.input_scales});
  } else if (product.gated()) {
    apply_silu_gate(queue, rows, {.in = operands.out, .width = product.outputs, .out = product.out});
  }
}

}  // namespace lanner::cuda
