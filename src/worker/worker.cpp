#include "worker/worker.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <thread>

#include "backend/rank_group.h"
#include "model/model.h"
#include "model/mtp.h"
#include "program/shard.h"
#include "worker/backend_limits.h"
#include "worker/channel.h"
#include "worker/draft.h"
#include "worker/protocol.h"

namespace lanner {
namespace {

using namespace std::chrono_literals;

class Worker {
 public:
  Worker(Channel& channel, JobDevice device) : channel_(channel), device_(std::move(device)) {}

  void serve() {
    while (!channel_.closed()) {
      // With room for another step, watch both the device and the socket, so that neither waits long.
      if (in_flight_ == kMaxStepsInFlight || (in_flight_ > 0 && model()->ready())) {
        finish_step();
      } else if (const std::optional<Message> message = channel_.receive(in_flight_ > 0 ? 20us : 1h)) {
        handle_or_fail(*message);
      }
    }
  }

 private:
  template <typename T>
  void reply(const T& message) {
    channel_.send(MessageType::kReply, wire::encode(message));
    channel_.flush();
  }

  // After a failure, what is left in flight is of no use.
  void finish_step() {
    const int others = std::exchange(in_flight_, 0) - 1;
    reply(model()->collect());
    in_flight_ = others;
  }

  // The engine blames a failure on the first step that has no reply, so those that have ended get theirs.
  void handle_or_fail(const Message& message) {
    try {
      handle(message);
    } catch (const Error&) {
      while (in_flight_ > 0 && model()->ready()) finish_step();
      throw;
    }
  }

  void handle(const Message& message) {
    switch (message.type) {
      case MessageType::kOpen:
        return open(wire::decode<OpenRequest>(message.payload));
      case MessageType::kMeasure:
        return measure(wire::decode<MeasureRequest>(message.payload));
      case MessageType::kLoad:
        return load(wire::decode<LoadRequest>(message.payload));
      case MessageType::kStep:
        return launch(wire::decode<StepPlan>(message.payload));
      case MessageType::kMasks:
        return sample(wire::decode<std::vector<uint32_t>>(message.payload));
      case MessageType::kDraft:
        return reply(draft_ ? draft_->run(wire::decode<DraftRequest>(message.payload))
                            : std::vector<StepResult>());
      case MessageType::kAdapter:
        return reply(load_adapter(wire::decode<AdapterRequest>(message.payload)));
      case MessageType::kQuantize:
        quantize(wire::decode<QuantizeJob>(message.payload), device_for_job());
        return reply(true);
      case MessageType::kCompare:
        return reply(compare(wire::decode<CompareJob>(message.payload), device_for_job()));
      default:
        fail(ErrorKind::kInternal, "the worker got a message that only the engine takes");
    }
  }

  void open(const OpenRequest& request) {
    if (request.protocol_version != kProtocolVersion) {
      fail(ErrorKind::kInternal,
           "the worker program comes from another version of Lanner; rebuild or reinstall");
    }
    // The other ranks would only repeat the first one's warnings.
    const bool is_heard = request.rank.index == 0 || request.log_level == LogLevel::kDebug;
    set_log_level(is_heard ? request.log_level : std::max(request.log_level, LogLevel::kError));
    rank_ = request.rank;
    ranks_.emplace(request.rank, map_rank_memory(kWorkerRanksFd, request.rank.count), &pulse_->waits);
    device_.options = {request.dtype, request.threads, request.graphs,       &pulse_->progress,
                       request.gpu,   &*ranks_,        request.deterministic};
    model_.emplace().backend = device_.make_backend(device_.options);
    model()->check_collectives();
    reply(model()->device());
  }

  // A job makes back ends of its own.
  const JobDevice& device_for_job() {
    model_.reset();
    device_.options.ranks = nullptr;
    device_.report = [this](std::string_view stage, int64_t done, int64_t total) {
      channel_.send(MessageType::kProgress, wire::encode(JobProgress{std::string(stage), done, total}));
      channel_.flush();
    };
    return device_;
  }

