// Single operations on quantized weights and caches, with inputs written straight into their buffers.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "backend/comparison.h"
#include "backend/cpu_backends.h"

namespace lanner {
namespace {

using enum Coding;

constexpr int kRows = 37;
constexpr int kInputs = 384;
constexpr int kOutputs = 203;

bool is_finite(float value) { return std::isfinite(value); }

// Any finite codes and zeros. The first row has only the largest code and the second only the least.
class WideCodes final : public WeightSource {
 public:
  void read(const Weight&, int, int, DType, void*) const override {
    FAIL() << "a weight was widened at load";
  }

  QuantizedRows read_quantized(const Weight& weight, int first_row, int rows) const override {
    const WeightFormat& format = weight.format;
    QuantizedRows made;
    for (int row = first_row; row < first_row + rows; ++row) {
      std::minstd_rand random(mix_bits(row));
      for (size_t i = 0; i < format.row_bytes(weight.columns); ++i) {
        uint8_t code = row == 0 ? 0xFF : row == 1 ? 0 : random();
        const bool is_fp8 = format.coding == kFp8 || format.coding == kFp8E5M2;
        if (is_fp8 && row != nan_row && !is_finite(fp8_to_float(code, format.coding))) code &= 0xFB;
        made.codes.push_back(code);
      }
      for (int group = 0; group < weight.columns / format.group_size; ++group) {
        // Powers of two far beyond fp16's range, on both sides.
        made.scales.push_back(format.coding == kFp4
                                  ? std::ldexp(1.0F, row - 100 + static_cast<int>(random() % 3))
                                  : static_cast<float>(1 + random() % 999) / 999);
        if (format.has_zeros) made.zeros.push_back(random() % (format.coding == kInt4 ? 16 : 256));
      }
    }
    return made;
  }

  int nan_row = -1;
};

// Inputs that int8 holds exactly, with sizes that differ from block to block. The first row is all peaks.
std::vector<float> exact_inputs(size_t width = kInputs, size_t block = 32) {
  std::minstd_rand random(1);
  std::vector<float> inputs(kRows * width);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const int code = i < width || i % 32 == i / 32 % 32 ? 127 : static_cast<int>(random() % 255) - 127;
    inputs[i] = std::ldexp(static_cast<float>(code), static_cast<int>(i / block % 5)) *
                (i / 32 % 3 == 0 ? -1.0F : 1.0F);
  }
  return inputs;
}

Program product_program(const WeightFormat& format, int width = kInputs) {
  return {
      .buffers = {{.width = width}, {.width = kOutputs}},
      .weights = {{.rows = kOutputs, .columns = width, .slices = {whole("w", kOutputs)}, .format = format}},
      .operations = {op::Linear{.in = 0, .out = 1}},
      .logits = 1};
}

class CpuQuantized : public BackendCases {
 protected:
  static constexpr StepLimits kLimits{1, kRows, kRows, 64, 64};
  static constexpr int kPages = 8;

  static StepPlan plan(int rows) {
    return PlanWriter(kLimits.page_tokens).step({{0, std::vector<int32_t>(rows)}});
  }

