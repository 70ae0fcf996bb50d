// A product of up to 32 rows on Hopper, with int4 weights. Reading them bounds it.
//
// It streams as streamed_product.cu does, with two differences. A group's scale multiplies the group's sums
// rather than its weights, which saves a third of the decoding. And no second kernel adds parts of a sum:
// slices meet in shared memory, and the two splits form a cluster, in which each sends the other half of its
// sums. The plan alone decides their order.
#include "backend/cuda/box_ring.cuh"
#include "backend/cuda/codes.cuh"
#include "backend/cuda/kernels.h"
#include "backend/cuda/tensor_core.cuh"
#include "backend/cuda/tile_writer.cuh"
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
  Product product;
  int rows;
  int slices;
  bool whole_stages;  // whether a box of inputs has a stage, rather than a batch
  FewRowsPlan plan;
  FewRowsLayout layout;
  WeightMaps tall_weights;
  WeightMaps short_weights;
  CUtensorMap inputs;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// No group of weights starts within a run of `kTermColumns`.
template <typename T, int kRows, int kTermColumns>
struct FewRowsBlock {
  using Decoder = WeightDecoder<T, Coding::kInt4>;
  using Copier = WeightCopier<Coding::kInt4>;
  static constexpr int kBatchBytes = kRows * kSwizzledRowBytes;
  // A lane has four sums for each 8 rows of the input: two rows, for one output of each of its warp's sets.
  static constexpr int kQuads = kRows / 8;
  static constexpr int kQuadBytes = kWarpSize * sizeof(Sums);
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
  int warp = warp_index();

  __device__ FewRowsBlock(const Arguments& arguments, std::byte* memory)
      : a(arguments),
        p(arguments.product),
        shared(memory),
        weights(at(a.layout.barriers_at + kStageBarrierBytes), a.plan.depths.weight_stages),
        inputs(at(a.layout.barriers_at + (1 + a.plan.depths.weight_stages) * kStageBarrierBytes),
               a.plan.depths.input_stages),
        mail(at(a.layout.barriers_at), 1) {
    const int shift = a.plan.splits - 1;
    split = blockIdx.x & shift;
    const int tall_before = min(blockIdx.x, a.plan.tall_blocks);
    first_output = (tall_before * a.plan.weight_rows +
                    ((blockIdx.x - tall_before) >> shift) * a.plan.short_weight_rows) >>
                   (p.gated() ? 1 : 0);
    const unsigned all = ceil_div(p.inputs, kFewRowsStageColumns);
    first_stage = all * split >> shift;
    stages = (all * (split + 1) >> shift) - first_stage;
  }

  __device__ uint32_t at(int offset) const { return shared_address(shared) + offset; }
  __device__ bool is_split() const { return a.plan.splits > 1; }
  __device__ bool is_tall() const { return blockIdx.x < a.plan.tall_blocks; }
  __device__ const WeightMaps& maps() const { return is_tall() ? a.tall_weights : a.short_weights; }
  __device__ int weight_rows() const { return is_tall() ? a.plan.weight_rows : a.plan.short_weight_rows; }
  __device__ int tiles() const { return weight_rows() / kThinTileRows; }
  __device__ int multipliers() const { return blockDim.x - kCopiers; }
  // Warpgroups take turns between the slices.
  __device__ int slice() const { return warp / kWarpgroupWarps & (a.slices - 1); }
  __device__ int tile() const {
    return (warp / kWarpgroupWarps >> a.slices / 2) * kWarpgroupWarps + warp % kWarpgroupWarps;
  }

  __device__ void stream_weights() {
    Copier copier(p, maps(), weights,
                  weight_rows() * (kStreamedRowBytes + a.layout.groups * sizeof(GroupTerms)),
                  a.plan.depths.flying_stages);
#pragma unroll 1
    for (int stage = first_stage; stage < first_stage + stages; ++stage) {
      copier.copy(first_output / kSetRows, stage * kFewRowsStageColumns,
                  at(copier.stage() * a.layout.code_bytes),
                  at(a.layout.terms_at + copier.stage() * a.layout.term_bytes));
    }
  }

