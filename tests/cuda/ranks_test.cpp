// Ranks on one card. Each is a thread here, and a process in the product.
#include <gmock/gmock.h>

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <random>
#include <thread>

#include "backend/cuda/collectives.h"
#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/gather_plan.h"
#include "backend/cuda/kernels.h"
#include "backend/cuda/nccl_library.h"
#include "backend/vision_cases.h"
#include "base/error.h"
#include "cuda/batchings.h"
#include "cuda/decoder.h"
#include "program/shard.h"

#if __has_include(<nccl.h>)
#include <nccl.h>
using Nccl = lanner::cuda::NcclLibrary;
static_assert(sizeof(Nccl::UniqueId) == sizeof(ncclUniqueId) && sizeof(Nccl::Result) == sizeof(ncclResult_t));
static_assert(int(Nccl::Result::kSuccess) == ncclSuccess && int(Nccl::Result::kInProgress) == ncclInProgress);
static_assert(int(Nccl::Type::kByte) == ncclUint8 && int(Nccl::Reduction::kSum) == ncclSum);
static_assert(int(Nccl::Type::kFloat16) == ncclFloat16 && int(Nccl::Type::kBFloat16) == ncclBfloat16);
#endif

namespace lanner {
namespace {

using comparison::Case;
using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

// False only when there is no GPU, or these kernels lack the type: a GPU that cannot be used fails the test.
bool gpu_runs(DType dtype) {
  try {
    return make_cuda_backend({.dtype = dtype})->device().dtype == dtype;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kNotFound) throw;
    return false;
  }
}

std::vector<RankGroup> make_groups(int count) {
  const size_t bytes = round_up(RankGroup::shared_bytes(count), 64);
  const std::shared_ptr<std::byte> memory(static_cast<std::byte*>(std::aligned_alloc(64, bytes)), std::free);
  std::fill_n(memory.get(), bytes, std::byte{0});
  std::vector<RankGroup> groups;
  groups.reserve(count);
  for (int index = 0; index < count; ++index) groups.emplace_back(Rank{index, count}, memory);
  return groups;
}

// An exception ends the program with its text, since the other ranks would wait for ever.
void on_each_rank(size_t count, const std::function<void(int)>& work) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (size_t index = 0; index < count; ++index) threads.emplace_back(work, index);
}

// Collectives that change nothing, wherever a shard has them.
Program with_lone_collectives(Program program) {
  const auto add_like = [&](BufferId id) {
    program.buffers.push_back(Buffer(program.buffers[id]));
    return static_cast<BufferId>(program.buffers.size()) - 1;
  };
  for (Operation operation : std::exchange(program.operations, {})) {
    std::optional<Operation> collective;
    auto* linear = std::get_if<op::Linear>(&operation);
    if (auto* embed = std::get_if<op::Embed>(&operation)) {
      const BufferId out = std::exchange(embed->out, add_like(embed->out));
      collective = op::GatherRanks{embed->out, {0, program.buffers[out].width}, out};
    } else if (linear != nullptr && linear->epilogue == op::Epilogue::kAdd) {
      const BufferId residual = std::exchange(linear->out, add_like(linear->out));
      linear->epilogue = op::Epilogue::kStore;
      collective = op::SumRanks{linear->out, residual};
    } else if (linear != nullptr && linear->epilogue == op::Epilogue::kSiluGate) {
      collective = op::SumRanks{linear->out};
    }
    program.operations.push_back(operation);
    if (collective) program.operations.push_back(*collective);
  }
  return program;
}

// Gives each rank its shard, and requires that all answer alike.
class Ranks final : public Backend {
 public:
  Ranks(int count, const BackendOptions& options)
      : groups_(make_groups(count)), programs_(count), backends_(count) {
    each([&](int rank) {
      BackendOptions own = options;
      own.ranks = &groups_[rank];
      backends_[rank] = make_cuda_backend(own);
    });
  }

