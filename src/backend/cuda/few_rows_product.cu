// A product of 2 to 32 rows on Hopper, with int4 weights. Reading them bounds it, then decoding them.
//
// It streams as streamed_product.cu does, with two differences. A group's scale multiplies the group's sums
// rather than its weights, which saves a third of the decoding. And no second kernel adds parts of a sum:
// slices meet in shared memory, and the two splits form a cluster, in which each sends the other half of its
// sums. The plan alone decides their order.
#include "backend/cuda/box_ring.cuh"
#include "backend/cuda/codes.cuh"
#include "backend/cuda/kernels.h"
#include "backend/cuda/packed_output.cuh"
#include "backend/cuda/tensor_core.cuh"
#include "backend/cuda/warpgroup.cuh"
#include "backend/cuda/weight_boxes.cuh"

namespace lanner::cuda {
namespace {

// Two more warps copy the weights and the inputs.
constexpr int kCopiers = 2 * kWarpSize;
// Of columns whose sums are scaled together.
constexpr int kLongestRun = 128;
constexpr int kStageBatches = kFewRowsStageColumns / kBatchColumns;

struct Arguments {
  CUtensorMap codes;
  CUtensorMap terms;
  CUtensorMap inputs;
  Product product;
  int rows;
  int slices;
  bool whole_stages;  // whether a box of inputs has a stage, rather than a batch
  FewRowsPlan plan;
  FewRowsLayout layout;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// No group of weights starts within a run of `kTermColumns`.
template <typename T, int kRows, int kTermColumns>
struct FewRowsBlock {
  using Decoder = WeightDecoder<T, Coding::kInt4>;
  static constexpr int kBatchBytes = kRows * kSwizzledRowBytes;
  // A lane has four sums for each 8 rows of the input: two rows, for one output of each of its warp's sets.
  static constexpr int kQuads = kRows / 8;
  using AllSums = float[kQuads][kQuad];

  const Arguments& a;
  const Product& p;
  std::byte* shared;
  BoxRing weights;
  BoxRing inputs;
  BoxRing mail;
  int split;
  int first_output;
  int first_stage;
  int stages;
  // A shuffle shows the compiler that the whole warp counts alike, which keeps operands in uniform registers.
  int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);

  __device__ FewRowsBlock(const Arguments& arguments, std::byte* memory)
      : a(arguments),
        p(arguments.product),
        shared(memory),
        weights(at(a.layout.barriers_at + kStageBarrierBytes), a.plan.weight_stages),
        inputs(at(a.layout.barriers_at + (1 + a.plan.weight_stages) * kStageBarrierBytes),
               a.plan.input_stages),
        mail(at(a.layout.barriers_at), 1) {
    const int shift = a.plan.splits - 1;
    split = blockIdx.x & shift;
    first_output = (blockIdx.x >> shift) * (p.gated() ? a.plan.weight_rows / 2 : a.plan.weight_rows);
    const unsigned all = ceil_div(p.inputs, kFewRowsStageColumns);
    first_stage = all * split >> shift;
    stages = (all * (split + 1) >> shift) - first_stage;
  }

  __device__ uint32_t at(int offset) const { return shared_address(shared) + offset; }
  __device__ bool is_split() const { return a.plan.splits > 1; }
  __device__ int tiles() const { return a.plan.weight_rows / kThinTileRows; }
  __device__ int multipliers() const { return blockDim.x - kCopiers; }
  // Warpgroups take turns between the slices.
  __device__ int slice() const { return warp / kWarpgroupWarps & (a.slices - 1); }
  __device__ int tile() const {
    return (warp / kWarpgroupWarps >> a.slices / 2) * kWarpgroupWarps + warp % kWarpgroupWarps;
  }

  __device__ void stream_weights() {
    const int set = first_output / kSetRows;
    for (int stage = first_stage; stage < first_stage + stages; ++stage, weights.advance()) {
      if (stage - first_stage == a.plan.weight_stages) await_previous_kernel();
      weights.claim(a.layout.code_bytes + a.layout.term_bytes);
      weights.copy_box(at(weights.stage() * a.layout.code_bytes), a.codes,
                       code_corner(set, stage * kStreamedRowBytes), true);
      weights.copy_box(at(a.layout.terms_at + weights.stage() * a.layout.term_bytes), a.terms,
                       term_corner(set, stage * kFewRowsStageColumns >> p.packed.group_shift), true);
    }
  }

