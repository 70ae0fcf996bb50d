#include "backend/cuda/few_rows_plan.h"

#include <algorithm>
#include <cmath>

#include "backend/cuda/generation.h"
#include "backend/cuda/page_layout.h"

namespace lanner::cuda {
namespace {

constexpr int kFloatBytes = sizeof(float);

int block_stages(const Product& product, const FewRowsPlan& plan) {
  return ceil_div(ceil_div(product.inputs, kFewRowsStageColumns), plan.splits);
}

// The constants are fitted to timings of 24 matrices, from models of 0.6B to 70B.
double estimate_microseconds(const Product& product, const FewRowsPlan& plan, int multiprocessors) {
  const int stages = block_stages(product, plan);
  const auto wave = [&](int weight_rows) {
    const int warpgroups = plan.slices() * weight_rows / kWarpgroupRows;
    const double computing =
        ceil_div(stages, plan.slices()) * (0.18 + warpgroups * (0.17 + 0.00062 * plan.rows));
    const double reading_inputs = stages * 0.0047 * plan.rows;
    const double starting_and_ending = 0.46 + 0.03 * plan.rows + 0.53 * plan.splits + 0.11 * plan.slices();
    return computing + reading_inputs + starting_and_ending;
  };
  const int earlier_waves = (plan.blocks(product) - 1) / multiprocessors;
  return earlier_waves * wave(plan.weight_rows) + wave(plan.short_weight_rows);
}

// Each slice needs two stages of its own to keep busy. Weights get the rest, up to a limit.
FewRowsPlan with_stages(const Product& product, FewRowsPlan plan) {
  constexpr int kFlyingBytes = 48 * 1024;
  constexpr int kMostRingBytes = 192 * 1024;
  const int stage_bytes = plan.weight_rows * kStreamedRowBytes;
  const int least_stages = std::max(2 * plan.slices(), 3);
  RingDepths& depths = plan.depths;
  depths = {.weight_stages = kMostRingBytes / stage_bytes, .input_stages = 3 * plan.slices()};
  while (FewRowsLayout(product, plan).shared_bytes > kHopperSharedBytes)
    (depths.input_stages > least_stages ? depths.input_stages : depths.weight_stages) -= plan.slices();
  depths.flying_stages = ceil_div(kFlyingBytes, stage_bytes);
  return plan;
}

// A short block's spare warps exit, so it must have no parts of sums to add at a barrier.
FewRowsPlan with_short_blocks(const Product& product, FewRowsPlan plan, int multiprocessors) {
  const int earlier_blocks = (plan.blocks(product) - 1) / multiprocessors * multiprocessors;
  if (earlier_blocks == 0 || plan.slices() * plan.splits > 1) return plan;
  plan.tall_blocks = earlier_blocks;
  plan.short_weight_rows = round_up(
      ceil_div(product.weight_rows() - earlier_blocks * plan.weight_rows, multiprocessors), kWarpgroupRows);
  return plan;
}

}  // namespace

FewRowsLayout::FewRowsLayout(const Product& product, const FewRowsPlan& plan)
    : RingLayout(product, plan.weight_rows, plan.depths, plan.rows * kFewRowsStageColumns * kElementBytes),
      mail_at(rings_end),
      barriers_at(mail_at +
                  (plan.splits - 1) * plan.slices() * plan.weight_rows / 2 * plan.rows * kFloatBytes),
      // Two blocks never share a multiprocessor, which could leave another idle.
      shared_bytes(std::max(
          kHopperSharedBytes / 2 + 1,
          barriers_at + (1 + plan.depths.weight_stages + plan.depths.input_stages) * kStageBarrierBytes)) {}

std::optional<FewRowsPlan> plan_few_rows(const Product& product, int rows, const Processor& processor) {
  if (product.packed.coding != Coding::kInt4 || rows > kMostFewRows) return std::nullopt;
  const int most_splits = product.inputs > kFewRowsStageColumns ? 2 : 1;
  FewRowsPlan best;
  double least = INFINITY;
  FewRowsPlan plan{.rows = streamed_block_rows(rows)};
  for (int warpgroups = 1; warpgroups <= kFewRowsWarpgroups; ++warpgroups) {
    plan.weight_rows = plan.short_weight_rows = warpgroups * kWarpgroupRows;
    for (plan.splits = 1; plan.splits <= most_splits; ++plan.splits) {
      const FewRowsPlan candidate = with_short_blocks(product, plan, processor.multiprocessors);
      const double estimate = estimate_microseconds(product, candidate, processor.multiprocessors);
      if (estimate >= least) continue;
      least = estimate;
      best = candidate;
    }
  }
  // A few long rows of weights need more splits than two.
  if (4 * best.blocks(product) < processor.multiprocessors && block_stages(product, best) > 16)
    return std::nullopt;
  return with_stages(product, best);
}

}  // namespace lanner::cuda
