// What the kernels share: launching, 16-byte accesses, and sums over lanes.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "backend/cuda/generation.h"
#include "backend/cuda/runtime.h"

namespace lanner::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFF;
constexpr int kPackSize = 8;  // 16-bit elements in a 16-byte access

// What this pass of the compiler is for. It means nothing to a launcher, which has the queue's generation.
#ifdef __CUDA_ARCH__
constexpr int kGeneration = __CUDA_ARCH__ / 10;
#else
constexpr int kGeneration = 90;
#endif

__device__ inline unsigned lane_index() { return threadIdx.x % kWarpSize; }

// From compute capability 9.0, a kernel starts once every block of the one before it has called
// release_next_kernel(). Until await_previous_kernel() it may only read weights and the step's input,
// unless the one before promises more: any number of earlier kernels may still be running.
// Some block of every kernel must await, or the one after it could overtake the one before.
__device__ inline void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

struct Grid {
  int64_t blocks = 0;
  int threads = 0;
  int shared_bytes = 0;
  int shared_limit = 0;  // for a kernel with several sizes, which also shares a multiprocessor with the next
  int cluster = 1;       // blocks, from compute capability 9.0
};

template <typename Arguments>
void launch(const Queue& queue, void (*kernel)(Arguments), Grid grid, const Arguments& arguments) {
  // A smaller launch must not lower the kernel's limit under a larger one that a graph already holds.
  constexpr int kDefaultSharedBytes = 48 * 1024;
  if (grid.shared_bytes >= kDefaultSharedBytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               grid.shared_limit > 0 ? grid.shared_limit : grid.shared_bytes),
          "reserving shared memory");
  }
  if (grid.shared_limit > 0) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared),
          "reserving shared memory");
  }
  cudaLaunchAttribute attributes[2]{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = queue.stream;
  config.attrs = &attributes[queue.overlap ? 0 : 1];
  config.numAttrs = (queue.overlap ? 1 : 0) + (grid.cluster > 1 ? 1 : 0);
  check(cudaLaunchKernelEx(&config, kernel, arguments), "launching a kernel");
}

// Picks the instance of a kernel template that suits the queue's element type.
#define LANNER_TYPED_KERNEL(queue, kernel, ...)                                 \
  ((queue).dtype == DType::kFloat16 ? kernel<__half __VA_OPT__(, ) __VA_ARGS__> \
                                    : kernel<__nv_bfloat16 __VA_OPT__(, ) __VA_ARGS__>)

template <typename T, int kSize = kPackSize>
struct alignas(sizeof(T) * kSize) Pack {
  T elements[kSize];

  __device__ static Pack load(const void* base, int64_t index) {
    return *reinterpret_cast<const Pack*>(static_cast<const T*>(base) + index);
  }
  __device__ void store(void* base, int64_t index) const {
    *reinterpret_cast<Pack*>(static_cast<T*>(base) + index) = *this;
  }
  __device__ float operator[](int i) const { return static_cast<float>(elements[i]); }
  __device__ void set(int i, float value) { elements[i] = static_cast<T>(value); }
  __device__ void operator+=(const Pack& other) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) elements[i] += other.elements[i];
  }
};

// The sum over each aligned group of `lanes` lanes, a power of two, in all of them.
template <typename Value>
__device__ Value sum_lanes(Value value, int lanes = kWarpSize) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// The largest in each aligned group of `kLanes` lanes, in all of them. Only whole groups call it.
template <int kLanes = kWarpSize>
__device__ uint32_t largest_of_lanes(uint32_t value) {
  const unsigned group = kAllLanes >> (kWarpSize - kLanes) << (threadIdx.x & (kWarpSize - kLanes));
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(group, value);
#else
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = max(value, __shfl_xor_sync(group, value, distance));
  }
  return value;
#endif
}

// The sum over the block, in every thread: within warps first, then across them.
template <typename Value>
__device__ Value sum_block(Value value) {
  __shared__ Value warp_sums[kWarpSize];
  const unsigned lane = threadIdx.x % kWarpSize;
  value = sum_lanes(value);
  if (lane == 0) warp_sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = sum_lanes(lane < blockDim.x / kWarpSize ? warp_sums[lane] : Value{0});
  __syncthreads();
  return value;
}

__device__ inline float silu_gate(float gate, float value) {
  return __fdividef(gate, 1 + __expf(-gate)) * value;
}

// Leaves L1 to the input.
__device__ inline uint4 load_weights(const void* address, bool valid) {
  uint4 pack = {0, 0, 0, 0};
#if __CUDA_ARCH__ >= 800
  if (valid) {
    asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pack.x), "=r"(pack.y), "=r"(pack.z), "=r"(pack.w)
                 : "l"(address));
  }
#else
  // A predicate, since a branch would keep the loads around it from being in flight together.
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(pack.x), "+r"(pack.y), "+r"(pack.z), "+r"(pack.w)
      : "l"(address), "r"(uint32_t{valid}));
#endif
  return pack;
}

__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ inline uint32_t load_shared(uint32_t address) {
  uint32_t word;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

}  // namespace lanner::cuda
