// The operations that the decoder and the tower share.
#pragma once

#include <span>

#include "backend/cuda/kernels.h"
#include "backend/cuda/memory_map.h"
#include "backend/cuda/runtime.h"

namespace lanner::cuda {

// Where the weights lie, and the buffers of the decoder or of the tower.
struct Places {
  std::span<const Buffer> buffers;
  std::span<const int64_t> buffer_offsets;
  std::byte* workspace = nullptr;
  std::span<const WeightPlace> weight_places;
  const std::byte* weights = nullptr;

  void* buffer(BufferId id) const { return workspace + buffer_offsets[id]; }
  int width(BufferId id) const { return buffers[id].width; }
  const void* weight(WeightId id) const { return weights + weight_places[id].offset; }
  // A kExact weight, or null.
  const float* table(std::optional<WeightId> id) const {
    return id ? static_cast<const float*>(weight(*id)) : nullptr;
  }
  int entries(WeightId id) const { return static_cast<int>(weight_places[id].entries); }
};

NormArguments norm_arguments(const Places& places, const op::RmsNorm& operation);

void run_on_rows(const Queue& queue, int rows, const Places& places, const op::RmsNorm& operation);
void run_on_rows(const Queue& queue, int rows, const Places& places, const op::Add& operation);
void run_on_rows(const Queue& queue, int rows, const Places& places, const op::Gate& operation);

}  // namespace lanner::cuda