  void measure(const MeasureRequest& request) {
    const Program& program = model().program;
    if (program.operations.empty()) open_models(request);
    MemoryNeeds needs = model()->measure(program, backend_limits(request.limits, program));
    if (draft_) needs += draft_->measure(request.limits);
    reply(needs);
  }

  void open_models(const MeasureRequest& request) {
    const Json config = Json::parse(request.model.config);
    Program whole = build_model(config).program;
    std::optional<Program> head;
    if (request.multi_token_head) {
      head = build_multi_token_head(config, whole);
      expose_final_norm(whole);
    }
    pooling_ = request.pooling;
    if (pooling_) expose_hidden_states(whole, *pooling_);
    model().open(std::move(whole), request.model);
    Program& program = model().program;
    program.cache_format = request.cache_format;
    const Weight embedding = program.weights[std::get<op::Embed>(program.operations.front()).table];
    program = shard_program(std::move(program), rank_);
    adapter_slots_ = request.adapter_room.count;
    if (adapter_slots_ > 0) add_adapter_room(program, request.adapter_room);
    if ((request.draft.config.empty() && !head) || rank_.index != 0) return;
    BackendOptions alone = device_.options;
    alone.ranks = nullptr;
    alone.dtype = model()->device().dtype;
    alone.threads = model()->device().processors;
    with_context(head ? "the multi-token head" : "the draft model", [&] {
      if (head) {
        draft_.emplace(device_.make_backend(alone), request.model, model(), *std::move(head));
      } else {
        draft_.emplace(device_.make_backend(alone), request.draft, model(), embedding);
      }
    });
  }

  void load(const LoadRequest& request) {
    const Program& program = model().program;
    model().load(backend_limits(request.limits, program), request.pages);
    if (draft_) draft_->load(request.limits, request.pages);
    if (program.vision) pixels_ = {kWorkerPixelsFd, program.vision->geometry, request.limits};
    reply(model()->device());
  }

  // A fault in the files fails only the call. One of the device ends the worker, as ever.
  ErrorReply load_adapter(const AdapterRequest& request) {
    if (request.slot < 0 || request.slot >= adapter_slots_) {
      return {ErrorKind::kInvalidArgument, fmt::format("there is room for {} adapters", adapter_slots_)};
    }
    bool is_writing = false;
    try {
      read_adapter(request.folder, model().program, [&](WeightId stack, const std::vector<float>& values) {
        is_writing = true;
        model()->write_matrix(stack, request.slot, values);
        is_writing = false;
        ++pulse_->progress;
      });
      return {};
    } catch (const std::exception& cause) {
      if (is_writing) throw;
      const auto* error = dynamic_cast<const Error*>(&cause);
      return {error != nullptr ? error->kind() : ErrorKind::kBadFile, cause.what()};
    }
  }

  void launch(StepPlan plan) {
    const uint8_t* pixels = pixels_.next();
    if (!plan.vision.empty()) model()->encode(plan.vision, pixels);
    model()->forward(plan);
    unsampled_ = std::move(plan);
    if (!unsampled_.needs_masks()) sample({});
  }

  void sample(std::vector<uint32_t> masks) {
    unsampled_.masks = std::move(masks);
    model()->sample(unsampled_);
    if (pooling_ || !unsampled_.wanted_logits.empty() || !unsampled_.wanted_states.empty()) {
      // At once, since the next step overwrites the buffers.
      while (in_flight_ > 0) finish_step();
      return reply(collect_with_rows(unsampled_));
    }
    ++in_flight_;
  }

  StepResult collect_with_rows(const StepPlan& plan) {
    StepResult result = model()->collect();
    if (rank_.index != 0) return result;
    const Program& program = model().program;
    result.logits = pick_rows(program.logits, plan.wanted_logits);
    if (!plan.wanted_states.empty()) result.states = pick_rows(sampled_states(program), plan.wanted_states);
    if (!pooling_) return result;
    const BufferId buffer = program.hidden.value_or(0);
    const int rows = hidden_rows(*pooling_, plan);
    result.pooled =
        pool_step(*pooling_, plan, rows > 0 ? model()->read_buffer(buffer, rows) : std::vector<float>(),
                  program.buffers[buffer].width);
    return result;
  }

