// A product on Hopper, of any count of rows, with weights in any coding. Reading them bounds it for a few
// rows, then decoding them, and the tensor cores beyond 64.
//
// One warp has the copy engine stream a block's weights through a ring, from before the input exists, and
// another streams the input. Each of the warpgroups decodes 64 rows of weights into registers, as the tensor
// core's left side.
//
// Columns go in ascending order. Where they are split between blocks, finish_product() adds the splits in
// order. So only the splits have a say in the order of a row's sums.
#include <algorithm>

#include "backend/cuda/box_ring.cuh"
#include "backend/cuda/codes.cuh"
#include "backend/cuda/packed_output.cuh"
#include "backend/cuda/tensor_core.cuh"
#include "backend/cuda/warpgroup.cuh"
#include "backend/cuda/weight_boxes.cuh"

namespace lanner::cuda {
namespace {

static_assert(kStreamedRowBytes == kSwizzledRowBytes);

// The most rows' sums need the registers that only a whole warpgroup can give up.
__host__ __device__ constexpr bool trades_registers(int rows) { return rows == kMostStreamedRows; }
__host__ __device__ constexpr int block_threads(int rows, int weight_rows) {
  return weight_rows / kWarpgroupRows * kWarpgroupThreads +
         (trades_registers(rows) ? kWarpgroupThreads : 2 * kWarpSize);
}

struct Arguments {
  WeightMaps weights;
  CUtensorMap inputs;
  Product product;
  int rows;
  Streaming plan;
  StreamedLayout layout;
  float* partials;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int kSteps = kBatchColumns / 16;
// Blocks take all weights for this many rows before they go on, so that L2 holds the inputs.
constexpr int kBandRows = 2048;

template <typename T, Coding kCoding, int kRows>
struct StreamedBlock {
  static constexpr int kStageColumns = streamed_stage_columns(kCoding);
  static constexpr int kBatches = kStageColumns / kBatchColumns;
  static constexpr int kBatchBytes = kRows * kSwizzledRowBytes;
  static constexpr int kInputBatches = input_stage_batches(kCoding, kRows);
  static constexpr int kProductRows = kRows < 128 ? kRows : 128;
  // Whether registers allow decoding a batch while the last one is multiplied.
  static constexpr bool kAhead = kRows != 64 || kCoding == Coding::kFloat;
  using AllSums = float[kRows / 8][4];

  const Arguments& a;
  const Product& p;
  std::byte* shared;
  BoxRing weights;
  BoxRing inputs;
  // The copy engine is slow to fill in what lies outside of an array. So the last block starts early, and
  // leaves the rows that it shares to the one before. With too few rows for one, the others' sums are never
  // used.
  int first_row;
  int shared_rows;
  int first_output;
  int split;
  int first_stage;
  int end_stage;

  // Blocks that share weights are neighbours, so that L2 serves all but the first.
  __device__ StreamedBlock(const Arguments& arguments, std::byte* memory)
      : a(arguments),
        p(arguments.product),
        shared(memory),
        weights(at(a.layout.barriers_at), a.plan.depths.weight_stages),
        inputs(at(a.layout.barriers_at + a.plan.depths.weight_stages * kStageBarrierBytes),
               a.plan.depths.input_stages) {
    const unsigned tile = blockIdx.x / a.plan.splits;
    const unsigned band_tiles = kBandRows / kRows * ceil_div(p.weight_rows(), a.plan.weight_rows);
    const int band_row = tile / band_tiles * kBandRows;
    const unsigned row_blocks = ceil_div(min(a.rows - band_row, kBandRows), kRows);
    const int own_row = band_row + tile % band_tiles % row_blocks * kRows;
    first_row = min(own_row, a.rows - box_rows());
    shared_rows = own_row - first_row;
    first_output = tile % band_tiles / row_blocks * block_outputs();
    split = blockIdx.x % a.plan.splits;
    const unsigned stages = ceil_div(p.inputs, kStageColumns);
    first_stage = stages * split / a.plan.splits;
    end_stage = stages * (split + 1) / a.plan.splits;
  }

