#include "engine/startup.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "base/log.h"
#include "base/system.h"
#include "engine/eagle_drafter.h"
#include "engine/model_drafter.h"
#include "engine/ngram_drafter.h"
#include "engine/parameters.h"
#include "engine/remedies.h"
#include "engine/settings.h"
#include "program/shard.h"
#include "worker/backend_limits.h"

namespace lanner {
namespace {

namespace fs = std::filesystem;

// The second is how WSL offers its GPUs.
bool has_gpu_driver() { return fs::exists("/dev/nvidiactl") || fs::exists("/dev/dxg"); }

// Says when a rank's death, stall or fault came. A fault in a file or a setting speaks for itself.
auto during(std::string_view activity, const auto& work) {
  try {
    return work();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInternal) throw;
    fail(error.kind(), "the engine failed while {}: {}", activity, error.what());
  }
}

OpenWorkers open_device(std::string_view device, DType dtype, const EngineConfig& config) {
  const fs::path program = worker_program(device);
  if (!fs::exists(program)) {
    fail(ErrorKind::kUnsupported, "{} is missing; {}", program.string(),
         device == "cuda" ? "build with nvcc on PATH, or pass --device cpu"
                          : "set LANNER_WORKER_DIR to the folder that holds it");
  }
  auto workers = std::make_unique<Workers>(program, config.tp, Watchdog::Duration(config.stall_timeout_s));
  for (int index = 0; index < config.tp; ++index) {
    const Rank rank{index, config.tp};
    const OpenRequest request{
        .log_level = log_level(),
        .dtype = dtype,
        .threads = config.threads > 0 ? std::max(1, rank.share_of(config.threads).size()) : 0,
        .graphs = !config.eager_mode,
        .rank = rank,
        .gpu = config.devices.empty() ? index : config.devices[index],
        .deterministic = config.deterministic};
    workers->send_to(index, MessageType::kOpen, wire::encode(request));
  }
  std::vector<DeviceInfo> devices = during("starting", [&] { return workers->await<DeviceInfo>(); });
  return {std::move(workers), std::move(devices)};
}

OpenWorkers open_best_device(DType dtype, const EngineConfig& config) {
  if (has_gpu_driver() && !fs::exists(worker_program("cuda"))) {
    log(LogLevel::kWarning, "this machine has a GPU, but Lanner was built without CUDA and will use the CPU");
  } else if (has_gpu_driver()) {
    try {
      return open_device("cuda", dtype, config);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kNotFound) {
        fail(error.kind(), "the GPU cannot be used: {}; pass --device cpu to do without it", error.what());
      }
      log(LogLevel::kWarning, "{}; using the CPU", error.what());
    }
  }
  return open_device("cpu", dtype, config);
}

// Refuses a plan that has no cache, and says where one falls short of the settings.
void review(const MemoryPlan& plan, const EngineConfig& config, std::span<const Remedy> remedies) {
  const std::string shortfall = plan.fits() ? "" : explain_shortfall(config, plan, remedies);
  if (plan.pages == 0) throw Error(ErrorKind::kOutOfMemory, shortfall);
  log(LogLevel::kInfo, "{}: {} free; weights {}, workspace {}, cache {} for {} tokens", plan.device.name,
      format_bytes(plan.device.free_bytes), format_bytes(plan.needs.weight_bytes),
      format_bytes(plan.needs.workspace_bytes), format_bytes(plan.cache_bytes(plan.needs)),
      plan.cache_tokens());
  if (plan.has_shrunk()) {
    log(LogLevel::kWarning,
        "memory is short, so a step is held to {} tokens and {} sequences, instead of {} and {}",
        plan.limits.max_tokens, plan.limits.max_sequences, plan.asked.max_tokens, plan.asked.max_sequences);
  } else if (plan.limits.max_sequences < plan.asked.max_sequences) {
    log(config.max_batch_size ? LogLevel::kWarning : LogLevel::kInfo,
        "a step is held to {} sequences instead of {}, since the cache has room for {} recurrent states of "
        "{}",
        plan.limits.max_sequences, plan.asked.max_sequences, plan.limits.states,
        format_bytes(plan.needs.state_bytes));
  }
  if (config.max_prefill_token_num &&
      plan.limits.max_tokens > std::max(*config.max_prefill_token_num, plan.asked.max_sequences)) {
    log(LogLevel::kWarning, "--max-prefill-token-num is raised to {}, since one step must feed a whole image",
        plan.limits.max_tokens);
  }
  if (plan.limits.session_len < plan.asked.session_len) {
    log(LogLevel::kWarning, "the session length is lowered to {} from {}, since {}", plan.limits.session_len,
        plan.asked.session_len,
        !plan.fits() ? shortfall
                     : "the cache holds no more; raise --cache-max-entry-count or --max-cache-tokens, or set "
                       "--quant-policy");
  }
}

ModelTraits traits_of(const WorkerModel& model) {
  const Program& program = model.model.program;
  ModelTraits traits{
      .page_window = program.page_window, .sees_spans = sees_spans(program), .pooling = model.pooling};
  if (const DynamicRope& rope = model.model.dynamic_rope; rope.has_long_frequencies) {
    traits.short_rope_length = rope.trained_length;
    traits.long_stretch = rope.stretch(rope.trained_length + 1);
  }
  return traits;
}

bool caches_latents(const Program& program) {
  return std::ranges::any_of(program.operations, [](const Operation& operation) {
    return std::holds_alternative<op::LatentAttention>(operation);
  });
}

