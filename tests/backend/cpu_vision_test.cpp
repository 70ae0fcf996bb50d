// What the CPU's vision tower promises beyond the shared cases: float precision, invariance and progress.
#include <gmock/gmock.h>
#include <unistd.h>

#include <cmath>
#include <fstream>
#include <numbers>

#include "backend/cpu/instruction_sets.h"
#include "backend/cpu_backends.h"
#include "backend/vision_cases.h"

namespace lanner::comparison {
namespace {

constexpr double kFloatRoundoff = 0x1p-24;

class CpuVision : public BackendCases {
 protected:
  static const cpu::Kernels& kernels() {
    const ForcedIsa forced(GetParam().name.substr(0, GetParam().name.rfind('_')));
    return cpu::choose_kernels();
  }

  // The rows of features that `wanted` names, after the pass.
  static std::vector<double> features(const std::unique_ptr<Backend>& backend, const Program& program,
                                      const VisionStep& pass, const std::vector<int32_t>& wanted) {
    const StepPlan plan{.vision = pass};
    run(*backend, program, *random_weights(), 32, {&plan, 1});
    const std::vector<float> store = backend->read_features(std::ranges::max(wanted) + 1);
    std::vector<double> rows;
    const int width = program.vision->feature_width;
    for (const int32_t row : wanted)
      rows.insert(rows.end(), &store[row * width], &store[row * width] + width);
    return rows;
  }

