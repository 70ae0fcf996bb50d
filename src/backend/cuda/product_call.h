// A product's route, and the scratch memory that it takes there. Pure functions: no device is needed.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/cuda/blas.h"
#include "backend/cuda/product.h"

namespace lanner::cuda {

inline bool is_packed(const Product& product) { return product.packed.coding != Coding::kFloat; }
inline bool uses_library(Route route) { return route == Route::kUnpacked || route == Route::kBytes; }

Route route_of(const Product& product, int rows, const Processor& processor);
Tiling tiling_of(const Product& product, int rows, const Processor& processor);

// A product as cuBLASLt is given it. What lies in scratch memory has an offset, after cuBLASLt's own share;
// the others are 0.
struct LibraryCall {
  Blas::Problem problem;
  int64_t weight = 0;
  int64_t in = 0;
  int64_t input_scales = 0;
  int64_t out = 0;
  int64_t scratch_bytes = 0;

  LibraryCall(const Product& product, int rows, Route route);
  Blas::Operands operands(const Product& product, std::byte* scratch) const;
};

// Up to here, a product with adapters is streamed, so that they can start beside it.
constexpr int kMostSharingRows = 64;
int64_t streamed_scratch_bytes(const Product& product, int max_rows, const Processor& processor);

// For any count of rows up to `max_rows`. Reads no address in the product.
int64_t product_scratch_bytes(const Product& product, int max_rows, const Processor& processor);

}  // namespace lanner::cuda
