// What the attention kernels share: the queries, and one warp's running softmax.
#pragma once

#include <cmath>

#include "backend/cuda/cache_tiles.cuh"
#include "backend/cuda/kernels.h"

namespace lanner::cuda {

constexpr int kMmaRows = 16;

// Starts loading `rows` queries, and zeros after them. `index_of(row)` is a query's place in `qkv`.
template <int kRows, int kThreads, int kWidth, typename IndexOf>
__device__ void load_queries(Tile<kWidth> tile, const AttentionArguments& a, int rows, IndexOf index_of) {
  constexpr int kPacks = Tile<kWidth>::kPacks;
  const int pack = threadIdx.x % kPacks;
  for (int row = threadIdx.x / kPacks; row < kRows; row += kThreads / kPacks) {
    const bool valid = row < rows && pack * kPackSize < a.cache.head_size;
    const int64_t index = valid ? index_of(row) + pack * kPackSize : 0;
    copy_async(tile.at(row, pack), static_cast<const uint16_t*>(a.qkv) + index, valid);
  }
}

// A quantized cache is decoded to fp16, since bf16 would lose as much again as 8-bit codes do. So queries in
// bf16 become fp16 too. Each thread converts what it has loaded, once that has arrived.
template <int kRows, int kThreads, int kWidth>
__device__ void convert_queries(std::byte* tile) {
  constexpr int kPacks = Tile<kWidth>::kPacks;
  for (int row = threadIdx.x / kPacks; row < kRows; row += kThreads / kPacks) {
    std::byte* place = tile + Tile<kWidth>::offset(row, threadIdx.x % kPacks);
    const auto from = Pack<__nv_bfloat16>::load(place, 0);
    Pack<__half> to;
#pragma unroll
    for (int j = 0; j < kPackSize; ++j) to.set(j, from[j]);
    to.store(place, 0);
  }
}

// For the output, whose type a kernel for a quantized cache learns only as it runs.
template <typename T, CacheFormat kFormat>
__device__ uint32_t output_pair(const AttentionArguments& a, float low, float high) {
  return kFormat != CacheFormat::kFloat && a.dtype == DType::kBFloat16 ? round_pair<__nv_bfloat16>(low, high)
                                                                       : round_pair<T>(low, high);
}

__device__ inline float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// What scores are measured from. While every key is masked it is 0, as -inf - -inf would be NaN.
__device__ inline float softmax_origin(float largest) { return largest == -INFINITY ? 0 : largest; }

// One warp's attention of 16 * `kStacks` queries, over `kKeys` keys at a time, in the order given. Scores
// and sums are float32; weights are rounded to T to multiply the values. A lane holds two queries of each
// stack, lane / 4 ("half" 0) and the one eight rows below, and shares them with three other lanes.
template <typename T, int kWidth, int kStacks, int kKeys>
struct WarpAttention {
  float scores[kStacks][kKeys / 8][4];
  float out[kStacks][kWidth / 8][4] = {};
  float largest[kStacks][2];  // scaled, as a power of 2
  float total[kStacks][2] = {};

  __device__ WarpAttention() {
#pragma unroll
    for (int stack = 0; stack < kStacks; ++stack) largest[stack][0] = largest[stack][1] = -INFINITY;
  }

  __device__ static int own_row(int stack, int half) {
    return stack * kMmaRows + half * 8 + lane_index() / 4;
  }
  // Of the first of two elements, within a group of 8.
  __device__ static int own_column() { return lane_index() % 4 * 2; }

  // Before any key: a score for each row, which has no value.
  template <typename SinkOf>
  __device__ void start_with(SinkOf sink_of) {
#pragma unroll
    for (int query = 0; query < 2 * kStacks; ++query) {
      largest[query / 2][query % 2] = sink_of(own_row(query / 2, query % 2)) * static_cast<float>(M_LOG2E);
      total[query / 2][query % 2] = own_column() == 0 ? 1 : 0;
    }
  }

  template <typename Queries, typename Keys>
  __device__ void score(Queries queries, Keys keys) {
    decltype(keys.keys_from(0)) sixteens[kKeys / 16];
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) sixteens[i] = keys.keys_from(16 * i);
#pragma unroll
    for (int i = 0; i < kStacks * kKeys / 2; ++i) scores[i / (kKeys / 2)][i / 4 % (kKeys / 8)][i % 4] = 0;
#pragma unroll
    for (int pack = 0; pack < kWidth / kPackSize; pack += 2) {
      uint4 q[kStacks];
#pragma unroll
      for (int stack = 0; stack < kStacks; ++stack) {
        q[stack] =
            load_matrices(queries.from_row(stack * kMmaRows).at(lane_index() % 16, pack + lane_index() / 16));
      }
#pragma unroll
      for (int group = 0; group < kKeys / 8; group += 2) {
        const uint4 k = sixteens[group / 2].key_operands(pack);
        const RightOperand eights[] = {{k.x, k.y}, {k.z, k.w}};
#pragma unroll
        for (int stack = 0; stack < kStacks; ++stack) {
          multiply_add<T>(scores[stack][group], q[stack], eights[0]);
          multiply_add<T>(scores[stack][group + 1], q[stack], eights[1]);
        }
      }
    }
  }

