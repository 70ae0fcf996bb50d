#include "backend/cpu/cpu_backend.h"

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "backend/cpu_backends.h"
#include "backend/layer_frame.h"

namespace lanner {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

INSTANTIATE_TEST_SUITE_P(Cpu, BackendCases, testing::ValuesIn(cpu_backends()),
                         testing::PrintToStringParamName());

TEST(CpuInstructionSet, IsNamedByTheDevice) {
  const ForcedIsa forced("portable");
  EXPECT_EQ(make_cpu_backend({.threads = 3})->device().name, "CPU (portable, 3 threads)");
}

TEST(CpuInstructionSet, UnknownOneIsRefusedWithTheChoices) {
  const ForcedIsa forced("sse9");
  EXPECT_THAT(
      [] { make_cpu_backend({}); },
      ThrowsMessage<Error>(AllOf(HasSubstr("LANNER_CPU_ISA"), HasSubstr("sse9"), HasSubstr("portable"))));
}

using comparison::kVocab;

constexpr int kPageTokens = 64;
constexpr int kLength = 300;  // three segments of attention

// By default no width is a multiple of any vector, and the MLP is wider than a stretch of a panel.
Program awkward_model(int width = 37, int mlp_width = 531) {
  struct Layer {
    AttentionShape shape;
    int window;
  };
  ProgramBuilder builder;
  const Projection table = builder.projection({whole("table", kVocab)}, width);
  const BufferId hidden = builder.embed(table.weight);
  int count = 0;
  const auto name = [&] { return fmt::format("tensor{}", count++); };
  const auto normed = [&] { return builder.rms_norm(hidden, builder.scale(name(), width), 1e-5F); };
  for (const auto& [shape, window] : {Layer{{7, 1, 22}, 0}, Layer{{2, 2, 70}, 150}, Layer{{3, 1, 2}, 5}}) {
    std::vector<float> frequencies(shape.head_size / 2);
    for (size_t i = 0; i < frequencies.size(); ++i) frequencies[i] = 1.0F / static_cast<float>(1 + i * i);
    const BufferId angles = builder.rotary_angles(frequencies, 1);
    const Projection qkv = builder.projection({whole(name(), shape.qkv_width())}, width, true);
    const BufferId attended = builder.attention(builder.linear(normed(), qkv), angles, shape, {}, window);
    builder.add_linear(hidden, attended, builder.projection({whole(name(), width)}, shape.query_width()));
  }
  const Projection gate =
      builder.gated_projection(whole("gate", mlp_width), whole("up", mlp_width), width, true);
  const BufferId gated = builder.linear(normed(), gate);
  builder.add_linear(hidden, gated, builder.projection({whole("down", width)}, mlp_width));
  const BufferId selected = builder.select_sampled(normed());
  return std::move(builder).finish(selected, table);
}

// Every coding, wherever the inputs allow one.
Program quantized_model(CacheFormat cache_format) {
  using enum Coding;
  const std::array<WeightFormat, 5> formats{
      {{kInt8, 32, true}, {kFp8, 96}, {kFp8E5M2, 32}, {kInt4, 96}, {kInt4, 64, true}}};
  Program program = awkward_model(96, 192);
  program.cache_format = cache_format;
  size_t count = 0;
  for (Weight& weight : std::span(program.weights).subspan(1)) {
    if (weight.columns % 32 == 0) weight.format = formats.at(count++);
  }
  return program;
}

// Every way to mix tokens, experts and adapters, again at widths that fill no vector, but for FP4's.
Program hybrid_model() {
  using enum op::ExpertGate;
  comparison::LayerFrame frame(37);
  const BufferId hidden = frame.normed(frame.embedded);
  frame.add_projected(hidden, frame.delta_net(frame.normed(hidden), {1, 2, 7, 37, 4}));
  frame.experts(frame.normed(hidden), {7, 19, {3}, kGeluTanh}, hidden);
  frame.add_projected(hidden,
                      frame.latent_attention(frame.normed(hidden), {3, 5, 6, 21, 7}, op::Pairing::kHalves));
  const op::RotateAndCache rotate{.angles = frame.angles(5), .pairing = op::Pairing::kNeighbours};
  const BufferId attended = frame.attention(frame.normed(hidden), {4, 2, 16, true}, rotate,
                                            {.window = 70, .sinks = frame.exact("sinks", 4)});
  frame.add_projected(hidden, frame.experts(attended, {4, 32, {2}, kClamped, true, {Coding::kFp4, 32}}));
  frame.experts(frame.normed(hidden), {3, 9, {2}, kClamped, true}, hidden);
  Program program = frame.finish(frame.normed(hidden));
  comparison::add_adapters(program, 3, 8);
  return program;
}

std::vector<int32_t> random_tokens(int count, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<int32_t> tokens(count);
  for (int32_t& token : tokens) token = static_cast<int32_t>(random() % kVocab);
  return tokens;
}

// Feeds one text to slot 0 in different ways, and compares the log-probabilities at each position.
class CpuInvariance : public BackendCases {
 protected:
  using Logprobs = std::map<int, std::vector<float>>;  // by position, then by token