  DeviceInfo device() const override { return backends_[0]->device(); }
  MemoryNeeds measure(const Program& program, const StepLimits& limits) const override {
    return backends_[0]->measure(shard_program(program, groups_[0].rank()), limits);
  }
  void check_collectives() override {
    each([&](int rank) { backends_[rank]->check_collectives(); });
  }
  void load(const Program& program, const StepLimits& limits, int pages,
            const WeightSource& weights) override {
    each([&](int rank) {
      programs_[rank] =
          groups_.size() == 1 ? with_lone_collectives(program) : shard_program(program, groups_[rank].rank());
      backends_[rank]->load(programs_[rank], limits, pages, weights);
    });
  }
  // Whole passes only: a shard's tower has more operations.
  void encode(const VisionStep& step, const uint8_t* pixels) override {
    VisionStep whole = step;
    whole.end_operation = static_cast<int32_t>(programs_[0].vision->operations.size());
    each([&](int rank) { backends_[rank]->encode(whole, pixels); });
  }
  void forward(const StepPlan& plan) override {
    each([&](int rank) { backends_[rank]->forward(plan); });
  }
  void sample(const StepPlan& plan) override {
    each([&](int rank) { backends_[rank]->sample(plan); });
  }
  bool ready() const override { return backends_[0]->ready(); }
  StepResult collect() override {
    std::vector<StepResult> results(groups_.size());
    each([&](int rank) { results[rank] = backends_[rank]->collect(); });
    const auto same = [](const TokenValue& a, const TokenValue& b) {
      return a.token == b.token && a.value == b.value;
    };
    for (const StepResult& result : results) {
      EXPECT_TRUE(std::ranges::equal(result.tokens, results[0].tokens, same));
      EXPECT_TRUE(std::ranges::equal(result.top, results[0].top, same));
    }
    return results[0];
  }
  std::vector<float> read_features(int rows) const override { return backends_.back()->read_features(rows); }

  void copy(void* /*to*/, const void* /*from*/, size_t /*bytes*/) override { refuse(); }
  void run_operations(const StepPlan& /*plan*/, int /*first*/, int /*end*/) override { refuse(); }
  BufferView view(BufferId /*buffer*/) const override { refuse(); }
  std::vector<float> read_buffer(BufferId /*buffer*/, int /*rows*/) const override { refuse(); }
  void set_key_balance(int /*layer*/, const KeyBalance& /*balance*/) override { refuse(); }

 private:
  [[noreturn]] static void refuse() {
    fail(ErrorKind::kInternal, "calibration takes one rank's own numbering");
  }
  void each(const std::function<void(int)>& work) const { on_each_rank(groups_.size(), work); }

  std::vector<RankGroup> groups_;
  std::vector<Program> programs_;
  std::vector<std::unique_ptr<Backend>> backends_;
};

// A lone rank is made to use NCCL.
BackendUnderTest ranks_under_test(std::string name, int count, DType dtype, bool graphs = true,
                                  bool deterministic = false) {
  const auto make = [=](BackendOptions options) -> std::unique_ptr<Backend> {
    if (!gpu_runs(dtype)) return nullptr;
    options.graphs = graphs;
    options.deterministic |= deterministic;
    if (count == 1) setenv("LANNER_FORCE_NCCL", "1", 1);
    auto ranks = std::make_unique<Ranks>(count, options);
    unsetenv("LANNER_FORCE_NCCL");
    return ranks;
  };
  return {std::move(name), dtype, make};
}

class CudaRanks : public BackendCases {};

// Those in bfloat16 are skipped before Ampere.
INSTANTIATE_TEST_SUITE_P(OneCard, CudaRanks,
                         testing::Values(ranks_under_test("nccl_graphs", 1, DType::kFloat16),
                                         ranks_under_test("nccl_eager", 1, DType::kBFloat16, false),
                                         ranks_under_test("staged_2", 2, DType::kFloat16),
                                         ranks_under_test("staged_3", 3, DType::kBFloat16),
                                         ranks_under_test("staged_4", 4, DType::kFloat16),
                                         ranks_under_test("deterministic_3", 3, DType::kFloat16, true, true)),
                         testing::PrintToStringParamName());

// Three and five decodes leave a graph padding rows. Of 101 logits, the third and fourth ranks have none.
const comparison::Schedule kSchedule{{21, 9, 1, 3, 40}, {1, 1, 1}, {}, {1, 1, 1, 1, 1}, {1, 7}, {1}};
constexpr DecoderSize kSize{.layers = 2, .width = 128, .shape = {9, 3, 64}};

std::vector<Case> dense_cases() {
  std::vector<Case> cases;
  cases.push_back(comparison::make_case("dense", decoder_program(kSize), kSchedule));
  cases[0].steps[0].samples.clear();
  return cases;
}

