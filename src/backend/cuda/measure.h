// What a program takes of a GPU's memory. Needs no GPU, driver or toolkit, so a plan can be made anywhere.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "backend/backend.h"

namespace lanner {

// Throws Error(kUnsupported) for a card that is older than any of the kernels.
void require_gpu_capability(const std::string& name, int capability);

// A card that need not be here, as one of `ranks` would find it with no other process on it. `total_bytes` is
// the size that it is sold by. Less is free: see driver_allowance() and collective_allowance().
DeviceInfo describe_gpu(std::string name, int capability, int multiprocessors, int64_t total_bytes,
                        int cuda_version, DType wanted, int ranks = 1);

// For what the driver keeps, and a process's context.
int64_t driver_allowance(int64_t total_bytes);
// For NCCL's buffers. A real rank has them before it reports its free memory.
int64_t collective_allowance(int ranks);

// Backend::measure() of the CUDA back end, for one rank's program. Ranks that share a card have no `graphs`.
MemoryNeeds measure_gpu(const DeviceInfo& device, const Program& program, const StepLimits& limits,
                        bool graphs, int ranks, bool deterministic = false, bool built_for_hopper = true);

// The counts of decoding rows that get a graph.
std::vector<int> gpu_graph_sizes(const StepLimits& limits);

}  // namespace lanner