  // Moves the rows, which ascend, to the buffer's front, so that no others leave the device.
  std::vector<float> pick_rows(BufferId buffer, std::span<const int32_t> rows) {
    if (rows.empty()) return {};
    const BufferView view = model()->view(buffer);
    for (int place = 0; place < std::ssize(rows); ++place) {
      if (rows[place] != place)
        model()->copy(row_of(view, place), row_of(view, rows[place]), row_of(view, 1) - row_of(view, 0));
    }
    return model()->read_buffer(buffer, static_cast<int>(rows.size()));
  }

  LoadedProgram& model() {
    if (!model_) fail(ErrorKind::kInternal, "the worker has no device open");
    return *model_;
  }

  Channel& channel_;
  JobDevice device_;
  std::shared_ptr<Pulse> pulse_ = map_pulse(kWorkerPulseFd);
  Rank rank_;
  std::optional<RankGroup> ranks_;
  PixelExchange pixels_;
  std::optional<LoadedProgram> model_;
  std::optional<Draft> draft_;
  std::optional<Pooling> pooling_;
  int adapter_slots_ = 0;
  StepPlan unsampled_;  // the last step whose forward pass was launched
  int in_flight_ = 0;   // sampled, and not yet collected
};

// Ends the process as soon as the engine has gone, even in the middle of a load or a step.
void exit_with_engine() {
  // This fires whenever the thread that started us ends, so it must not kill. It wakes a suspended worker.
  prctl(PR_SET_PDEATHSIG, SIGCONT);
  std::thread([engine = getppid()] {
    // A child that the engine's process forked would keep the socket open.
    constexpr int kParentCheckMs = 500;
    pollfd socket{kWorkerSocketFd, POLLRDHUP, 0};
    while (poll(&socket, 1, kParentCheckMs) <= 0 && getppid() == engine) {
    }
    _exit(0);
  }).detach();
}

[[noreturn]] void serve_engine(const JobDevice& device) {
  // Signals sent to the whole process group are for the front end, which may want to drain first.
  std::signal(SIGINT, SIG_IGN);
  std::signal(SIGTERM, SIG_IGN);
  // Inherited sockets would keep the front end's ports and connections open.
  syscall(SYS_close_range, kFirstFreeWorkerFd, ~0U, 0);
  exit_with_engine();

  Channel channel{UniqueFd(kWorkerSocketFd)};
  // Outlives the handlers: tearing down a faulted device could hang before the cause is told.
  std::optional<Worker> worker;
  ErrorReply failure;
  try {
    worker.emplace(channel, device).serve();
    _exit(0);
  } catch (const Error& error) {
    failure = {error.kind(), error.what()};
  } catch (const std::bad_alloc&) {
    failure = {ErrorKind::kOutOfMemory, "the worker ran out of host memory"};
  } catch (const std::exception& error) {
    failure = {ErrorKind::kInternal, error.what()};
  }
  channel.send(MessageType::kError, wire::encode(failure));
  channel.flush();
  _exit(1);
}

Json describe(BackendFactory make_backend, int (*count_gpus)()) {
  try {
    const DeviceInfo device = make_backend({})->device();
    return Json::Object{{"name", device.name},
                        {"free_bytes", device.free_bytes},
                        {"gpus", count_gpus != nullptr ? count_gpus() : 0}};
  } catch (const Error& error) {
    return Json::Object{{"error", error.what()}};
  }
}

}  // namespace

int run_worker(int argc, char** argv, const JobDevice& device, int (*count_gpus)()) {
  const std::string_view mode = argc == 2 ? argv[1] : "";
  if (mode == "--serve") serve_engine(device);
  if (mode == "--describe") {
    std::puts(describe(device.make_backend, count_gpus).dump().c_str());
    return 0;
  }
  std::fputs("Lanner starts this program by itself. Pass --describe to see its device.\n", stderr);
  return 2;
}

}  // namespace lanner
