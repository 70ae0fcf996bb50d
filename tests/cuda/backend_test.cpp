#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>

#include "backend/backend_cases.h"
#include "backend/cuda/cuda_backend.h"
#include "base/error.h"
#include "cuda/decoder.h"

namespace lanner {
namespace {

// Null only when there is no GPU: one that cannot be used fails the test.
std::unique_ptr<Backend> backend_if_gpu(const BackendOptions& options) {
  try {
    return make_cuda_backend(options);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kNotFound) throw;
    return nullptr;
  }
}

// Also null for bfloat16 before Ampere, where the back end would compute in another type than the reference.
std::unique_ptr<Backend> with_graphs(const BackendOptions& options) {
  std::unique_ptr<Backend> backend = backend_if_gpu(options);
  return backend && backend->device().dtype == options.dtype ? std::move(backend) : nullptr;
}

std::unique_ptr<Backend> without_graphs(BackendOptions options) {
  options.graphs = false;
  return with_graphs(options);
}

std::unique_ptr<Backend> deterministic(BackendOptions options) {
  options.deterministic = true;
  return with_graphs(options);
}

// Without the kernels that only Hopper has.
std::unique_ptr<Backend> as_ampere(const BackendOptions& options) {
  return with_graphs(options) ? make_older_cuda_backend(options, 80) : nullptr;
}

INSTANTIATE_TEST_SUITE_P(
    Cuda, BackendCases,
    testing::Values(BackendUnderTest{"bf16_graphs", DType::kBFloat16, with_graphs},
                    BackendUnderTest{"bf16_eager", DType::kBFloat16, without_graphs},
                    BackendUnderTest{"fp16_graphs", DType::kFloat16, with_graphs},
                    BackendUnderTest{"fp16_eager", DType::kFloat16, without_graphs},
                    BackendUnderTest{"bf16_ampere", DType::kBFloat16, as_ampere},
                    BackendUnderTest{"bf16_deterministic", DType::kBFloat16, deterministic},
                    BackendUnderTest{"fp16_deterministic", DType::kFloat16, deterministic}),
    testing::PrintToStringParamName());

class CudaBackend : public testing::Test {
 protected:
  void SetUp() override {
    if (!backend_) GTEST_SKIP() << "this machine has no GPU";
  }

