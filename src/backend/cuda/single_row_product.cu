// A product of one row on Hopper, with weights in any coding, and the norm before it. Reading the weights
// bounds it, if memory never rests between kernels.
//
// So a multiprocessor runs one block at a time, with room beside it for a block of the next product, whose
// ring fills while this one ends. A block takes whole tiles of 16 rows: consecutive outputs, or gates and
// their values. One warp has the copy engine stream them through the ring. The others each take 64 bytes of a
// stage's rows, and their sums are added in order. The input lies in shared memory, since a load through L1
// would wait for all the misses before it.
#include "backend/cuda/box_ring.cuh"
#include "backend/cuda/codes.cuh"
#include "backend/cuda/copies.cuh"
#include "backend/cuda/packed_output.cuh"
#include "backend/cuda/tensor_core.cuh"
#include "backend/cuda/warpgroup.cuh"
#include "backend/cuda/weight_boxes.cuh"

namespace lanner::cuda {
namespace {

constexpr int kMultipliers = kSingleRowWarps * kWarpSize;
constexpr int kThreads = kMultipliers + kWarpSize;

struct Arguments {
  WeightMaps maps;
  Product product;
  NormArguments norm;
  SingleRowPlan plan;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <typename T, Coding kCoding>
struct SingleRowBlock {
  using Decoder = WeightDecoder<T, kCoding>;
  static constexpr int kCodeBytes = kThinTileRows * kSingleRowBytes;
  static constexpr int kStageColumns = single_row_stage_columns(kCoding);

  const Arguments& a;
  const Product& p;
  std::byte* shared;
  BoxRing ring;
  int first_tile;
  int tiles;

  __device__ SingleRowBlock(const Arguments& arguments, std::byte* memory)
      : a(arguments),
        p(arguments.product),
        shared(memory),
        ring(shared_address(memory) + a.plan.barriers_at, a.plan.stages) {
    const unsigned all = ceil_div(p.weight_rows(), kThinTileRows);
    first_tile = all * blockIdx.x / gridDim.x;
    tiles = all * (blockIdx.x + 1) / gridDim.x - first_tile;
  }

  // [warp][tile][row]
  __device__ float* sums_of(int warp, int tile) const {
    return reinterpret_cast<float*>(shared + a.plan.sums_at) + (warp * tiles + tile) * kThinTileRows;
  }
  // Permuted so that the four lanes that read together use different banks.
  __device__ static unsigned input_offset(unsigned pack) { return (pack ^ pack / 8 % 2) * 16; }

  __device__ void stream_weights() {
    WeightCopier<kCoding> copier(p, a.maps, ring, kCodeBytes + 2 * a.plan.groups * kSetGroupBytes,
                                 a.plan.flying_stages);
    for (int tile = first_tile; tile < first_tile + tiles; ++tile) {
#pragma unroll 1
      for (int column = 0; column < p.inputs; column += kStageColumns) {
        const uint32_t to = shared_address(shared) + copier.stage() * a.plan.stage_bytes;
        copier.copy(p.gated() ? tile : 2 * tile, column, to, to + kCodeBytes);
      }
    }
  }

  // A thread's first pack stays in registers, and most have no other.
  __device__ void hold_input() const {
    constexpr int kStride = kMultipliers * kPackSize;
    const int first = threadIdx.x * kPackSize;
    const bool normalizes = a.norm.scale != nullptr;
    const void* in = normalizes ? a.norm.in : p.in;
    const auto load = [&](const void* from, int i) {
      return i < p.inputs ? Pack<T>::load(from, i) : Pack<T>{};
    };
    const auto hold = [&](const Pack<T>& pack, int i) {
      pack.store(shared + a.plan.input_at + input_offset(i / kPackSize), 0);
    };
    Pack<T> scale = normalizes ? load(a.norm.scale, first) : Pack<T>{};
    for (int i = first + kStride; normalizes && i < p.inputs; i += kStride)
      prefetch(static_cast<const T*>(a.norm.scale) + i);
    for (int i = p.inputs + first; i < round_up(p.inputs, kStageColumns); i += kStride) hold({}, i);
    await_previous_kernel();
    if (!normalizes) {
      for (int i = first; i < p.inputs; i += kStride)
        copy_async(shared_address(shared) + a.plan.input_at + input_offset(i / kPackSize),
                   static_cast<const T*>(in) + i, true);
      commit_copies();
      return await_copies<0>();
    }

    Pack<T> pack = load(in, first);
    float squares = 0;
    for (int i = first; i < p.inputs; i += kStride) {
      const Pack<T> next = i == first ? pack : load(in, i);
#pragma unroll
      for (int j = 0; j < kPackSize; ++j) squares += next[j] * next[j];
    }
    squares = sum_lanes(squares);
    if (lane_index() == 0) sums_of(0, 0)[threadIdx.x / kWarpSize] = squares;
    sync_threads(1, kMultipliers);
    squares = sum_lanes(sums_of(0, 0)[lane_index() % kSingleRowWarps], kSingleRowWarps);
    const float factor = rsqrtf(squares / static_cast<float>(p.inputs) + a.norm.epsilon);
    for (int i = first; i < p.inputs; i += kStride) {
      if (i != first) {
        pack = load(in, i);
        scale = load(a.norm.scale, i);
      }
#pragma unroll
      for (int j = 0; j < kPackSize; ++j) pack.set(j, pack[j] * factor * (scale[j] + a.norm.offset));
      hold(pack, i);
      if (blockIdx.x == 0) pack.store(a.norm.out, i);
    }
  }

