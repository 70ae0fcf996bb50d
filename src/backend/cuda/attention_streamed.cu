// Prefill and patch attention on Hopper, for 16-bit keys and values. The tensor cores bound it, and with
// heads of 64 the exponentials too.
//
// A block takes one tile of 128 queries, as in attention_prefill.cu and attention_patches.cu. One thread has
// the copy engine stream keys and values through a ring. Two warpgroups each keep 64 queries in registers and
// walk the keys in ascending order. A tile's softmax runs while the last tile's values are summed.
#include "backend/cuda/attention_core.cuh"
#include "backend/cuda/box_ring.cuh"
#include "backend/cuda/vision_kernels.h"
#include "backend/cuda/warpgroup.cuh"

namespace lanner::cuda {
namespace {

constexpr int kGroupRows = kWarpgroupWarps * kMmaRows;
constexpr int kMultipliers = 2 * kWarpgroupThreads;
constexpr int kKeys = attention_tile_keys(90);
constexpr int kTilesAhead = 3;  // where a multiplying thread starts the copies
// Keys and values lie in slabs of 64 channels. Those beyond the head are zeros.
constexpr int kSlabChannels = kSwizzledRowBytes / kElementBytes;
constexpr int kSlabBytes = kKeys * kSwizzledRowBytes;
static_assert(2 * kGroupRows == kPatchTileRows && 2 * kGroupRows == prefill_tile_rows(kMaxStreamedHeadSize));

// With heads of 64, a multiprocessor does better with two blocks, which leaves no registers for more warps.
__host__ __device__ constexpr bool has_copier(int width) { return width > 64; }
__host__ __device__ constexpr int block_threads(int width) {
  return kMultipliers + (has_copier(width) ? kWarpgroupThreads : 0);
}
__host__ __device__ constexpr int stage_count(int width) { return has_copier(width) ? 4 : 2 * kTilesAhead; }
__host__ __device__ constexpr int stage_bytes(int width) { return 2 * width / kSlabChannels * kSlabBytes; }
// The queries follow the ring, and then its barriers.
__host__ __device__ constexpr int ring_bytes(int width) { return stage_count(width) * stage_bytes(width); }
__host__ __device__ constexpr int barriers_at(int width) {
  return ring_bytes(width) + 2 * kGroupRows * width * kElementBytes;
}

template <typename Attention>
struct Arguments {
  CUtensorMap runs;  // [run][token][channel]; a run is one head's keys or values
  Attention attention;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// A block's share of a prefill.
struct PagedWork {
  const AttentionArguments& a;
  PrefillTile tile;
  int kv_head;
  int rows;
  int head_size;
  int first_key;
  int end_key;

  __device__ explicit PagedWork(const AttentionArguments& arguments)
      : a(arguments),
        tile(a.input->tiles[blockIdx.x / a.cache.kv_heads]),
        kv_head(blockIdx.x % a.cache.kv_heads),
        rows(tile.end_query - tile.first_query),
        head_size(a.cache.head_size),
        first_key(first_visible_key(tile.cached + token_of(0), a.kind.window) / kKeys * kKeys),
        end_key(tile.cached + token_of(rows - 1) + 1) {}

  __device__ int token_of(int row) const { return (tile.first_query + row) / a.kind.group_size(); }
  __device__ int head_of(int row) const {
    return kv_head * a.kind.group_size() + (tile.first_query + row) % a.kind.group_size();
  }
  __device__ int64_t query(int row) const {
    return query_index(a.kind.shape, tile.first_row + token_of(row), head_of(row));
  }
  __device__ int64_t output(int row) const {
    return output_index(a.kind.shape, tile.first_row + token_of(row), head_of(row));
  }
  __device__ int2 visible(int row) const {
    const int position = tile.cached + token_of(row);
    return {first_visible_key(position, a.kind.window), position};
  }
  // A key's token and run, then its value's run.
  __device__ int3 place_of(int key) const {
    const PagePlace place = locate(a.input->pages + tile.first_page, a.cache.page_tokens, key);
    const auto run = static_cast<int>(a.cache.run_of(place, kv_head, KvPart::kKeys));
    return {place.token, run, run + 1};
  }
};

// And of a vision pass.
struct PatchWork {
  const PatchAttentionArguments& a;
  PatchTile tile;
  int head;
  int rows;
  int head_size;
  int first_key = 0;
  int end_key;

