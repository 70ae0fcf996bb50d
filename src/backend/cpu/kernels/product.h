#pragma once

// Products with packed weights. A lane belongs to one output, which is a single chain of multiply-adds over
// the inputs in order. Tiles, blocks and threads only decide when its links are done, never their order.
//
// With one tile of rows, memory is the bound: several panels stream at once, from end to end. With more,
// arithmetic is: a short stretch of a panel stays in the first-level cache while the tiles pass by from the
// second, and they share the job of prefetching the next stretch.

#include "backend/cpu/kernels.h"
#include "backend/cpu/kernels/activations.h"
#include "backend/cpu/kernels/quantized_product.h"
#include "backend/cpu/kernels/simd.h"
#include "backend/cpu/memory.h"

#ifdef __AMX_BF16__
#include "backend/cpu/kernels/amx_product.h"
#endif

namespace lanner::cpu::LANNER_ISA {

constexpr int kPanelWidth = 2 * kLanes;
constexpr int kMaxTileRows = kAccumulators / 2;
constexpr int kStretchBytes = 16 << 10;
// Shared among the streams. Twice as much is slower for one row.
constexpr int kLookaheadBytes = 2048;

// How each PanelFormat is read. `inputs` gives the words for kLanes steps, from `count` floats or fewer.
struct WidenedFormat {
  static constexpr int kInputsPerStep = 1;
  static constexpr int kStepBytes = 2 * kPanelWidth;
  static Vec inputs(const float* row, int count) { return load_up_to(row, count); }
  static Vec accumulate(Vec input, Vec weights, Vec sum) { return multiply_add(input, weights, sum); }
  static Vec broadcast(const float* word) { return splat(*word); }
};

struct Fp16Format : WidenedFormat {
  static Vec first(const std::byte* step) { return load_fp16(step); }
  static Vec second(const std::byte* step) { return load_fp16(step + kStepBytes / 2); }
};

struct Bf16HalvesFormat : WidenedFormat {
  static constexpr PanelFormat kFormat = PanelFormat::kBf16Halves;
  static Vec first(const std::byte* step) { return bits_as<Vec>(load<Words>(step) << 16); }
  static Vec second(const std::byte* step) { return bits_as<Vec>(load<Words>(step) & 0xFFFF0000); }
};

#ifdef __AVX512BF16__
struct Bf16Format {
  static constexpr PanelFormat kFormat = PanelFormat::kBf16Pairs;
  static constexpr int kInputsPerStep = 2;
  static constexpr int kStepBytes = 4 * kPanelWidth;
  static Vec inputs(const float* row, int count) {
    return bits_as<Vec>(
        _mm512_cvtne2ps_pbh(load_up_to(row + kLanes, count - kLanes), load_up_to(row, count)));
  }
  static Vec accumulate(Vec input, Vec weights, Vec sum) {
    return _mm512_dpbf16_ps(sum, bits_as<__m512bh>(input), bits_as<__m512bh>(weights));
  }
  static Vec broadcast(const float* word) { return bits_as<Vec>(load<uint32_t>(word) + Words{}); }
  static Vec first(const std::byte* step) { return load(step); }
  static Vec second(const std::byte* step) { return load(step + kStepBytes / 2); }
};
#else
using Bf16Format = Bf16HalvesFormat;
#endif

template <typename Work>
void with_format(const PackedMatrix& matrix, const Work& work) {
  if (matrix.format == PanelFormat::kFp16) return work(Fp16Format{});
  if (matrix.format == PanelFormat::kBf16Halves) return work(Bf16HalvesFormat{});
  work(Bf16Format{});
}

#ifdef __AMX_BF16__
inline bool fits_matrix_unit(const PackedMatrix& matrix) { return tmul::takes(matrix); }
#else
inline bool fits_matrix_unit(const PackedMatrix& /*matrix*/) { return false; }
#endif

inline int max_tile_rows(const PackedMatrix& matrix) {
  return fits_matrix_unit(matrix) ? kMostTileRows
         : matrix.has_integers()  ? kMaxIntegerTileRows
                                  : kMaxTileRows;
}

// Floats go as [step][row], or for the matrix unit as [chunk of kLanes steps][row][step].
inline void pack_inputs(const Product& product, int tile) {
  const Range rows = Range{0, product.rows}.part(tile, product.tile_rows);
  if (product.matrix->has_integers()) return round_inputs(product, rows);
  const int64_t height = rows.size();
  const int inputs = product.matrix->inputs;
  const int steps = product.matrix->steps();
  float* const packed = product.packed_in + int64_t{rows.begin} * steps;
  const bool together = height == 1 || fits_matrix_unit(*product.matrix);
  const float* in[kMostTileRows];
  for (int row = 0; row < height; ++row) in[row] = product.in_row(rows.begin + row);
  with_format(*product.matrix, [&]<typename Format>(Format) {
    for (int step = 0; step < steps; step += kLanes) {
      const int input = step * Format::kInputsPerStep;
      const int count = std::min(kLanes, steps - step);
      for (int64_t row = 0; row < height; ++row) {
        const Vec words = Format::inputs(in[row] + input, inputs - input);
        float* const to = packed + step * height;
        if (together) {
          store_up_to(to + row * kLanes, count, words);
        } else {
          for (int lane = 0; lane < count; ++lane) to[lane * height + row] = words[lane];
        }
      }
    }
  });
}

// One tile of rows against a stretch of neighbouring panels.
struct TileWork {
  const float* inputs;
  const std::byte* weights;
  int64_t panel_bytes;
  int steps;
  bool resume;  // from `sums`, rather than from zero
  float* sums;
  int64_t sums_stride;
  const std::byte* prefetch;
  int prefetch_advance;  // in bytes, for each cache line of weights used
};

template <typename Format, int kRows, int kPanels>
[[gnu::noinline]] void multiply_tile(const TileWork& work) {
  constexpr int kStepsPerRound = std::max(1, kCacheLineBytes / Format::kStepBytes);
  constexpr int kLinesPerRound = kStepsPerRound * Format::kStepBytes / kCacheLineBytes;
  static_assert(kStepMultiple % kStepsPerRound == 0 && 2 * kRows * kPanels <= kAccumulators);

  Vec sums[kRows][2 * kPanels];
  LANNER_UNROLL
  for (int64_t row = 0; row < kRows; ++row) {
    LANNER_UNROLL
    for (int64_t v = 0; v < 2 * kPanels; ++v) {
      sums[row][v] = work.resume ? load(work.sums + row * work.sums_stride + v * kLanes) : Vec{};
    }
  }
  const float* inputs = work.inputs;
  const std::byte* weights = work.weights;
  const std::byte* prefetch = work.prefetch;
  for (int round = work.steps / kStepsPerRound; round > 0; --round) {
    LANNER_UNROLL
    for (int line = 0; line < kLinesPerRound; ++line, prefetch += work.prefetch_advance) {
      LANNER_UNROLL
      for (int panel = 0; panel < kPanels; ++panel)
        __builtin_prefetch(prefetch + panel * work.panel_bytes, 0, 2);
    }
    LANNER_UNROLL
    for (int step = 0; step < kStepsPerRound; ++step, inputs += kRows, weights += Format::kStepBytes) {
      LANNER_UNROLL
      for (int64_t panel = 0; panel < kPanels; ++panel) {
        const Vec first = Format::first(weights + panel * work.panel_bytes);
        const Vec second = Format::second(weights + panel * work.panel_bytes);
        LANNER_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const Vec input = Format::broadcast(inputs + row);
          sums[row][2 * panel] = Format::accumulate(input, first, sums[row][2 * panel]);
          sums[row][2 * panel + 1] = Format::accumulate(input, second, sums[row][2 * panel + 1]);
        }
      }
    }
  }
  float* const out = work.sums;
  const int64_t stride = work.sums_stride;
  LANNER_UNROLL
  for (int64_t row = 0; row < kRows; ++row) {
    LANNER_UNROLL
    for (int64_t v = 0; v < 2 * kPanels; ++v) store(out + row * stride + v * kLanes, sums[row][v]);
  }
}

