// The flow of steps. One stream carries each step's upload, kernels and download, so the device needs one
// copy of the input and the results; the host has pinned copies for each step in flight.
#include "backend/cuda/cuda_backend.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <future>
#include <limits>
#include <map>

#include "backend/cuda/agreement.h"
#include "backend/cuda/collectives.h"
#include "backend/cuda/executor.h"
#include "backend/cuda/generation.h"
#include "backend/cuda/measure.h"
#include "backend/cuda/rank_kernels.h"
#include "backend/cuda/tower.h"
#include "backend/cuda/weight_upload.h"
#include "base/error.h"
#include "base/log.h"
#include "base/system.h"

namespace lanner {
namespace cuda {
namespace {

constexpr int32_t kNotDownloaded = std::numeric_limits<int32_t>::min();

Agreement agree_with(RankGroup* ranks, const Offer& own) {
  std::vector<Offer> offers(ranks != nullptr ? ranks->rank().count : 1, own);
  if (ranks != nullptr) ranks->gather_bytes(&own, sizeof(own), offers.data());
  return agree(offers);
}

std::unique_ptr<Link> make_link(const BackendOptions& options, const Agreement& agreed) {
  if (options.ranks == nullptr) return nullptr;
  if (agreed.nccl) return make_nccl_link(*options.ranks, options.gpu, agreed.shared_card);
  return agreed.shared_card ? make_staged_link(*options.ranks) : nullptr;
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(const BackendOptions& options, int most_capability)
      : options_(options), gpu_(open_gpu(options.gpu)), stream_(make_stream()) {
    const int generation = kernel_generation();
    const int capability = std::min(usable_capability(gpu_.capability, generation), most_capability);
    const Agreement agreed =
        agree_with(options.ranks, {.card = gpu_.uuid,
                                   .dtype = has_bfloat16(capability) ? options.dtype : DType::kFloat16,
                                   .graphs = options.graphs && !debug_,
                                   .forces_nccl = environment("LANNER_FORCE_NCCL") == "1"});
    options_.dtype = agreed.dtype;
    graphs_wanted_ = agreed.graphs;
    processor_ = {gpu_.multiprocessors, capability, CUDART_VERSION, options.deterministic,
                  capability == 90 && has_streamed_kernels()};
    queue_ = {.stream = stream_.get(),
              .dtype = agreed.dtype,
              .overlap = can_overlap(generation) && !debug_,
              .generation = generation,
              .streams = processor_.streams};
    if (capability == 90 && !processor_.streams) {
      log(LogLevel::kWarning, "this build lacks Hopper's faster kernels; put 90 in CMAKE_CUDA_ARCHITECTURES");
    }
    linear_ = std::make_unique<Multiplier>(agreed.dtype, processor_);
    link_ = make_link(options, agreed);
    note_progress();
  }

  // Steps in flight still use the memory that the members are about to free. Ending the link lets those end
  // that wait for another rank.
  ~CudaBackend() override {
    graphs_.clear();
    if (link_) link_->abort();
    static_cast<void>(cudaStreamSynchronize(stream_.get()));
  }

  DeviceInfo device() const override {
    DeviceInfo device = describe_gpu(gpu_.name, gpu_.capability, gpu_.multiprocessors, gpu_.total_bytes,
                                     processor_.cuda_version, options_.dtype);
    device.id = fmt::format("{:02x}", fmt::join(gpu_.uuid, ""));
    device.free_bytes = free_device_bytes();
    device.capability = processor_.capability;
    return device;
  }

  MemoryNeeds measure(const Program& program, const StepLimits& limits) const override {
    return measure_gpu(device(), program, limits, graphs_wanted_, rank().count, options_.deterministic,
                       processor_.streams);
  }

  void check_collectives() override {
    if (link_) on_device([&] { check_link(*link_, queue_, graphs_wanted_); });
    note_progress();
  }

  void load(const Program& program, const StepLimits& limits, int pages,
            const WeightSource& weights) override {
    const auto gathers = [](const Operation& operation) {
      return std::holds_alternative<op::GatherRanks>(operation);
    };
    if (!link_ && std::ranges::any_of(program.operations, gathers)) {
      fail(ErrorKind::kInternal, "a lone rank was given a shard of a program");
    }
    limits_ = limits;
    has_feature_store_ = program.vision.has_value();
    executor_ =
        std::make_unique<Executor>(program, limits, map_memory(program, limits, options_.dtype, processor_),
                                   pages, *linear_, link_.get(), debug_);
    const MemoryMap& map = executor_->map();
    if (program.vision && limits.max_patches > 0) {
      tower_ = std::make_unique<Tower>(*program.vision, limits, map, executor_->weights(),
                                       executor_->workspace(), queue_, *linear_, link_.get(), debug_);
    }
    // Planning and capturing need the weights' addresses, not their values.
    std::future<void> upload = std::async(std::launch::async, [&] {
      upload_weights(program, weights, map.weights, executor_->weights(), options_);
    });
    for (Flight& flight : flights_) {
      flight = {.input = allocate_pinned(map.workspace.input_bytes),
                .results = allocate_pinned(map.workspace.result_bytes),
                .masks = allocate_pinned(map.workspace.mask_bytes),
                .done = make_event()};
      if (tower_) flight.pass_input = allocate_pinned(map.workspace.pass_input_bytes);
    }
    if (options_.graphs) executor_->prepare();
    if (options_.graphs && tower_) tower_->prepare();
    if (graphs_wanted_) {
      for (const int rows : gpu_graph_sizes(limits)) capture(rows);
    }
    upload.get();
    check(cudaStreamSynchronize(stream_.get()), "loading the model");
  }

  void encode(const VisionStep& step, const uint8_t* pixels) override {
    if (!step.empty()) on_device([&] { tower().encode(step, pixels, next_flight().pass_input.get()); });
  }

  void forward(const StepPlan& plan) override {
    const auto rows = static_cast<int>(plan.tokens.size());
    const bool decodes_only = plan.sequences.size() == plan.tokens.size() && std::ssize(plan.samples) <= rows;
    const auto graph = decodes_only ? graphs_.find(padded_rows(rows)) : graphs_.end();
    on_device([&] {
      if (trap_at_ && trap_at_ == fmt::format("{}:{}", rank().index, launched_ + 1)) trap(queue_);
      const StepSize size = upload_step(plan, graph == graphs_.end() ? 0 : graph->first);
      if (graph != graphs_.end()) {
        check(cudaGraphLaunch(graph->second.get(), stream_.get()), "launching a graph");
      } else if (rows > 0) {
        executor_->forward(queue_, size);
      }
    });
  }

  void sample(const StepPlan& plan) override {
    Flight& flight = flights_[launched_ % kMaxStepsInFlight];
    flight.samples = static_cast<int>(plan.samples.size());
    flight.top_logprobs = plan.top_logprob_count();
    flight.tokens()->token = kNotDownloaded;
    on_device([&] {
      if (!plan.masks.empty()) upload_masks(plan.masks, flight.masks.get());
      if (flight.samples > 0) {
        Queue queue = queue_;
        queue.overlap &= plan.masks.empty();  // a kernel must not start beside the copy that it reads
        executor_->sample(queue, flight.samples);
      }
      // Never nothing, since its arrival shows that the step has ended.
      check(cudaMemcpyAsync(flight.results.get(), executor_->results(),
                            sizeof(TokenValue) * std::max(flight.samples + flight.top_logprobs, 1),
                            cudaMemcpyDeviceToHost, stream_.get()),
            "downloading a step's tokens");
      check(cudaEventRecord(flight.done.get(), stream_.get()), "ending a step");
    });
    ++launched_;
  }

  // A fault counts as ready, and collect() reports it.
  bool ready() const override {
    return collected_ < launched_ &&
           is_settled(link_.get(), flights_[collected_ % kMaxStepsInFlight].done.get());
  }

  StepResult collect() override {
    if (collected_ == launched_) fail(ErrorKind::kInternal, "no step is in flight");
    const Flight& flight = flights_[collected_++ % kMaxStepsInFlight];
    try {
      on_device([&] { await(link_.get(), flight.done.get(), "waiting for a step"); });
    } catch (const Error&) {
      // A fault fails every call, even about a step that had ended. It is then the next step's to report.
      if (fault() == cudaSuccess || (link_ && link_->failure()) || flight.tokens()->token == kNotDownloaded)
        throw;
    }
    note_progress();
    const TokenValue* tokens = flight.tokens();
    const TokenValue* top = tokens + flight.samples;
    return {.tokens = {tokens, top}, .top = {top, top + flight.top_logprobs}};
  }

  void copy(void* to, const void* from, size_t bytes) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream_.get()), "copying hidden states");
  }

