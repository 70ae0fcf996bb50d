// From the sums of a product with packed weights to its output.
#pragma once

#include "backend/cuda/kernels.h"
#include "backend/cuda/primitives.cuh"

namespace lanner::cuda {

constexpr int kQuad = 4;
using Sums = Pack<float, kQuad>;

// Writes the same four outputs of any row.
template <typename Out>
class QuadWriter {
 public:
  using Quad = Pack<Out, kQuad>;

  __device__ QuadWriter(const Product& product, int output) : p_(product), output_(output) {
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      const int weight_row = (p_.gated() ? part * p_.outputs : 0) + output;
      scales_[part] =
          p_.packed.row_scales != nullptr ? Sums::load(p_.packed.row_scales, weight_row) : Sums{1, 1, 1, 1};
      biases_[part] = p_.bias != nullptr ? Quad::load(p_.bias, weight_row) : Quad{};
    }
  }

  __device__ Quad addend(int row) const {
    return p_.epilogue == op::Epilogue::kAdd ? Quad::load(p_.out, index(row)) : Quad{};
  }

  template <typename SumsOf>
  __device__ void write(int row, Quad addend, SumsOf sums_of) const {
    const auto scaled = [&](int part) {
      Sums sums = sums_of(part);
#pragma unroll
      for (int i = 0; i < kQuad; ++i) sums.set(i, fmaf(sums[i], scales_[part][i], biases_[part][i]));
      return sums;
    };
    const Sums first = scaled(0);
    const Sums second = p_.gated() ? scaled(1) : Sums{};
#pragma unroll
    for (int i = 0; i < kQuad; ++i)
      addend.set(i, p_.gated() ? silu_gate(first[i], second[i]) : first[i] + addend[i]);
    addend.store(p_.out, index(row));
  }

 private:
  __device__ int64_t index(int row) const { return int64_t{row} * p_.outputs + output_; }

  const Product& p_;
  int output_;
  Sums scales_[2];
  Quad biases_[2];
};

// Writes four outputs of a row. `sums_of(0)` gives their sums, or their gates' and `sums_of(1)` their
// values'.
template <typename T, typename SumsOf>
__device__ void write_quad(const Product& p, int row, int output, SumsOf sums_of) {
  const auto write = [&](const auto& writer) { writer.write(row, writer.addend(row), sums_of); };
  if (p.float32_out) {
    write(QuadWriter<float>(p, output));
  } else {
    write(QuadWriter<T>(p, output));
  }
}

}  // namespace lanner::cuda