double count_parameters(const Program& program) {
  return parameters_read(program, Rows::kTokens) + parameters_read(program, Rows::kSampled);
}

void add_drafter(const WorkerModel& model, const EngineConfig& config, LoadedWorkers& loaded) {
  // A row's arithmetic, beside the time that reading the weights takes.
  constexpr double kGpuRowCost = 0.02;
  constexpr double kCpuRowCost = 0.12;
  const bool is_gpu = loaded.devices.front().is_gpu;
  StepCosts costs{.row = is_gpu ? kGpuRowCost : kCpuRowCost};
  if (model.draft == nullptr) {
    loaded.drafter = std::make_unique<NgramDrafter>();
  } else {
    costs.draft = config.tp * count_parameters(model.draft->program) / count_parameters(model.model.program);
    const auto run = [workers = loaded.workers.get()](const DraftRequest& request) {
      return with_context("in the draft model", [&] {
        return workers->call<std::vector<StepResult>>(MessageType::kDraft, request).front();
      });
    };
    DraftDevice device{draft_limits(loaded.plan.limits), loaded.plan.pages, model.draft->program.vocab_size(),
                       run};
    if (model.draft->program.hidden) {
      loaded.drafter = std::make_unique<EagleDrafter>(std::move(device));
    } else {
      loaded.drafter = std::make_unique<ModelDrafter>(std::move(device));
    }
  }
  loaded.speculation = {loaded.drafter.get(), config.speculative.num_draft_tokens.value_or(kDefaultGuesses),
                        costs, loaded.vocab_size};
  if (loaded.speculation.least_chance(1) > DraftRecord::kFirstChance) {
    log(LogLevel::kWarning,
        "the draft model takes {:.0f}% of the model's time, too much to gain by; it will not be used",
        100 * costs.draft);
  }
}

}  // namespace

fs::path worker_program(std::string_view device) {
  const fs::path folder = environment("LANNER_WORKER_DIR").value_or(installed_directory());
  return folder / fmt::format("lanner-worker-{}", device);
}

std::string OpenWorkers::describe() const {
  if (devices.size() == 1) return devices.front().name;
  std::set<std::string> names;
  for (const DeviceInfo& device : devices) names.insert(device.name);
  return fmt::format("{} ranks on {}", devices.size(), fmt::join(names, " and "));
}

OpenWorkers open_workers(DType dtype, const EngineConfig& config) {
  OpenWorkers open =
      config.device == "auto" ? open_best_device(dtype, config) : open_device(config.device, dtype, config);
  if (const DType taken = open.devices.front().dtype; taken != dtype) {
    log(LogLevel::kWarning, "{} has no {}, so the model runs in {}", open.devices.front().name,
        to_string(dtype), to_string(taken));
  }
  return open;
}

LoadedWorkers start_workers(const WorkerModel& model, const EngineConfig& config) {
  return load_workers(open_workers(model.dtype, config), model, config, 0);
}

LoadedWorkers load_workers(OpenWorkers open, WorkerModel model, const EngineConfig& given, int replica) {
  const EngineConfig config = replica_config(given, replica);
  if (model.pooling && config.speculative.is_on()) {
    fail(ErrorKind::kInvalidArgument,
         "an embedding model makes no tokens to guess; leave out --speculative-*");
  }
  LoadedWorkers loaded{std::move(open)};
  Workers& workers = *loaded.workers;
  const std::vector<DeviceInfo>& devices = loaded.devices;

  const auto files = [&](const Json& json, const fs::path& folder, const std::string& format) {
    return ModelFiles{json.dump(), config.load_format == "dummy" ? "" : folder.string(), format};
  };
  MeasureRequest measure{.model = files(model.config, model.folder, config.model_format),
                         .cache_format = parse_cache_format(config.quant_policy),
                         .pooling = model.pooling,
                         .adapter_room = model.adapter_room};
  if (measure.cache_format != CacheFormat::kFloat && caches_latents(model.model.program))
    log(LogLevel::kWarning, "--quant-policy has no effect, since this model's latents stay in 16 bits");
  if (model.draft != nullptr) measure.draft = files(model.draft->config, model.draft->folder, "");
  const std::optional<DraftModel> own = own_draft(model.config, model.model, config);
  if (own) {
    model.draft = &*own;
    measure.multi_token_head = true;
  }
  loaded.plan = plan_memory(config, model.model, devices, [&](const StepLimits& limits) {
    measure.limits = limits;
    return during("loading", [&] { return workers.call<MemoryNeeds>(MessageType::kMeasure, measure); });
  });
  const ModelShape shape{model.config, model.model, model.draft, model.pooling, model.adapter_room};
  review(loaded.plan, config, find_remedies(shape, given, replica, devices, loaded.plan));
  loaded.vocab_size = model.model.program.vocab_size();
  loaded.traits = traits_of(model);
  if (loaded.plan.limits.guess_rows > 0) add_drafter(model, config, loaded);
  if (const std::optional<VisionProgram>& vision = model.model.program.vision) {
    loaded.tower = describe_tower(shard_program(model.model.program, {0, config.tp}));
    loaded.pixels = {workers.pixels_fd(), vision->geometry, loaded.plan.limits};
  }

  const LoadRequest load{loaded.plan.limits, loaded.plan.pages};
  const auto after = during("loading", [&] { return workers.call<DeviceInfo>(MessageType::kLoad, load); });
  for (size_t rank = 0; rank < devices.size(); ++rank) {
    loaded.device_bytes = std::max(loaded.device_bytes, devices[rank].free_bytes - after[rank].free_bytes);
  }
  return loaded;
}

}  // namespace lanner