  void write_matrix(WeightId stack, int index, const std::vector<float>& values) override {
    executor_->write_matrix(stack, index, values);
  }

  void run_operations(const StepPlan& plan, int first, int end) override {
    on_device([&] {
      executor_->forward(queue_, upload_step(plan, 0), first, end);
      await(link_.get(), stream_.get(), "running operations");
    });
  }

  BufferView view(BufferId buffer) const override { return executor_->view(buffer, options_.dtype); }

  std::vector<float> read_buffer(BufferId buffer, int rows) const override {
    check(cudaStreamSynchronize(stream_.get()), "waiting for copies");
    return executor_->read_buffer(buffer, options_.dtype, rows);
  }

  std::vector<float> read_features(int rows) const override { return tower().read_features(rows); }

  void set_key_balance(int layer, const KeyBalance& balance) override {
    executor_->set_key_balance(layer, balance);
  }

 private:
  struct Flight {
    PinnedMemory input;
    PinnedMemory pass_input;
    PinnedMemory results;
    PinnedMemory masks;
    Event done;
    int samples = 0;
    int top_logprobs = 0;

    TokenValue* tokens() const { return reinterpret_cast<TokenValue*>(results.get()); }
  };

  Rank rank() const { return options_.ranks != nullptr ? options_.ranks->rank() : Rank{}; }

