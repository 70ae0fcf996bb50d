// How few_rows_product.cu shares out its work and its shared memory. Pure functions: no device is needed.
#pragma once

#include <optional>

#include "backend/cuda/streamed_plan.h"

namespace lanner::cuda {

constexpr int kMostFewRows = 32;
constexpr int kFewRowsWarpgroups = 4;
constexpr int kFewRowsStageColumns = streamed_stage_columns(Coding::kInt4);

// A block takes all rows of the input by `weight_rows`, for one of `splits` ranges of columns. Its warpgroups
// form `slices` teams, which take stages in turn.
struct FewRowsPlan {
  int rows = 0;  // a power of two
  int weight_rows = 0;
  int splits = 0;       // 1 or 2
  RingDepths depths{};  // each ring has a multiple of slices() stages
  // Blocks beyond these take fewer rows of weights, so that the last wave spreads over more multiprocessors.
  // If all blocks are alike, none counts as tall.
  int tall_blocks = 0;
  int short_weight_rows = 0;

  int slices() const { return kFewRowsWarpgroups * kWarpgroupRows / weight_rows; }
  int blocks(const Product& product) const {
    return tall_blocks +
           ceil_div(product.weight_rows() - tall_blocks * weight_rows, short_weight_rows) * splits;
  }
};

struct FewRowsLayout : RingLayout {
  int mail_at;  // for the other split's sums
  int barriers_at;
  int shared_bytes;

  FewRowsLayout(const Product& product, const FewRowsPlan& plan);
};

// Nothing unless the codes are int4, and the kernel suits the product better than streamed_product.cu.
std::optional<FewRowsPlan> plan_few_rows(const Product& product, int rows, const Processor& processor);

}  // namespace lanner::cuda