  // Feeds the next `count` tokens of the text, beside `others`.
  void feed(int count, std::vector<PlanWriter::Feed> others = {}) {
    others.push_back({0, {text_.begin() + fed_, text_.begin() + fed_ + count}});
    fed_ += count;
    add_step(std::move(others));
  }

  // The same as a run of guesses, with a wrong one after them, which the next step overwrites.
  void guess(int count) {
    std::vector<int32_t> tokens(text_.begin() + fed_, text_.begin() + fed_ + count + 1);
    tokens.back() = (tokens.back() + 1) % kVocab;
    fed_ += count;
    add_step({{1, {5, 6}, true}, {0, tokens, true}});
  }

  void add_step(std::vector<PlanWriter::Feed> feeds) {
    StepPlan& plan = steps_.emplace_back(writer_.step(std::move(feeds)));
    for (int sequence = 0; sequence < std::ssize(plan.sequences); ++sequence) {
      for (int row = 0; row < plan.sequences[sequence].rows; ++row) {
        PlanWriter::add_sample(plan, sequence, row, {.top_logprobs = kVocab});
      }
    }
  }

  // Runs what was fed, and starts afresh.
  Logprobs finish(const std::unique_ptr<Backend>& backend) {
    const std::vector<StepResult> results =
        run(*backend, program_, *comparison::case_weights(), kPageTokens, steps_);
    Logprobs logprobs;
    for (size_t step = 0; step < steps_.size(); ++step) {
      for (const StepSample& sample : steps_[step].samples) {
        const StepSequence& sequence = steps_[step].sequences[sample.sequence];
        if (sequence.slot != 0) continue;
        std::vector<float>& row = logprobs[sequence.cached + sample.row - sequence.first_row];
        row.assign(kVocab, NAN);
        for (const TokenValue& entry : std::span(results[step].top).subspan(sample.first_top, kVocab)) {
          row.at(entry.token) = entry.value;
        }
      }
    }
    steps_.clear();
    writer_ = PlanWriter(kPageTokens, program_);
    fed_ = 0;
    return logprobs;
  }

  Logprobs finish(int threads) {
    return finish(GetParam().make({.dtype = GetParam().dtype, .threads = threads}));
  }

  void expect_same_as_in_one_piece(const Logprobs& actual, int positions = kLength) {
    feed(kLength);
    const Logprobs expected = finish(1);
    ASSERT_EQ(actual.size(), positions);
    for (const auto& [position, row] : actual)
      ASSERT_EQ(row, expected.at(position)) << "position " << position;
  }

  void use(Program program) {
    program_ = std::move(program);
    writer_ = PlanWriter(kPageTokens, program_);
  }

  // For a dense model, a quantized one with each quantized cache, and a hybrid.
  void for_each_model(const std::function<void()>& check) {
    using enum CacheFormat;
    for (const CacheFormat format : {kFloat, kInt8, kInt4, kFp8}) {
      SCOPED_TRACE(fmt::format("cache format {}", static_cast<int>(format)));
      use(format == kFloat ? awkward_model() : quantized_model(format));
      check();
    }
    SCOPED_TRACE("hybrid");
    use(hybrid_model());
    check();
  }

