// Operations on each row by itself. Memory bounds them all, so each thread moves 16 bytes at a time and
// computes in float32.
#include "backend/cuda/kernels.h"
#include "backend/cuda/rows.cuh"

namespace lanner::cuda {
namespace {

constexpr int kGateThreads = 256;

__global__ void embed_kernel(EmbedArguments a) {
  release_next_kernel();
  const RowInput row = a.input->rows[blockIdx.x];
  await_previous_kernel();
  const int token = row.token == kLastSampledToken ? a.tokens.last_sampled[row.slot] : row.token;
  if (threadIdx.x == 0 && row.place.page != kNoPage) {
    a.tokens.ids[token_id_index(row.place, a.tokens.page_tokens)] = token;
  }
  gather_row(a.table, token, a.width, a.out);
}

__global__ void select_kernel(SelectArguments a) {
  release_next_kernel();
  const int row = a.input->samples[blockIdx.x].sample.row;
  await_previous_kernel();
  gather_row(a.in, row, a.width, a.out);
}

__global__ void reorder_kernel(ReorderArguments a) {
  release_next_kernel();
  await_previous_kernel();
  const int64_t row = int64_t{blockIdx.x} * a.width;
  for (int i = threadIdx.x * kPackSize; i < a.width; i += blockDim.x * kPackSize) {
    const auto order = Pack<int32_t>::load(a.order, i);
    Pack<uint16_t> pack;
#pragma unroll
    for (int j = 0; j < kPackSize; ++j)
      pack.elements[j] = static_cast<const uint16_t*>(a.in)[row + order.elements[j]];
    pack.store(a.out, row + i);
  }
}

__global__ void angle_kernel(AngleArguments a) {
  release_next_kernel();
  const RowInput row = a.input->rows[blockIdx.x];
  await_previous_kernel();
  float* out = a.out + int64_t{blockIdx.x} * 2 * a.count;
  for (int i = threadIdx.x; i < a.count; i += blockDim.x) {
    const float frequency = rotary_frequency(a.frequencies[i], i, a.count, row.rotary_stretch);
    float sine;
    float cosine;
    sincosf(static_cast<float>(row.position) * frequency, &sine, &cosine);
    out[i] = cosine * a.amplitude;
    out[a.count + i] = sine * a.amplitude;
  }
}

// Squares are summed within a thread, a warp, then the block. The second reading of the row hits L1.
template <typename T, bool kOffset>
__global__ void norm_kernel(NormArguments a) {
  release_next_kernel();
  const int first = threadIdx.x * kPackSize;
  const int stride = blockDim.x * kPackSize;
  const int64_t row = int64_t{blockIdx.x} * a.width;
  // The scale comes from DRAM, so it is asked for while the previous kernel ends.
  Pack<T> scale = Pack<T>::load(a.scale, first < a.width ? first : 0);
  await_previous_kernel();

  float squares = 0;
  for (int i = first; i < a.width; i += stride) {
    const auto in = Pack<T>::load(a.in, row + i);
#pragma unroll
    for (int j = 0; j < kPackSize; ++j) squares += in[j] * in[j];
  }
  const float factor = rsqrtf(sum_block(squares) / static_cast<float>(a.width) + a.epsilon);
  for (int i = first; i < a.width; i += stride) {
    auto pack = Pack<T>::load(a.in, row + i);
    if (i != first) scale = Pack<T>::load(a.scale, i);
#pragma unroll
    for (int j = 0; j < kPackSize; ++j)
      pack.set(j, pack[j] * factor * (kOffset ? scale[j] + a.offset : scale[j]));
    pack.store(a.out, row + i);
  }
}

__host__ __device__ int gate_blocks_per_row(int width) { return ceil_div(width, kGateThreads * kPackSize); }

// Rows go last to first: the product that wrote them has left the last ones in L2.
template <typename T>
__global__ void gate_kernel(GateArguments a) {
  release_next_kernel();
  await_previous_kernel();
  const int blocks = gate_blocks_per_row(a.width);
  const int64_t row = (gridDim.x - 1 - blockIdx.x) / blocks;
  const int column = (blockIdx.x % blocks * kGateThreads + threadIdx.x) * kPackSize;
  if (column >= a.width) return;
  const auto gates = Pack<T>::load(a.in, 2 * row * a.width + column);
  auto values = Pack<T>::load(a.in, (2 * row + 1) * a.width + column);
#pragma unroll
  for (int j = 0; j < kPackSize; ++j) values.set(j, silu_gate(gates[j], values[j]));
  values.store(a.out, row * a.width + column);
}

// Never launched: its bounds tell the host which build of the kernels the driver has picked.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__global__ void __launch_bounds__(kWarpSize) marker_kernel() {}
#else
__global__ void marker_kernel() {}
#endif

cudaFuncAttributes marker_attributes() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, marker_kernel),
        "loading the kernels (does CMAKE_CUDA_ARCHITECTURES cover this GPU?)");
  return attributes;
}

}  // namespace

int kernel_generation() { return marker_attributes().ptxVersion; }

bool has_streamed_kernels() { return marker_attributes().maxThreadsPerBlock == kWarpSize; }

void embed(const Queue& queue, int rows, const EmbedArguments& arguments) {
  launch(queue, embed_kernel, block_per_row(rows, arguments.width), arguments);
}

void select_sampled(const Queue& queue, int samples, const SelectArguments& arguments) {
  launch(queue, select_kernel, block_per_row(samples, arguments.width), arguments);
}

void reorder(const Queue& queue, int rows, const ReorderArguments& arguments) {
  launch(queue, reorder_kernel, block_per_row(rows, arguments.width), arguments);
}

void rotary_angles(const Queue& queue, int rows, const AngleArguments& arguments) {
  launch(queue, angle_kernel, {rows, 2 * kWarpSize}, arguments);
}

void rms_norm(const Queue& queue, int rows, const NormArguments& arguments) {
  launch(queue,
         arguments.offset == 0 ? LANNER_TYPED_KERNEL(queue, norm_kernel, false)
                               : LANNER_TYPED_KERNEL(queue, norm_kernel, true),
         block_per_row(rows, arguments.width), arguments);
}

void apply_silu_gate(const Queue& queue, int rows, const GateArguments& arguments) {
  launch(queue, LANNER_TYPED_KERNEL(queue, gate_kernel),
         {int64_t{rows} * gate_blocks_per_row(arguments.width), kGateThreads}, arguments);
}

}  // namespace lanner::cuda
