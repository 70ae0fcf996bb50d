// What the shared cases leave out: real shapes, every route of a product, and values that are not finite.
#include <gmock/gmock.h>

#include <numeric>

#include "backend/comparison.h"
#include "backend/cuda/cuda_backend.h"
#include "base/error.h"
#include "cuda/decoder.h"
#include "cuda/product_shapes.h"

namespace lanner {
namespace {

using enum Coding;

class CudaQuantized : public testing::TestWithParam<DType> {
 protected:
  void SetUp() override {
    try {
      if (make_cuda_backend({.dtype = GetParam()})->device().dtype != GetParam()) {
        GTEST_SKIP() << "these kernels have no bfloat16";
      }
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kNotFound) throw;
      GTEST_SKIP() << "this machine has no GPU";
    }
  }
};

INSTANTIATE_TEST_SUITE_P(Cuda, CudaQuantized, testing::Values(DType::kBFloat16, DType::kFloat16),
                         [](const auto& type) { return std::string(to_string(type.param)); });

std::vector<int32_t> token_run(int count) {
  std::vector<int32_t> tokens(count);
  std::iota(tokens.begin(), tokens.end(), 0);
  return tokens;
}

struct Setting {
  WeightFormat format;  // a group size of 0 stands for whole rows
  int capability = 90;
  double input_error = 0;  // of rounding them to 8 bits, where the GPU may
};

// E4M3 has a typical relative error of 0.42 * 2^-4; int8, 1 / 254 for uniform inputs.
constexpr double kFp8Error = 0.026;
constexpr double kInt8Error = 0.004;
const std::vector<Setting> kSettings{{{kInt4, 128, true}},
                                     {{kInt4, 128, true}, 80},
                                     {{kInt4, 32}},
                                     {{kInt4, 64, true}},
                                     {{kInt4, 0, true}},
                                     {{kInt8, 64, true}},
                                     {{kInt8, 0, false, true}, 80, kInt8Error},
                                     {{kFp8, 0, false, true}, 90, kFp8Error},
                                     {{kFp8, 0, false, true}, 89, kFp8Error},
                                     {{kFp8, 0, false, true}, 80},
                                     {{kFp8, 128, false, true}, 90, kFp8Error},
                                     {{kFp8, 128, false, true}, 80},
                                     {{kFp8E5M2, 0, false, true}, 90, kFp8Error},
                                     {{kFp8E5M2, 0, false, true}, 80}};

// Gives a 16-bit weight named "w" the values that it would have in `format`.
class TwinWeights final : public WeightSource {
 public:
  explicit TwinWeights(const WeightFormat& format) : format_(format) {}

  void read(const Weight& weight, int first_row, int rows, DType type, void* out) const override {
    Weight twin = weight;
    if (weight.slices.front().tensor == "w.weight") twin.format = format_;
    random_->read(twin, first_row, rows, type, out);
  }
  QuantizedRows read_quantized(const Weight& weight, int first_row, int rows) const override {
    return random_->read_quantized(weight, first_row, rows);
  }