// The most panels whose sums fit in registers beside a broadcast input for each row.
constexpr int streams_for(int rows) {
  return 9 * rows <= kAccumulators + 1 ? 4 : 5 * rows <= kAccumulators + 1 ? 2 : 1;
}

template <typename Format, int kRows, int kPanels>
void stream_panels(const Product& product, Range panels, float* sums, int64_t sums_stride) {
  const PackedMatrix& matrix = *product.matrix;
  for (; panels.size() >= kPanels; panels.begin += kPanels, sums += int64_t{kPanels} * kPanelWidth) {
    const std::byte* weights = matrix.panel(panels.begin);
    multiply_tile<Format, kRows, kPanels>({product.packed_in, weights, matrix.panel_bytes(), matrix.steps(),
                                           false, sums, sums_stride, weights + kLookaheadBytes / kPanels,
                                           kCacheLineBytes});
  }
  if constexpr (kPanels > 1) stream_panels<Format, kRows, kPanels / 2>(product, panels, sums, sums_stride);
}

template <typename Format>
void multiply_blocked(const Product& product, Range rows, Range panels, float* sums, int64_t sums_stride) {
  const PackedMatrix& matrix = *product.matrix;
  const int steps = matrix.steps();
  // Pairs make a step twice as large but its inputs no larger, so their stretch may be too.
  constexpr int kMaxStretch = kStretchBytes * Format::kInputsPerStep / Format::kStepBytes;
  const int stretch = round_up(even_part(steps, kMaxStretch), kStepMultiple);
  const int tiles = ceil_div(rows.size(), product.tile_rows);
  const int advance = ceil_div(kCacheLineBytes, tiles);
  for (int step = 0; step < steps; step += stretch) {
    const int length = std::min(stretch, steps - step);
    const int64_t offset = int64_t{step} * Format::kStepBytes;
    const int64_t bytes = int64_t{length} * Format::kStepBytes;
    for (int panel = panels.begin; panel < panels.end; ++panel) {
      const std::byte* next = panel + 1 < panels.end  ? matrix.panel(panel + 1) + offset
                              : step + length < steps ? matrix.panel(panels.begin) + offset + bytes
                                                      : matrix.panel(panels.end);
      for (int index = 0; index < tiles; ++index) {
        const Range tile = rows.part(index, product.tile_rows);
        const TileWork work{
            product.packed_in + int64_t{tile.begin} * steps + int64_t{step} * tile.size(),
            matrix.panel(panel) + offset,
            0,
            length,
            step > 0,
            sums + (tile.begin - rows.begin) * sums_stride + int64_t{panel - panels.begin} * kPanelWidth,
            sums_stride,
            next + index * bytes / tiles,
            advance};
        with_constant<kMaxTileRows>(tile.size(),
                                    [&](auto height) { multiply_tile<Format, height(), 1>(work); });
      }
    }
  }
}

