#pragma once

#include "backend/backend.h"
#include "lanner/config.h"

namespace lanner {

// Bounds the host's bookkeeping when a tiny model meets a large device.
constexpr int kMaxCacheTokens = 1 << 24;

// Guessed tokens in one step, of all sequences together.
constexpr int kMaxGuessRows = 31;
// Fewer are made when their odds are poor.
constexpr int kDefaultGuesses = 15;

// Whether the algorithm is mtp, by any of its names.
bool uses_multi_token_head(const SpeculativeConfig& config);

// Refuses a setting that is out of range, by its flag.
void validate(const EngineConfig& config);

// One replica's settings: its GPUs, and its share of the threads and of the queue.
EngineConfig replica_config(const EngineConfig& config, int replica);

// The settings, with the device's and the model's defaults filled in.
StepLimits choose_limits(const EngineConfig& config, const DeviceInfo& device, int max_positions);

// Adds the size of a vision pass and of the feature store. Where an image must be fed whole, it raises a step
// to hold one beside a full batch.
StepLimits with_room_for_images(StepLimits limits, const Program& program);

}  // namespace lanner
