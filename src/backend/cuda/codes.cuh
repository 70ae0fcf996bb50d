// Turns codes into pairs of 16-bit numbers without conversion instructions. A byte goes into the
// mantissa of a power of two, which a subtraction takes off again. Four bits are read as a subnormal number,
// which one multiply-add enlarges and centres. FP8 and FP4 bits move to their places in
// the wider type, and a multiplication makes up for the exponent's other bias.
#pragma once

#include "backend/cuda/packed_weight.h"
#include "backend/cuda/primitives.cuh"

namespace lanner::cuda {

template <typename T>
using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

template <typename T>
__device__ Pair<T> as_pair(uint32_t bits) {
  return reinterpret_cast<const Pair<T>&>(bits);
}
template <typename Pair>
__device__ uint32_t bits_of(Pair pair) {
  return reinterpret_cast<const uint32_t&>(pair);
}

// (bits & mask) | others, which the compiler would make two instructions.
__device__ inline uint32_t mask_and_set(uint32_t bits, uint32_t mask, uint32_t others) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(bits), "r"(mask), "r"(others));
  return result;
}

// The masked bits of each half, plus 1024 in fp16 or 128 in bf16.
template <typename T>
__device__ Pair<T> biased_integers(uint32_t bits, uint32_t mask) {
  return as_pair<T>(mask_and_set(bits, mask * 0x10001, std::is_same_v<T, __half> ? 0x64006400 : 0x43004300));
}

// The high byte of each half, where T's exponent has `extra_bits` more than the code's.
template <typename T>
__device__ Pair<T> widened_fp8(uint32_t bits, int extra_bits) {
  return as_pair<T>(mask_and_set(bits, 0x80008000, (bits & 0x7F007F00) >> extra_bits));
}

// Reads the weights of a PackedWeight. kFp8 stands for both kinds of FP8.
template <typename T, Coding kCoding>
struct WeightDecoder {
  static constexpr int kChunkColumns = chunk_columns(kCoding);
  static constexpr int kChunkPacks = kChunkColumns / kPackSize;
  static constexpr bool kHalf = std::is_same_v<T, __half>;

  int extra_bits;

  __device__ explicit WeightDecoder(Coding coding)
      : extra_bits((kHalf ? 5 : 8) - (coding == Coding::kFp8 ? 4 : 5)) {}

  __device__ static int64_t byte_of(int row, int column, int inputs) {
    const int64_t row_start = int64_t{row} * (inputs / kChunkColumns * 16);
    if constexpr (kCoding == Coding::kFloat) {
      return row_start + column * int{sizeof(T)};
    } else {
      return row_start + column / (kChunkColumns / 16);
    }
  }

  // One of a word's pairs of 4-bit codes, less their zero: exact, but too small by exponent_gap(). Subnormals
  // and the least exponent above them are evenly spaced, so a byte's high half needs no shift.
  __device__ static Pair<T> centred_nibbles(uint32_t word, int index, uint32_t terms) {
    const bool high = index % 2 == 1;
    // 2^15 or 2^127, and a sixteenth of that.
    const uint32_t factor = kHalf ? (high ? 0x68006800 : 0x78007800) : (high ? 0x7D007D00 : 0x7F007F00);
    const Pair<T> codes = as_pair<T>(word >> index / 2 * 8 & (high ? 0x00F000F0 : 0x000F000F));
    const Pair<T> addend(as_pair<T>(terms).y, as_pair<T>(terms).y);
    if constexpr (kHalf || kGeneration >= 80) {
      return __hfma2(codes, as_pair<T>(factor), addend);
    } else {
      return __hadd2(__hmul2(codes, as_pair<T>(factor)), addend);  // it has no multiply-add for bf16
    }
  }

  // One of a word's pairs of neighbouring columns, times the group's scale.
  __device__ uint32_t pair(uint32_t word, int index, uint32_t terms) const {
    const Pair<T> zero(as_pair<T>(terms).y, as_pair<T>(terms).y);
    Pair<T> codes;
    if constexpr (kCoding == Coding::kInt4) {
      codes = centred_nibbles(word, index, terms);
    } else if constexpr (kCoding == Coding::kFp4) {
      const uint32_t bits = word >> 4 * index;
      codes = as_pair<T>(mask_and_set(bits << 12, 0x80008000, (bits & 0x00070007) << (kHalf ? 9 : 6)));
    } else if constexpr (kCoding == Coding::kFp8) {
      codes = widened_fp8<T>(__byte_perm(word, 0, index == 0 ? 0x1404 : 0x3424), extra_bits);
    } else if constexpr (kHalf) {
      codes = __hsub2(as_pair<T>(__byte_perm(word ^ 0x80808080, 0x64, index == 0 ? 0x4140 : 0x4342)), zero);
    } else {
      // bf16 has room for seven bits. The sign bit turns the 128 that is subtracted into 256.
      const uint32_t bytes = __byte_perm(word, 0, index == 0 ? 0x4140 : 0x4342);
      codes = __hsub2(__hsub2(biased_integers<T>(bytes, 0x7F), biased_integers<T>(bytes, 0x80)), zero);
    }
    const T scale = as_pair<T>(terms).x;
    return bits_of(__hmul2(codes, Pair<T>(scale, scale)));
  }

  // Eight consecutive weights of a chunk.
  __device__ uint4 pack(const uint4& chunk, int index, uint32_t terms) const {
    const uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
    if constexpr (kCoding == Coding::kFloat) {
      return chunk;
    } else if constexpr (kChunkColumns == 32) {
      return {pair(chunk.x, index, terms), pair(chunk.y, index, terms), pair(chunk.z, index, terms),
              pair(chunk.w, index, terms)};
    } else {
      const uint32_t low = words[2 * index];
      const uint32_t high = words[2 * index + 1];
      return {pair(low, 0, terms), pair(low, 1, terms), pair(high, 0, terms), pair(high, 1, terms)};
    }
  }
};

// Calls `work` with the decoder's coding, as an integral_constant.
template <typename Work>
void with_coding(Coding coding, Work work) {
  if (coding == Coding::kInt4) {
    work(std::integral_constant<Coding, Coding::kInt4>());
  } else if (coding == Coding::kInt8) {
    work(std::integral_constant<Coding, Coding::kInt8>());
  } else {
    work(std::integral_constant<Coding, Coding::kFp8>());
  }
}

}  // namespace lanner::cuda
