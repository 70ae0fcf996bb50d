#pragma once

// Products with quantized weights, which vectors widen in registers.
//
// For each block of 32 or 128 inputs, an output sums codes times inputs: exactly, for integers, whose
// inputs are rounded to int8 with a scale for each block. Scaled, these sums join one chain in order, and at
// the end of a group so does -zero * scale * (the sum of the group's inputs). No row's arithmetic depends on
// another's.
//
// With one tile of rows, memory is the bound. With more, arithmetic is: a panel is small enough to stay in
// the second-level cache while the tiles pass by.

#include "backend/cpu/kernels.h"
#include "backend/cpu/kernels/codes.h"
#include "backend/cpu/memory.h"

namespace lanner::cpu::LANNER_ISA {

constexpr int kMaxIntegerTileRows = std::min(8, kAccumulators / 2 - 1);

// How a panel's codes are read. A step feeds both its vectors from one word of inputs.
template <int kInputs = kBlockInputs>
struct IntegerCodes {
  static constexpr bool kIsInteger = true;
  static constexpr int kMaxRows = kMaxIntegerTileRows;
  static constexpr int kBlock = kInputs;
  static constexpr int kSteps = kBlock / 4;
  // A block of a tile's rounded inputs has each row's codes, four to a word, then these two floats for each.
  static constexpr int kScaleWord = kSteps;
  static constexpr int kGroupSumWord = kScaleWord + 1;  // only in a group's last block
  static constexpr int kBlockWords = kGroupSumWord + 1;
  static constexpr int kBias = 0;  // what codes() takes from each code
  static Words broadcast(const float* block, int /*rows*/, int64_t row, int64_t step) {
    return load<uint32_t>(block + row * kSteps + step) + Words{};
  }
#ifdef __AVX512VNNI__
  using Sum = Ints;
  static Sum accumulate(Words inputs, Words codes, Sum sum) {
    return pinned(bits_as<Ints>(
        _mm512_dpbusd_epi32(bits_as<__m512i>(sum), bits_as<__m512i>(codes), bits_as<__m512i>(inputs))));
  }
#elif defined(__ARM_FEATURE_DOTPROD)
  using Sum = Ints;
  static Sum accumulate(Words inputs, Words codes, Sum sum) {
    return pinned(bits_as<Ints>(
        vdotq_s32(bits_as<int32x4_t>(sum), bits_as<int8x16_t>(codes), bits_as<int8x16_t>(inputs))));
  }
#endif
  static Vec finish(Ints sum) { return to_float(sum); }
  static Vec finish(Shorts sum) { return to_float(add_pairs(sum)); }
};

template <int kInputs = kBlockInputs>
struct Int4Codes : IntegerCodes<kInputs> {
  static constexpr int kStepBytes = 4 * kLanes;
  static Words codes(const std::byte* step, int vector) {
    return load<Words>(step) >> 4 * vector & 0x0F0F0F0F;
  }
#if !defined(__AVX512VNNI__) && !defined(__ARM_FEATURE_DOTPROD)
  using Sum = Shorts;
  static_assert(kInputs / 2 * 15 * 127 <= INT16_MAX);
  static Sum accumulate(Words inputs, Words codes, Sum sum) {
    return pinned(sum + multiply_small_pairs(codes, inputs));
  }
#endif
};

// The matrix unit gains nothing on blocks of 32. Vectors would gain a tenth from longer ones, which is not
// worth their coarser inputs.
#ifdef __AMX_INT8__
using LongInt4Codes = Int4Codes<128>;
#else
using LongInt4Codes = Int4Codes<>;
#endif

inline bool has_long_blocks(const PackedMatrix& matrix) {
  return matrix.quantization.coding == Coding::kInt4 &&
         matrix.quantization.group_size % LongInt4Codes::kBlock == 0;
}

// Multiplied as the integers of widen_fp4().
struct Fp4Codes : IntegerCodes<> {
  static constexpr int kStepBytes = Int4Codes<>::kStepBytes;
  static Words codes(const std::byte* step, int vector) {
    return widen_fp4(Int4Codes<>::codes(step, vector));
  }
#if !defined(__AVX512VNNI__) && !defined(__ARM_FEATURE_DOTPROD)
  using Sum = Ints;
  static Sum accumulate(Words inputs, Words codes, Sum sum) {
    return pinned(sum + add_pairs(multiply_small_pairs(codes, inputs)));
  }
#endif
};

struct Int8Codes : IntegerCodes<> {
  static constexpr int kStepBytes = 8 * kLanes;
#ifdef __ARM_FEATURE_DOTPROD
  static constexpr int kBias = 128;
#elif !defined(__AVX512VNNI__)
  using Sum = Ints;
  static constexpr int kBias = 128;
  static Sum accumulate(Words inputs, Words codes, Sum sum) {
    return pinned(sum + add_pairs(multiply_signed_pairs(codes, inputs)));
  }
#endif
  static Words codes(const std::byte* step, int64_t vector) {
    return load<Words>(step + vector * sizeof(Words)) ^ kBias * 0x01010101U;
  }
};

template <Coding kCoding>
struct Fp8Codes {
  static constexpr bool kIsInteger = false;
  static constexpr int kMaxRows = kAccumulators / 2;
  static constexpr int kBlock = kBlockInputs;
  static constexpr int kSteps = kBlock;
  static constexpr int kBlockWords = kBlock;
  static constexpr int kStepBytes = 2 * kLanes;
  using Sum = Vec;
  static Vec broadcast(const float* block, int rows, int64_t row, int64_t step) {
    return splat(block[step * rows + row]);
  }
  static Vec codes(const std::byte* step, int64_t vector) {
    step += vector * kLanes;
    return kCoding == Coding::kFp8 ? load_e4m3(step) : from_fp16(load_high_bytes(step));
  }
  static Sum accumulate(Vec inputs, Vec codes, Sum sum) { return multiply_add(inputs, codes, sum); }
  static Vec finish(Sum sum) { return sum; }
};

// Magnitudes order as their bits do, with NaN above all, so a block that is not finite gets such a scale.
template <int kBlock>
float block_peak(const float* block) {
  const auto larger = [](Vec a, Vec b) { return bits_as<Ints>(a) > bits_as<Ints>(b) ? a : b; };
  Vec peaks{};
  for (int i = 0; i < kBlock; i += kLanes) {
    peaks = larger(peaks, bits_as<Vec>(load<Words>(block + i) & 0x7FFFFFFF));
  }
  return fold_lanes(peaks, larger);
}

// Writes a block's codes and scale. Returns lanes that add up to the rounded inputs.
template <int kBlock>
Vec round_block(const float* block, float* words, float& scale) {
  constexpr float kLeastPeak = 0x1p-120F;  // whose inverse is finite
  const float peak = block_peak<kBlock>(block);
  const float factor = peak > kLeastPeak ? 127 / peak : 0;
  Vec sum{};
  for (int i = 0; i < kBlock; i += kLanes) {
    const Vec rounded = load(block + i) * factor + kRounder;
    sum += rounded - kRounder;
    const Bytes codes =
        __builtin_convertvector(__builtin_convertvector(bits_as<Words>(rounded), Halves), Bytes);
    store(words + i / 4, codes);
  }
  scale = peak / 127;
  return sum * scale;
}

template <typename Codes>
void round_tile(const Product& product, Range tile) {
  const int64_t height = tile.size();
  const int inputs = product.matrix->inputs;
  const int group_size = product.matrix->quantization.group_size;
  const int64_t row_words = int64_t{inputs} / Codes::kBlock * Codes::kBlockWords;
  for (int row = 0; row < height; ++row) {
    const float* in = product.in_row(tile.begin + row);
    float* words = product.packed_in + tile.begin * row_words;
    for (int group = 0; group < inputs; group += group_size) {
      Vec sum{};
      for (int i = 0; i < group_size; i += Codes::kBlock, in += Codes::kBlock) {
        sum += round_block<Codes::kBlock>(in, words + int64_t{row} * Codes::kSteps,
                                          words[Codes::kScaleWord * height + row]);
        words += Codes::kBlockWords * height;
      }
      words[(Codes::kGroupSumWord - Codes::kBlockWords) * height + row] = sum_of_lanes(sum);
    }
  }
}

inline void round_inputs(const Product& product, Range tile) {
  (has_long_blocks(*product.matrix) ? round_tile<LongInt4Codes> : round_tile<IntegerCodes<>>)(product, tile);
}

// Of one of a panel's two vectors, in the group that starts at `header`.
template <typename Codes>
Vec group_scales(const std::byte* header, int64_t vector) {
  if constexpr (std::is_same_v<Codes, Fp4Codes>)
    return bits_as<Vec>(bits_as<Words>(load_bytes(header + vector * kLanes)) << 23);
  return load(header + vector * sizeof(Vec));
}

// What the sum of the group's inputs is multiplied by.
template <typename Codes>
Vec group_offsets(const WeightFormat& format, const std::byte* header, int64_t vector) {
  const Ints zeros = std::is_same_v<Codes, Fp4Codes> ? kFp4Zero + Ints{}
                     : format.has_zeros              ? load_bytes(header + 2 * sizeof(Vec) + vector * kLanes)
                                                     : format.middle_code() + Ints{};
  return to_float(Codes::kBias - zeros) * group_scales<Codes>(header, vector);
}

// One tile of rows against kPanels panels, which lie `spacing` panels apart.
template <typename Codes, int kRows, int kPanels>
class QuantizedTile {
 public:
  [[gnu::noinline, gnu::flatten]] static void multiply(const PackedMatrix& matrix, const float* inputs,
                                                       int panel, int spacing, float* sums,
                                                       int64_t sums_stride) {
    const int64_t panel_distance = spacing * matrix.panel_bytes();
    const int blocks = matrix.quantization.group_size / Codes::kBlock;
    const int header_bytes = matrix.group_header_bytes();
    const std::byte* weights = matrix.panel(panel);
    Totals totals = {};
    for (int group = matrix.groups(); group > 0; --group) {
      const std::byte* const header = weights;
      prefetch<kIsFp4 ? 2 * kLanes : 2 * sizeof(Vec)>(header, panel_distance);
      weights += header_bytes;
      for (int block = 0; block < blocks; ++block) {
        add_block(inputs, header, weights, panel_distance, totals);
        weights += kBlockBytes;
        inputs += Codes::kBlockWords * kRows;
      }
      if constexpr (Codes::kIsInteger) {
        subtract_zeros(matrix.quantization, inputs + (Codes::kGroupSumWord - Codes::kBlockWords) * kRows,
                       header, panel_distance, totals);
      }
    }
    LANNER_UNROLL
    for (int64_t row = 0; row < kRows; ++row) {
      LANNER_UNROLL
      for (int64_t v = 0; v < kVectors; ++v) {
        store(sums + row * sums_stride + (v / 2 * spacing * 2 + v % 2) * kLanes, totals[row][v]);
      }
    }
  }

