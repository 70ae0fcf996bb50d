// Keys and values in shared memory, and the only code that reads them from the cache.
//
// Kernels are built for rows of `kWidth` = 64, 128 or 256 elements. A smaller head is loaded with zeros
// after it. So are keys past the end of a sequence: what a page held before never enters a product.
//
// A tile hands the tensor core 16 keys by 16 channels at a time. Of keys, that is both packs of the first
// eight, then of the second. Of values, it is both eights of the first pack, then of the second.
#pragma once

#include "backend/cuda/codes.cuh"
#include "backend/cuda/copies.cuh"
#include "backend/cuda/tensor_core.cuh"
#include "backend/cuda/tile_plan.h"

namespace lanner::cuda {

// Rows of 16-byte packs. Each row's packs are permuted by its number, so that the same pack of eight
// consecutive rows lies in eight different groups of banks.
template <int kWidth>
struct Tile {
  static constexpr int kPacks = kWidth / kPackSize;
  static constexpr int kRowBytes = kWidth * kElementBytes;
  static_assert(kPacks % 8 == 0);

  uint32_t address;

  __device__ static uint32_t offset(unsigned row, unsigned pack) {
    return row * kRowBytes + (pack ^ (row % 8)) * 16;
  }
  __device__ uint32_t at(unsigned row, unsigned pack) const { return address + offset(row, pack); }
  // `row` is a multiple of 8.
  __device__ Tile from_row(int row) const { return {address + row * kRowBytes}; }

  __device__ Tile keys_from(int row) const { return from_row(row); }
  __device__ Tile values_from(int row) const { return from_row(row); }
  __device__ uint4 key_operands(int pack) const {
    return load_matrices(at(lane_index() / 16 * 8 + lane_index() % 8, pack + lane_index() / 8 % 2));
  }
  __device__ uint4 value_operands(int pack) const {
    return load_matrices<true>(at(lane_index() % 16, pack + lane_index() / 16));
  }
};

// Rows of codes, decoded to fp16 on their way to the tensor core. The 16 bytes after a row spread the rows
// over the banks, and after every fourth they hold the terms of those four.
template <int kWidth, CacheFormat kFormat>
struct CodedTile {
  static constexpr int kBits = element_bits(kFormat);
  static constexpr int kFields = 16 / kBits;
  static constexpr int kPacks = kWidth * kBits / 128;
  static constexpr int kRowBytes = cache_row_bytes(kWidth, kFormat);
  static_assert(kRowBytes == (kPacks + 1) * 16);

  uint32_t address;

  __device__ uint32_t at(unsigned row, unsigned pack) const { return address + row * kRowBytes + pack * 16; }
  __device__ uint32_t terms_at(unsigned row) const {
    return at(row / 4 * 4, kPacks) + row % 4 * kVectorTermBytes;
  }
  __device__ CodedTile from_row(int row) const { return {address + row * kRowBytes}; }

  // Sixteen rows, with the terms that this lane needs for the first eight and for the second.
  struct Rows {
    uint32_t own_row;
    __half2 scales[2];
    __half2 offsets[2];

    __device__ uint32_t decode(uint32_t codes, int pack, int eight) const {
      const int field = pack % kFields;
      if constexpr (kFormat == CacheFormat::kFp8) {
        return bits_of(__hmul2(widened_fp8<__half>(field == 0 ? codes << 8 : codes, 1), scales[eight]));
      } else {
        const __half2 biased = kBits == 4
                                   ? biased_integers<__half>(codes >> 4 * field, 0xF)
                                   : as_pair<__half>(__byte_perm(codes, 0x64, field == 0 ? 0x4240 : 0x4341));
        return bits_of(__hfma2(__hsub2(biased, __float2half2_rn(1024)), scales[eight], offsets[eight]));
      }
    }
    __device__ uint4 key_operands(int pack) const {
      const uint2 codes = load_two_matrices<false>(own_row + pack / kFields * 16);
      return {decode(codes.x, pack, 0), decode(codes.x, pack + 1, 0), decode(codes.y, pack, 1),
              decode(codes.y, pack + 1, 1)};
    }
    __device__ uint4 value_operands(int pack) const {
      const uint2 codes = load_two_matrices<true>(own_row + pack / kFields * 16);
      return {decode(codes.x, pack, 0), decode(codes.y, pack, 1), decode(codes.x, pack + 1, 0),
              decode(codes.y, pack + 1, 1)};
    }
  };

  // A lane's two elements are of one key, or of two neighbouring values.
  __device__ Rows keys_from(int row) const { return from_row(row).rows(lane_index() / 4, 0); }
  __device__ Rows values_from(int row) const { return from_row(row).rows(lane_index() % 4 * 2, 1); }