  __device__ void stream_inputs() {
    await_previous_kernel();
    for (int stage = first_stage; stage < first_stage + stages; ++stage, inputs.advance()) {
      inputs.claim(kStageBatches * a.rows * kSwizzledRowBytes);
      const uint32_t to = at(a.layout.inputs_at + inputs.stage() * kStageBatches * kBatchBytes);
      if (a.whole_stages) {
        inputs.copy_box(to, a.inputs, {0, 0, stage * kStageBatches, 0});
        continue;
      }
#pragma unroll
      for (int i = 0; i < kStageBatches; ++i)
        inputs.copy_box(to + i * kBatchBytes, a.inputs,
                        {(stage * kStageBatches + i) * kBatchColumns, 0, 0, 0});
    }
  }

  // `codes` and `terms` are this lane's addresses for the stage's first columns.
  __device__ void add_stage(AllSums& sums, uint32_t codes, uint32_t terms, SharedOperand right) const {
    constexpr int kStepsAtOnce = 2;
    // A group that is longer than a run has its terms read again.
    const int run_term_bytes = kTermColumns < kLongestRun || a.layout.groups > 1 ? kSetGroupBytes : 0;
    uint4 words;
#pragma unroll
    for (int first = 0; first < kFewRowsStageColumns; first += kTermColumns, terms += run_term_bytes) {
      const uint32_t set_terms[] = {load_shared(terms),
                                    load_shared(terms + a.layout.groups * kSetGroupBytes)};
      AllSums group;
#pragma unroll
      for (int column = first; column < first + kTermColumns; column += 16 * kStepsAtOnce) {
        const int within = column % kBatchColumns;
        if (within == 0) words = load_matrices(codes ^ column / 2);
        uint4 left[kStepsAtOnce];
#pragma unroll
        for (int step = 0; step < kStepsAtOnce; ++step) {
          const auto pair = [&](int set, int eight) {
            const uint32_t word =
                within == 0 ? (set == 0 ? words.x : words.y) : (set == 0 ? words.z : words.w);
            return bits_of(Decoder::centred_nibbles(word, 2 * step + eight, set_terms[set]));
          };
          left[step] = {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)};
        }
        pin(left);
        const SharedOperand columns = right + (column / kBatchColumns * kBatchBytes + within * kElementBytes);
        begin_products();
        if (column == first) {
          start_product<T, kRows, false, false>(group, left[0], columns);
        } else {
          start_product<T, kRows>(group, left[0], columns);
        }
        start_product<T, kRows>(group, left[1], columns + 16 * kElementBytes);
        end_products();
        await_products<1>();
      }
      await_products();
      pin(group);
#pragma unroll
      for (int i = 0; i < kQuads * kQuad; ++i) {
        float& sum = sums[i / kQuad][i % kQuad];
        sum = fmaf(group[i / kQuad][i % kQuad], static_cast<float>(as_pair<T>(set_terms[i / 2 % 2]).x), sum);
      }
    }
  }

  __device__ void multiply(AllSums& sums) {
    // The shuffles keep the compiler from working these out again in each round.
    const unsigned row = tile() * kThinTileRows + lane_index() % 16;
    const uint32_t codes =
        __shfl_xor_sync(kAllLanes, at(row * kStreamedRowBytes + (lane_index() / 16 ^ row % 8) * 16), 0);
    const uint32_t terms =
        __shfl_xor_sync(kAllLanes,
                        at(a.layout.terms_at + 2 * tile() * a.layout.groups * kSetGroupBytes +
                           lane_index() / 4 * sizeof(GroupTerms)),
                        0);
    const SharedOperand right = SharedOperand::swizzled(at(a.layout.inputs_at));
    weights.advance(slice());
    inputs.advance(slice());
#pragma unroll 1
    for (int stage = slice(); stage < stages; stage += a.slices) {
      weights.await_boxes();
      inputs.await_boxes();
      add_stage(sums, codes + weights.stage() * a.layout.code_bytes,
                terms + weights.stage() * a.layout.term_bytes,
                right.after(inputs.stage(), kStageBatches * kBatchBytes));
      weights.release(weights.stage());
      inputs.release(inputs.stage());
      weights.advance(a.slices);
      inputs.advance(a.slices);
    }
  }