  static std::vector<float> multiply(const Program& program, const WeightSource& weights,
                                     const std::vector<float>& inputs, int rows) {
    const std::unique_ptr<Backend> backend = tested();
    backend->load(program, kLimits, kPages, weights);
    std::ranges::copy(inputs, static_cast<float*>(backend->view(0).data));
    backend->run_operations(plan(rows), 0, 1);
    return backend->read_buffer(1, rows);
  }
};

TEST_P(CpuQuantized, ProductsOfExactInputsLoseOnlyFloatRounding) {
  for (const WeightFormat& format : std::vector<WeightFormat>{{kInt4, 32, true},
                                                              {kInt4, 128},
                                                              {kInt4, kInputs, true},
                                                              {kInt8, 64, true},
                                                              {kInt8, kInputs},
                                                              {kFp8, 128},
                                                              {kFp8, kInputs},
                                                              {kFp8E5M2, 32},
                                                              {kFp4, 32}}) {
    SCOPED_TRACE(fmt::format("coding {}, groups of {}", static_cast<int>(format.coding), format.group_size));
    const bool long_blocks =
        GetParam().name.starts_with("amx") && format.coding == kInt4 && format.group_size % 128 == 0;
    const std::vector<float> inputs = exact_inputs(kInputs, long_blocks ? 128 : 32);
    const Program program = product_program(format);
    const std::vector<float> weights =
        dequantize(WideCodes().read_quantized(program.weights[0], 0, kOutputs), format, kInputs);
    for (const int rows : {1, kRows}) {
      const std::vector<float> actual = multiply(program, WideCodes(), inputs, rows);
      for (size_t i = 0; i < actual.size(); ++i) {
        double expected = 0;
        double magnitude = 0;
        for (int column = 0; column < kInputs; ++column) {
          const double term =
              double{inputs[i / kOutputs * kInputs + column]} * weights[i % kOutputs * kInputs + column];
          expected += term;
          magnitude += std::abs(term);
        }
        // No term passes through more than 64 roundings.
        ASSERT_NEAR(actual[i], expected, 64 * 0x1p-24 * magnitude)
            << "output " << i << " of " << rows << " rows";
      }
    }
  }
}

TEST_P(CpuQuantized, AWideRowHasTheSameBitsAloneAndInABatch) {
  // AMX takes it in three stretches.
  constexpr int kWidth = 17 * 128;
  const std::vector<float> inputs = exact_inputs(kWidth);
  const std::vector<float> last(inputs.end() - kWidth, inputs.end());
  for (const WeightFormat& format :
       std::vector<WeightFormat>{{kInt4, 128, true}, {kInt4, kWidth}, {kInt8, kWidth, true}, {kFp4, 32}}) {
    const Program program = product_program(format, kWidth);
    const std::vector<float> together = multiply(program, WideCodes(), inputs, kRows);
    EXPECT_EQ(std::vector(together.end() - kOutputs, together.end()), multiply(program, WideCodes(), last, 1))
        << "coding " << static_cast<int>(format.coding) << ", groups of " << format.group_size;
  }
}

TEST_P(CpuQuantized, AnInputThatIsNotFiniteSpoilsItsRowAlone) {
  for (const Coding coding : {kInt4, kInt8, kFp8, kFp4}) {
    for (const float bad : {NAN, -INFINITY}) {
      std::vector<float> inputs = exact_inputs();
      inputs[77] = bad;
      std::fill_n(&inputs[kInputs], 64, 0.0F);
      std::fill_n(&inputs[kInputs + 64], 32, 1e-44F);
      const std::vector<float> out = multiply(product_program({coding, 128}), WideCodes(), inputs, 2);
      EXPECT_EQ(std::count_if(out.begin(), out.begin() + kOutputs, is_finite), 0);
      EXPECT_EQ(std::count_if(out.begin() + kOutputs, out.end(), is_finite), kOutputs);
    }
  }
}

TEST_P(CpuQuantized, AWeightOfNaNSpoilsItsOutputAlone) {
  WideCodes weights;
  weights.nan_row = 0;
  for (const Coding coding : {kFp8, kFp8E5M2}) {
    const std::vector<float> out = multiply(product_program({coding, 128}), weights, exact_inputs(), 1);
    EXPECT_TRUE(std::isnan(out[0]));
    EXPECT_EQ(std::ranges::count_if(out, is_finite), kOutputs - 1);
  }
}

TEST_P(CpuQuantized, AKeyOrValueThatIsNotFiniteReachesEveryTokenThatSeesIt) {
  constexpr AttentionShape kShape{1, 1, 32};
  constexpr int kBadRow = 5;
  Program program = comparison::attention_program({kShape});
  const auto store =
      static_cast<int>(std::ranges::find_if(program.operations,
                                            [](const Operation& operation) {
                                              return std::holds_alternative<op::RotateAndCache>(operation);
                                            }) -
                       program.operations.begin());
  const auto attention = std::get<op::Attention>(program.operations[store + 1]);
  for (const CacheFormat format :
       {CacheFormat::kFloat, CacheFormat::kInt8, CacheFormat::kInt4, CacheFormat::kFp8}) {
    program.cache_format = format;
    const std::unique_ptr<Backend> backend = tested();
    backend->load(program, kLimits, kPages, *random_weights());
    for (const int column : {kShape.head_size + 3, 2 * kShape.head_size + 3}) {
      for (const float bad : {NAN, INFINITY, -INFINITY}) {
        backend->run_operations(plan(kRows), 0, store);
        static_cast<float*>(backend->view(attention.qkv).data)[kBadRow * kShape.qkv_width() + column] = bad;
        backend->run_operations(plan(kRows), store, store + 2);
        const std::vector<float> out = backend->read_buffer(attention.out, kRows);
        for (int row = 0; row < kRows; ++row) {
          ASSERT_EQ(is_finite(out[row * kShape.head_size + 3]), row < kBadRow)
              << "format " << static_cast<int>(format) << ", " << bad << " in column " << column << ", row "
              << row;
        }
      }
    }
  }
}

TEST_P(CpuQuantized, PagesHoldOnlyCodesAndTheirScales) {
  Program program = comparison::attention_program({{4, 2, 64}});
  for (const auto& [format, vector_bytes] : {std::pair{CacheFormat::kFloat, 128},
                                             {CacheFormat::kInt8, 64 + 4},
                                             {CacheFormat::kFp8, 64 + 4},
                                             {CacheFormat::kInt4, 32 + 4}}) {
    program.cache_format = format;
    EXPECT_EQ(tested()->measure(program, kLimits).page_bytes,
              kLimits.page_tokens * (4 + 2 * 2 * vector_bytes));
  }
}

TEST_P(CpuQuantized, Fp4TakesFourBitsAndAByteForEachGroup) {
  Program program = product_program({kFp4, 32});
  program.weights[0].rows = 256;
  EXPECT_EQ(tested()->measure(program, kLimits).weight_bytes, 256 * (kInputs / 2 + kInputs / 32));
}

TEST_P(CpuQuantized, GroupsThatDoNotFitAreRefused) {
  for (const int group_size : {0, 48, 256}) {
    EXPECT_THAT(
        [&] {
          tested()->measure(product_program({kInt4, group_size}), kLimits);
        },
        testing::ThrowsMessage<Error>(testing::HasSubstr(fmt::format("groups of {}", group_size))));
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, CpuQuantized, testing::ValuesIn(cpu_backends()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace lanner
