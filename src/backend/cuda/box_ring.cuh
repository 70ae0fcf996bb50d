// A ring of stages in shared memory, which one thread has the copy engine fill and several warps read. From
// compute capability 9.0.
#pragma once

#include "backend/cuda/primitives.cuh"
#include "backend/cuda/streamed_plan.h"
#include "backend/cuda/tensor_map.h"

namespace lanner::cuda {

// The copy engine takes its operands from uniform registers. These two show the compiler that a whole warp
// counts alike, and that one lane acts for it. It would otherwise loop over the lanes at each instruction.
__device__ inline int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0); }
__device__ inline bool is_elected_lane() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// Each thread has its own, which holds its place in the ring.
class BoxRing {
 public:
  __device__ BoxRing(uint32_t barriers, int stages) : barriers_(barriers), stages_(stages) {}

  // One thread sets up each stage, before the block synchronizes.
  __device__ void set_up_stage(int stage, int reading_warps) const {
    asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(filled(stage)) : "memory");
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(emptied(stage)), "r"(reading_warps) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  // All of the block's threads call it instead, since one would take long over all the stages.
  __device__ void set_up_together(int reading_warps) const {
#pragma unroll 1
    for (int stage = warp_index(); stage < stages_; stage += blockDim.x / kWarpSize) {
      if (is_elected_lane()) set_up_stage(stage, reading_warps);
    }
  }

  __device__ int stages() const { return stages_; }
  __device__ int stage() const { return stage_; }
  // A reader that skips stages must meet the same ones in every round, or it could mistake their phase.
  __device__ void advance(int count = 1) {
    stage_ += count;
    if (stage_ < stages_) return;
    stage_ -= stages_;
    phase_ ^= 1;
  }

  // The filling thread waits for the stage's readers, and then copies boxes of this many bytes in all.
  __device__ void claim(int bytes) const {
    await(emptied(stage_), phase_ ^ 1);
    expect(bytes);
  }
  // The same for a stage that has never been filled.
  __device__ void expect(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(filled()), "r"(bytes) : "memory");
  }
  __device__ void copy_box(uint32_t to, const CUtensorMap& map, int4 corner, bool read_once = false) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
        "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(filled()),
        "l"(cache_policy(read_once))
        : "memory");
  }

  // Fills part of the stage in another block of the cluster, which expects it. `to` is an address in this
  // block's own layout.
  __device__ void send(int block, uint32_t to, const float (&values)[4]) const {
    asm volatile(
        "{\n"
        ".reg .b32 to, filled;\n"
        "mapa.shared::cluster.u32 to, %0, %2;\n"
        "mapa.shared::cluster.u32 filled, %1, %2;\n"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, "
        "[filled];\n"
        "}" ::"r"(to),
        "r"(filled()), "r"(block), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
        : "memory");
  }

  __device__ void await_boxes() const { await(filled(), phase_); }
  // A whole warp calls it.
  __device__ void release(int stage) const {
    __syncwarp();
    if (lane_index() == 0)
      asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(emptied(stage)) : "memory");
  }

 private:
  __device__ static uint64_t cache_policy(bool read_once) {
    uint64_t policy;
    if (read_once) {
      asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    } else {
      asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    }
    return policy;
  }
  __device__ uint32_t filled(int stage) const { return barriers_ + stage * kStageBarrierBytes; }
  __device__ uint32_t filled() const { return filled(stage_); }
  __device__ uint32_t emptied(int stage) const { return filled(stage) + 8; }

  // Traps once it has seen the clock's high word change five times, which takes about 9 s; a pause of the
  // whole block counts once. So whatever may wait for the previous kernel awaits that first.
  __device__ static void await(uint32_t barrier, uint32_t phase) {
    asm volatile(
        "{\n"
        ".reg .pred done, ticked, patient;\n"
        ".reg .b32 last, now, ticks;\n"
        "mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
        "@done bra END;\n"
        "mov.u32 last, %%clock_hi;\n"
        "mov.u32 ticks, 0;\n"
        "AGAIN:\n"
        "mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
        "@done bra END;\n"
        "mov.u32 now, %%clock_hi;\n"
        "setp.ne.u32 ticked, now, last;\n"
        "@ticked add.u32 ticks, ticks, 1;\n"
        "mov.u32 last, now;\n"
        "setp.lt.u32 patient, ticks, 5;\n"
        "@patient bra AGAIN;\n"
        "trap;\n"
        "END:\n"
        "}" ::"r"(barrier),
        "r"(phase)
        : "memory");
  }

  uint32_t barriers_;
  int stages_;
  int stage_ = 0;
  uint32_t phase_ = 0;
};

// A cluster's blocks start together. All of a block's threads arrive, once its rings are set up.
__device__ inline void arrive_in_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
__device__ inline void await_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

}  // namespace lanner::cuda