  const Program program_ =
      decoder_program({.layers = 24, .width = 1024, .shape = {8, 2, 128}, .vocab = 92553});
  const StepLimits limits_{
      .max_sequences = 600, .max_tokens = 4096, .max_samples = 600, .session_len = 8192, .page_tokens = 64};
  std::unique_ptr<Backend> backend_ = backend_if_gpu({});
};

std::vector<int32_t> token_run(int first, int count) {
  std::vector<int32_t> tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

// A prefill for each sequence, then decoding from the tokens that the device keeps.
std::vector<StepPlan> generation(int sequences, int prompt_length, int steps) {
  PlanWriter writer(64);
  std::vector<StepPlan> plans;
  for (int step = 0; step < steps; ++step) {
    std::vector<PlanWriter::Feed> feeds(sequences);
    for (int slot = 0; slot < sequences; ++slot) {
      feeds[slot] = {slot, step == 0 ? token_run(slot * 7, prompt_length) : std::vector{kLastSampledToken}};
    }
    StepPlan& plan = plans.emplace_back(writer.step(feeds));
    for (int i = 0; i < sequences; ++i) {
      PlanWriter::add_sample(plan, i, plan.sequences[i].rows - 1, {.top_logprobs = 0});
    }
  }
  return plans;
}

TEST_F(CudaBackend, TakesNoMoreMemoryThanItMeasured) {
  constexpr int kPages = 640;
  const int64_t free_before = backend_->device().free_bytes;
  const MemoryNeeds needs = backend_->measure(program_, limits_);
  backend_->load(program_, limits_, kPages, *random_weights());
  for (const int sequences : {1, 20, 100, 300, 600}) {
    for (const StepPlan& plan : generation(sequences, 4096 / sequences, 2)) {
      backend_->forward(plan);
      backend_->sample(plan);
      backend_->collect();
    }
  }
  const int64_t taken = free_before - backend_->device().free_bytes;
  const int64_t weights_and_cache = needs.weight_bytes + kPages * needs.page_bytes;
  EXPECT_GE(taken, weights_and_cache);
  EXPECT_LE(taken, weights_and_cache + needs.workspace_bytes);
}

TEST_F(CudaBackend, ATowerTakesNoMoreMemoryThanWasMeasured) {
  constexpr int kTileSide = 448;
  constexpr int kTileRows = 1025;
  constexpr int kTileCells = 256;
  constexpr int kMostTiles = 13;
  const Program program = vision_program({}, 1024);
  StepLimits limits = limits_;
  limits.max_patches = kMostTiles * kTileRows;
  limits.feature_rows = kMostTiles * kTileCells;
  const std::vector<uint8_t> pixels(kMostTiles * kTileSide * kTileSide * 3, 200);
  const int64_t free_before = backend_->device().free_bytes;
  const MemoryNeeds needs = backend_->measure(program, limits);
  backend_->load(program, limits, 1, *random_weights());
  for (const int tiles : {1, 7, kMostTiles}) {
    backend_->encode({.end_operation = static_cast<int32_t>(program.vision->operations.size()),
                      .pieces = std::vector<StepPiece>(tiles, {kTileSide, kTileSide}),
                      .features = token_run(0, tiles * kTileCells)},
                     pixels.data());
    backend_->forward({});
    backend_->sample({});
    backend_->collect();
  }
  EXPECT_LE(free_before - backend_->device().free_bytes,
            needs.weight_bytes + needs.page_bytes + needs.workspace_bytes);
  EXPECT_TRUE(std::ranges::all_of(backend_->read_features(limits.feature_rows),
                                  [](float value) { return std::isfinite(value); }));
}

// Debug mode runs one kernel at a time, so any difference is a race between overlapping kernels.
TEST_F(CudaBackend, OverlappingKernelsChangeNoBit) {
  Program packed = program_;
  packed.cache_format = CacheFormat::kInt4;
  for (Weight& weight : std::span(packed.weights).subspan(1)) {
    if (weight.kind == WeightKind::kMatrix) weight.format = {Coding::kInt4, 128, true};
    if (weight.kind == WeightKind::kGatedMatrix) weight.format = {Coding::kFp8, weight.columns, false, true};
  }
  for (const auto& [program, sequences, prompt_length] :
       std::vector<std::tuple<Program, int, int>>{{program_, 1, 900},
                                                  {program_, 5, 300},
                                                  {program_, 37, 20},
                                                  {packed, 1, 900},
                                                  {packed, 20, 30},
                                                  {packed, 70, 5}}) {
    const std::vector<StepPlan> plans = generation(sequences, prompt_length, 30);
    setenv("TM_DEBUG_LEVEL", "DEBUG", 1);
    const std::unique_ptr<Backend> serial = make_cuda_backend({});
    unsetenv("TM_DEBUG_LEVEL");
    const auto expected = BackendCases::run(*serial, program, *random_weights(), 64, plans);
    const auto actual = BackendCases::run(*make_cuda_backend({}), program, *random_weights(), 64, plans);
    for (size_t step = 0; step < plans.size(); ++step) {
      for (int i = 0; i < sequences; ++i) {
        ASSERT_NE(actual[step].tokens[i].token, kNonFiniteLogits);
        ASSERT_EQ(actual[step].tokens[i].token, expected[step].tokens[i].token) << "step " << step;
        ASSERT_EQ(actual[step].tokens[i].value, expected[step].tokens[i].value) << "step " << step;
      }
    }
  }
}

// For racecheck: every kernel for packed weights and quantized caches, and none of cuBLASLt's.
TEST_F(CudaBackend, QuantizedStepsRepeatToTheBit) {
  for (const auto& [coding, cache, head_size] : {std::tuple{Coding::kInt4, CacheFormat::kInt4, 128},
                                                 {Coding::kInt8, CacheFormat::kInt8, 40},
                                                 {Coding::kFp8, CacheFormat::kFp8, 256}}) {
    Program program = decoder_program({.width = 320, .shape = {4, 1, head_size}});
    program.cache_format = cache;
    for (Weight& weight : std::span(program.weights).subspan(1)) {
      if (weight.columns > 1) weight.format = {coding, 32};
    }
    PlanWriter writer(32);
    std::vector<StepPlan> plans;
    for (const int rows : {100, 50, 30, 10, 90, 1}) plans.push_back(writer.step({{0, token_run(0, rows)}}));
    PlanWriter::add_sample(plans.back(), 0, 0, {.top_logprobs = 0});
    const auto draw = [&] {
      return BackendCases::run(*make_cuda_backend({.graphs = false}), program, *random_weights(), 32, plans)
          .back()
          .tokens[0];
    };
    const TokenValue expected = draw();
    ASSERT_NE(expected.token, kNonFiniteLogits);
    EXPECT_THAT(draw(), testing::FieldsAre(expected.token, expected.value));
  }
}

// Feeds a prompt `chunk` tokens at a time, then draws two tokens with every setting in use.
StepResult draw_after_chunks(const Program& program, int chunk) {
  constexpr int kPromptLength = 280;
  PlanWriter writer(32);
  std::vector<StepPlan> plans;
  for (int first = 0; first < kPromptLength; first += chunk) {
    plans.push_back(writer.step({{0, token_run(first, chunk)}}));
  }
  const StepSample sample{.params = {.temperature = 1, .top_k = 90, .top_p = 0.9F, .frequency_penalty = 1},
                          .prompt_length = 200,
                          .top_logprobs = 5};
  PlanWriter::add_sample(plans.back(), 0, chunk - 1, sample);
  plans.push_back(writer.step({{0, {kLastSampledToken}}}));
  PlanWriter::add_sample(plans.back(), 0, 0, sample);
  return BackendCases::run(*make_cuda_backend({.graphs = false}), program, *random_weights(), 32, plans)
      .back();
}

// Steps of up to 8 rows use only our own kernels, which sum in an order that positions fix. That also
// makes this the case to run under compute-sanitizer's racecheck.
TEST_F(CudaBackend, TheSizeOfShortChunksChangesNoBit) {
  for (const int head_size : {40, 128, 256}) {
    const Program program = decoder_program({.shape = {18, 1, head_size}, .vocab = 300});
    const TokenValue expected = draw_after_chunks(program, 8).tokens[0];
    ASSERT_NE(expected.token, kNonFiniteLogits);
    EXPECT_THAT(draw_after_chunks(program, 7).tokens[0], testing::FieldsAre(expected.token, expected.value));
  }
}

TEST_F(CudaBackend, ACacheThatDoesNotFitIsNamed) {
  const int pages =
      static_cast<int>(backend_->device().free_bytes / backend_->measure(program_, limits_).page_bytes);
  EXPECT_THAT([&] { backend_->load(program_, limits_, 2 * pages, *random_weights()); },
              testing::Throws<Error>(
                  testing::AllOf(testing::Property(&Error::kind, ErrorKind::kOutOfMemory),
                                 testing::Property(&Error::what, testing::HasSubstr("the cache")))));
}

TEST_F(CudaBackend, AFailedReadEndsTheLoad) {
  struct CutFile : WeightSource {
    void read(const Weight& /*weight*/, int /*first_row*/, int /*rows*/, DType /*type*/,
              void* /*out*/) const override {
      fail(ErrorKind::kBadFile, "cut short");
    }
  };
  EXPECT_THAT([&] { backend_->load(program_, limits_, 8, CutFile()); },
              testing::ThrowsMessage<Error>("cut short"));
}

}  // namespace
}  // namespace lanner