  __device__ explicit PatchWork(const PatchAttentionArguments& arguments)
      : a(arguments),
        tile(a.tiles[blockIdx.x / a.heads]),
        head(blockIdx.x % a.heads),
        rows(tile.queries.count),
        head_size(a.head_size),
        end_key(tile.keys.count) {}

  __device__ int64_t index(int row, int thirds) const {
    return (int64_t{tile.queries.first + row} * thirds * a.heads + head) * head_size;
  }
  __device__ int64_t query(int row) const { return index(row, 3); }
  __device__ int64_t output(int row) const { return index(row, 1); }
  __device__ int2 visible(int /*row*/) const { return {0, end_key - 1}; }
  __device__ int3 place_of(int key) const {
    return {tile.keys.first + key, a.heads + head, 2 * a.heads + head};
  }
};

// Starts copying the tile at `key`, if there is one.
template <int kWidth, typename Work>
__device__ void fetch_tile(const Work& work, const CUtensorMap& runs, BoxRing& ring, uint32_t shared,
                           int key) {
  if (key >= work.end_key) return;
  ring.claim(stage_bytes(kWidth));
#pragma unroll
  for (int row = 0; row < kKeys; row += kPageGranule) {
    // Past the end there may be no page.
    const int3 place = work.place_of(key + row < work.end_key ? key + row : key);
#pragma unroll
    for (int channel = 0; channel < kWidth; channel += kSlabChannels) {
      const uint32_t to = shared + ring.stage() * stage_bytes(kWidth) + channel / kSlabChannels * kSlabBytes +
                          row * kSwizzledRowBytes;
      ring.copy_box(to, runs, {channel, place.x, place.y, 0});
      ring.copy_box(to + stage_bytes(kWidth) / 2, runs, {channel, place.x, place.z, 0});
    }
  }
  ring.advance();
}

// What lies past the last value may be NaN, which a weight of 0 would not hide.
template <int kWidth>
__device__ void clear_values(std::byte* values, int count) {
  for (int at = count * kSwizzledRowBytes + threadIdx.x % kWarpgroupThreads * 16; at < kSlabBytes;
       at += kWarpgroupThreads * 16) {
#pragma unroll
    for (int slab = 0; slab < kWidth / kSlabChannels; ++slab)
      *reinterpret_cast<uint4*>(values + slab * kSlabBytes + at) = {};
  }
  publish_shared_stores();
  sync_threads(1 + threadIdx.x / kWarpgroupThreads, kWarpgroupThreads);
}

template <typename T, int kWidth, typename Work>
__device__ void attend_rows(const Work& work, const CUtensorMap& runs, BoxRing ring, std::byte* shared) {
  using Attention = WarpAttention<T, kWidth, 1, kKeys>;
  const int warp_row = threadIdx.x / kWarpSize * kMmaRows;
  const int first_common_key = work.visible(work.rows - 1).x;
  const int last_common_key = work.visible(0).y;
  // Queries come and outputs go in 16-byte packs, through a tile that is the warp's own.
  constexpr int kPacks = Tile<kWidth>::kPacks;
  std::byte* own_memory = shared + ring_bytes(kWidth) + warp_row * Tile<kWidth>::kRowBytes;
  const Tile<kWidth> own_tile{shared_address(own_memory)};
  const int own_pack = lane_index() % kPacks;
  const int first_own_row = lane_index() / kPacks;
  const int64_t query_of_lane =
      work.query(min(warp_row + static_cast<int>(lane_index()) % kMmaRows, work.rows - 1));
  await_previous_kernel();
#pragma unroll
  for (int i = 0; i < kMmaRows; i += kWarpSize / kPacks) {
    const bool in_head = own_pack * kPackSize < work.head_size;
    const int64_t index =
        __shfl_sync(kAllLanes, query_of_lane, i + first_own_row) + (in_head ? own_pack * kPackSize : 0);
    copy_async(own_tile.at(i + first_own_row, own_pack), static_cast<const uint16_t*>(work.a.qkv) + index,
               in_head);
  }
  commit_copies();
  BoxRing filling = ring;
  const auto fetch = [&](int key) {
    if (has_copier(kWidth)) return;
    if (threadIdx.x == 0) fetch_tile<kWidth>(work, runs, filling, shared_address(shared), key);
    __syncwarp();
  };
#pragma unroll 1
  for (int i = 0; i < kTilesAhead; ++i) fetch(work.first_key + i * kKeys);
  await_copies<0>();
  __syncwarp();
  uint4 queries[kWidth / 16];
#pragma unroll
  for (int step = 0; step < kWidth / 16; ++step)
    queries[step] = load_matrices(own_tile.at(lane_index() % 16, 2 * step + lane_index() / 16));

  Attention attention;
  uint4 weights[kKeys / 16];
  const float scale = score_scale(work.head_size);
  const auto await_stage = [&](int key) {
    fetch(key + kTilesAhead * kKeys);
    ring.await_boxes();
    if (key + kKeys > work.end_key)
      clear_values<kWidth>(shared + ring.stage() * stage_bytes(kWidth) + stage_bytes(kWidth) / 2,
                           work.end_key - key);
  };
  const auto start_scores = [&] {
    const auto keys = SharedOperand::swizzled(shared_address(shared) + ring.stage() * stage_bytes(kWidth));
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) asm volatile("" : "=f"(attention.scores[0][i / 4][i % 4]));
    begin_products();
    start_product<T, kKeys, false, false>(attention.scores[0], queries[0], keys);
#pragma unroll
    for (int step = 1; step < kWidth / 16; ++step)
      start_product<T, kKeys>(attention.scores[0], queries[step],
                              keys + (step / 4 * kSlabBytes + step % 4 * 32));
    end_products();
  };
  const auto start_sums = [&](int stage) {
    const auto values = SharedOperand::swizzled(
        shared_address(shared) + stage * stage_bytes(kWidth) + stage_bytes(kWidth) / 2, kSlabBytes);
    pin(attention.out[0]);
    pin(weights);
    begin_products();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step)
      start_product<T, kWidth, true>(attention.out[0], weights[step], values + step * 16 * kSwizzledRowBytes);
    end_products();
  };
  const auto finish_sums = [&](int stage) {
    await_products();
    pin(attention.out[0]);
    ring.release(stage);
  };
  const auto weigh = [&](int key, auto before_rescaling) {
    pin(attention.scores[0]);
    if (key < first_common_key || key + kKeys - 1 > last_common_key) {
      attention.mask([&](int row) {
        const int2 range = work.visible(min(warp_row + row, work.rows - 1));
        return make_int2(range.x - key, range.y - key);
      });
    }
    attention.weigh(scale, before_rescaling);
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) weights[step] = attention.rounded_weights(0, step);
  };