 private:
  static constexpr bool kIsFp4 = std::is_same_v<Codes, Fp4Codes>;
  static constexpr int kVectors = 2 * kPanels;
  static constexpr int kBlockBytes = Codes::kSteps * Codes::kStepBytes;
  using Totals = Vec[kRows][kVectors];

  template <int kBytes>
  static void prefetch(const std::byte* weights, int64_t panel_distance) {
    constexpr int kLookahead = 2048 / kPanels;
    LANNER_UNROLL
    for (int line = 0; line < kBytes; line += kCacheLineBytes) {
      LANNER_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        __builtin_prefetch(weights + panel * panel_distance + kLookahead + line, 0, 2);
      }
    }
  }

  static void add_block(const float* inputs, const std::byte* header, const std::byte* weights,
                        int64_t panel_distance, Totals& totals) {
    typename Codes::Sum sums[kRows][kVectors] = {};
    const auto add_step = [&](int64_t step) {
      LANNER_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        const std::byte* const from = weights + panel * panel_distance + step * Codes::kStepBytes;
        const auto first = Codes::codes(from, 0);
        const auto second = Codes::codes(from, 1);
        LANNER_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const auto input = Codes::broadcast(inputs, kRows, row, step);
          sums[row][2 * panel] = Codes::accumulate(input, first, sums[row][2 * panel]);
          sums[row][2 * panel + 1] = Codes::accumulate(input, second, sums[row][2 * panel + 1]);
        }
      }
    };
    constexpr int kRunSteps = Codes::kSteps * kBlockInputs / Codes::kBlock;
    for (int64_t first = 0; first < Codes::kSteps; first += kRunSteps) {
      prefetch<kRunSteps * Codes::kStepBytes>(weights + first * Codes::kStepBytes, panel_distance);
      if constexpr (Codes::kIsInteger) {
        LANNER_UNROLL
        for (int step = 0; step < kRunSteps; ++step) add_step(first + step);
      } else {
        for (int step = 0; step < kRunSteps; ++step) add_step(first + step);
      }
    }
    LANNER_UNROLL
    for (int row = 0; row < kRows; ++row) {
      LANNER_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        Vec scale = group_scales<Codes>(header + v / 2 * panel_distance, v % 2);
        if constexpr (Codes::kIsInteger) scale *= inputs[Codes::kScaleWord * kRows + row];
        totals[row][v] = multiply_add(Codes::finish(sums[row][v]), scale, totals[row][v]);
      }
    }
  }

  static void subtract_zeros(const WeightFormat& format, const float* input_sums, const std::byte* header,
                             int64_t panel_distance, Totals& totals) {
    LANNER_UNROLL
    for (int64_t v = 0; v < kVectors; ++v) {
      const Vec offsets = group_offsets<Codes>(format, header + v / 2 * panel_distance, v % 2);
      LANNER_UNROLL
      for (int row = 0; row < kRows; ++row) {
        totals[row][v] = multiply_add(offsets, splat(input_sums[row]), totals[row][v]);
      }
    }
  }
};