  __device__ uint32_t at(int offset) const { return shared_address(shared) + offset; }
  __device__ int box_rows() const { return min(a.rows, kRows); }
  __device__ int block_outputs() const { return p.gated() ? a.plan.weight_rows / 2 : a.plan.weight_rows; }
  __device__ int multipliers() const { return a.plan.weight_rows * (kWarpgroupThreads / kWarpgroupRows); }
  // The first of this warp's two.
  __device__ static int own_set() { return threadIdx.x / kWarpSize * 2; }

  __device__ void stream_weights() {
    WeightCopier<kCoding> copier(p, a.weights, weights, a.layout.code_bytes + a.layout.term_bytes,
                                 a.plan.depths.flying_stages, a.rows <= kRows);
#pragma unroll 1
    for (int stage = first_stage; stage < end_stage; ++stage) {
      copier.copy(first_output / kSetRows, stage * kStageColumns, at(copier.stage() * a.layout.code_bytes),
                  at(a.layout.terms_at + copier.stage() * a.layout.term_bytes));
    }
  }

  __device__ void stream_inputs() {
    prefetch_map(a.inputs);
    await_previous_kernel();
    for (int column = first_stage * kStageColumns; column < end_stage * kStageColumns; inputs.advance()) {
      inputs.claim(kInputBatches * box_rows() * kSwizzledRowBytes);
#pragma unroll
      for (int i = 0; i < kInputBatches; ++i, column += kBatchColumns) {
        inputs.copy_box(at(a.layout.inputs_at + (inputs.stage() * kInputBatches + i) * kBatchBytes), a.inputs,
                        {column, first_row, 0, 0});
      }
    }
  }

  // One batch of columns of a warp's 16 rows, which lie at `rows`. `terms` has its halves', for both sets.
  __device__ void decode(int rows, int batch, const uint32_t (&terms)[2][2], uint4 (&left)[kSteps]) const {
    const WeightDecoder<T, kCoding> decoder(p.packed.coding);
    const auto chunk_at = [&](unsigned row, unsigned chunk) {
      return rows + row * kStreamedRowBytes + (chunk ^ row % 8) * 16;
    };
    const auto two_chunks = [&](int index) {
      return load_matrices(at(chunk_at(lane_index() % 16, 2 * index + lane_index() / 16)));
    };
    uint4 words;
    if constexpr (kCoding == Coding::kInt4) words = two_chunks(batch);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto pair = [&](int set, int eight) {
        if constexpr (kCoding == Coding::kInt4) {
          const uint32_t word = step < 2 ? (set == 0 ? words.x : words.y) : (set == 0 ? words.z : words.w);
          return decoder.pair(word, step % 2 * 2 + eight, terms[step / 2][set]);
        } else {
          const std::byte* chunk =
              shared + chunk_at(lane_index() / 4, batch * kSteps + step) + set * kSetRows * kStreamedRowBytes;
          return decoder.pair(reinterpret_cast<const uint16_t*>(chunk)[4 * eight + lane_index() % 4], 0,
                              terms[step / 2][set]);
        }
      };
      if constexpr (kCoding == Coding::kFloat) {
        left[step] = two_chunks(step);
      } else {
        left[step] = {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)};
      }
    }
  }

