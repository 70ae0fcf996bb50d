// The passes before and after a product with packed weights. Memory bounds them all.
#include <cuda_fp8.h>

#include "backend/cuda/codes.cuh"
#include "backend/cuda/packed_output.cuh"
#include "backend/cuda/rows.cuh"

namespace lanner::cuda {
namespace {

constexpr int kThreads = 256;

struct UnpackArguments {
  Product product;
  void* out;
};

constexpr int kUnpackColumns = kThreads * kPackSize;

// A block takes some columns of one set of rows, and a thread the same eight of each row.
template <typename T, Coding kCoding>
__global__ void unpack_kernel(const __grid_constant__ UnpackArguments a) {
  using Decoder = WeightDecoder<T, kCoding>;
  const Product& p = a.product;
  const int blocks = ceil_div(p.inputs, kUnpackColumns);
  const int first_row = blockIdx.x / blocks * kSetRows;
  const int column = blockIdx.x % blocks * kUnpackColumns + threadIdx.x * kPackSize;
  if (column >= p.inputs) return;
  // Four threads share a chunk of 4-bit codes.
  const int index = kCoding == Coding::kInt4 ? threadIdx.x % Decoder::kChunkPacks : 0;
  uint4 codes[kSetRows];
#pragma unroll
  for (int i = 0; i < kSetRows; ++i) {
    const std::byte* from = static_cast<const std::byte*>(p.weight) +
                            Decoder::byte_of(first_row + i, column - index * kPackSize, p.inputs);
    if constexpr (kCoding == Coding::kInt4) {
      codes[i] = __ldcs(reinterpret_cast<const uint4*>(from));
    } else {
      const uint2 half = __ldcs(reinterpret_cast<const uint2*>(from));
      codes[i] = {half.x, half.y};
    }
  }
  const auto terms = Pack<uint32_t>::load(
      p.packed.terms, group_terms_index(first_row, column >> p.packed.group_shift, p.packed.groups));
  const auto scales = Pack<float>::load(p.packed.row_scales, first_row);
  await_previous_kernel();
#pragma unroll
  for (int i = 0; i < kSetRows; ++i) {
    const uint4 decoded = Decoder(p.packed.coding).pack(codes[i], index, terms.elements[i]);
    auto weights = reinterpret_cast<const Pack<T>&>(decoded);
#pragma unroll
    for (int j = 0; j < kPackSize; ++j) weights.set(j, weights[j] * scales[i]);
    weights.store(a.out, int64_t{first_row + i} * p.inputs + column);
  }
}

// Magnitudes are compared as integers, among which NaN is the largest.
template <typename T>
__device__ uint32_t peak_bits(const Pack<T>& pack) {
  uint32_t peak = 0;
#pragma unroll
  for (int j = 0; j < kPackSize; ++j) peak = max(peak, __float_as_uint(pack[j]) & 0x7FFFFFFF);
  return peak;
}

__device__ uint32_t largest_in_block(uint32_t value) {
  __shared__ uint32_t warp_values[kWarpSize];
  const unsigned lane = threadIdx.x % kWarpSize;
  value = largest_of_lanes(value);
  if (lane == 0) warp_values[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return largest_of_lanes(lane < blockDim.x / kWarpSize ? warp_values[lane] : 0);
}

template <typename T>
__device__ Pack<uint16_t, 4> to_bytes(const Pack<T>& pack, float factor, bool integers) {
  Pack<uint16_t, 4> bytes;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const float2 pair{pack[2 * j] * factor, pack[2 * j + 1] * factor};
    bytes.elements[j] = integers ? __byte_perm(__float2int_rn(pair.x), __float2int_rn(pair.y), 0x40)
                                 : __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
  }
  return bytes;
}

// A block takes a row. Its second reading hits L1.
template <typename T>
__global__ void round_inputs_kernel(RoundingArguments a) {
  constexpr int kBlockLanes = kScaledBlock / kPackSize;
  release_next_kernel();
  await_previous_kernel();
  const int first = threadIdx.x * kPackSize;
  const int stride = blockDim.x * kPackSize;
  const int64_t row = int64_t{blockIdx.x} * a.width;
  const bool by_block = a.block_stride > 0;
  uint32_t peak = 0;
  if (!by_block) {
#pragma unroll 4
    for (int i = first; i < a.width; i += stride) peak = max(peak, peak_bits(Pack<T>::load(a.in, row + i)));
    peak = largest_in_block(peak);
  }
  for (int i = first; i < a.width; i += stride) {
    const auto pack = Pack<T>::load(a.in, row + i);
    if (by_block) peak = largest_of_lanes<kBlockLanes>(peak_bits(pack));
    const float scale = __uint_as_float(peak) * (a.integers ? 1.0F / 127 : 1.0F / 448);
    if (by_block ? i % kScaledBlock == 0 : i == 0)
      a.scales[i / kScaledBlock * a.block_stride + blockIdx.x] = scale;
    to_bytes(pack, scale > 0x1p-120F ? __fdividef(1, scale) : 0, a.integers).store(a.out, (row + i) / 2);
  }
}

template <typename T>
__global__ void finish_kernel(const __grid_constant__ FinishArguments a) {
  release_next_kernel();
  await_previous_kernel();
  const Product& p = a.product;
  const int blocks = ceil_div(p.outputs, kThreads * kQuad);
  const int row = blockIdx.x / blocks;
  const int output = (blockIdx.x % blocks * kThreads + threadIdx.x) * kQuad;
  if (output >= p.outputs) return;
  const float scale = a.input_scales != nullptr ? a.input_scales[row] : 1;
  write_quad<T>(p, row, output, [&](int part) {
    const auto of_split = [&](int split) {
      return Sums::load(a.sums,
                        (int64_t{split} * a.rows + row) * p.weight_rows() + part * p.outputs + output);
    };
    Sums total = of_split(0);
#pragma unroll 8
    for (int split = 1; split < a.splits; ++split) total += of_split(split);
#pragma unroll
    for (int i = 0; i < kQuad; ++i)
      total.set(i, (a.integers ? static_cast<float>(__float_as_int(total[i])) : total[i]) * scale);
    return total;
  });
}

}  // namespace

void unpack_weight(const Queue& queue, const Product& product, void* out) {
  with_coding(product.packed.coding, [&](auto coding) {
    launch(queue, LANNER_TYPED_KERNEL(queue, unpack_kernel, decltype(coding)::value),
           {product.weight_rows() / kSetRows * ceil_div(product.inputs, kUnpackColumns), kThreads},
           UnpackArguments{product, out});
  });
}

void round_inputs(const Queue& queue, int rows, const RoundingArguments& arguments) {
  launch(queue, LANNER_TYPED_KERNEL(queue, round_inputs_kernel), block_per_row(rows, arguments.width),
         arguments);
}

void finish_product(const Queue& queue, const FinishArguments& arguments) {
  launch(queue, LANNER_TYPED_KERNEL(queue, finish_kernel),
         {int64_t{arguments.rows} * ceil_div(arguments.product.outputs, kThreads * kQuad), kThreads},
         arguments);
}

}  // namespace lanner::cuda
