// Attention for sequences of several rows, straight from the pages. The tensor cores bound it.
//
// A block takes one PrefillTile of one KV head. Its rows are (token, head in the group), so one load of the
// keys serves the whole group. Four warps share out the rows, and walk the keys together in ascending
// order, a tile at a time. Values load while scores are computed, and the next keys while values are summed.
#include "backend/cuda/attention_core.cuh"

namespace lanner::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kKeys = attention_tile_keys(kGeneration);

// Passes the warp's output through its own rows of the query tile, so that it leaves in 16-byte packs.
template <CacheFormat kFormat, typename T, int kWidth, int kStacks, typename IndexOf>
__device__ void store_output(const WarpAttention<T, kWidth, kStacks, kKeys>& attention, std::byte* own_tile,
                             const AttentionArguments& a, int rows, IndexOf index_of) {
  constexpr int kPacks = Tile<kWidth>::kPacks;
#pragma unroll
  for (int query = 0; query < 2 * kStacks; ++query) {
    const int stack = query / 2;
    const int half = query % 2;
    const float factor = 1 / attention.total_weight(stack, half);
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const float* pair = &attention.out[stack][pack][half * 2];
      std::byte* to = own_tile + Tile<kWidth>::offset(attention.own_row(stack, half), pack);
      *reinterpret_cast<uint32_t*>(to + attention.own_column() * kElementBytes) =
          output_pair<T, kFormat>(a, pair[0] * factor, pair[1] * factor);
    }
  }
  __syncwarp();
  const int pack = lane_index() % kPacks;
  if (pack * kPackSize >= a.cache.head_size) return;
  for (int row = lane_index() / kPacks; row < min(rows, kStacks * kMmaRows); row += kWarpSize / kPacks) {
    Pack<T>::load(own_tile + Tile<kWidth>::offset(row, pack), 0)
        .store(a.out, index_of(row) + pack * kPackSize);
  }
}

template <typename T, int kWidth, CacheFormat kFormat, bool kSinks>
__global__ void __launch_bounds__(kThreads) prefill_kernel(const __grid_constant__ AttentionArguments a) {
  constexpr int kRows = prefill_tile_rows(kWidth);
  constexpr int kWarpRows = kRows / kWarps;
  extern __shared__ __align__(128) std::byte shared[];
  const Tile<kWidth> queries{shared_address(shared)};
  const CacheTile<kWidth, kFormat> keys{queries.from_row(kRows).address};
  const auto values = keys.from_row(kKeys);

  const AttentionShape& shape = a.kind.shape;
  const PrefillTile tile = a.input->tiles[blockIdx.x / shape.kv_heads];
  const int kv_head = blockIdx.x % shape.kv_heads;
  const int group = a.kind.group_size();
  const int warp_row = threadIdx.x / kWarpSize * kWarpRows;
  const auto token_of = [&](int row) { return (tile.first_query + row) / group; };
  const auto head_of = [&](int row) { return kv_head * group + (tile.first_query + row) % group; };
  const int rows = tile.end_query - tile.first_query;
  const int first_position = tile.cached + token_of(0);
  const int last_position = tile.cached + token_of(rows - 1);
  const int first_key = first_visible_key(first_position, a.kind.window) / kKeys * kKeys;
  const int first_common_key = first_visible_key(last_position, a.kind.window);
  const KvReader reader{a.cache, a.input->pages + tile.first_page, kv_head, last_position + 1};
  await_previous_kernel();

  load_queries<kRows, kThreads>(queries, a, rows, [&](int row) {
    return query_index(shape, tile.first_row + token_of(row), head_of(row));
  });
  reader.load<kKeys, kThreads>(keys, KvPart::kKeys, first_key);
  commit_copies();
  if (kFormat != CacheFormat::kFloat && a.dtype == DType::kBFloat16) {
    await_copies<0>();
    convert_queries<kRows, kThreads, kWidth>(shared);
  }

  WarpAttention<T, kWidth, kWarpRows / kMmaRows, kKeys> attention;
  if constexpr (kSinks) attention.start_with([&](int row) { return a.sinks[head_of(warp_row + row)]; });
  const float scale = score_scale(shape.head_size);
  for (int key = first_key; key < reader.end_key; key += kKeys) {
    await_copies<0>();
    __syncthreads();
    reader.load<kKeys, kThreads>(values, KvPart::kValues, key);
    commit_copies();
    attention.score(queries.from_row(warp_row), keys);

    await_copies<0>();
    __syncthreads();
    if (key + kKeys < reader.end_key) reader.load<kKeys, kThreads>(keys, KvPart::kKeys, key + kKeys);
    commit_copies();
    if (key < first_common_key || key + kKeys - 1 > first_position) {
      attention.mask([&](int row) {
        const int position = tile.cached + token_of(warp_row + row);
        return make_int2(first_visible_key(position, a.kind.window) - key, position - key);
      });
    }
    attention.weigh(scale);
    attention.accumulate(values);
  }

  release_next_kernel();
  store_output<kFormat>(
      attention, shared + warp_row * Tile<kWidth>::kRowBytes, a, rows - warp_row, [&](int row) {
        return output_index(shape, tile.first_row + token_of(warp_row + row), head_of(warp_row + row));
      });
}

}  // namespace

void attend_prefill(const Queue& queue, int tiles, const AttentionArguments& arguments) {
  if (queue.streams && arguments.cache.format == CacheFormat::kFloat && arguments.sinks == nullptr &&
      arguments.cache.head_size <= kMaxStreamedHeadSize) {
    return attend_prefill_streamed(queue, tiles, arguments);
  }
  with_attention_instance(arguments, [&]<typename T, int kWidth, CacheFormat kFormat, bool kSinks>() {
    const int shared_bytes = prefill_shared_bytes(queue.generation, kWidth, kFormat);
    launch(queue, prefill_kernel<T, kWidth, kFormat, kSinks>,
           {int64_t{tiles} * arguments.cache.kv_heads, kThreads, shared_bytes}, arguments);
  });
}

}  // namespace lanner::cuda
