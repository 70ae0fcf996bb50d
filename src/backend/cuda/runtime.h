#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <type_traits>

#include "base/dtype.h"
#include "base/math.h"

namespace lanner::cuda {

// Throws "`action`: <what CUDA says>" unless the call succeeded.
void check(cudaError_t status, const char* action);

// Owns a handle. A failed release is dropped: it only repeats a fault that has been reported.
template <auto kRelease>
struct Releaser {
  void operator()(auto* handle) const { static_cast<void>(kRelease(handle)); }
};
template <typename Handle, auto kRelease>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Releaser<kRelease>>;

using DeviceMemory = Owned<std::byte*, cudaFree>;
using PinnedMemory = Owned<std::byte*, cudaFreeHost>;
using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Graph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

// Every byte is set to `fill` by the time that this returns.
DeviceMemory allocate_device(int64_t bytes, uint8_t fill, const char* purpose);
PinnedMemory allocate_pinned(int64_t bytes);
Stream make_stream();
Event make_event();
// Records what `enqueue` puts on the stream, without running it.
Graph capture_graph(cudaStream_t stream, const std::function<void()>& enqueue);

struct Gpu {
  std::string name;
  std::array<uint8_t, 16> uuid{};
  int capability = 0;  // 90 for 9.0
  int multiprocessors = 0;
  int64_t total_bytes = 0;
};

// Creates the context on one of the visible GPUs and gives it to this thread, or says why it cannot be used.
Gpu open_gpu(int index);
// Every other thread that calls CUDA starts with this, or it would open the first GPU.
void use_gpu(int index);
int64_t free_device_bytes();

// What every kernel launch needs.
struct Queue {
  cudaStream_t stream = nullptr;
  DType dtype = DType::kBFloat16;
  bool overlap = false;  // whether a kernel may start before the last one ends; see primitives.cuh
  int generation = 90;   // kernel_generation()
  bool streams = false;  // see Processor

  // For a kernel that follows anything but one of ours.
  Queue serial() const {
    Queue queue = *this;
    queue.overlap = false;
    return queue;
  }
};

}  // namespace lanner::cuda