  void note_progress() const {
    if (options_.progress != nullptr) ++*options_.progress;
  }

  cudaError_t fault() const {
    const cudaError_t status = cudaStreamQuery(stream_.get());
    return status == cudaErrorNotReady ? cudaSuccess : status;
  }

  // A kernel's fault fails some later call, and cuBLASLt or NCCL would report it as a failure of their own.
  void on_device(const auto& work) {
    if (link_) link_->set_busy(true);
    try {
      work();
    } catch (const Error& error) {
      const cudaError_t status = fault();
      if (status == cudaSuccess) throw;
      fail(ErrorKind::kInternal, "GPU {} ({}) had a fault: {} ({}). It showed in: {}{}", options_.gpu,
           gpu_.name, cudaGetErrorString(status), cudaGetErrorName(status), error.what(),
           debug_ ? "" : ". TM_DEBUG_LEVEL=DEBUG names the operation that caused it");
    }
    if (link_) link_->set_busy(false);
  }

  Flight& next_flight() {
    if (launched_ - collected_ == kMaxStepsInFlight) {
      fail(ErrorKind::kInternal, "{} steps are already in flight", kMaxStepsInFlight);
    }
    return flights_[launched_ % kMaxStepsInFlight];
  }

  Tower& tower() const {
    if (!tower_) fail(ErrorKind::kInternal, "no vision tower is loaded");
    return *tower_;
  }