 private:
  WeightFormat format_;
  std::unique_ptr<WeightSource> random_ = random_weights();
};

// One product's output for each count of rows.
std::vector<std::vector<float>> multiply(Backend& backend, const Shape& shape, const WeightFormat& format,
                                         bool packed, const std::vector<int>& row_counts) {
  const int most = row_counts.back();
  ProgramBuilder builder;
  const BufferId in = builder.embed(builder.projection({whole("in", most)}, shape.inputs).weight);
  const Projection weight = shape.epilogue == op::Epilogue::kSiluGate
                                ? builder.gated_projection(whole("w", shape.outputs),
                                                           whole("up", shape.outputs), shape.inputs, true)
                                : builder.projection({whole("w", shape.outputs)}, shape.inputs);
  const BufferId normed = builder.rms_norm(in, builder.scale("norm", shape.inputs), 1e-9F);
  BufferId out = 0;
  if (shape.epilogue == op::Epilogue::kAdd) {
    out = builder.embed(builder.projection({whole("residual", most)}, shape.outputs).weight);
    builder.add_linear(out, normed, weight);
  } else {
    out = builder.linear(normed, weight);
  }
  const Projection head = builder.projection({whole("head", 8)}, shape.outputs);
  const BufferId selected = builder.select_sampled(out);
  Program program = std::move(builder).finish(selected, head);
  if (packed) program.weights[weight.weight].format = format;

  backend.load(program, {1, most, 1, most, 32}, most / 32 + 8, TwinWeights(format));
  std::vector<std::vector<float>> outputs;
  for (const int rows : row_counts) {
    backend.run_operations(PlanWriter(32).step({{0, token_run(rows)}}), 0,
                           static_cast<int>(program.operations.size()) - 2);
    outputs.push_back(backend.read_buffer(out, rows));
  }
  return outputs;
}

void expect_equal_to_dense_twins(DType dtype, const Shape& shape, const std::vector<int>& row_counts,
                                 std::optional<Coding> only = {}) {
  const BackendOptions options{.dtype = dtype, .graphs = false};
  WeightFormat twin_format;
  std::vector<std::vector<float>> expected;
  for (auto [format, capability, input_error] : kSettings) {
    if (format.group_size == 0) format.group_size = shape.inputs;
    if (shape.inputs % format.group_size != 0 || format.coding != only.value_or(format.coding)) continue;
    SCOPED_TRACE(fmt::format("{} to {}, coding {}, groups of {}, capability {}", shape.inputs, shape.outputs,
                             static_cast<int>(format.coding), format.group_size, capability));
    if (std::exchange(twin_format, format) != format)
      expected = multiply(*make_cuda_backend(options), shape, format, false, row_counts);
    const auto actual =
        multiply(*make_older_cuda_backend(options, capability), shape, format, true, row_counts);
    // The two sides round at most six times in all, by a typical 0.42 units of roundoff. A gate passes on
    // about twice what it is given, and the worst row may have twice the typical error.
    const double roundoff = dtype == DType::kBFloat16 ? 0x1p-8 : 0x1p-11;
    const double tolerance = (shape.epilogue == op::Epilogue::kSiluGate ? 4 : 2) *
                             std::hypot(0.42 * std::sqrt(6) * roundoff, input_error);
    for (size_t i = 0; i < row_counts.size(); ++i) {
      for (int row = 0; row < row_counts[i]; ++row) {
        const auto row_of = [&](const std::vector<float>& all) {
          const auto values = std::span(all).subspan(static_cast<size_t>(row) * shape.outputs, shape.outputs);
          return std::vector<double>(values.begin(), values.end());
        };
        const double error = comparison::relative_error(row_of(actual[i]), row_of(expected[i]));
        if (error < tolerance) continue;
        ADD_FAILURE() << "row " << row << " of " << row_counts[i] << " is off by " << error << ", over "
                      << tolerance;
        break;
      }
    }
  }
}

TEST_P(CudaQuantized, RealShapesEqualTheirDenseTwins) {
  for (const Shape& shape : {Shape{4096, 6144},
                             {14336, 4096, op::Epilogue::kAdd},
                             {2048, 5632, op::Epilogue::kSiluGate},
                             {4864, 896, op::Epilogue::kAdd},
                             {896, 4864, op::Epilogue::kSiluGate}}) {
    expect_equal_to_dense_twins(GetParam(), shape, {1, 13, 32, 64, 250, 520});
  }
}

TEST_P(CudaQuantized, FewRowsEqualTheirDenseTwinsInEachKindOfBlock) {
  for (const Shape& shape : kFewRowsShapes)
    expect_equal_to_dense_twins(GetParam(), shape, {1, 2, 8, 16, 24, 32}, kInt4);
}

TEST_P(CudaQuantized, AwkwardShapesEqualTheirDenseTwins) {
  for (const Shape& shape : {Shape{32, 136},
                             {1184, 264, op::Epilogue::kAdd},
                             {1152, 200, op::Epilogue::kSiluGate},
                             {160, 392, op::Epilogue::kSiluGate}}) {
    expect_equal_to_dense_twins(GetParam(), shape, {1, 3, 5, 17, 33, 65, 449, 2100});
  }
}

// Random weights, but for the first element of one row of one tensor, which is not finite.
class SpoiltWeights final : public WeightSource {
 public:
  SpoiltWeights(std::string tensor, int row, float value)
      : tensor_(std::move(tensor)), row_(row), value_(value) {}

  void read(const Weight& weight, int first_row, int rows, DType type, void* out) const override {
    random_->read(weight, first_row, rows, type, out);
    if (!holds_it(weight, first_row, rows)) return;
    convert(&value_, DType::kFloat32,
            static_cast<std::byte*>(out) + size_of(type) * (row_ - first_row) * weight.columns, type, 1);
  }
  QuantizedRows read_quantized(const Weight& weight, int first_row, int rows) const override {
    QuantizedRows made = random_->read_quantized(weight, first_row, rows);
    if (holds_it(weight, first_row, rows))
      made.codes[static_cast<size_t>(row_ - first_row) * weight.columns] = 0x7F;
    return made;
  }

