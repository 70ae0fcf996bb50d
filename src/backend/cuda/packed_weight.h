// A quantized matrix in device memory. Its codes stay row-major, which our kernels and cuBLASLt both read.
//
// weight = (code - zero) * group scale * row scale. The group's scale has 16 bits, so that two weights are
// scaled at once, and is at most 1 whatever the checkpoint's range. The row's is float32 and scales the sum.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/dtype.h"
#include "base/math.h"
#include "program/formats.h"

namespace lanner::cuda {

// Rows of weights that a tensor core's lanes take together.
constexpr int kSetRows = 8;

// The columns in the 16 bytes of a row that a lane loads. They never cross a group.
LANNER_HOST_DEVICE constexpr int chunk_columns(Coding coding) {
  return coding == Coding::kFloat ? 8 : coding == Coding::kInt4 || coding == Coding::kFp4 ? 32 : 16;
}

// In the back end's type, and adjusted to undo what decoding does to the codes. See codes.cuh.
struct GroupTerms {
  uint16_t scale;
  uint16_t zero;
};

LANNER_HOST_DEVICE constexpr int64_t group_terms_index(int row, int group, int groups) {
  return (int64_t{row / kSetRows} * groups + group) * kSetRows + row % kSetRows;
}

// What goes with the codes of a product's weight.
struct PackedWeight {
  Coding coding = Coding::kFloat;
  int groups = 0;       // in a row
  int group_shift = 0;  // from a column to its group
  const GroupTerms* terms = nullptr;
  const float* row_scales = nullptr;
  const float* block_scales = nullptr;  // [group][row], only for cuBLASLt's block scaling
};

// Offsets in bytes from the codes, for a whole matrix or for some of its rows.
struct PackedLayout {
  int rows = 0;
  int groups = 0;
  int64_t row_bytes = 0;
  int64_t terms = 0;
  int64_t row_scales = 0;
  int64_t block_scales = 0;  // 0 without them
  int64_t bytes = 0;
};

// Rounds `rows` up to whole sets.
PackedLayout lay_out_packed(const WeightFormat& format, int rows, int columns, bool block_scales);
PackedWeight packed_weight_at(const std::byte* codes, const WeightFormat& format, const PackedLayout& layout);

// Fills all that `layout` places after `out`. A row that holds a code for NaN or infinity gets NaN as its
// scale.
void pack_rows(const QuantizedRows& rows, const WeightFormat& format, DType dtype, const PackedLayout& layout,
               std::byte* out);

}  // namespace lanner::cuda