// As with act-order GPTQ, a rank picks its columns from those of all.
Program reordered_program() {
  Program program = decoder_program(kSize);
  for (Operation operation : std::exchange(program.operations, {})) {
    auto* linear = std::get_if<op::Linear>(&operation);
    if (linear != nullptr && linear->epilogue == op::Epilogue::kAdd) {
      const Buffer in = program.buffers[linear->in];
      op::Reorder reorder{linear->in, std::vector<int32_t>(in.width),
                          static_cast<BufferId>(program.buffers.size())};
      std::iota(reorder.order.begin(), reorder.order.end(), 0);
      std::ranges::shuffle(reorder.order, std::mt19937(1));
      program.buffers.push_back(in);
      program.operations.emplace_back(reorder);
      linear->in = reorder.out;
    }
    program.operations.push_back(operation);
  }
  return program;
}

std::vector<Case> reordered_cases() {
  std::vector<Case> cases;
  cases.push_back(comparison::make_case("reordered", reordered_program(), kSchedule));
  return cases;
}

std::vector<Case> packed_cases() {
  Program program = decoder_program(kSize);
  for (Weight& weight : std::span(program.weights).subspan(1)) {
    if (weight.columns > 1) weight.format = {Coding::kInt4, 64, true};
  }
  std::vector<Case> cases;
  cases.push_back(comparison::make_case("4 bits", program, kSchedule));
  return cases;
}

std::vector<Case> vision_cases() {
  std::vector<Case> cases;
  for (const Program& program : {comparison::tiled_tower_program(), comparison::windowed_tower_program()}) {
    cases.push_back(comparison::make_case(fmt::format("tower {}", cases.size()), program, kSchedule));
    StepPlan& first = cases.back().steps[0];
    first.vision = comparison::PassWriter(program).pass({{3, 3}, {3, 3}});
    first.features = first.vision.features;
    first.features.resize(first.tokens.size(), kNoFeature);
  }
  return cases;
}

TEST_P(CudaRanks, PassTheirCheck) { EXPECT_NO_THROW(tested()->check_collectives()); }
TEST_P(CudaRanks, MatchTheWholeDenseProgram) { comparison::check_all<dense_cases>(); }
TEST_P(CudaRanks, MatchTheWholeReorderedProgram) { comparison::check_all<reordered_cases>(); }
TEST_P(CudaRanks, MatchTheWholePackedProgram) { comparison::check_all<packed_cases>(); }
TEST_P(CudaRanks, MatchTheWholeVisionProgram) { comparison::check_all<vision_cases>(); }

TEST_P(CudaRanks, IgnoreTheBatchWhenDeterministic) {
  EXPECT_TRUE(comparison::is_batch_invariant(
      *GetParam().make({.dtype = GetParam().dtype, .deterministic = true}), decoder_program(kSize)));
}

class CudaLink : public testing::Test {
 protected:
  void SetUp() override {
    if (!gpu_runs(DType::kFloat16)) GTEST_SKIP() << "this machine has no GPU";
  }

  static cuda::Queue queue_on(const cuda::Stream& stream) {
    return {.stream = stream.get(), .dtype = DType::kFloat16, .generation = cuda::kernel_generation()};
  }
};

TEST_F(CudaLink, GathersAnOddVocabularyInSeveralRounds) {
  constexpr int kRows = 70;
  constexpr int kVocab = 92553;
  const std::vector<int32_t> starts{0, 46272, kVocab, kVocab};
  const cuda::GatherPlan plan = cuda::plan_gather(starts, true);
  ASSERT_LT(plan.round_rows, kRows);
  std::vector<float> whole(size_t{kRows} * kVocab);
  std::iota(whole.begin(), whole.end(), 0.0F);
  const auto bytes = static_cast<int64_t>(sizeof(float) * whole.size());
  std::vector<RankGroup> groups = make_groups(3);
  on_each_rank(groups.size(), [&](int rank) {
    const cuda::Stream stream = cuda::make_stream();
    const auto in = cuda::allocate_device(bytes, 0, "a test");
    const auto out = cuda::allocate_device(bytes, 0xFF, "a test");
    const auto scratch = cuda::allocate_device(plan.scratch_bytes(kRows), 0xFF, "a test");
    const auto link = cuda::make_staged_link(groups[rank]);
    std::vector<float> gathered(whole.size());
    cuda::check(cudaMemcpyAsync(in.get(), whole.data(), bytes, cudaMemcpyHostToDevice, stream.get()),
                "uploading");
    cuda::gather_ranks(
        *link, queue_on(stream), kRows,
        {in.get() + sizeof(float) * starts[rank], kVocab, starts, true, out.get(), kVocab, scratch.get()});
    cuda::check(cudaMemcpyAsync(gathered.data(), out.get(), bytes, cudaMemcpyDeviceToHost, stream.get()),
                "downloading");
    cuda::await(link.get(), stream.get(), "gathering");
    EXPECT_TRUE(gathered == whole) << "rank " << rank;
  });
}