  __device__ void start_batch(AllSums& sums, int batch, const uint4 (&left)[kSteps]) {
    if (batch % kInputBatches == 0) inputs.await_boxes();
    const SharedOperand right =
        SharedOperand::swizzled(at(a.layout.inputs_at)).after(inputs.stage(), kInputBatches * kBatchBytes) +
        batch % kInputBatches * kBatchBytes;
    begin_products();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int row = 0; row < kRows; row += kProductRows) {
        start_product<T, kProductRows>(&sums[row / 8], left[step],
                                       right + (step * 16 * kElementBytes + row * kSwizzledRowBytes));
      }
    }
    end_products();
  }

  __device__ void finish_batch(bool ends_input_stage) {
    await_products();
    if (!ends_input_stage) return;
    inputs.release(inputs.stage());
    inputs.advance();
  }

  // No group of weights starts within a run of `kTermColumns`.
  template <int kTermColumns>
  __device__ void multiply(AllSums& sums) {
    const int set_term_bytes = a.layout.groups * kSetGroupBytes;
    const int own_terms =
        a.layout.terms_at + own_set() * set_term_bytes + lane_index() / 4 * sizeof(GroupTerms);
    pin(sums);
    // A shuffle shows the compiler that the whole warp counts alike, which keeps operands in uniform
    // registers.
    const int stages = __shfl_sync(kAllLanes, end_stage - first_stage, 0);
#pragma unroll(kBatches == 1 ? 2 : 1)
    for (int stage = 0; stage < stages; ++stage, weights.advance()) {
      const int rows = weights.stage() * a.layout.code_bytes + own_set() * kSetRows * kStreamedRowBytes;
      const auto terms_at = [&](int set, int column) {
        return load_shared(at(own_terms + weights.stage() * a.layout.term_bytes + set * set_term_bytes +
                              (column >> p.packed.group_shift) * kSetGroupBytes));
      };
      uint32_t terms[2][2] = {};
      weights.await_boxes();
#pragma unroll
      for (int batch = 0; batch < kBatches; ++batch) {
#pragma unroll
        for (int i = 0; i < 4 && kCoding != Coding::kFloat; ++i) {
          const int column = batch * kBatchColumns + i / 2 * kBatchColumns / 2;
          terms[i / 2][i % 2] =
              column % kTermColumns == 0 ? terms_at(i % 2, column) : terms[1 - i / 2][i % 2];
        }
        uint4 left[kSteps];
        decode(rows, batch, terms, left);
        pin(left);
        if (kAhead) finish_batch(batch % kInputBatches == 0 && (batch > 0 || stage > 0));
        start_batch(sums, batch, left);
        // No sooner, since the copy engine could overtake loads that no instruction has used.
        if (batch == kBatches - 1) weights.release(weights.stage());
        if (!kAhead) finish_batch((batch + 1) % kInputBatches == 0);
      }
    }
    await_products();
    pin(sums);
  }

  __device__ void write_partials(const AllSums& sums) const {
    const int own_row = lane_index() % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int output =
          first_output + (p.gated() ? own_set() / 2 : own_set() + half) * kSetRows + lane_index() / 4;
      float* to = a.partials + (int64_t{split} * a.rows + first_row + own_row) * p.weight_rows() + output +
                  (p.gated() ? half * p.outputs : 0);
      const int end = output < p.outputs ? box_rows() - own_row : 0;
#pragma unroll
      for (int i = 0; i < kRows / 4; ++i) {
        const int row = i / 2 * 8 + i % 2;
        if (row >= shared_rows - own_row && row < end)
          to[row * p.weight_rows()] = sums[i / 2][2 * half + i % 2];
      }
    }
  }

  // The sums pass through shared memory, so that they leave along rows.
  __device__ void stage_sums(const AllSums& sums) const {
    constexpr int kStride = streamed_sum_stride(kCoding, kRows);
    sync_threads(1, multipliers());
    float* staged = reinterpret_cast<float*>(shared) + lane_index() % 4 * 2 * kStride + own_set() * kSetRows +
                    lane_index() / 4;
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i)
      staged[(i / 4 * 8 + i % 2) * kStride + i / 2 % 2 * kSetRows] = sums[i / 4][i % 4];
  }

  // A thread asks for the residuals of several rows at once.
  template <typename Out>
  __device__ void write_staged() const {
    constexpr int kAtOnce = sizeof(Out) == sizeof(float) ? 1 : kRows < 128 ? kRows / 8 : 16;
    const unsigned quads = block_outputs() / kQuad;
    const int index = threadIdx.x % quads * kQuad;
    const float* staged =
        reinterpret_cast<const float*>(shared) + index + (p.gated() ? index / kSetRows * kSetRows : 0);
    const int end = first_output + index < p.outputs ? box_rows() : 0;
    const int stride = multipliers() / quads;
    const QuadWriter<Out> writer(p, min(first_output + index, p.outputs - kQuad));
    Pack<Out, kQuad> addends[kAtOnce];
    const auto fetch = [&](int from) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        addends[i] = writer.addend(first_row + min(from + i * stride, box_rows() - 1));
    };
    int row = shared_rows + threadIdx.x / quads;
    fetch(row);
    sync_threads(1, multipliers());
    while (row < end) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i, row += stride) {
        if (row >= end) return;
        writer.write(first_row + row, addends[i], [&](int part) {
          return Sums::load(staged, row * streamed_sum_stride(kCoding, kRows) + part * kSetRows);
        });
      }
      if (row < end) fetch(row);
    }
  }

  __device__ void compute() {
    if (kCoding != Coding::kFloat && a.plan.splits == 1 && threadIdx.x * kSetRows < 2 * block_outputs()) {
      const int output = min(first_output + threadIdx.x / 2 * kSetRows, p.outputs - 1);
      prefetch(p.packed.row_scales + output + (p.gated() ? threadIdx.x % 2 * p.outputs : 0));
    }
    await_previous_kernel();
    release_next_kernel();
    AllSums sums = {};
    // With few rows, each instruction that decodes 4-bit codes counts.
    if (kCoding == Coding::kInt4 && kRows <= 64 && p.packed.group_shift >= 7) {
      multiply<128>(sums);
    } else {
      multiply<32>(sums);
    }
    if (a.plan.splits > 1) return write_partials(sums);
    stage_sums(sums);
    if (p.float32_out) {
      write_staged<float>();
    } else {
      write_staged<T>();
    }
  }

  __device__ void run() {
    const int copier = warp_index() - multipliers() / kWarpSize;
    if (copier == 0 && is_elected_lane()) WeightCopier<kCoding>::prefetch_maps(a.weights);
    weights.set_up_together(multipliers() / kWarpSize);
    inputs.set_up_together(multipliers() / kWarpSize);
    __syncthreads();
    if (copier < 0) {
      if constexpr (trades_registers(kRows)) trade_registers<true>();
      compute();
    } else {
      if constexpr (trades_registers(kRows)) trade_registers<false>();
      if (copier == 0 && is_elected_lane()) stream_weights();
      if (copier == 1 && is_elected_lane()) stream_inputs();
    }
  }
};