  await_stage(work.first_key);
  start_scores();
  await_products();
  weigh(work.first_key, [] {});
  for (int key = work.first_key + kKeys; key < work.end_key; key += kKeys) {
    const int last = ring.stage();
    ring.advance();
    await_stage(key);
    start_scores();
    start_sums(last);
    await_products<1>();
    weigh(key, [&] {
      pin(attention.scores[0]);
      finish_sums(last);
    });
  }
  start_sums(ring.stage());
  finish_sums(ring.stage());

  release_next_kernel();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float factor = 1 / attention.total_weight(0, half);
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const float* pair = &attention.out[0][pack][half * 2];
      std::byte* to = own_memory + Tile<kWidth>::offset(Attention::own_row(0, half), pack);
      *reinterpret_cast<uint32_t*>(to + Attention::own_column() * kElementBytes) =
          round_pair<T>(pair[0] * factor, pair[1] * factor);
    }
  }
  __syncwarp();
  const int64_t output_of_lane = work.output(warp_row + lane_index() % kMmaRows);
#pragma unroll
  for (int i = 0; i < kMmaRows; i += kWarpSize / kPacks) {
    const int row = i + first_own_row;
    const int64_t index = __shfl_sync(kAllLanes, output_of_lane, row) + own_pack * kPackSize;
    if (warp_row + row < work.rows && own_pack * kPackSize < work.head_size)
      Pack<T>::load(own_memory + Tile<kWidth>::offset(row, own_pack), 0).store(work.a.out, index);
  }
}

