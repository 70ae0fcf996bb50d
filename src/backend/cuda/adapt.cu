// LoRA, for tiles of up to 64 rows that share an adapter. The matrices are small, so latency bounds a decode,
// and both products are cut into many blocks. A prefill is bound by reading `in` and rewriting `out`.
//
// As in thin_product.cu, a lane gives the tensor core the 16 bytes that it loaded of each side. A row's
// result depends on no other row.
#include "backend/cuda/arrivals.cuh"
#include "backend/cuda/stack_kernels.h"
#include "backend/cuda/tensor_core.cuh"

namespace lanner::cuda {
namespace {

constexpr int kShrinkWarps = 8;
constexpr int kLoadColumns = 4 * kPackSize;  // four lanes share a row
constexpr int kLoads = 4;
constexpr int kGroups = kTiledStackEntries / 8;
constexpr int kExpandWarps = 4;
constexpr int kWarpRuns = 2;  // of 32 outputs
constexpr int kExpandBlockOutputs = kExpandWarps * kWarpRuns * kLoadColumns;
static_assert(kShrinkBlockRanks == 2 * kSetRows);

template <typename T>
__device__ uint4 load_pack(const T* from, bool valid) {
  return valid ? *reinterpret_cast<const uint4*>(from) : uint4{};
}

// A block takes 16 ranks of one tile, for one split of the columns. Its warps' sums are added in order, and
// the last block to finish adds the splits in order.
template <typename T>
__global__ void __launch_bounds__(kShrinkWarps* kWarpSize)
    shrink_kernel(const __grid_constant__ AdaptArguments a) {
  constexpr int kRunColumns = kLoads * kLoadColumns;
  __shared__ float warp_sums[kShrinkWarps][kTiledStackEntries][kShrinkBlockRanks + 1];
  release_next_kernel();
  const int rank_blocks = ceil_div(a.rank, kShrinkBlockRanks);
  const int number = blockIdx.x / a.splits / rank_blocks;
  // Beside a product, only the spare block at the end awaits it, so that the others make room for each other.
  if (number >= a.input->tile_count) {
    if (blockIdx.x == gridDim.x - 1) await_previous_kernel();
    return;
  }
  const StackTile tile = a.input->tiles[number];
  const int split = blockIdx.x % a.splits;
  const int first_rank = blockIdx.x / a.splits % rank_blocks * kShrinkBlockRanks;
  const int warp = threadIdx.x / kWarpSize;
  const int own_row = lane_index() / 4;
  const int own_column = lane_index() % 4 * kPackSize;
  const T* upper =
      static_cast<const T*>(a.shrink) + (int64_t{tile.matrix} * a.rank + first_rank + own_row) * a.inputs;
  const T* lower = upper + (first_rank + kSetRows < a.rank ? kSetRows * a.inputs : 0);
  int rows[kGroups];
#pragma unroll
  for (int group = 0; group < kGroups; ++group)
    rows[group] = a.input->order[tile.first + min(8 * group + own_row, tile.count - 1)];

  uint4 weights[kLoads][2];
  const auto fetch = [&](int run) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int column = run + i * kLoadColumns + own_column;
      weights[i][0] = load_weights(upper + column, column < a.inputs);
      weights[i][1] = load_weights(lower + column, column < a.inputs);
    }
  };
  const int first_run = (split * kShrinkWarps + warp) * kRunColumns;
  const int stride = a.splits * kShrinkWarps * kRunColumns;
  fetch(first_run);
  if (!a.beside_product) await_previous_kernel();

  float sums[kGroups][4] = {};
  for (int run = first_run; run < a.inputs; run += stride) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (8 * group >= tile.count) break;
      const T* in = static_cast<const T*>(a.in) + int64_t{rows[group]} * a.inputs;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int column = run + i * kLoadColumns + own_column;
        // Not through L1, which only awaiting the previous kernel is known to bring up to date.
        const uint4 x = column < a.inputs ? __ldcg(reinterpret_cast<const uint4*>(in + column)) : uint4{};
        const auto& [u, l] = weights[i];
        multiply_add<T>(sums[group], {u.x, l.x, u.y, l.y}, x.x, x.y);
        multiply_add<T>(sums[group], {u.z, l.z, u.w, l.w}, x.z, x.w);
      }
    }
    fetch(run + stride);
  }
