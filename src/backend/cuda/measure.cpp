#include "backend/cuda/measure.h"

#include <algorithm>

#include "backend/cuda/generation.h"
#include "backend/cuda/memory_map.h"
#include "backend/cuda/step_input.h"
#include "base/error.h"
#include "program/tower_weights.h"

namespace lanner {
namespace {

constexpr int64_t kMiB = int64_t{1} << 20;

// A larger step runs for longer than the host takes to launch the next one.
constexpr int kMaxGraphRows = 512;

// Allowances for memory that the driver takes on our behalf.
constexpr int64_t kGraphBytesPerOperation = int64_t{16} << 10;
constexpr int64_t kGraphBytes = 2 * kMiB;
// Kernels that load on first use, and allocations rounded up to 2 MiB.
constexpr int64_t kDriverBytes = 256 * kMiB;
// The same for NCCL's kernels, and what it keeps for each graph. Not measured.
constexpr int64_t kLateCollectiveBytes = 128 * kMiB;

}  // namespace

void require_gpu_capability(const std::string& name, int capability) {
  if (capability >= cuda::kMinCapability) return;
  fail(ErrorKind::kUnsupported,
       "{} has compute capability {}.{}, and Lanner's kernels need 7.0 (Volta) or later", name,
       capability / 10, capability % 10);
}

// An H100 of 80 GiB has 78.6 GiB free once it is opened.
int64_t driver_allowance(int64_t total_bytes) { return 512 * kMiB + total_bytes / 90; }

// Not measured. NCCL takes about 10 MiB for each channel to each peer, and more ranks have more of both.
int64_t collective_allowance(int ranks) { return ranks == 1 ? 0 : ranks == 2 ? 512 * kMiB : 1536 * kMiB; }

DeviceInfo describe_gpu(std::string name, int capability, int multiprocessors, int64_t total_bytes,
                        int cuda_version, DType wanted, int ranks) {
  if (wanted == DType::kFloat32) {
    fail(ErrorKind::kUnsupported, "the CUDA back end computes in bfloat16 or float16, not float32");
  }
  require_gpu_capability(name, capability);
  const bool hopper_class = capability >= 90 && total_bytes >= int64_t{64} << 30;
  const int64_t taken = driver_allowance(total_bytes) + collective_allowance(ranks);
  return {.name = std::move(name),
          .free_bytes = std::max<int64_t>(total_bytes - taken, 0),
          .dtype = cuda::has_bfloat16(capability) ? wanted : DType::kFloat16,
          .is_gpu = true,
          .processors = multiprocessors,
          .capability = capability,
          .cuda_version = cuda_version,
          .max_sequences = hopper_class       ? 1024
                           : capability == 80 ? 384
                                              : 128,
          .max_step_tokens = 8192};
}

MemoryNeeds measure_gpu(const DeviceInfo& device, const Program& program, const StepLimits& limits,
                        bool graphs, int ranks, bool deterministic, bool built_for_hopper) {
  const cuda::MemoryMap map = cuda::map_memory(program, limits, device.dtype,
                                               {device.processors, device.capability, device.cuda_version,
                                                deterministic, built_for_hopper && device.capability == 90});
  MemoryNeeds needs{.weight_bytes = map.weight_bytes,
                    .page_bytes = map.page_bytes,
                    .window_page_bytes = map.window_page_bytes,
                    .state_bytes = map.recurrent_bytes};
  for (const WeightId id : tower_weights(program)) needs.vision_bytes += map.weights[id].bytes;
  if (graphs) {
    needs.graph_bytes = (kGraphBytes + kGraphBytesPerOperation * std::ssize(program.operations)) *
                        std::ssize(gpu_graph_sizes(limits));
  }
  // One window page is the blank one.
  needs.workspace_bytes = map.workspace.bytes + map.state.bytes + map.window_page_bytes + needs.graph_bytes +
                          kDriverBytes + (ranks > 1 ? kLateCollectiveBytes : 0);
  return needs;
}

std::vector<int> gpu_graph_sizes(const StepLimits& limits) {
  std::vector<int> sizes;
  const int largest = std::min(cuda::padded_rows(limits.max_sequences), kMaxGraphRows);
  for (int rows = 1; rows <= largest; rows = cuda::padded_rows(rows + 1)) sizes.push_back(rows);
  return sizes;
}

}  // namespace lanner
