#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <map>
#include <memory>

#include "backend/cuda/measure.h"
#include "base/system.h"
#include "cli/commands.h"
#include "cli/model_flags.h"
#include "cli/terminal.h"
#include "engine/remedies.h"
#include "engine/replicas.h"
#include "engine/settings.h"
#include "hub/hub.h"
#include "pipeline/load_model.h"
#include "pipeline/model_assets.h"

namespace lanner {
namespace {

// An H100's, and the toolkit of releases. They size a few MiB of scratch memory.
constexpr int kMultiprocessors = 132;
constexpr int kCudaVersion = 12090;

struct PlanSettings : ModelSettings {
  std::optional<int64_t> gpu_bytes;
  double gpu_capability = 9;
  bool json = false;
};

// Makers mean GiB by a card's GB.
int64_t parse_memory(const std::string& text) {
  const size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  std::string unit;
  for (const unsigned char letter : text.substr(digits)) {
    if (letter != ' ') unit += static_cast<char>(std::toupper(letter));
  }
  for (const auto& [prefix, power] : {std::pair<std::string, int>{"M", 20}, {"G", 30}, {"T", 40}}) {
    if (digits == 0 || (unit != prefix && unit != prefix + "B" && unit != prefix + "IB")) continue;
    return std::llround(std::ldexp(parse_number(text.substr(0, digits), 0.0, 1e6), power));
  }
  fail(ErrorKind::kInvalidArgument, "expected a size such as 80GiB or 24576MiB, found '{}'", text);
}

// As they would be once opened, but without workers.
std::vector<OpenWorkers> imagine_replicas(const DeviceInfo& card, const EngineConfig& engine) {
  check_replica_count(engine);
  std::vector<OpenWorkers> replicas(engine.dp);
  std::map<std::string, int64_t> ranks_on;
  for (int index = 0; index < engine.dp; ++index) {
    replicas[index].devices = gpus_like(card, replica_config(engine, index));
    for (const DeviceInfo& device : replicas[index].devices) ++ranks_on[device.id];
  }
  const int64_t rank_bytes = driver_allowance(0) + collective_allowance(engine.tp);
  for (OpenWorkers& replica : replicas) {
    for (DeviceInfo& device : replica.devices) {
      const int64_t others =
          ranks_on[device.id] - std::ranges::count(replica.devices, device.id, &DeviceInfo::id);
      device.free_bytes = std::max<int64_t>(device.free_bytes - others * rank_bytes, 0);
    }
  }
  return replicas;
}

std::vector<OpenWorkers> find_replicas(const PlanSettings& settings, DType dtype) {
  if (!settings.gpu_bytes) return open_replicas(dtype, settings.engine);
  if (settings.engine.device == "cpu") {
    fail(ErrorKind::kInvalidArgument, "--gpu-memory contradicts --device cpu");
  }
  const auto capability = static_cast<int>(std::lround(10 * settings.gpu_capability));
  return imagine_replicas(
      describe_gpu(fmt::format("a GPU of {}", format_bytes(*settings.gpu_bytes)), capability,
                   kMultiprocessors, *settings.gpu_bytes, kCudaVersion, dtype),
      settings.engine);
}

struct ReplicaPlan {
  int replica;
  std::vector<DeviceInfo> devices;
  MemoryPlan memory;
};

// Of the replica that is worst off, since that one decides whether all start, and their session length.
ReplicaPlan plan_tightest(const ModelShape& shape, const EngineConfig& engine,
                          std::vector<OpenWorkers> replicas) {
  share_memory(replicas);
  std::vector<ReplicaPlan> plans;
  for (int index = 0; index < engine.dp; ++index) {
    const std::vector<DeviceInfo>& devices = replicas[index].devices;
    plans.push_back({index, devices, forecast(shape, replica_config(engine, index), devices)});
  }
  return std::ranges::min(plans, {}, [](const ReplicaPlan& plan) {
    return std::pair(-plan.memory.shortfall_bytes, plan.memory.cache_tokens());
  });
}

// The parts do not overlap.
Json describe_rank(const DeviceInfo& device, const MemoryNeeds& needs, int64_t cache_bytes) {
  return Json::Object{{"device", device.name},
                      {"weights_bytes", needs.weight_bytes - needs.vision_bytes},
                      {"vision_bytes", needs.vision_bytes},
                      {"workspace_bytes", needs.workspace_bytes - needs.graph_bytes},
                      {"graphs_bytes", needs.graph_bytes},
                      {"cache_bytes", cache_bytes},
                      {"total_bytes", needs.weight_bytes + needs.workspace_bytes + cache_bytes},
                      {"free_bytes", device.free_bytes}};
}

Json describe(const Model& model, std::span<const DeviceInfo> devices, const MemoryPlan& plan,
              std::span<const Remedy> remedies) {
  Json::Array ranks;
  for (size_t rank = 0; rank < devices.size(); ++rank) {
    ranks.push_back(describe_rank(devices[rank], plan.ranks[rank], plan.cache_bytes(plan.ranks[rank])));
  }
  Json::Array suggestions;
  for (const Remedy& remedy : remedies) {
    suggestions.emplace_back(Json::Object{{"flags", Json::Array(remedy.flags.begin(), remedy.flags.end())},
                                          {"cache_tokens", remedy.cache_tokens}});
  }
  return Json::Object{{"architecture", model.architecture},
                      {"dtype", to_string(plan.device.dtype)},
                      {"fits", plan.fits()},
                      {"ranks", std::move(ranks)},
                      {"cache_tokens", plan.cache_tokens()},
                      {"window_tokens", plan.limits.window_pages * plan.limits.page_tokens},
                      {"states", plan.limits.states},
                      {"session_len", plan.limits.session_len},
                      {"max_batch_size", plan.limits.max_sequences},
                      {"max_prefill_token_num", plan.limits.max_tokens},
                      {"shortfall_bytes", plan.shortfall_bytes},
                      {"suggestions", std::move(suggestions)}};
}

std::string tabulate(const Json& report, const MemoryPlan& plan) {
  constexpr std::array kColumns{"weights", "vision", "workspace", "graphs", "cache", "total", "free"};
  std::string text = fmt::format("{} in {}, on {}\n", report["architecture"].as_string(),
                                 report["dtype"].as_string(), plan.device.name);
  if (const int64_t replicas = report["replicas"].as_int(); replicas > 1)
    text += fmt::format("For the one of {} replicas that has the least room\n", replicas);
  text += fmt::format("\nrank{:>12}\n", fmt::join(kColumns, ""));
  int index = 0;
  for (const Json& rank : report["ranks"].as_array()) {
    text += fmt::format("{:>4}", index++);
    for (const std::string column : kColumns) {
      const int64_t bytes = rank[column + "_bytes"].as_int();
      text += fmt::format("{:>12}", bytes > 0 ? format_bytes(bytes) : "-");
    }
    text += '\n';
  }
  const auto add_limit = [&](std::string_view name, int StepLimits::*limit) {
    const int value = plan.limits.*limit;
    const int asked = plan.asked.*limit;
    text += fmt::format("{:<22}{}{}\n", name, value,
                        value < asked ? fmt::format(" (lowered from {})", asked) : "");
  };
  text += fmt::format("\n{:<22}{}\n", "Tokens in the cache", plan.cache_tokens());
  for (const auto& [name, key] :
       {std::pair{"Tokens in windows", "window_tokens"}, {"Recurrent states", "states"}}) {
    if (report[key].as_int() > 0) text += fmt::format("{:<22}{}\n", name, report[key].as_int());
  }
  add_limit("Tokens in a session", &StepLimits::session_len);
  add_limit("Tokens in a step", &StepLimits::max_tokens);
  add_limit("Sequences in a step", &StepLimits::max_sequences);
  return text + (plan.fits() ? "\nThe model fits.\n" : "\n");
}

void show_plan(const PlanSettings& settings) {
  const EngineConfig& engine = settings.engine;
  validate(engine);
  const std::filesystem::path folder =
      resolve_model(settings.model, {engine.revision, engine.download_dir, false});
  const Json config = read_model_config(folder, engine);
  const Model model = build_model(config);
  std::vector<OpenWorkers> replicas = find_replicas(settings, choose_dtype(config, engine.dtype));

  std::optional<DraftModel> draft = own_draft(config, model, engine);
  if (!draft) draft = read_draft_model(engine);
  const ModelShape shape{config, model, draft ? &*draft : nullptr, choose_pooling(folder, model, engine.task),
                         adapter_room(engine, model.program)};
  const ReplicaPlan tightest = plan_tightest(shape, engine, std::move(replicas));
  const MemoryPlan& plan = tightest.memory;
  const std::vector<Remedy> remedies =
      find_remedies(shape, engine, tightest.replica, tightest.devices, tightest.memory);
  const Json report = describe(model, tightest.devices, plan, remedies).set("replicas", engine.dp);
  print_now(settings.json ? report.dump() + "\n" : tabulate(report, plan));
  if (!plan.fits()) throw Error(ErrorKind::kOutOfMemory, explain_shortfall(engine, plan, remedies));
}

}  // namespace

Command plan_command() {
  const auto settings = std::make_shared<PlanSettings>();
  const Flags own{
      {"--gpu-memory", Arity::kOne, "SIZE",
       "Plan for GPUs of this size, such as 80GiB (default: this machine)",
       [settings](const std::string& text) { settings->gpu_bytes = parse_memory(text); }},
      number_flag("--gpu-capability", settings->gpu_capability, "Their compute capability", 1, 99),
      switch_flag("--json", settings->json, true, "Print one JSON object")};
  return {.name = "plan",
          .summary = "Tell from its config whether a model fits, and what would",
          .operands = {model_operand(settings->model)},
          .flags = own + model_flags(*settings),
          .run = [settings] { show_plan(*settings); }};
}

}  // namespace lanner