#endif

template <typename T, Coding kCoding, int kRows>
__global__ void __launch_bounds__(block_threads(kRows, most_streamed_weight_rows(kCoding, kRows)), 1)
    streamed_kernel([[maybe_unused]] const __grid_constant__ Arguments a) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) std::byte shared[];
  StreamedBlock<T, kCoding, kRows>(a, shared).run();
#endif
}

template <Coding kCoding, int kRows = kLeastStreamedRows>
auto pick_kernel(const Queue& queue, int rows) -> void (*)(Arguments) {
  if constexpr (kRows < kMostStreamedRows) {
    if (rows > kRows) return pick_kernel<kCoding, 2 * kRows>(queue, rows);
  }
  return LANNER_TYPED_KERNEL(queue, streamed_kernel, kCoding, kRows);
}

}  // namespace

void multiply_streamed(const Queue& queue, int rows, const Product& p, const Streaming& plan,
                       float* partials) {
  const StreamedLayout layout(p, plan);
  const Arguments a{.weights = {p, plan.weight_rows, kStreamedRowBytes, layout.groups},
                    .inputs = map_inputs(p, rows, std::min(rows, plan.rows)),
                    .product = p,
                    .rows = rows,
                    .plan = plan,
                    .layout = layout,
                    .partials = partials};
  auto kernel = pick_kernel<Coding::kFloat>(queue, plan.rows);
  if (p.packed.coding != Coding::kFloat) {
    with_coding(p.packed.coding,
                [&](auto coding) { kernel = pick_kernel<decltype(coding)::value>(queue, plan.rows); });
  }
  launch(queue, kernel,
         {.blocks = ceil_div(rows, plan.rows) * ceil_div(p.weight_rows(), plan.weight_rows) * plan.splits,
          .threads = block_threads(plan.rows, plan.weight_rows),
          .shared_bytes = a.layout.shared_bytes,
          .shared_limit = kHopperSharedBytes},
         a);
  if (plan.splits > 1)
    finish_product(queue, {.product = p, .rows = rows, .sums = partials, .splits = plan.splits});
}

}  // namespace lanner::cuda