  StepSize upload_step(const StepPlan& plan, int pad_to) {
    require_within_limits(plan);
    const MemoryMap& map = executor_->map();
    std::byte* staging = next_flight().input.get();
    const PackedStep packed =
        pack_step(plan, limits_.page_tokens, map.kinds, pad_to,
                  {staging, static_cast<size_t>(map.workspace.input_bytes)}, executor_->input(), map.parts);
    check(cudaMemcpyAsync(executor_->input(), staging, packed.bytes, cudaMemcpyHostToDevice, stream_.get()),
          "uploading a step");
    return packed.size;
  }

  void upload_masks(std::span<const uint32_t> masks, std::byte* staging) {
    if (std::cmp_greater(masks.size_bytes(), executor_->map().workspace.mask_bytes)) {
      fail(ErrorKind::kInternal, "a step has more masks than it may have sequences");
    }
    std::ranges::copy(std::as_bytes(masks), staging);
    check(cudaMemcpyAsync(executor_->masks(), staging, masks.size_bytes(), cudaMemcpyHostToDevice,
                          stream_.get()),
          "uploading a step's masks");
  }

  void capture(int rows) {
    const StepSize size = largest_decode_step(rows, executor_->map().kinds, executor_->map().parts);
    graphs_[rows] = capture_graph(stream_.get(), [&] { executor_->forward(queue_, size); });
    note_progress();
  }

  void require_within_limits(const StepPlan& plan) const {
    for (const int32_t feature : plan.features) {
      if (has_feature_store_ && (feature < kNoFeature || feature >= limits_.feature_rows)) {
        fail(ErrorKind::kInternal, "a step reads feature {} of {}", feature, limits_.feature_rows);
      }
    }
    const StepParts& parts = executor_->map().parts;
    for (const StepSequence& sequence : plan.sequences) {
      const int32_t state = std::max(sequence.state_in, sequence.state_out);
      if (parts.recurrent && state >= limits_.states) {
        fail(ErrorKind::kInternal, "a step uses state {} of {}", state, limits_.states);
      }
      if (parts.adapters > 0 && sequence.adapter >= parts.adapters) {
        fail(ErrorKind::kInternal, "a step uses adapter {} of {}", sequence.adapter, parts.adapters);
      }
    }
    if (std::ssize(plan.tokens) > limits_.max_tokens || std::ssize(plan.sequences) > limits_.max_sequences ||
        std::ssize(plan.samples) > limits_.max_samples ||
        plan.top_logprob_count() > std::ssize(plan.samples) * kMaxTopLogprobs) {
      fail(ErrorKind::kInternal,
           "a step of {} tokens, {} sequences, {} samples and {} logprobs exceeds its limits",
           plan.tokens.size(), plan.sequences.size(), plan.samples.size(), plan.top_logprob_count());
    }
  }

  BackendOptions options_;
  bool debug_ = environment("TM_DEBUG_LEVEL") == "DEBUG";
  std::optional<std::string> trap_at_ = environment("LANNER_TEST_GPU_TRAP");  // RANK:STEP
  bool graphs_wanted_ = false;
  Gpu gpu_;
  Processor processor_;
  Stream stream_;
  Queue queue_;
  std::unique_ptr<Multiplier> linear_;
  std::unique_ptr<Link> link_;
  StepLimits limits_;
  bool has_feature_store_ = false;
  std::unique_ptr<Executor> executor_;
  std::unique_ptr<Tower> tower_;
  std::map<int, Graph> graphs_;  // by rows
  std::array<Flight, kMaxStepsInFlight> flights_;
  uint64_t launched_ = 0;
  uint64_t collected_ = 0;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Backend> make_cuda_backend(const BackendOptions& options) {
  return make_older_cuda_backend(options, std::numeric_limits<int>::max());
}

std::unique_ptr<Backend> make_older_cuda_backend(const BackendOptions& options, int capability) {
  if (options.dtype == DType::kFloat32) {
    fail(ErrorKind::kUnsupported, "the CUDA back end computes in bfloat16 or float16, not float32");
  }
  return std::make_unique<cuda::CudaBackend>(options, capability);
}

}  // namespace lanner
