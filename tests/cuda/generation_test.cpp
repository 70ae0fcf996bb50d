// What each generation of kernels asks of its GPUs. None of this needs one.
#include "backend/cuda/generation.h"

#include <gmock/gmock.h>

#include <random>
#include <set>

#include "backend/cuda/few_rows_plan.h"
#include "backend/cuda/product_call.h"
#include "backend/cuda/streamed_plan.h"
#include "backend/cuda/tile_plan.h"
#include "cuda/product_shapes.h"

namespace lanner::cuda {
namespace {

using enum CacheFormat;

class Generation : public testing::TestWithParam<int> {
 protected:
  const int generation_ = GetParam();
  const int limit_ = max_shared_bytes(generation_);
};

INSTANTIATE_TEST_SUITE_P(Cuda, Generation, testing::Values(70, 75, 80, 86, 89, 90),
                         testing::PrintToStringParamName());

TEST_P(Generation, AttentionFitsItsSharedMemory) {
  for (const int width : {64, 128, kMaxHeadSize}) {
    for (const CacheFormat format : {kFloat, kInt8, kInt4, kFp8}) {
      SCOPED_TRACE(testing::Message() << "width " << width << ", format " << static_cast<int>(format));
      EXPECT_LE(prefill_shared_bytes(generation_, width, format), limit_);
      EXPECT_LE(decode_layout(generation_, width, format).shared_bytes, limit_);
    }
  }
  EXPECT_LE(patch_shared_bytes(generation_, kMaxPatchHeadSize), limit_);
  EXPECT_LE(kMaxWideWarps * kWideWarpBytes, limit_);
}

TEST_P(Generation, PackedProductsFitItsSharedMemory) {
  for (const Coding coding : {Coding::kInt4, Coding::kInt8, Coding::kFp8}) {
    for (const int rows : {16, 32, 64}) {
      EXPECT_LE(tiled_layout(generation_, coding, rows).shared_bytes, limit_) << rows << " rows";
    }
  }
  EXPECT_LE(kMaxThinWarps * thin_warp_bytes(generation_), limit_);
}

TEST_P(Generation, DeterministicProductsFitItsSharedMemory) {
  for (const Coding coding : {Coding::kFloat, Coding::kInt4, Coding::kInt8, Coding::kFp8}) {
    const Tiling largest = plan_deterministic_tiles(kMaxTiledRows, 4096, 4096, coding, {80, generation_});
    EXPECT_LE(tiled_layout(generation_, coding, largest.rows).shared_bytes, limit_);
  }
}

TEST_P(Generation, StackProductsFitItsSharedMemory) {
  for (const Coding coding : {Coding::kFloat, Coding::kInt4, Coding::kInt8, Coding::kFp8, Coding::kFp4}) {
    EXPECT_LE(stack_shared_bytes(generation_, coding), limit_);
  }
}

TEST_P(Generation, MultipliesBytesOnlyFromAmpere) {
  const Processor processor{80, generation_, 12090};
  const auto has_bytes = [&](Coding coding) {
    return byte_product({coding, 4096, false, true}, 4096, processor) != ByteProduct::kNone;
  };
  EXPECT_EQ(has_bytes(Coding::kInt8), generation_ >= 80);
  EXPECT_EQ(has_bytes(Coding::kFp8), generation_ >= 89);
}

constexpr Processor kHopper{.multiprocessors = 132, .capability = 90, .cuda_version = 13000, .streams = true};

// Seeded products of every coding and size of group, from tiny to wider than any model's.
std::vector<Product> varied_products() {
  std::mt19937 random(1);
  const auto size = [&](int multiple) {
    return multiple * static_cast<int>(1 + random() % (1U << random() % 12));
  };
  std::vector<Product> products;
  for (int i = 0; i < 600; ++i) {
    const Coding coding = std::array{Coding::kFloat, Coding::kInt4, Coding::kInt8, Coding::kFp8}[i % 4];
    const int shift = std::array{5, 6, 7, 31}[i / 4 % 4];
    const int inputs = size(shift == 31 ? 32 : 1 << shift);
    products.push_back(
        {.inputs = inputs,
         .outputs = size(8 << random() % 4),
         .epilogue = std::array{op::Epilogue::kStore, op::Epilogue::kAdd, op::Epilogue::kSiluGate}[i % 3],
         .packed = {.coding = coding, .groups = std::max(inputs >> shift, 1), .group_shift = shift}});
  }
  return products;
}

TEST(Hopper, StreamedProductsFitTheirSharedMemoryAndScratch) {
  Processor deterministic = kHopper;
  deterministic.deterministic = true;
  for (const Product& product : varied_products()) {
    for (const int rows : {1, 7, 16, 33, 64, 100, 256, 300, 5000}) {
      SCOPED_TRACE(testing::Message() << rows << " x " << product.inputs << " to " << product.weight_rows());
      const Streaming plan = plan_streaming(product, rows, kHopper);
      ASSERT_LE(StreamedLayout(product, plan).shared_bytes, kHopperSharedBytes);
      ASSERT_GE(std::min(plan.depths.weight_stages, plan.depths.input_stages), 2);
      ASSERT_TRUE(plan.depths.flying_stages >= 1 && plan.depths.flying_stages <= plan.depths.weight_stages);
      ASSERT_LE(plan.splits, ceil_div(product.inputs, streamed_stage_columns(product.packed.coding)));
      const int64_t partial_bytes = int64_t{sizeof(float)} * plan.splits * rows * product.weight_rows();
      ASSERT_TRUE(plan.splits == 1 || partial_bytes <= product_scratch_bytes(product, rows, kHopper));
      ASSERT_EQ(plan_streaming(product, rows, deterministic).splits, 1);
    }
  }
}

TEST(Hopper, ASingleRowFitsItsSharedMemoryOrTakesAnotherRoute) {
  int planned = 0;
  for (const Product& product : varied_products()) {
    const std::optional<SingleRowPlan> plan = plan_single_row(product, kHopper);
    const bool takes_few_rows =
        std::min(product.inputs, product.weight_rows()) >= 2048 && plan_few_rows(product, 1, kHopper);
    ASSERT_EQ(route_of(product, 1, kHopper) == Route::kSingleRow, plan.has_value() && !takes_few_rows);
    if (!plan) {
      ASSERT_GT(product.inputs, 16384);
      continue;
    }
    ++planned;
    ASSERT_GE(plan->stages, 2);
    ASSERT_LE(plan->barriers_at + plan->stages * kStageBarrierBytes, plan->shared_bytes);
    ASSERT_LE(plan->blocks, ceil_div(product.weight_rows(), 2 * kSetRows));
  }
  EXPECT_GT(planned, 500);
}

TEST(Hopper, OneRowOfFourBitsTakesTheKernelForFewUnlessTheMatrixIsSmall) {
  const auto route = [](int inputs, int outputs, Coding coding) {
    return route_of({.inputs = inputs,
                     .outputs = outputs,
                     .packed = {.coding = coding, .groups = inputs / 128, .group_shift = 7}},
                    1, kHopper);
  };
  EXPECT_EQ(route(2048, 2048, Coding::kInt4), Route::kFewRows);
  EXPECT_EQ(route(2048, 2040, Coding::kInt4), Route::kSingleRow);
  EXPECT_EQ(route(896, 9728, Coding::kInt4), Route::kSingleRow);
  EXPECT_EQ(route(4864, 896, Coding::kInt4), Route::kSingleRow);
  EXPECT_EQ(route(4096, 6144, Coding::kFp8), Route::kSingleRow);
}

TEST(Hopper, FewRowsOfFourBitsFitTheirSharedMemoryAndGiveEachSliceItsOwnStages) {
  int planned = 0;
  for (const Product& product : varied_products()) {
    for (const int rows : {2, 8, 13, 32, 33}) {
      SCOPED_TRACE(testing::Message() << rows << " x " << product.inputs << " to " << product.weight_rows());
      const std::optional<FewRowsPlan> plan = plan_few_rows(product, rows, kHopper);
      ASSERT_EQ(route_of(product, rows, kHopper) == Route::kFewRows, plan.has_value());
      if (!plan) continue;
      ++planned;
      ASSERT_TRUE(product.packed.coding == Coding::kInt4 && rows <= plan->rows && plan->rows <= kMostFewRows);
      ASSERT_LE(plan->splits, ceil_div(product.inputs, kFewRowsStageColumns));
      for (const int stages : {plan->depths.weight_stages, plan->depths.input_stages}) {
        ASSERT_GE(stages, 2 * plan->slices());
        ASSERT_EQ(stages % plan->slices(), 0);
      }
      const FewRowsLayout layout(product, *plan);
      ASSERT_LE(layout.shared_bytes, kHopperSharedBytes);
      ASSERT_LE(plan->slices() * plan->weight_rows * plan->rows * int{sizeof(float)}, layout.mail_at);
      // A slice's sums replace one of its stages of codes.
      ASSERT_LE(plan->weight_rows * plan->rows * int{sizeof(float)}, layout.code_bytes);
      ASSERT_TRUE(plan->depths.flying_stages >= 1 &&
                  plan->depths.flying_stages <= plan->depths.weight_stages);
      // The last block has some of the weights, and none are left.
      const int short_blocks = (plan->blocks(product) - plan->tall_blocks) / plan->splits;
      const int spare_rows = plan->tall_blocks * plan->weight_rows + short_blocks * plan->short_weight_rows -
                             product.weight_rows();
      ASSERT_TRUE(spare_rows >= 0 && spare_rows < plan->short_weight_rows);
      ASSERT_LE(plan->short_weight_rows, plan->weight_rows);
      ASSERT_TRUE(plan->short_weight_rows == plan->weight_rows || plan->slices() * plan->splits == 1);
    }
  }
  EXPECT_GT(planned, 500);
}

TEST(Hopper, TheShapesThatTestFewRowsTakeEachKindOfBlock) {
  std::set<std::pair<int, int>> kinds;
  std::set<int> short_rows;
  for (const auto& [inputs, outputs, epilogue] : kFewRowsShapes) {
    const Product product{.inputs = inputs,
                          .outputs = outputs,
                          .epilogue = epilogue,
                          .packed = {.coding = Coding::kInt4, .groups = inputs / 128, .group_shift = 7}};
    for (const int rows : {8, 16, 32}) {
      const auto plan = plan_few_rows(product, rows, kHopper);
      if (!plan) continue;
      kinds.emplace(plan->weight_rows, plan->splits);
      if (plan->short_weight_rows < plan->weight_rows) short_rows.insert(plan->short_weight_rows);
    }
  }
  EXPECT_EQ(kinds.size(), 2 * kFewRowsWarpgroups) << testing::PrintToString(kinds);
  EXPECT_EQ(short_rows, (std::set{64, 128, 192}));
}

TEST(ForcedGeneration, MakesANewGpuActAsAnOldOne) {
  for (const int generation : {70, 75, 80, 86, 89}) {
    EXPECT_EQ(usable_capability(90, generation), generation);
    EXPECT_FALSE(can_overlap(generation));
  }
  EXPECT_EQ(usable_capability(80, 75), 75);
}

TEST(ForcedGeneration, IsNotWhatADefaultBuildGivesAdaOrBlackwell) {
  // An RTX 4090 runs the kernels that were built for 8.0, and still multiplies in FP8.
  EXPECT_EQ(usable_capability(89, 80), 89);
  EXPECT_EQ(usable_capability(120, 90), 120);
}

}  // namespace
}  // namespace lanner::cuda
