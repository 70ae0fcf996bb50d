// Hopper's tensor-core instruction for four warps together, which exists for sm_90a alone. Each warp gives 16
// rows of the left side from its registers, and holds their sums, both as for multiply_add(). The right side
// lies in shared memory.
#pragma once

#include "backend/cuda/primitives.cuh"

namespace lanner::cuda {

constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpSize;

// Where the 16 terms of each column of a right side lie.
struct SharedOperand {
  uint64_t bits;

  // Swizzled rows of 64 elements, from a multiple of 1,024 bytes. Each row is a column of the right side. If
  // it is transposed, each row has one term of 64 columns, and the next 64 lie `next_bytes` further.
  __device__ static SharedOperand swizzled(uint32_t address, int next_bytes = 16) {
    constexpr uint64_t kSwizzledEights = uint64_t{1} << 62 | uint64_t{1024 / 16} << 32;
    return {kSwizzledEights | next_bytes / 16 << 16 | address % (1 << 18) / 16};
  }
  __device__ SharedOperand after(uint32_t count, uint32_t bytes) const {
    return {bits + count * (bytes / 16)};
  }
  __device__ SharedOperand operator+(uint32_t bytes) const { return after(1, bytes); }
};

// Products run in the background: begin_products(), some start_product(), end_products(), and later
// await_products(). In between, nothing may touch their registers.
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving the work on these registers across this point.
template <int kGroups>
__device__ void pin(float (&sums)[kGroups][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kGroups; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}
template <int kCount>
__device__ void pin(uint4 (&operands)[kCount]) {
#pragma unroll
  for (uint4& a : operands) asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory");
}

// Waits for all groups of products but the last `kPending`.
template <int kPending = 0>
__device__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Lets products read what this thread has stored in shared memory, after the next barrier.
__device__ inline void publish_shared_stores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// In a block of two warpgroups that multiply and one that copies, the last gives up registers to the others.
// The whole warpgroup calls it.
template <bool kMultiplies>
__device__ void trade_registers() {
  if constexpr (kMultiplies) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
  }
}

// A barrier for some of a block's warps. 0 is that of __syncthreads().
__device__ inline void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

#define LANNER_SUMS_8(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define LANNER_SUMS_16(i) LANNER_SUMS_8(i), LANNER_SUMS_8(i + 1)
#define LANNER_SUMS_32(i) LANNER_SUMS_16(i), LANNER_SUMS_16(i + 2)
#define LANNER_SUMS_64(i) LANNER_SUMS_32(i), LANNER_SUMS_32(i + 4)
#define LANNER_SUMS_128(i) LANNER_SUMS_64(i), LANNER_SUMS_64(i + 8)
#define LANNER_NAMES_8 "%0, %1, %2, %3"
#define LANNER_NAMES_16 LANNER_NAMES_8 ", %4, %5, %6, %7"
#define LANNER_NAMES_32 LANNER_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define LANNER_NAMES_64 \
  LANNER_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define LANNER_NAMES_128                                                             \
  LANNER_NAMES_64                                                                    \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define LANNER_TYPED_WGMMA(type, n, others)                                                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" LANNER_NAMES_##n \
               "}, " others ";"                                                                      \
               : LANNER_SUMS_##n(0)                                                                  \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b.bits), "n"(int{kAdd}), "n"(int{kTransposed}))
#define LANNER_WGMMA(n, others)                               \
  if constexpr (kColumns == n && std::is_same_v<T, __half>) { \
    LANNER_TYPED_WGMMA("f16", n, others);                     \
  } else if constexpr (kColumns == n) {                       \
    LANNER_TYPED_WGMMA("bf16", n, others);                    \
  }

// sums[64 x kColumns] += a[64 x 16] * b[16 x kColumns], or = without `kAdd`.
template <typename T, int kColumns, bool kTransposed = false, bool kAdd = true>
__device__ void start_product(float (*sums)[4], const uint4& a, SharedOperand b) {
  static_assert(kColumns == 8 || kColumns == 16 || kColumns == 32 || kColumns == 64 || kColumns == 128);
  LANNER_WGMMA(8, "{%4, %5, %6, %7}, %8, %9, 1, 1, %10")
  LANNER_WGMMA(16, "{%8, %9, %10, %11}, %12, %13, 1, 1, %14")
  LANNER_WGMMA(32, "{%16, %17, %18, %19}, %20, %21, 1, 1, %22")
  LANNER_WGMMA(64, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38")
  LANNER_WGMMA(128, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70")
}

}  // namespace lanner::cuda
