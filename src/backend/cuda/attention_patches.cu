// Unmasked attention within a vision tower's pieces or windows, straight from `qkv`. The tensor cores bound
// it.
//
// A block takes one PatchTile of one head. Four warps share out the queries, and walk the keys together in
// ascending order, a tile at a time. Values load while scores are computed, and the next keys while values
// are summed. A warp with no queries only helps to load. A row's result depends on its own piece alone.
//
// Kernels are built for heads of `kWidth` = 64, 80 or 128 elements. A smaller head is loaded with zeros after
// it, and so are the rows past the end of a piece.
#include "backend/cuda/attention_core.cuh"
#include "backend/cuda/vision_kernels.h"

namespace lanner::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kWarpRows = kPatchTileRows / kWarps;
constexpr int kStacks = kWarpRows / kMmaRows;
constexpr int kKeys = attention_tile_keys(kGeneration);

// A Tile permutes whole groups of eight packs. Those past `kWidth` are never written or read.
template <int kWidth>
using HeadTile = Tile<round_up(kWidth, 8 * kPackSize)>;

// One head's queries, keys or values.
template <int kWidth>
struct HeadReader {
  const uint16_t* first;  // in row 0 of the pass
  int stride;
  int head_size;

  // The block starts loading `kRows` rows, of which only the first `count` are read.
  template <int kRows>
  __device__ void load(HeadTile<kWidth> tile, int first_row, int count) const {
    constexpr int kPacks = HeadTile<kWidth>::kPacks;
    constexpr int kRowsAtOnce = kThreads / kPacks;
    static_assert(kRows % kRowsAtOnce == 0);
    const int pack = threadIdx.x % kPacks;
    const int own_row = threadIdx.x / kPacks;
    if (pack * kPackSize >= kWidth) return;
    const uint16_t* rows = first + int64_t{first_row} * stride;
#pragma unroll
    for (int i = 0; i < kRows; i += kRowsAtOnce) {
      const int row = i + own_row;
      const bool valid = row < count && pack * kPackSize < head_size;
      copy_async(tile.at(row, pack), rows + (valid ? row * stride + pack * kPackSize : 0), valid);
    }
  }
};

// `out` is the head's place in the warp's first row.
template <typename T, int kWidth>
__device__ void store_output(const WarpAttention<T, kWidth, kStacks, kKeys>& attention, uint16_t* out,
                             const PatchAttentionArguments& a, int rows) {
#pragma unroll
  for (int query = 0; query < 2 * kStacks; ++query) {
    const int stack = query / 2;
    const int half = query % 2;
    const int row = attention.own_row(stack, half);
    const float factor = 1 / attention.total_weight(stack, half);
#pragma unroll
    for (int pack = 0; pack < kWidth / kPackSize; ++pack) {
      if (row >= rows || pack * kPackSize >= a.head_size) continue;
      const float* pair = &attention.out[stack][pack][half * 2];
      const int index = row * a.heads * a.head_size + pack * kPackSize + attention.own_column();
      *reinterpret_cast<uint32_t*>(out + index) = round_pair<T>(pair[0] * factor, pair[1] * factor);
    }
  }
}

template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads)
    patch_attention_kernel(const __grid_constant__ PatchAttentionArguments a) {
  extern __shared__ __align__(128) std::byte shared[];
  const HeadTile<kWidth> queries{shared_address(shared)};
  const auto keys = queries.from_row(kPatchTileRows);
  const auto values = keys.from_row(kKeys);

  const PatchTile tile = a.tiles[blockIdx.x / a.heads];
  const int width = a.heads * a.head_size;
  const int head_column = blockIdx.x % a.heads * a.head_size;
  const auto third = [&](int index) {
    return HeadReader<kWidth>{static_cast<const uint16_t*>(a.qkv) + index * width + head_column, 3 * width,
                              a.head_size};
  };
  const auto load_keys = [&](int key) {
    third(1).template load<kKeys>(keys, tile.keys.first + key, tile.keys.count - key);
  };
  const int warp_row = threadIdx.x / kWarpSize * kWarpRows;
  const bool has_queries = warp_row < tile.queries.count;

  third(0).template load<kPatchTileRows>(queries, tile.queries.first, tile.queries.count);
  load_keys(0);
  commit_copies();

  WarpAttention<T, kWidth, kStacks, kKeys> attention;
  const float scale = score_scale(a.head_size);
  for (int key = 0; key < tile.keys.count; key += kKeys) {
    const int keys_left = tile.keys.count - key;
    await_copies<0>();
    __syncthreads();
    third(2).template load<kKeys>(values, tile.keys.first + key, keys_left);
    commit_copies();
    if (has_queries) attention.score(queries.from_row(warp_row), keys);

    await_copies<0>();
    __syncthreads();
    if (keys_left > kKeys) load_keys(key + kKeys);
    commit_copies();
    if (!has_queries) continue;
    if (keys_left < kKeys) attention.mask([&](int) { return make_int2(0, keys_left - 1); });
    attention.weigh(scale);
    attention.accumulate(values);
  }

  if (!has_queries) return;
  uint16_t* out =
      static_cast<uint16_t*>(a.out) + int64_t{tile.queries.first + warp_row} * width + head_column;
  store_output(attention, out, a, tile.queries.count - warp_row);
}

template <int kWidth>
void launch_attention(const Queue& queue, int tiles, const PatchAttentionArguments& a) {
  static_assert(kWidth % (2 * kPackSize) == 0);
  const int shared_bytes = patch_shared_bytes(queue.generation, HeadTile<kWidth>::kPacks * kPackSize);
  launch(queue, LANNER_TYPED_KERNEL(queue, patch_attention_kernel, kWidth),
         {int64_t{tiles} * a.heads, kThreads, shared_bytes}, a);
}

}  // namespace

void attend_patches(const Queue& queue, int tiles, const PatchAttentionArguments& arguments) {
  // The streamed kernel would pad a head of 80 to 128.
  if (queue.streams && (arguments.head_size <= 64 || arguments.head_size > 80)) {
    attend_patches_streamed(queue, tiles, arguments);
  } else if (arguments.head_size <= 64) {
    launch_attention<64>(queue, tiles, arguments);
  } else if (arguments.head_size <= 80) {
    launch_attention<80>(queue, tiles, arguments);
  } else {
    launch_attention<kMaxPatchHeadSize>(queue, tiles, arguments);
  }
}

}  // namespace lanner::cuda
