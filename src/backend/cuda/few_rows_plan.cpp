#include "backend/cuda/few_rows_plan.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "backend/cuda/generation.h"
#include "backend/cuda/page_layout.h"

namespace lanner::cuda {
namespace {

constexpr int kFloatBytes = sizeof(float);

int block_stages(const Product& product, const FewRowsPlan& plan) {
  return ceil_div(ceil_div(product.inputs, kFewRowsStageColumns), plan.splits);
}

// The constants are fitted to an H200's timings of 26 matrices, from models of 0.5B to 70B.
double estimate_microseconds(const Product& product, const FewRowsPlan& plan, int multiprocessors) {
  const int stages = block_stages(product, plan);
  const bool all_warpgroups = plan.slices() * plan.weight_rows == kFewRowsWarpgroups * kWarpgroupRows;
  const double computing =
      ceil_div(stages, plan.slices()) * ((all_warpgroups ? 0.85 : 0.67) + 0.0039 * plan.rows);
  const double reading_inputs = stages * 0.0033 * plan.rows;
  const double starting_and_ending = 1.6 + 0.034 * plan.rows + 0.44 * (plan.splits - 1);
  return ceil_div(plan.blocks(product), multiprocessors) * (computing + reading_inputs + starting_and_ending);
}

// Each slice needs two stages of its own to keep busy. Deeper rings of weights measured slower, since the
// first inputs then queue behind them.
FewRowsPlan with_stages(const Product& product, FewRowsPlan plan) {
  plan.weight_stages =
      plan.slices() == 1 ? 3 * kFewRowsWarpgroups * kWarpgroupRows / plan.weight_rows : 3 * plan.slices();
  plan.input_stages = 3 * plan.slices();
  for (int* stages : {&plan.input_stages, &plan.weight_stages}) {
    if (FewRowsLayout(product, plan).shared_bytes > kHopperSharedBytes) *stages -= plan.slices();
  }
  return plan;
}

}  // namespace

FewRowsLayout::FewRowsLayout(const Product& product, const FewRowsPlan& plan)
    : groups(stage_groups(product, kFewRowsStageColumns)),
      code_bytes(plan.weight_rows * kStreamedRowBytes),
      term_bytes(plan.weight_rows * groups * int{sizeof(GroupTerms)}),
      inputs_at(plan.weight_stages * code_bytes),
      terms_at(inputs_at + plan.input_stages * plan.rows * kFewRowsStageColumns * kElementBytes),
      mail_at(terms_at + plan.weight_stages * term_bytes),
      barriers_at(mail_at + (plan.splits - 1) * plan.weight_rows / 2 * plan.rows * kFloatBytes),
      // Two blocks never share a multiprocessor, which could leave another idle.
      shared_bytes(
          std::max(kHopperSharedBytes / 2 + 1,
                   barriers_at + (1 + plan.weight_stages + plan.input_stages) * kStageBarrierBytes)) {}

std::optional<FewRowsPlan> plan_few_rows(const Product& product, int rows, const Processor& processor) {
  if (product.packed.coding != Coding::kInt4 || rows > kMostFewRows) return std::nullopt;
  const int most_splits = product.inputs > kFewRowsStageColumns ? 2 : 1;
  FewRowsPlan best;
  double least = INFINITY;
  FewRowsPlan plan{
      .rows = std::max(static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows))), kLeastStreamedRows)};
  for (int warpgroups = 1; warpgroups <= kFewRowsWarpgroups; ++warpgroups) {
    plan.weight_rows = warpgroups * kWarpgroupRows;
    for (plan.splits = 1; plan.splits <= most_splits; ++plan.splits) {
      const double estimate = estimate_microseconds(product, plan, processor.multiprocessors);
      if (estimate >= least) continue;
      least = estimate;
      best = plan;
    }
  }
  // A few long rows of weights need more splits than two.
  if (4 * best.blocks(product) < processor.multiprocessors && block_stages(product, best) > 16)
    return std::nullopt;
  return with_stages(product, best);
}

}  // namespace lanner::cuda
