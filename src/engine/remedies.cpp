#include "engine/remedies.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "backend/cuda/measure.h"
#include "base/error.h"
#include "base/system.h"
#include "engine/settings.h"
#include "program/quantization.h"

namespace lanner {
namespace {

constexpr std::array kRankCounts{2, 3, 4, 5, 6, 7, 8, 16};
constexpr std::array kCacheShares{0.8, 0.95};
// A shorter session is no remedy.
constexpr int kShortestSession = 512;

class Search {
 public:
  Search(const ModelShape& shape, std::span<const DeviceInfo> devices, const MemoryPlan& plan)
      : shape_(shape), devices_(devices), card_(plan.device) {
    card_.free_bytes += collective_allowance(static_cast<int>(devices.size()));
  }

  struct Option {
    EngineConfig config;
    std::vector<std::string> flags;

    template <typename Setting, typename Value>
    Option with(const char* flag, Setting EngineConfig::*setting, const Value& value) const {
      Option changed = *this;
      changed.config.*setting = value;
      changed.flags.insert(changed.flags.end(), {flag, fmt::format("{}", value)});
      return changed;
    }

    Option with_ranks(int tp) const {
      Option changed = with("--tp", &EngineConfig::tp, tp);
      std::vector<int>& gpus = changed.config.devices;
      if (gpus.empty() || std::ssize(gpus) >= tp) return changed;
      while (std::ssize(gpus) < tp) gpus.push_back(std::ranges::max(gpus) + 1);
      changed.flags.insert(changed.flags.end(), {"--devices", fmt::format("{}", fmt::join(gpus, ","))});
      return changed;
    }
  };

  // Keeps the option if it fits.
  bool consider(const Option& option) {
    const std::optional<MemoryPlan> plan = plan_of(option.config);
    if (!plan || !plan->fits()) return false;
    remedies_.push_back({option.flags, plan->cache_tokens()});
    return true;
  }

  // The least change of each kind.
  void consider_changes_to(const Option& base) {
    const EngineConfig& config = base.config;
    for (const int tp : kRankCounts) {
      if (card_.is_gpu && tp > config.tp && consider(base.with_ranks(tp))) break;
    }
    const auto policy = [&](const char* name) {
      return base.with("--quant-policy", &EngineConfig::quant_policy, name);
    };
    const CacheFormat cache = parse_cache_format(config.quant_policy);
    if (!(cache == CacheFormat::kFloat && consider(policy("8"))) && cache != CacheFormat::kInt4) {
      consider(policy("4"));
    }
    for (const double share : kCacheShares) {
      if (share <= config.cache_max_entry_count) continue;
      if (consider(base.with("--cache-max-entry-count", &EngineConfig::cache_max_entry_count, share))) break;
    }
    const std::optional<MemoryPlan> plan = plan_of(config);
    const int session = plan ? plan->cache_tokens() / kShortestSession * kShortestSession : 0;
    if (session > 0) consider(base.with("--session-len", &EngineConfig::session_len, session));
  }

  std::vector<Remedy> take() { return std::move(remedies_); }

 private:
  // Nothing if the device cannot run the model that way.
  std::optional<MemoryPlan> plan_of(const EngineConfig& config) const {
    try {
      if (config.tp == std::ssize(devices_)) return forecast(shape_, config, devices_);
      return forecast(shape_, config, gpus_like(card_, config));
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kUnsupported) throw;
      return std::nullopt;
    }
  }

  ModelShape shape_;
  std::span<const DeviceInfo> devices_;
  DeviceInfo card_;
  std::vector<Remedy> remedies_;
};

std::string advise(std::span<const Remedy> remedies) {
  if (remedies.empty()) return "Free some memory, or choose a smaller model";
  std::vector<std::string> options;
  bool quantizes = false;
  for (const Remedy& remedy : remedies) {
    options.push_back(fmt::format("`{}`", fmt::join(remedy.flags, " ")));
    quantizes |= remedy.flags.front() == "--model-format";
  }
  return fmt::format("It would fit with {}{}", fmt::join(options, ", or "),
                     quantizes ? " (awq takes a 4-bit checkpoint, which `lanner lite auto_awq` makes)" : "");
}

}  // namespace

std::vector<Remedy> find_remedies(const ModelShape& shape, const EngineConfig& given, int replica,
                                  std::span<const DeviceInfo> devices, const MemoryPlan& plan) {
  if (plan.fits()) return {};
  Search::Option base{replica_config(given, replica)};
  if (given.devices.empty()) base.config.devices.clear();
  Search search(shape, devices, plan);
  search.consider_changes_to(base);
  if (!check_quantization(shape.config, given.model_format)) {
    const Search::Option quantized = base.with("--model-format", &EngineConfig::model_format, "awq");
    if (!search.consider(quantized)) search.consider_changes_to(quantized);
  }
  std::vector<Remedy> remedies = search.take();
  // More ranks would deal the named GPUs out to the replicas anew.
  if (given.dp > 1 && !given.devices.empty())
    std::erase_if(remedies,
                  [](const Remedy& remedy) { return std::ranges::count(remedy.flags, "--tp") > 0; });
  return remedies;
}

std::string explain_shortfall(const EngineConfig& config, const MemoryPlan& plan,
                              std::span<const Remedy> remedies) {
  const MemoryNeeds& needs = plan.needs;
  return fmt::format(
      "{} does not fit on {}: weights take {}, the workspace {} and a cache of {} tokens {} (which may be {} "
      "of "
      "what those leave), but {} is free, which is {} short with the smallest steps. {}",
      plan.pages == 0 ? "the model" : "a whole session", plan.device.name, format_bytes(needs.weight_bytes),
      format_bytes(needs.workspace_bytes), plan.needed_tokens, format_bytes(plan.needed_bytes),
      config.cache_max_entry_count, format_bytes(plan.device.free_bytes), format_bytes(plan.shortfall_bytes),
      advise(remedies));
}

}  // namespace lanner