  static std::unique_ptr<Backend> with_threads(int threads) {
    return GetParam().make({.dtype = GetParam().dtype, .threads = threads});
  }
};

TEST_P(CpuVision, FeaturesIgnoreTheRestOfThePassAndTheThreadCount) {
  for (const Program& program : {tiled_tower_program(), windowed_tower_program()}) {
    const bool tiled = program.vision->geometry.class_row;
    // More rows than a product takes at once.
    const std::vector<Cells> pieces =
        tiled ? std::vector<Cells>(22, {3, 3}) : std::vector<Cells>{{3, 1}, {9, 7}, {11, 12}, {1, 1}};
    const VisionStep together = PassWriter(program).pass(pieces);
    auto next = together.features.begin();
    for (size_t index = 0; index < 4; ++index) {
      VisionStep alone{0, together.end_operation, {together.pieces[index]}};
      alone.features.assign(next, next + pieces[index].columns * pieces[index].rows);
      next += std::ssize(alone.features);
      EXPECT_EQ(features(with_threads(3), program, together, alone.features),
                features(with_threads(1), program, alone, alone.features));
    }
  }
}

TEST_P(CpuVision, TowersKeepFloatPrecision) {
  if (kernels().bf16_format == cpu::PanelFormat::kBf16Pairs && GetParam().dtype == DType::kBFloat16) {
    GTEST_SKIP() << "bf16 instructions round a product's inputs";
  }
  for (const Program& program : {tiled_tower_program(), windowed_tower_program()}) {
    const VisionStep pass = PassWriter(program).pass({{3, 3}, {3, 3}});
    // No sum has more than 224 terms, and errors add in squares within a sum and between operations.
    EXPECT_LT(relative_error(features(tested(), program, pass, pass.features),
                             features(reference(), program, pass, pass.features)),
              kFloatRoundoff * std::sqrt(224 * pass.end_operation));
  }
}

TEST_P(CpuVision, ActivationsKeepFloatPrecisionInTheirTails) {
  using enum op::Activation;
  std::vector<float> inputs;
  for (int i = -900; i <= 900; ++i) inputs.push_back(static_cast<float>(i) / 100);
  for (const op::Activation function : {kGelu, kGeluTanh, kQuickGelu}) {
    std::vector<float> values = inputs;
    kernels().activate(function, values.data(), static_cast<int>(values.size()));
    for (size_t i = 0; i < inputs.size(); ++i) {
      const double x = inputs[i];
      const double exponent = function == kGelu ? x * x / 2
                              : function == kGeluTanh
                                  ? std::sqrt(8 / std::numbers::pi) * (x + 0.044715 * x * x * x)
                                  : 1.702 * x;
      const double expected =
          function == kGelu ? x / 2 * std::erfc(-x / std::numbers::sqrt2) : x / (1 + std::exp(-exponent));
      // Some sixteen roundings, and up to four in the exponent, whose size multiplies them.
      ASSERT_NEAR(values[i], expected, std::abs(expected) * kFloatRoundoff * (16 + 4 * std::abs(exponent)))
          << "function " << static_cast<int>(function) << " of " << x;
    }
    std::array<float, 3> extremes{-1e4F, 1e4F, NAN};
    kernels().activate(function, extremes.data(), 3);
    EXPECT_THAT(extremes, testing::ElementsAre(testing::FloatNear(0, 1e-30F), 1e4F, testing::IsNan()));
  }
}

TEST_P(CpuVision, AttentionSurvivesScoresThatWouldOverflow) {
  // Each query is its own key times 1000, so it sees only its own value. Keys are +-1, by the bits of their
  // row.
  constexpr int kRows = 150;
  constexpr int kSize = 8;
  std::vector<float> qkv(kRows * 3 * kSize);
  std::vector<float> expected;
  for (int row = 0; row < kRows; ++row) {
    for (int i = 0; i < kSize; ++i) {
      float* const element = &qkv[row * 3 * kSize + i];
      element[kSize] = (row >> i & 1) == 0 ? -1 : 1;
      element[0] = 1000 * element[kSize];
      element[2 * kSize] = expected.emplace_back(static_cast<float>(row * kSize + i));
    }
  }
  std::vector<float> out(expected.size());
  std::vector<float> scratch(cpu::patch_scratch_floats(kSize), NAN);
  kernels().attend_patches({{0, kRows}, {0, kRows}, kSize, kSize, qkv.data(), out.data()}, scratch.data());
  EXPECT_EQ(out, expected);
}

INSTANTIATE_TEST_SUITE_P(Cpu, CpuVision, testing::ValuesIn(cpu_backends()),
                         testing::PrintToStringParamName());

StepLimits limits_for(int max_patches, int feature_rows) {
  return {1, 1, 1, 32, 32, max_patches, feature_rows};
}

TEST(CpuTower, RaisesProgressWithinLongOperations) {
  const Program program = windowed_tower_program();
  std::atomic<uint64_t> progress = 0;
  const std::unique_ptr<Backend> backend = make_cpu_backend({.progress = &progress});
  backend->load(program, limits_for(1600, 512), 1, *random_weights());
  VisionStep step = PassWriter(program).pass({{20, 20}});
  const std::vector<uint8_t> pixels(3 * 120 * 120);
  for (const VisionOperation& operation : program.vision->operations) {
    const uint64_t before = progress;
    step.end_operation = step.first_operation + 1;
    backend->encode(step, pixels.data());
    step = {step.end_operation};
    const bool is_long = std::holds_alternative<op::Linear>(operation) ||
                         std::holds_alternative<op::PatchAttention>(operation);
    EXPECT_GT(progress - before, is_long ? 4 : 0) << name_of(operation);
  }
}

int64_t resident_bytes() {
  int64_t size = 0;
  int64_t resident = 0;
  std::ifstream("/proc/self/statm") >> size >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

TEST(CpuTower, MeasuresItsMemoryButTakesItOnFirstUse) {
  constexpr int kRows = 1 << 20;
  const Program program = windowed_tower_program();
  const std::unique_ptr<Backend> backend = make_cpu_backend({});
  const auto measured = [&](int max_patches, int feature_rows) {
    return backend->measure(program, limits_for(max_patches, feature_rows)).workspace_bytes;
  };
  EXPECT_EQ(measured(4, kRows) - measured(4, 0), int64_t{4} * kRows * program.vision->feature_width);
  EXPECT_GT(measured(kRows, 0) - measured(4, 0), int64_t{4} * kRows * 4 * 72);

  const int64_t before = resident_bytes();
  backend->load(program, limits_for(kRows, kRows), 1, *random_weights());
  backend->encode(PassWriter(program).pass({{1, 1}}), std::array<uint8_t, 3 * 6 * 6>{}.data());
  EXPECT_LT(resident_bytes() - before, measured(kRows, kRows) / 10);
}

TEST(CpuTower, RefusesAHeadSizeThatItsKernelsLack) {
  Program program = tiled_tower_program();
  for (VisionOperation& operation : program.vision->operations) {
    if (auto* attention = std::get_if<op::PatchAttention>(&operation)) attention->head_size = 4;
  }
  EXPECT_THAT([&] { make_cpu_backend({})->measure(program, limits_for(64, 64)); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("head size is 4")));
}

}  // namespace
}  // namespace lanner::comparison
