// What to tell a user whose model does not fit.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "engine/forecast.h"

namespace lanner {

struct Remedy {
  std::vector<std::string> flags;  // to add to those given, a word each
  int cache_tokens = 0;
};

// None if the plan fits, and only settings whose own forecast does. Further GPUs are taken to be like the
// plan's fullest. `given` is for all replicas, and the rest is that of one.
std::vector<Remedy> find_remedies(const ModelShape& shape, const EngineConfig& given, int replica,
                                  std::span<const DeviceInfo> devices, const MemoryPlan& plan);

// One line, with the figures and the remedies.
std::string explain_shortfall(const EngineConfig& config, const MemoryPlan& plan,
                              std::span<const Remedy> remedies);

}  // namespace lanner