  // The slices take turns to finish a tile's quads, and the splits to finish tiles.
  __device__ bool finishes_quad(int quad) const { return (quad & (a.slices - 1)) == slice(); }
  __device__ bool finishes_tile() const { return (tile() & (a.plan.splits - 1)) == split; }
  __device__ static Sums& quad_of(AllSums& sums, int quad) { return reinterpret_cast<Sums&>(sums[quad]); }

  __device__ void add_slices(AllSums& sums) const {
    const auto staged = [&](int slice, int quad) -> Sums& {
      return reinterpret_cast<Sums*>(
          shared)[((slice * tiles() + tile()) * kQuads + quad) * kWarpSize + lane_index()];
    };
    sync_threads(1, multipliers());
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      if (!finishes_quad(quad)) staged(slice(), quad) = quad_of(sums, quad);
    }
    sync_threads(1, multipliers());
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
#pragma unroll
      for (int other = 1; other < kFewRowsWarpgroups; ++other) {
        if (finishes_quad(quad) && other < a.slices) quad_of(sums, quad) += staged(slice() ^ other, quad);
      }
    }
  }

  __device__ void add_splits(AllSums& sums) const {
    const int first = a.layout.mail_at + (tile() / 2 * kQuads * kWarpSize + lane_index()) * sizeof(Sums);
    if (finishes_tile()) mail.await_boxes();
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const int offset = first + quad * kWarpSize * sizeof(Sums);
      if (!finishes_quad(quad)) continue;
      if (finishes_tile()) {
        quad_of(sums, quad) += Sums::load(shared + offset, 0);
      } else {
        mail.send(split ^ 1, at(offset), sums[quad]);
      }
    }
  }

  // This lane's, in each of its warp's sets. In a gated product they are a gate and its value.
  __device__ int output(int set) const {
    return first_output + (p.gated() ? tile() : 2 * tile() + set) * kSetRows + lane_index() / 4;
  }
  __device__ int weight_row(int set) const {
    return min(output(set), p.outputs - 1) + (p.gated() ? set * p.outputs : 0);
  }

  template <typename Out>
  __device__ void finish(AllSums& sums, const float (&scales)[2]) const {
    const int own_row = lane_index() % 4 * 2;
    const int rows = output(0) < p.outputs ? a.rows - own_row : 0;
    const bool has_second = !p.gated() && output(1) < p.outputs;
    Out* const first = static_cast<Out*>(p.out) + own_row * p.outputs + output(0);
    const auto each_row = [&](auto visit) {
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        if (!finishes_tile() || !finishes_quad(quad)) continue;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if (8 * quad + i < rows) visit(quad, i, first + (8 * quad + i) * p.outputs);
        }
      }
    };
    // These loads fly while the parts of the sums meet.
    Out biases[2] = {};
    Out addends[kQuads][kQuad] = {};
    if (p.bias != nullptr) {
      biases[0] = static_cast<const Out*>(p.bias)[weight_row(0)];
      biases[1] = static_cast<const Out*>(p.bias)[weight_row(1)];
    }
    if (p.epilogue == op::Epilogue::kAdd) {
      each_row([&](int quad, int i, const Out* out) {
        addends[quad][i] = out[0];
        addends[quad][i + 2] = out[has_second ? kSetRows : 0];
      });
    }
    if (a.slices > 1) add_slices(sums);
    if (is_split()) add_splits(sums);
    const auto result = [&](int quad, int i) {
      return fmaf(sums[quad][i], scales[i / 2], static_cast<float>(biases[i / 2])) +
             static_cast<float>(addends[quad][i]);
    };
    each_row([&](int quad, int i, Out* out) {
      const float results[] = {result(quad, i), result(quad, i + 2)};
      out[0] = static_cast<Out>(p.gated() ? silu_gate(results[0], results[1]) : results[0]);
      if (has_second) out[kSetRows] = static_cast<Out>(results[1]);
    });
  }

  __device__ void compute() {
    const float scales[] = {p.packed.row_scales[weight_row(0)], p.packed.row_scales[weight_row(1)]};
    if (p.bias != nullptr)
      prefetch(static_cast<const std::byte*>(p.bias) + weight_row(lane_index() % 2) * kElementBytes);
    if (is_split()) await_cluster();
    await_previous_kernel();
    alignas(Sums) AllSums sums = {};
    multiply(sums);
    if (p.float32_out) {
      finish<float>(sums, scales);
    } else {
      finish<T>(sums, scales);
    }
  }

  __device__ void run() {
    release_next_kernel();
    const int copier = threadIdx.x - multipliers();
    if (copier == 0) {
      prefetch_map(a.codes);
      prefetch_map(a.terms);
      weights.set_up(tiles());
    }
    if (copier == kWarpSize) {
      prefetch_map(a.inputs);
      inputs.set_up(tiles());
    }
    if (threadIdx.x == 0 && is_split()) {
      mail.set_up(1);
      mail.claim(a.layout.barriers_at - a.layout.mail_at);
    }
    __syncthreads();
    // The other split may send once it has seen this.
    if (is_split()) arrive_in_cluster();
    if (warp * kWarpSize < multipliers()) return compute();
    if (copier == 0) stream_weights();
    if (copier == kWarpSize) stream_inputs();
  }
};

