// Attention for sequences of one row. Reading the cache bounds it.
//
// A block takes one DecodeSplit, for up to 16 query heads of one KV head. Its warps take turns at tiles of
// 16 keys, each through its own ring of stages, so nothing in the loop waits for another warp. Their
// partial sums are merged in the order of the warps. Where a sequence has several splits, the last block
// to finish merges those in the order of the keys; no block waits for another.
//
// The splits depend on the rest of the batch, so a sequence's rounding does too.
#include "backend/cuda/attention_partials.cuh"

namespace lanner::cuda {
namespace {

constexpr int kKeys = kDecodeTileKeys;
static_assert(kDecodeTileHeads == kMmaRows);

template <int kWidth, CacheFormat kFormat>
struct Layout {
  using Rows = CacheTile<kWidth, kFormat>;
  static constexpr int kWarps = decode_layout(kGeneration, kWidth, kFormat).warps;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kStages = decode_layout(kGeneration, kWidth, kFormat).stages;
  static constexpr int kRingRows = decode_layout(kGeneration, kWidth, kFormat).ring_rows;
  static constexpr int kRingBytes = kRingRows * Rows::kRowBytes;
  static_assert(kMmaRows * partial_floats(kWidth) * sizeof(float) <= kRingBytes);
};

// A block's share of the work.
struct Assignment {
  DecodeSplit split;
  int split_number;  // in the whole list
  int head_tile;
  int kv_head;
  int first_head;
  int heads;
};

// Leaves each warp's partial sums at the start of its ring.
template <typename T, int kWidth, CacheFormat kFormat, bool kSinks>
__device__ void attend_split(const AttentionArguments& a, const Assignment& work, std::byte* shared) {
  using L = Layout<kWidth, kFormat>;
  constexpr int kKeyStride = L::kWarps * kKeys;
  const int warp = threadIdx.x / kWarpSize;
  const typename L::Rows rings{shared_address(shared)};
  std::byte* query_memory = shared + L::kWarps * L::kRingBytes;
  const Tile<kWidth> queries{shared_address(query_memory)};
  const auto stage = [&](int turn) {
    return rings.from_row(warp * L::kRingRows + turn % L::kStages * 2 * kKeys);
  };
  const DecodeSplit& split = work.split;
  const KvReader reader{a.cache, a.input->pages + split.first_page, work.kv_head, split.end_key};
  const int first_key = (split.first_key / kKeys + warp) * kKeys;
  const auto fetch = [&](int turn) {
    const int key = first_key + turn * kKeyStride;
    if (key < split.end_key) {
      reader.load<kKeys, kWarpSize>(stage(turn), KvPart::kKeys, key);
      reader.load<kKeys, kWarpSize>(stage(turn).from_row(kKeys), KvPart::kValues, key);
    }
    commit_copies();
  };
  if constexpr (kGeneration >= 90) {
    // The first blocks start early, and then need not wait for memory.
    for (int turn = 0, key = first_key; turn < L::kStages && key < split.end_key; ++turn, key += kKeyStride)
      reader.prefetch_run(key, kKeys);
  }
  // Released here, the next product's first weights arrive before the keys are read. Released right after the
  // wait, they would delay the keys.
  release_next_kernel();
  await_previous_kernel();

  load_queries<kMmaRows, L::kThreads>(queries, a, work.heads, [&](int row) {
    return query_index(a.kind.shape, split.row, work.first_head + row);
  });
  commit_copies();
  for (int turn = 0; turn < L::kStages; ++turn) fetch(turn);
  await_copies<L::kStages>();
  if (kFormat != CacheFormat::kFloat && a.dtype == DType::kBFloat16)
    convert_queries<kMmaRows, L::kThreads, kWidth>(query_memory);
  __syncthreads();

  WarpAttention<T, kWidth, 1, kKeys> attention;
  if constexpr (kSinks) {
    const auto sink_of = [&](int row) { return a.sinks[work.first_head + min(row, work.heads - 1)]; };
    if (warp == 0 && split.index == 0) attention.start_with(sink_of);
  }
  const float scale = score_scale(a.cache.head_size);
  for (int turn = 0, key = first_key; key < split.end_key; ++turn, key += kKeyStride) {
    await_copies<L::kStages - 1>();
    __syncwarp();
    attention.score(queries, stage(turn));
    attention.mask([&](int) { return make_int2(split.first_key - key, split.end_key - 1 - key); });
    attention.weigh(scale);
    attention.accumulate(stage(turn).from_row(kKeys));
    __syncwarp();
    fetch(turn + L::kStages);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = attention.total_weight(0, half);
    const int head = attention.own_row(0, half);
    if (head >= work.heads) continue;
    float* row = reinterpret_cast<float*>(shared + warp * L::kRingBytes) + head * partial_floats(kWidth);
#pragma unroll
    for (int pack = 0; pack < kWidth / kPackSize; ++pack) {
      const float* pair = &attention.out[0][pack][half * 2];
      *reinterpret_cast<float2*>(row + pack * kPackSize + attention.own_column()) = {pair[0], pair[1]};
    }
    if (attention.own_column() == 0)
      *reinterpret_cast<float2*>(row + kWidth) = {attention.largest[0][half], total};
  }
}

template <typename T, int kWidth, CacheFormat kFormat>
__device__ void merge_split(const AttentionArguments& a, const Assignment& work, const float* warp_partials) {
  using L = Layout<kWidth, kFormat>;
  const DecodeSplit& split = work.split;
  const int head_size = a.cache.head_size;
  const int first_split = work.split_number - split.index;
  const int64_t split_floats = a.kind.shape.query_heads * partial_floats(head_size);
  const auto saved = [&](int number, int head) {
    return a.partials + number * split_floats + (work.first_head + head) * partial_floats(head_size);
  };
  const auto output = [&](int i) { return output_index(a.kind.shape, split.row, work.first_head) + i; };

  for (int i = threadIdx.x * 4; i < work.heads * head_size; i += L::kThreads * 4) {
    const Partial partial(warp_partials + i / head_size * partial_floats(kWidth), L::kWarps,
                          L::kRingBytes / sizeof(float), kWidth, i % head_size);
    if (split.count == 1) {
      partial.finish<T, kFormat>(a, output(i));
    } else {
      partial.save(saved(work.split_number, i / head_size), head_size, i % head_size);
    }
  }
  if (split.count == 1) return;
  if (!arrives_last(a.arrivals + first_split * a.kind.head_tiles() + work.head_tile, split.count)) return;
  for (int i = threadIdx.x * 4; i < work.heads * head_size; i += L::kThreads * 4) {
    const Partial whole(saved(first_split, i / head_size), split.count, split_floats, head_size,
                        i % head_size);
    whole.finish<T, kFormat>(a, output(i));
  }
}

template <typename T, int kWidth, CacheFormat kFormat, bool kSinks>
__global__ void __launch_bounds__((Layout<kWidth, kFormat>::kThreads))
    decode_kernel(const __grid_constant__ AttentionArguments a) {
  extern __shared__ __align__(128) std::byte shared[];
  Assignment work;
  work.split_number = blockIdx.x / a.kind.head_tiles();
  if (work.split_number >= a.input->split_count) return;  // a graph launches the most that it could need
  work.split = a.input->splits[work.split_number];
  work.head_tile = blockIdx.x % a.kind.head_tiles();
  work.kv_head = work.head_tile % a.cache.kv_heads;
  const int first_in_group = work.head_tile / a.cache.kv_heads * kDecodeTileHeads;
  work.first_head = work.kv_head * a.kind.group_size() + first_in_group;
  work.heads = min(a.kind.group_size() - first_in_group, kDecodeTileHeads);

  attend_split<T, kWidth, kFormat, kSinks>(a, work, shared);
  __syncthreads();
  merge_split<T, kWidth, kFormat>(a, work, reinterpret_cast<const float*>(shared));
}

}  // namespace

void attend_decode(const Queue& queue, int splits, const AttentionArguments& arguments) {
  with_attention_instance(arguments, [&]<typename T, int kWidth, CacheFormat kFormat, bool kSinks>() {
    const DecodeLayout layout = decode_layout(queue.generation, kWidth, kFormat);
    launch(queue, decode_kernel<T, kWidth, kFormat, kSinks>,
           {int64_t{splits} * arguments.kind.head_tiles(), layout.warps * kWarpSize, layout.shared_bytes},
           arguments);
  });
}

}  // namespace lanner::cuda