  // `visible(row)` gives the first and the last key of the tile that a query sees, as an int2.
  template <typename Visible>
  __device__ void mask(Visible visible) {
#pragma unroll
    for (int query = 0; query < 2 * kStacks; ++query) {
      const int2 range = visible(own_row(query / 2, query % 2));
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        const int key = i / 2 * 8 + own_column() + i % 2;
        if (key < range.x || key > range.y) scores[query / 2][i / 2][query % 2 * 2 + i % 2] = -INFINITY;
      }
    }
  }

  // Turns the scores into weights, and rescales what has been summed so far to match them.
  __device__ void weigh(float scale) {
    weigh(scale, [] {});
  }
  template <typename Work>
  __device__ void weigh(float scale, Work before_rescaling) {
    float shrinks[2 * kStacks];
#pragma unroll
    for (int query = 0; query < 2 * kStacks; ++query) {
      const int stack = query / 2;
      const int half = query % 2;
      float best = -INFINITY;
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) best = fmaxf(best, scores[stack][i / 2][half * 2 + i % 2]);
      best = fmaxf(best, __shfl_xor_sync(kAllLanes, best, 1));
      best = fmaxf(best, __shfl_xor_sync(kAllLanes, best, 2));
      best = fmaxf(best * scale, largest[stack][half]);
      const float origin = softmax_origin(best);
      shrinks[query] = fast_exp2(largest[stack][half] - origin);
      largest[stack][half] = best;
      total[stack][half] *= shrinks[query];
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        float& score = scores[stack][i / 2][half * 2 + i % 2];
        score = fast_exp2(score * scale - origin);
        total[stack][half] += score;
      }
    }
    before_rescaling();
#pragma unroll
    for (int query = 0; query < 2 * kStacks; ++query) {
#pragma unroll
      for (int i = 0; i < kWidth / 4; ++i) out[query / 2][i / 2][query % 2 * 2 + i % 2] *= shrinks[query];
    }
  }

  // Of 16 keys, as the tensor core's left side.
  __device__ uint4 rounded_weights(int stack, int sixteen) const {
    const auto& left = scores[stack][2 * sixteen];
    const auto& right = scores[stack][2 * sixteen + 1];
    return {round_pair<T>(left[0], left[1]), round_pair<T>(left[2], left[3]),
            round_pair<T>(right[0], right[1]), round_pair<T>(right[2], right[3])};
  }

  template <typename Values>
  __device__ void accumulate(Values values) {
#pragma unroll
    for (int group = 0; group < kKeys / 8; group += 2) {
      const auto sixteen = values.values_from(group * 8);
      uint4 weights[kStacks];
#pragma unroll
      for (int stack = 0; stack < kStacks; ++stack) weights[stack] = rounded_weights(stack, group / 2);
#pragma unroll
      for (int pack = 0; pack < kWidth / kPackSize; pack += 2) {
        const uint4 v = sixteen.value_operands(pack);
        const RightOperand packs[] = {{v.x, v.y}, {v.z, v.w}};
#pragma unroll
        for (int stack = 0; stack < kStacks; ++stack) {
          multiply_add<T>(out[stack][pack], weights[stack], packs[0]);
          multiply_add<T>(out[stack][pack + 1], weights[stack], packs[1]);
        }
      }
    }
  }

  // The whole warp calls it.
  __device__ float total_weight(int stack, int half) const { return sum_lanes(total[stack][half], 4); }
};

// head_size^-0.5, for exponentials in base 2.
__device__ inline float score_scale(int head_size) {
  return static_cast<float>(M_LOG2E) * rsqrtf(static_cast<float>(head_size));
}

// The place of a head in the rows of `qkv`, and in those of `out`.
__device__ inline int64_t query_index(const AttentionShape& shape, int row, int head) {
  return (int64_t{row} * (shape.query_heads + 2 * shape.kv_heads) + head) * shape.head_size;
}
__device__ inline int64_t output_index(const AttentionShape& shape, int row, int head) {
  return (int64_t{row} * shape.query_heads + head) * shape.head_size;
}

// Calls `work<T, kWidth, kFormat, kSinks>()`, with the smallest width that holds the head.
template <typename Work>
void with_attention_instance(const AttentionArguments& a, Work work) {
  const auto with_width = [&]<typename T, CacheFormat kFormat>() {
    if (a.sinks != nullptr) {
      work.template operator()<T, kMaxSinkHeadSize, kFormat, true>();
    } else if (a.cache.head_size <= 64) {
      work.template operator()<T, 64, kFormat, false>();
    } else if (a.cache.head_size <= 128) {
      work.template operator()<T, 128, kFormat, false>();
    } else {
      work.template operator()<T, kMaxHeadSize, kFormat, false>();
    }
  };
  if (a.cache.format == CacheFormat::kInt8) {
    with_width.template operator()<__half, CacheFormat::kInt8>();
  } else if (a.cache.format == CacheFormat::kInt4) {
    with_width.template operator()<__half, CacheFormat::kInt4>();
  } else if (a.cache.format == CacheFormat::kFp8) {
    with_width.template operator()<__half, CacheFormat::kFp8>();
  } else if (a.dtype == DType::kFloat16) {
    with_width.template operator()<__half, CacheFormat::kFloat>();
  } else {
    with_width.template operator()<__nv_bfloat16, CacheFormat::kFloat>();
  }
}

}  // namespace lanner::cuda
