#pragma once

#include <cstdint>

#include "backend/cuda/blas.h"
#include "backend/cuda/kernels.h"

namespace lanner::cuda {

// Runs each product by the route that suits its weights and rows. Rows are rounded up by padded_rows(), so
// buffers need room for that. What the extra rows hold reaches no other row.
class Multiplier {
 public:
  Multiplier(DType dtype, const Processor& processor) : blas_(dtype), processor_(processor) {}

  // Chooses algorithms for all row counts, so that no step has to. Products of one shape share them.
  void prepare(const Product& product, int max_rows, std::byte* scratch);
  void run(const Queue& queue, const Product& product, int rows, std::byte* scratch);
  // Runs the norm that makes the product's input too, in one kernel, or does nothing and returns false.
  bool run_with_norm(const Queue& queue, const NormArguments& norm, const Product& product, int rows) const;
  // Runs the product so that the next kernel can work on the same input beside it. Or it
  // does nothing, and returns false.
  bool run_sharing(const Queue& queue, const Product& product, int rows, std::byte* scratch) const;

 private:
  void run_in_library(const Queue& queue, const Product& product, int rows, Route route, std::byte* scratch);
  void run_tiled(const Queue& queue, const Product& product, int rows, std::byte* scratch) const;

  Blas blas_;
  Processor processor_;
};

}  // namespace lanner::cuda