TEST_F(CudaLink, ACheckNoticesOneLostValueAndGivesAdvice) {
  struct LossyLink : cuda::Link {
    using Link::Link;
    void sum(const cuda::Queue& queue, void* values, int64_t /*count*/) override {
      cuda::check(cudaMemsetAsync(static_cast<uint16_t*>(values) + 77, 0, 2, queue.stream), "losing a value");
    }
    void gather(const cuda::Queue& /*queue*/, std::byte* /*parts*/, int64_t /*part_bytes*/) override {}
    std::string advice() const override { return "Mend the link"; }
  };
  std::vector<RankGroup> groups = make_groups(1);
  LossyLink link(groups[0]);
  const cuda::Stream stream = cuda::make_stream();
  EXPECT_THAT([&] { cuda::check_link(link, queue_on(stream), false); },
              ThrowsMessage<Error>(AllOf(HasSubstr("summed value 77 is 0"), HasSubstr("Mend the link"))));
}

TEST_F(CudaLink, AGpuThatIsNotThereIsNotTakenForNoGpu) {
  EXPECT_THAT([] { make_cuda_backend({.gpu = 999}); },
              testing::Throws<Error>(AllOf(
                  testing::Property(&Error::kind, ErrorKind::kInvalidArgument),
                  testing::Property(&Error::what, AllOf(HasSubstr("GPU 999"), HasSubstr("--devices"))))));
}

// A fault poisons its process, so it gets a fresh one.
TEST_F(CudaLink, ATrapIsReportedAsTheGpusFault) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run_until_fault = [](const char* trap_at) {
    setenv("LANNER_TEST_GPU_TRAP", trap_at, 1);
    const Case steps = comparison::make_case("", decoder_program({}), {{40}, {1}, {1}});
    const std::unique_ptr<Backend> backend = make_cuda_backend({});
    try {
      BackendCases::run(*backend, steps.program, *random_weights(), steps.page_tokens, steps.steps);
    } catch (const Error& error) {
      std::fputs(error.what(), stderr);
      std::_Exit(1);
    }
    std::_Exit(0);
  };
  EXPECT_EXIT(run_until_fault("0:1"), testing::ExitedWithCode(1), "GPU 0 .* had a fault: .*cudaError");
  EXPECT_EXIT(run_until_fault("0:3"), testing::ExitedWithCode(1), "GPU 0 .* had a fault: .*cudaError");
  EXPECT_EXIT(run_until_fault("1:1"), testing::ExitedWithCode(0), "");
}

TEST(CudaErrors, ExplainADriverThatIsTooOld) {
  EXPECT_THAT([] { cuda::check(cudaErrorInsufficientDriver, "looking for a GPU"); },
              ThrowsMessage<Error>(AllOf(HasSubstr("driver is too old"), HasSubstr("needs driver 580"))));
}

TEST(NcclLibrary, SaysWhereToGetOneThatIsMissingOrWrong) {
  for (const char* file : {"libnccl-that-is-not-here.so", "libm.so.6"}) {
    EXPECT_THAT([&] { cuda::load_nccl(file); },
                ThrowsMessage<Error>(AllOf(HasSubstr(file), HasSubstr("LD_LIBRARY_PATH"))));
  }
}

TEST(NcclLibrary, HasEveryEntryPoint) {
  try {
    const cuda::NcclLibrary nccl = cuda::load_nccl();
    EXPECT_THAT(nccl.describe(cuda::NcclLibrary::Result::kInProgress), HasSubstr("in progress"));
  } catch (const Error& error) {
    ASSERT_THAT(error.what(), HasSubstr("could not be loaded"));
    GTEST_SKIP() << "this machine has no NCCL";
  }
}

}  // namespace
}  // namespace lanner