  __device__ Rows rows(unsigned low_row, int to_high_row) const {
    Rows made{at(lane_index() % 16, 0)};
#pragma unroll
    for (int eight = 0; eight < 2; ++eight) {
      const uint32_t terms = from_row(8 * eight).terms_at(low_row);
      const __half2 low = as_pair<__half>(load_shared(terms));
      const __half2 high = to_high_row == 0 ? low : as_pair<__half>(load_shared(terms + kVectorTermBytes));
      made.scales[eight] = __lows2half2(low, high);
      made.offsets[eight] = __highs2half2(low, high);
      if (kFormat == CacheFormat::kFp8)
        made.scales[eight] = __hmul2(made.scales[eight], __float2half2_rn(256));
    }
    return made;
  }
};

template <int kWidth, CacheFormat kFormat>
using CacheTile =
    std::conditional_t<kFormat == CacheFormat::kFloat, Tile<kWidth>, CodedTile<kWidth, kFormat>>;

// One KV head of one sequence, up to `end_key`.
struct KvReader {
  const LayerCache& cache;
  const int32_t* pages;
  int head;
  int end_key;

  // A warp asks for a run's keys and values. It may do so before they are all written.
  __device__ void prefetch_run(int key, int keys) const {
    constexpr int kLineBytes = 128;
    const PagePlace place = locate(pages, cache.page_tokens, key);
    const std::byte* run = static_cast<const std::byte*>(cache.data) +
                           cache.codes_at(place, head, lane_index() < 16 ? KvPart::kKeys : KvPart::kValues);
    for (int at = lane_index() % 16 * kLineBytes; at < keys * cache.vector_bytes(); at += 16 * kLineBytes)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(run + at));
  }

  // `kThreads` consecutive threads start loading `kKeys` rows. `first_key` is a multiple of `kKeys`.
  template <int kKeys, int kThreads, int kWidth>
  __device__ void load(Tile<kWidth> tile, KvPart part, int first_key) const {
    constexpr int kPacks = Tile<kWidth>::kPacks;
    constexpr int kRun = kKeys < kPageGranule ? kKeys : kPageGranule;
    constexpr int kRowsAtOnce = kThreads / kPacks;
    static_assert(kKeys % kRun == 0 && kRun % kRowsAtOnce == 0);
    const int pack = threadIdx.x % kPacks;
    const int own_row = threadIdx.x % kThreads / kPacks;
    const bool in_head = pack * kPackSize < cache.head_size;
#pragma unroll
    for (int run = 0; run < kKeys; run += kRun) {
      const int key = first_key + run;
      const PagePlace place = locate(pages, cache.page_tokens, key < end_key ? key : first_key);
      const uint16_t* from = static_cast<const uint16_t*>(cache.data) + cache.index(place, head, part) +
                             (own_row * cache.head_size + (in_head ? pack * kPackSize : 0));
      const int valid_rows = in_head ? end_key - key - own_row : 0;
#pragma unroll
      for (int row = 0; row < kRun; row += kRowsAtOnce) {
        copy_async(tile.at(run + row + own_row, pack), from + row * cache.head_size, row < valid_rows);
      }
    }
  }

  template <int kKeys, int kThreads, int kWidth, CacheFormat kFormat>
  __device__ void load(CodedTile<kWidth, kFormat> tile, KvPart part, int first_key) const {
    constexpr int kPacks = CodedTile<kWidth, kFormat>::kPacks;
    constexpr int kRun = kKeys < kPageGranule ? kKeys : kPageGranule;
    constexpr int kRowsAtOnce = kThreads / kPacks;
    const int thread = threadIdx.x % kThreads;
    const int pack = thread % kPacks;
    const int own_row = thread / kPacks;
    const int vector_bytes = round_up(cache.head_size * element_bits(kFormat) / 8, 16);
    const bool in_head = pack * 16 < vector_bytes;
    LayerCache known = cache;
    known.format = kFormat;  // lets the compiler fold it into the addresses
#pragma unroll
    for (int run = 0; run < kKeys; run += kRun) {
      const int key = first_key + run;
      const PagePlace place = locate(pages, cache.page_tokens, key < end_key ? key : first_key);
      const auto* data = static_cast<const std::byte*>(cache.data);
      const std::byte* from =
          data + known.codes_at(place, head, part) + (own_row * vector_bytes + (in_head ? pack * 16 : 0));
      const int valid_rows = in_head ? end_key - key - own_row : 0;
#pragma unroll
      for (int row = 0; row < kRun; row += kRowsAtOnce) {
        if (kRowsAtOnce <= kRun || own_row < kRun) {
          copy_async(tile.at(run + row + own_row, pack), from + row * vector_bytes, row < valid_rows);
        }
      }
      if (thread < kRun / 4) {
        copy_bytes_async(tile.terms_at(run + 4 * thread),
                         data + known.terms_at(place, head, part) + 16 * thread,
                         kVectorTermBytes * min(max(end_key - key - 4 * thread, 0), 4));
      }
    }
  }
};

}  // namespace lanner::cuda
