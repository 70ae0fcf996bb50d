// What kernels can do, by their generation: the compute capability that they were compiled for, such as 75
// for 7.5. The driver runs an old generation on any newer GPU, which is how tests force one.
#pragma once

#include "base/math.h"

namespace lanner::cuda {

constexpr int kMinCapability = 70;

LANNER_HOST_DEVICE constexpr bool has_bfloat16(int capability) { return capability >= 80; }
// From global to shared memory; see copies.cuh.
LANNER_HOST_DEVICE constexpr bool has_async_copies(int generation) { return generation >= 80; }
// Whether a kernel may start before the last one ends; see primitives.cuh.
bool can_overlap(int generation);
// What to choose types and routes by. An older family's kernels make a newer GPU act as one of their own.
int usable_capability(int gpu_capability, int generation);

// The shared memory that a block can have on every GPU of a generation. From 8.0, 8.6 has the least.
constexpr int max_shared_bytes(int generation) {
  return (generation == 75 ? 64 : generation < 80 ? 96 : 99) * 1024;
}
// The same for kernels that only Hopper runs.
constexpr int kHopperSharedBytes = 227 * 1024;

}  // namespace lanner::cuda