  __device__ void stream_inputs() {
    await_previous_kernel();
#pragma unroll 1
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

  // A tile's sums come in a part from each slice of each split. The splits take turns to finish tiles, and
  // as many warps as there are parts take turns with a tile's quads.
  __device__ int parts() const { return a.slices * a.plan.splits; }
  __device__ int finished_tile() const { return is_split() ? (tile() & ~1) + split : tile(); }
  __device__ int first_quad() const { return is_split() ? 2 * slice() + (tile() & 1) : slice(); }

  // Where this lane puts its part, and where it finds the first slice's parts for its first turn.
  struct Meeting {
    bool sends;
    int put_at;
    int own_at;
    int mailed_at;
    int turns;
  };

  // A part replaces codes that its warp alone has read, unless it goes to the other split.
  __device__ Meeting plan_meeting() const {
    const int lane = lane_index() * sizeof(Sums);
    const auto own_at = [&](int slice, int tile) {
      return slice * a.layout.code_bytes + tile * kThinTileRows * kStreamedRowBytes + lane;
    };
    const auto mailed_at = [&](int slice) {
      return a.layout.mail_at + ((tile() >> 1) * a.slices + slice) * kQuads * kQuadBytes + lane;
    };
    const bool sends = tile() != finished_tile();
    return {.sends = kept(sends) != 0,
            .put_at = kept(sends ? at(mailed_at(slice())) : own_at(slice(), tile())),
            .own_at = kept(own_at(0, finished_tile()) + first_quad() * kQuadBytes),
            .mailed_at = kept(mailed_at(0) + first_quad() * kQuadBytes),
            .turns = kept((kQuads - 1 - first_quad() + parts()) >> (a.slices / 2 + a.plan.splits - 1))};
  }

  // Leaves the whole sums of this warp's turns at the start of `sums`.
  __device__ void add_parts(AllSums& sums, const Meeting& meeting) const {
    Sums* const quads = reinterpret_cast<Sums*>(sums);
    if (meeting.sends) {
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad)
        mail.send(split ^ 1, meeting.put_at + quad * kQuadBytes, sums[quad]);
    } else {
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad)
        quads[quad].store(shared + meeting.put_at + quad * kQuadBytes, 0);
    }
    sync_threads(1, multipliers());
    if (is_split()) mail.await_boxes();
    const auto add_slices = [&](Sums& total, int first, int slice_bytes) {
#pragma unroll
      for (int i = 0; i < kFewRowsWarpgroups; ++i) {
        if (i < a.slices) total += Sums::load(shared + first + i * slice_bytes, 0);
      }
    };
#pragma unroll
    for (int turn = 0; turn < ceil_div(kQuads, 2); ++turn) {
      if (turn == meeting.turns) return;
      quads[turn] = {};
      add_slices(quads[turn], meeting.own_at + turn * parts() * kQuadBytes, a.layout.code_bytes);
      if (is_split())
        add_slices(quads[turn], meeting.mailed_at + turn * parts() * kQuadBytes, kQuads * kQuadBytes);
    }
  }

  __device__ void compute() {
    const Meeting meeting = plan_meeting();
    if (is_split()) await_cluster();
    const TileWriter<T, kQuads> writer(
        p, a.rows, first_output + finished_tile() * (p.gated() ? kSetRows : kThinTileRows), 8 * first_quad(),
        8 * parts());
    alignas(Sums) AllSums sums = {};
    multiply(sums);
    if (parts() > 1) add_parts(sums, meeting);
    writer.write(sums, meeting.turns);
  }

  __device__ void run() {
    release_next_kernel();
    const int copier = warp - multipliers() / kWarpSize;
    if (copier == 0 && is_elected_lane()) Copier::prefetch_maps(maps());
    if (copier == 1 && is_elected_lane()) {
      prefetch_map(a.inputs);
      if (is_split()) {
        mail.set_up_stage(0, 1);
        mail.expect(a.layout.barriers_at - a.layout.mail_at);
      }
    }
    weights.set_up_together(tiles());
    inputs.set_up_together(tiles());
    __syncthreads();
    // The other split may send once it has seen this.
    if (is_split()) arrive_in_cluster();
    if (warp < a.slices * tiles()) return compute();
    if (copier == 0 && is_elected_lane()) stream_weights();
    if (copier == 1 && is_elected_lane()) stream_inputs();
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
         Arguments{.product = p,
                   .rows = rows,
                   .slices = plan.slices(),
                   .whole_stages = whole_stages,
                   .plan = plan,
                   .layout = layout,
                   .tall_weights = {p, plan.weight_rows, kStreamedRowBytes, layout.groups},
                   .short_weights = {p, plan.short_weight_rows, kStreamedRowBytes, layout.groups},
                   .inputs = whole_stages ? map_input_stages(p, rows) : map_inputs(p, rows, rows)});
}

}  // namespace lanner::cuda