  Program program_ = awkward_model();
  const std::vector<int32_t> text_ = random_tokens(kLength, 1);
  PlanWriter writer_{kPageTokens};
  std::vector<StepPlan> steps_;
  int fed_ = 0;
};

TEST_P(CpuInvariance, AwkwardWidthsMatchTheReference) {
  feed(kLength);
  const Logprobs expected = finish(reference());
  feed(kLength);
  // Only the cache is rounded, to fp16, unless bf16 instructions round each product's inputs too. The errors
  // of the program's operations add in squares, and the worst of 20,000 values lies four deviations out.
  const double roundoff =
      GetParam().name == "avx512_bf16_bfloat16" || GetParam().name == "amx_bfloat16" ? 0x1p-8 : 0x1p-11;
  const double tolerance = 4 * roundoff * std::sqrt(program_.operations.size());
  for (const auto& [position, row] : finish(2)) {
    ASSERT_THAT(row, testing::Pointwise(testing::FloatNear(tolerance), expected.at(position))) << position;
  }
}

TEST_P(CpuInvariance, AwkwardHybridMatchesTheReference) {
  comparison::Case checked = comparison::make_case("hybrid", hybrid_model(), {{90, 3}, {1, -3, 5}});
  for (Weight& weight : checked.program.weights) weight.format = {};
  EXPECT_TRUE(comparison::matches_reference(checked));
}

TEST_P(CpuInvariance, TokenByToken) {
  for_each_model([&] {
    while (fed_ < kLength) feed(1);
    expect_same_as_in_one_piece(finish(2));
  });
}

TEST_P(CpuInvariance, InRunsOfGuesses) {
  for_each_model([&] {
    while (fed_ < kLength - 1) guess(std::min(kLength - 1 - fed_, 1 + fed_ % 7));
    feed(1);
    expect_same_as_in_one_piece(finish(2));
  });
}

TEST_P(CpuInvariance, EveryTileHeightAndThreadCount) {
  for_each_model([&] {
    for (const int threads : {1, 3, 16}) {
      for (int count = 24; count > 0; --count) feed(count);
      expect_same_as_in_one_piece(finish(threads));
    }
  });
}

TEST_P(CpuInvariance, InBatches) {
  for_each_model([&] {
    std::mt19937 random(2);
    while (fed_ < kLength) {
      std::vector<PlanWriter::Feed> others(random() % 9);
      for (int slot = 1; slot <= std::ssize(others); ++slot) {
        others[slot - 1] = {slot, random_tokens(slot % 3 == 0 ? 19 : 1, random())};
      }
      feed(std::min(kLength - fed_, random() % 2 == 0 ? 1 : 41), others);
    }
    expect_same_as_in_one_piece(finish(2));
  });
}

TEST_P(CpuInvariance, AfterAPrefixHit) {
  for_each_model([&] {
    constexpr int kDonor = 4;  // which has slot 0's adapter
    fed_ = 3 * kPageTokens;
    steps_.push_back(writer_.step({{kDonor, {text_.begin(), text_.begin() + fed_}}}));
    writer_.share_prefix(0, kDonor, 3);
    steps_.push_back(writer_.step({{kDonor, random_tokens(8, 2)}}));
    feed(kLength - fed_);
    expect_same_as_in_one_piece(finish(2), kLength - 3 * kPageTokens);
  });
}

TEST_P(CpuInvariance, InPagesThatHeldNaN) {
  for_each_model([&] {
    comparison::add_nan_token(program_);
    // A fresh writer hands out the same pages and states in the same order.
    steps_.push_back(
        PlanWriter(kPageTokens, program_).step({{1, std::vector(kLength, comparison::kNanToken)}}));
    while (fed_ < kLength) feed(fed_ % 10 == 0 ? 1 : 9);
    expect_same_as_in_one_piece(finish(2));
  });
}

INSTANTIATE_TEST_SUITE_P(Cpu, CpuInvariance, testing::ValuesIn(cpu_backends()),
                         testing::PrintToStringParamName());

TEST(CpuBackend, RaisesProgressWhileLoadingAndForEachOperation) {
  std::atomic<uint64_t> progress = 0;
  const Program program = awkward_model();
  const std::unique_ptr<Backend> backend = make_cpu_backend({.progress = &progress});
  backend->load(program, {1, 1, 1, kPageTokens, kPageTokens}, 8, *random_weights());
  const uint64_t loaded = progress;
  EXPECT_GT(loaded, 0);
  backend->forward(PlanWriter(kPageTokens).step({{0, {1}}}));
  EXPECT_EQ(progress - loaded, program.operations.size());
}

TEST(CpuBackend, MeasuresEachPoolOnItsOwn) {
  comparison::LayerFrame frame(32);
  BufferId hidden = frame.delta_net(frame.embedded, {2, 4, 32, 64, 4});
  hidden = frame.latent_attention(hidden, {8, 16, 16, 64, 16}, op::Pairing::kHalves);
  hidden = frame.attention(hidden, {4, 2, 64, true}, {.angles = frame.angles(32)}, {.window = 8});
  const Program program = frame.finish(hidden);
  const MemoryNeeds needs = make_cpu_backend({})->measure(program, {1, 1, 1, kPageTokens, kPageTokens});
  EXPECT_EQ(needs.page_bytes, kPageTokens * (4 + 2 * (64 + 16)));
  EXPECT_EQ(needs.window_page_bytes, kPageTokens * 2 * 2 * 2 * 64);
  EXPECT_EQ(needs.state_bytes, 4 * program.delta_layers[0].state_floats());
}

}  // namespace
}  // namespace lanner