 private:
  bool holds_it(const Weight& weight, int first_row, int rows) const {
    return weight.slices.front().tensor == tensor_ && row_ >= first_row && row_ < first_row + rows;
  }

  std::string tensor_;
  int row_;
  float value_;
  std::unique_ptr<WeightSource> random_ = random_weights();
};

// The token that follows a prompt. One of a single token takes decode attention.
int32_t next_token(DType dtype, const Program& program, const WeightSource& weights, int prompt_length) {
  std::vector plans{PlanWriter(32).step({{0, token_run(prompt_length)}})};
  PlanWriter::add_sample(plans[0], 0, prompt_length - 1, {});
  return BackendCases::run(*make_cuda_backend({.dtype = dtype, .graphs = false}), program, weights, 32,
                           plans)[0]
      .tokens[0]
      .token;
}

TEST_P(CudaQuantized, AKeyOrValueThatIsNotFiniteSurfaces) {
  constexpr AttentionShape kShape{4, 2, 64};
  Program program = decoder_program({.shape = kShape});
  for (const CacheFormat format : {CacheFormat::kInt8, CacheFormat::kInt4, CacheFormat::kFp8}) {
    program.cache_format = format;
    for (const int length : {1, 7}) {
      EXPECT_NE(next_token(GetParam(), program, *random_weights(), length), kNonFiniteLogits);
      for (const int row : {kShape.query_width() + 3, kShape.qkv_width() - 3}) {
        for (const float value : {NAN, INFINITY}) {
          EXPECT_EQ(next_token(GetParam(), program, SpoiltWeights("qkv0.weight", row, value), length),
                    kNonFiniteLogits)
              << "format " << static_cast<int>(format) << ", length " << length << ", row " << row << ", "
              << value;
        }
      }
    }
  }
}

TEST_P(CudaQuantized, AnFp8WeightThatIsNotFiniteSurfaces) {
  for (const Coding coding : {kFp8, kFp8E5M2}) {
    Program program = decoder_program({});
    for (Weight& weight : program.weights) {
      if (weight.slices.front().tensor == "qkv0.weight")
        weight.format = {coding, weight.columns, false, true};
    }
    for (const int length : {1, 20, 100}) {
      EXPECT_NE(next_token(GetParam(), program, *random_weights(), length), kNonFiniteLogits);
      EXPECT_EQ(next_token(GetParam(), program, SpoiltWeights("qkv0.weight", 5, NAN), length),
                kNonFiniteLogits);
    }
  }
}

// Covers a quantized head, whose vocabulary fills no set of rows, by each route.
TEST_P(CudaQuantized, AQuantizedHeadEqualsItsDenseTwin) {
  const WeightFormat format{kInt4, 32, true};
  comparison::Frame frame(96);
  const Projection head = frame.builder.projection({whole("w", comparison::kVocab)}, 96, true);
  const BufferId selected = frame.builder.select_sampled(frame.normed(frame.embedded, 96));
  auto made = comparison::make_case("", std::move(frame.builder).finish(selected, head),
                                    {{1}, {20}, {120, 120, 120, 120}});
  const auto logprobs = [&] {
    std::vector<double> values;
    for (StepResult& result : BackendCases::run(*make_cuda_backend({.dtype = GetParam()}), made.program,
                                                TwinWeights(format), 32, made.steps)) {
      for (const TokenValue& token : result.tokens) values.push_back(token.value);
    }
    return values;
  };
  const std::vector<double> expected = logprobs();
  made.program.weights[head.weight].format = format;
  // Logits reach about 4, and carry the error of three roundings.
  EXPECT_THAT(
      logprobs(),
      testing::Pointwise(testing::DoubleNear(4 * 3 * (GetParam() == DType::kBFloat16 ? 0x1p-8 : 0x1p-11)),
                         expected));
}

TEST_P(CudaQuantized, ABackEndGivesBackAllThatItTook) {
  const Program program = decoder_program({.width = 256});
  const auto free_after_use = [&] {
    next_token(GetParam(), program, *random_weights(), 100);
    return make_cuda_backend({})->device().free_bytes;
  };
  const int64_t first = free_after_use();
  for (int i = 0; i < 20; ++i) ASSERT_GE(free_after_use(), first);
}

}  // namespace
}  // namespace lanner