// Applies the bias and the epilogue to one row's sums.
inline void finish_row(const Product& product, const float* sums, Range outputs, float* out) {
  const float* const bias = product.bias;
  const op::Epilogue epilogue = product.epilogue;
  const int value_bias = product.matrix->outputs;
  for (int output = outputs.begin; output < outputs.end; output += kLanes, sums += kLanes) {
    const int count = outputs.end - output;
    Vec result = load(sums);
    if (bias != nullptr) result += load_up_to(bias + output, count);
    if (epilogue == op::Epilogue::kAdd) result += load_up_to(out + output, count);
    if (epilogue == op::Epilogue::kSiluGate) {
      sums += kLanes;
      Vec value = load(sums);
      if (bias != nullptr) value += load_up_to(bias + value_bias + output, count);
      result = silu(result) * value;
    }
    store_up_to(out + output, count, result);
  }
}

inline void multiply_floats(const Product& product, Range rows, Range panels, float* sums, int64_t stride) {
  with_format(*product.matrix, [&]<typename Format>(Format) {
    if (product.rows > product.tile_rows)
      return multiply_blocked<Format>(product, rows, panels, sums, stride);
    with_constant<kMaxTileRows>(product.rows, [&](auto height) {
      stream_panels<Format, height(), streams_for(height())>(product, panels, sums, stride);
    });
  });
}

inline void find_sums(const Product& product, Range rows, Range panels, float* sums, int64_t stride) {
#ifdef __AMX_BF16__
  if (tmul::multiply(product, rows, panels, sums, stride)) return;
#endif
  (product.matrix->quantized() ? multiply_quantized : multiply_floats)(product, rows, panels, sums, stride);
}

inline void multiply(const Product& product, Range rows, Range panels, float* sums) {
  const PackedMatrix& matrix = *product.matrix;
  const int64_t stride = int64_t{panels.size()} * kPanelWidth;
  find_sums(product, rows, panels, sums, stride);
  const int per_panel = matrix.outputs_per_panel();
  const Range outputs = Range{panels.begin * per_panel, panels.end * per_panel}.within({0, matrix.outputs});
  for (int row = rows.begin; row < rows.end; ++row, sums += stride) {
    finish_row(product, sums, outputs, product.out_row(row));
  }
}

}  // namespace lanner::cpu::LANNER_ISA