#endif

template <typename T, int kRows, int kTermColumns>
__global__ void __launch_bounds__(kFewRowsWarpgroups* kWarpgroupThreads + kCopiers, 1)
    few_rows_kernel([[maybe_unused]] const __grid_constant__ Arguments a) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) std::byte shared[];
  FewRowsBlock<T, kRows, kTermColumns>(a, shared).run();
#endif
}

template <int kRows = kLeastStreamedRows>
auto pick_kernel(const Queue& queue, int rows, int group_shift) -> void (*)(Arguments) {
  if constexpr (kRows < kMostFewRows) {
    if (rows > kRows) return pick_kernel<2 * kRows>(queue, rows, group_shift);
  }
  if (group_shift == 5) return LANNER_TYPED_KERNEL(queue, few_rows_kernel, kRows, 32);
  if (group_shift == 6) return LANNER_TYPED_KERNEL(queue, few_rows_kernel, kRows, 64);
  return LANNER_TYPED_KERNEL(queue, few_rows_kernel, kRows, kLongestRun);
}

// A box is [batch][row][column]. One copy for a stage measured up to 4% faster than four.
CUtensorMap map_input_stages(const Product& p, int rows) {
  return map_tensor(p.in, kElementBytes,
                    {Axis{kBatchColumns, kBatchColumns},
                     {rows, rows, p.inputs * kElementBytes},
                     {p.inputs / kBatchColumns, kStageBatches, kSwizzledRowBytes}},
                    true);
}

}  // namespace

void multiply_few_rows(const Queue& queue, int rows, const Product& p, const FewRowsPlan& plan) {
  const FewRowsLayout layout(p, plan);
  const bool whole_stages = rows == plan.rows && p.inputs % kFewRowsStageColumns == 0;
  launch(queue, pick_kernel(queue, plan.rows, p.packed.group_shift),
         {.blocks = plan.blocks(p),
          .threads = plan.slices() * plan.weight_rows / kWarpgroupRows * kWarpgroupThreads + kCopiers,
          .shared_bytes = layout.shared_bytes,
          .shared_limit = kHopperSharedBytes,
          .cluster = plan.splits},
         Arguments{.codes = map_codes(p, plan.weight_rows, kStreamedRowBytes),
                   .terms = map_terms(p, plan.weight_rows, layout.groups),
                   .inputs = whole_stages ? map_input_stages(p, rows) : map_inputs(p, rows, rows),
                   .product = p,
                   .rows = rows,
                   .slices = plan.slices(),
                   .whole_stages = whole_stages,
                   .plan = plan,
                   .layout = layout});
}

}  // namespace lanner::cuda