#pragma unroll
  for (int i = 0; i < 4 * kGroups; ++i) {
    warp_sums[warp][i / 4 * 8 + lane_index() % 4 * 2 + i % 2][i / 2 % 2 * kSetRows + own_row] =
        sums[i / 4][i % 4];
  }
  __syncthreads();

  const int rank = threadIdx.x % kShrinkBlockRanks;
  const auto for_own_rows = [&](auto visit) {
    if (first_rank + rank >= a.rank) return;
    for (int row = threadIdx.x / kShrinkBlockRanks; row < tile.count; row += blockDim.x / kShrinkBlockRanks) {
      visit(row, int64_t{tile.first + row} * a.rank + first_rank + rank);
    }
  };
  const int64_t split_floats = int64_t{a.rows} * a.rank;
  for_own_rows([&](int row, int64_t index) {
    float sum = 0;
#pragma unroll
    for (int other = 0; other < kShrinkWarps; ++other) sum += warp_sums[other][row][rank];
    a.partials[split * split_floats + index] = sum;
  });
  if (!arrives_last(a.arrivals + blockIdx.x / a.splits, a.splits)) return;
  for_own_rows([&](int, int64_t index) {
    float sum = 0;
#pragma unroll 8
    for (int other = 0; other < a.splits; ++other) sum += a.partials[other * split_floats + index];
    static_cast<T*>(a.shrunk)[index] = static_cast<T>(sum);
  });
}

// A warp takes 64 outputs of one tile, 16 rows at a time. The weights are the tensor core's 8-column operand,
// in an order that leaves each lane 8 neighbouring outputs: of 32, column c of product j is c / 2 * 8 + 2 j +
// c % 2.
template <typename T>
__global__ void __launch_bounds__(kExpandWarps* kWarpSize)
    expand_kernel(const __grid_constant__ AdaptArguments a) {
  release_next_kernel();
  const int blocks = ceil_div(a.outputs, kExpandBlockOutputs);
  if (blockIdx.x / blocks >= a.input->tile_count) return await_previous_kernel();
  const StackTile tile = a.input->tiles[blockIdx.x / blocks];
  const int32_t* order = a.input->order + tile.first;
  const int own_row = lane_index() / 4;
  const int own_column = lane_index() % 4 * kPackSize;
  const int first_output =
      (blockIdx.x % blocks * kExpandWarps + threadIdx.x / kWarpSize) * kWarpRuns * kLoadColumns;
  const auto weight_row = [&](int product) {
    const int output =
        first_output + product / 4 * kLoadColumns + own_row / 2 * 8 + product % 4 * 2 + own_row % 2;
    return static_cast<const T*>(a.expand) +
           (int64_t{tile.matrix} * a.outputs + min(output, a.outputs - 1)) * a.rank;
  };
#pragma unroll
  for (int product = 0; product < 4 * kWarpRuns; ++product)
    prefetch(weight_row(product) + min(2 * own_column, a.rank - kPackSize));
  prefetch(order + min(static_cast<int>(lane_index()), tile.count - 1));
  await_previous_kernel();

  for (int first = 0; first < tile.count; first += 16) {
    const T* shrunk[2];
    T* out[2];
    Pack<T> held[2][kWarpRuns];
    const auto holds = [&](int half, int run) {
      return first + 8 * half + own_row < tile.count &&
             first_output + run * kLoadColumns + own_column < a.outputs;
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int place = min(first + 8 * half + own_row, tile.count - 1);
      shrunk[half] = static_cast<const T*>(a.shrunk) + int64_t{tile.first + place} * a.rank;
      out[half] = static_cast<T*>(a.out) + int64_t{order[place]} * a.outputs + first_output + own_column;
#pragma unroll
      for (int run = 0; run < kWarpRuns; ++run)
        held[half][run] = holds(half, run) ? Pack<T>::load(out[half], run * kLoadColumns) : Pack<T>{};
    }
    float sums[4 * kWarpRuns][4] = {};
    for (int first_rank = 0; first_rank < a.rank; first_rank += kLoadColumns) {
      const int rank = first_rank + own_column;
      const uint4 u = load_pack(shrunk[0] + rank, rank < a.rank);
      const uint4 l = load_pack(shrunk[1] + rank, rank < a.rank);
#pragma unroll
      for (int product = 0; product < 4 * kWarpRuns; ++product) {
        const uint4 w = load_pack(weight_row(product) + rank, rank < a.rank);
        multiply_add<T>(sums[product], {u.x, l.x, u.y, l.y}, w.x, w.y);
        multiply_add<T>(sums[product], {u.z, l.z, u.w, l.w}, w.z, w.w);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kWarpRuns; ++i) {
      const int half = i / kWarpRuns;
      const int run = i % kWarpRuns;
      Pack<T>& pack = held[half][run];
#pragma unroll
      for (int j = 0; j < kPackSize; ++j) pack.set(j, pack[j] + sums[4 * run + j / 2][2 * half + j % 2]);
      if (holds(half, run)) pack.store(out[half], run * kLoadColumns);
    }
  }
}

}  // namespace

void apply_adapters(const Queue& queue, int tiles, const AdaptArguments& a) {
  launch(queue, LANNER_TYPED_KERNEL(queue, shrink_kernel),
         {int64_t{tiles} * ceil_div(a.rank, kShrinkBlockRanks) * a.splits + 1, kShrinkWarps * kWarpSize}, a);
  launch(queue, LANNER_TYPED_KERNEL(queue, expand_kernel),
         {int64_t{tiles} * ceil_div(a.outputs, kExpandBlockOutputs), kExpandWarps * kWarpSize}, a);
}

}  // namespace lanner::cuda