  // A lane gives the tensor core a chunk of each set, and the same columns of the input.
  __device__ void multiply() {
    const Decoder decoder(p.packed.coding);
    const int warp = threadIdx.x / kWarpSize;
    const int own_row = lane_index() / 4;
    const int own_chunk = 4 * warp + lane_index() % 4;
    const int own_codes = own_row * kSingleRowBytes + own_chunk * 16;
    const int own_terms =
        kCodeBytes + ((own_chunk * Decoder::kChunkColumns >> p.packed.group_shift) * kSetRows + own_row) *
                         sizeof(GroupTerms);
    for (int tile = 0; tile < tiles; ++tile) {
      float sums[2][4] = {};
      for (int first = 0; first < p.inputs; first += kStageColumns, ring.advance()) {
        const std::byte* stage = shared + ring.stage() * a.plan.stage_bytes;
        const std::byte* input = shared + a.plan.input_at + first * kElementBytes;
        uint4 chunks[2];
        uint32_t terms[2] = {};
        ring.await_boxes();
#pragma unroll
        for (int set = 0; set < 2; ++set) {
          chunks[set] = *reinterpret_cast<const uint4*>(stage + own_codes + set * kSetRows * kSingleRowBytes);
          if (kCoding != Coding::kFloat)
            terms[set] =
                *reinterpret_cast<const uint32_t*>(stage + own_terms + set * a.plan.groups * kSetGroupBytes);
        }
#pragma unroll
        for (int pack = 0; pack < Decoder::kChunkPacks; ++pack) {
          const uint4 x =
              *reinterpret_cast<const uint4*>(input + input_offset(own_chunk * Decoder::kChunkPacks + pack));
          const uint4 u = decoder.pack(chunks[0], pack, terms[0]);
          const uint4 l = decoder.pack(chunks[1], pack, terms[1]);
          multiply_add<T>(sums[0], {u.x, l.x, u.y, l.y}, x.x, x.y);
          multiply_add<T>(sums[1], {u.z, l.z, u.w, l.w}, x.z, x.w);
        }
        pin(sums);
        ring.release(ring.stage());
      }
      if (lane_index() % 4 == 0) {
        sums_of(warp, tile)[own_row] = sums[0][0] + sums[1][0];
        sums_of(warp, tile)[kSetRows + own_row] = sums[0][2] + sums[1][2];
      }
    }
  }

  // One barrier orders the sums. Without a second, racecheck reports their first loads all the same.
  __device__ static void await_all_sums() {
    sync_threads(2, kThreads);
    sync_threads(3, kThreads);
  }

  // The copying warp does it, since it has time to fetch the scales and the residual first.
  template <typename Out>
  __device__ void write() const {
    const int tile_outputs = p.gated() ? kSetRows : kThinTileRows;
    const int end = min(tiles * tile_outputs, p.outputs - first_tile * tile_outputs);
    const auto write_own = [&](int index, auto await_sums) {
      const QuadWriter<Out> writer(p, first_tile * tile_outputs + min(index, end - kQuad));
      const auto addend = writer.addend(0);
      await_sums();
      if (index >= end) return;
      writer.write(0, addend, [&](int part) {
        Sums total{};
#pragma unroll 8
        for (int warp = 0; warp < kSingleRowWarps; ++warp)
          total += Sums::load(sums_of(warp, index / tile_outputs), part * kSetRows + index % tile_outputs);
        return total;
      });
    };
    await_previous_kernel();
    write_own(lane_index() * kQuad, await_all_sums);
    for (int index = (kWarpSize + lane_index()) * kQuad; index < end; index += kWarpSize * kQuad)
      write_own(index, [] {});
  }

  __device__ void run() {
    release_next_kernel();
    const bool copies = warp_index() == kSingleRowWarps;
    if (copies && is_elected_lane()) WeightCopier<kCoding>::prefetch_maps(a.maps);
    ring.set_up_together(kSingleRowWarps);
    __syncthreads();
    if (!copies) {
      hold_input();
      sync_threads(1, kMultipliers);
      multiply();
      await_all_sums();
    } else {
      if (is_elected_lane()) stream_weights();
      __syncwarp();
      if (p.float32_out) {
        write<float>();
      } else {
        write<T>();
      }
    }
  }
};

#endif

template <typename T, Coding kCoding>
__global__ void __launch_bounds__(kThreads, 2)
    single_row_kernel([[maybe_unused]] const __grid_constant__ Arguments a) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(128) std::byte shared[];
  SingleRowBlock<T, kCoding>(a, shared).run();
#endif
}

}  // namespace

void multiply_single_row(const Queue& queue, const Product& product, const SingleRowPlan& plan,
                         const NormArguments& norm) {
  const Arguments arguments{.maps = {product, kThinTileRows, kSingleRowBytes, plan.groups},
                            .product = product,
                            .norm = norm,
                            .plan = plan};
  auto kernel = LANNER_TYPED_KERNEL(queue, single_row_kernel, Coding::kFloat);
  if (product.packed.coding != Coding::kFloat) {
    with_coding(product.packed.coding, [&](auto coding) {
      kernel = LANNER_TYPED_KERNEL(queue, single_row_kernel, decltype(coding)::value);
    });
  }
  launch(queue, kernel,
         {.blocks = plan.blocks,
          .threads = kThreads,
          .shared_bytes = plan.shared_bytes,
          .shared_limit = kHopperSharedBytes},
         arguments);
}

}  // namespace lanner::cuda