#endif

template <typename T, int kWidth, typename Attention>
__global__ void __launch_bounds__(block_threads(kWidth), has_copier(kWidth) ? 1 : 2)
    streamed_attention_kernel([[maybe_unused]] const __grid_constant__ Arguments<Attention> a) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) std::byte shared[];
  if (threadIdx.x == 0) prefetch_map(a.runs);
  const std::conditional_t<std::is_same_v<Attention, AttentionArguments>, PagedWork, PatchWork> work(
      a.attention);
  BoxRing ring(shared_address(shared) + barriers_at(kWidth), stage_count(kWidth));
  const int warps = ceil_div(work.rows, kGroupRows) * kWarpgroupWarps;
  ring.set_up_together(warps);
  __syncthreads();
  const int warp = warp_index();
  if (warp < kMultipliers / kWarpSize) {
    if constexpr (has_copier(kWidth)) trade_registers<true>();
    if (warp < warps) attend_rows<T, kWidth>(work, a.runs, ring, shared);
  } else if constexpr (has_copier(kWidth)) {
    trade_registers<false>();
    if (threadIdx.x != kMultipliers) return;
    await_previous_kernel();
    for (int key = work.first_key; key < work.end_key; key += kKeys)
      fetch_tile<kWidth>(work, a.runs, ring, shared_address(shared), key);
  }
#endif
}

template <typename Attention>
void launch_streamed(const Queue& queue, int64_t blocks, const Attention& attention, const void* data,
                     int head_size, Axis tokens, const Axis& runs) {
  tokens.box = kPageGranule;
  const int width = head_size <= 64 ? 64 : kMaxStreamedHeadSize;
  launch(
      queue,
      width == 64 ? LANNER_TYPED_KERNEL(queue, streamed_attention_kernel, 64, Attention)
                  : LANNER_TYPED_KERNEL(queue, streamed_attention_kernel, kMaxStreamedHeadSize, Attention),
      {blocks, block_threads(width), barriers_at(width) + stage_count(width) * kStageBarrierBytes},
      Arguments<Attention>{
          map_tensor(data, kElementBytes, {Axis{head_size, kSlabChannels}, tokens, runs}, true), attention});
}

}  // namespace

void attend_prefill_streamed(const Queue& queue, int tiles, const AttentionArguments& a) {
  const LayerCache& cache = a.cache;
  // The page tables keep every box within the cache, so the map need not know its end.
  launch_streamed(queue, int64_t{tiles} * cache.kv_heads, a, cache.data, cache.head_size,
                  {.size = cache.page_tokens, .stride_bytes = cache.vector_bytes()},
                  {.size = INT32_MAX, .stride_bytes = cache.run_bytes()});
}

void attend_patches_streamed(const Queue& queue, int tiles, const PatchAttentionArguments& a) {
  const int head_bytes = a.head_size * kElementBytes;
  launch_streamed(queue, int64_t{tiles} * a.heads, a, a.qkv, a.head_size,
                  {.size = a.rows, .stride_bytes = 3 * a.heads * head_bytes},
                  {.size = 3 * a.heads, .stride_bytes = head_bytes});
}

}  // namespace lanner::cuda