template <typename Codes>
void multiply_codes(const Product& product, Range rows, Range panels, float* sums, int64_t sums_stride) {
  const PackedMatrix& matrix = *product.matrix;
  const int64_t row_words = int64_t{matrix.inputs} / Codes::kBlock * Codes::kBlockWords;
  int index = 0;
  if (product.rows == 1) {
    // Each half of the panels is one unbroken stream, and two keep more loads in flight.
    const int half = panels.size() / 2;
    for (; index < half; ++index) {
      QuantizedTile<Codes, 1, 2>::multiply(matrix, product.packed_in, panels.begin + index, half,
                                           sums + int64_t{index} * matrix.panel_width(), sums_stride);
    }
    index += half;
  }
  for (; index < panels.size(); ++index) {
    for (int row = rows.begin; row < rows.end; row += product.tile_rows) {
      float* const out = sums + (row - rows.begin) * sums_stride + int64_t{index} * matrix.panel_width();
      with_constant<Codes::kMaxRows>(std::min(product.tile_rows, rows.end - row), [&](auto height) {
        QuantizedTile<Codes, height(), 1>::multiply(matrix, product.packed_in + row * row_words,
                                                    panels.begin + index, 0, out, sums_stride);
      });
    }
  }
}

inline void multiply_quantized(const Product& product, Range rows, Range panels, float* sums,
                               int64_t stride) {
  const Coding coding = product.matrix->quantization.coding;
  const auto multiply = has_long_blocks(*product.matrix) ? multiply_codes<LongInt4Codes>
                        : coding == Coding::kInt4        ? multiply_codes<Int4Codes<>>
                        : coding == Coding::kInt8        ? multiply_codes<Int8Codes>
                        : coding == Coding::kFp4         ? multiply_codes<Fp4Codes>
                        : coding == Coding::kFp8         ? multiply_codes<Fp8Codes<Coding::kFp8>>
                                                         : multiply_codes<Fp8Codes<Coding::kFp8E5M2>>;
  multiply(product, rows, panels, sums, stride);
}

}  // namespace lanner::cpu::LANNER_ISA
