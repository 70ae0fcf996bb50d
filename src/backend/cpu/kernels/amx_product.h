#pragma once

// Products in the matrix unit. It takes rows by sixteens, so a shorter tile's neighbours in memory make sums
// that nothing uses. Loading and storing its registers bounds it.

#include "backend/cpu/kernels/amx.h"
#include "backend/cpu/kernels/quantized_product.h"

namespace lanner::cpu::LANNER_ISA::tmul {

constexpr int kPanelLineBytes = 2 * kLineBytes;
constexpr int kChunkBytes = kPairStepMultiple * kPanelLineBytes;  // of a panel
static_assert(kPairStepMultiple == kLines && kLines * LongInt4Codes::kBlock <= kInputOverreadBytes &&
              kMaxRows == kMostTileRows);

// Asks for a range of weights a little at a time.
class Prefetcher {
 public:
  Prefetcher(const std::byte* from, int64_t bytes, int calls)
      : next_(from), lines_(static_cast<int>(ceil_div(bytes, int64_t{calls} * kCacheLineBytes))) {}
  void operator()() {
    for (int line = 0; line < lines_; ++line, next_ += kCacheLineBytes) __builtin_prefetch(next_, 0, 2);
  }

 private:
  const std::byte* next_;
  int lines_;
};

// One tile of bf16 inputs, as [chunk of 16 steps][row][step], against a panel.
inline void multiply_bf16_tile(const float* inputs, int height, const std::byte* weights, int chunks,
                               Prefetcher& prefetch, float* sums, int64_t sums_stride) {
  clear_sums();
  for (; chunks > 0; --chunks, inputs += int64_t{height} * kLanes, weights += kChunkBytes) {
    prefetch();
    add_products<Element::kBf16>({inputs, kLineBytes, kRegisterBytes}, {weights, kPanelLineBytes, kLineBytes},
                                 height);
  }
  TileSums<Vec> stored;
  stored.take(height);
  for (int row = 0; row < height; ++row, sums += sums_stride) {
    store(sums, stored.rows[0][row]);
    store(sums + kLanes, stored.rows[1][row]);
  }
}

inline void multiply_pairs(const Product& product, Range rows, Range panels, float* sums, int64_t stride) {
  const PackedMatrix& matrix = *product.matrix;
  const int chunks = matrix.steps() / kPairStepMultiple;
  const int tiles = ceil_div(rows.size(), product.tile_rows);
  const Registers registers;
  for (int panel = panels.begin; panel < panels.end; ++panel, sums += matrix.panel_width()) {
    // A lone tile streams its panel. Several share the job of fetching the next.
    Prefetcher prefetch(tiles == 1 ? matrix.panel(panel) + int64_t{2} * kChunkBytes : matrix.panel(panel + 1),
                        matrix.panel_bytes(), tiles * chunks);
    for (int index = 0; index < tiles; ++index) {
      const Range tile = rows.part(index, product.tile_rows);
      multiply_bf16_tile(product.packed_in + int64_t{tile.begin} * matrix.steps(), tile.size(),
                         matrix.panel(panel), chunks, prefetch, sums + (tile.begin - rows.begin) * stride,
                         stride);
    }
  }
}

using Codes = LongInt4Codes;

// Some blocks of a panel of 4-bit codes, widened to bytes once for all tiles.
struct Stretch {
  static constexpr int kMostBlocks = 7;  // which leave room in the first-level cache
  struct Block {
    Words codes[2][Codes::kSteps];
    Vec scales[2];
    Vec offsets[2];  // for the sum of the group's inputs
    bool ends_group;
  };

  Block blocks[kMostBlocks];
  Range range;  // in the panel

  void fill(const PackedMatrix& matrix, int panel) {
    const int group_blocks = matrix.quantization.group_size / Codes::kBlock;
    for (int index = range.begin; index < range.end; ++index) {
      const std::byte* header = matrix.panel(panel) + index / group_blocks * matrix.group_bytes();
      const int64_t first_step = int64_t{index % group_blocks} * Codes::kSteps;
      const std::byte* steps = header + matrix.group_header_bytes() + first_step * Codes::kStepBytes;
      Block& block = blocks[index - range.begin];
      for (int vector = 0; vector < 2; ++vector) {
        for (int64_t step = 0; step < Codes::kSteps; ++step)
          block.codes[vector][step] = Codes::codes(steps + step * Codes::kStepBytes, vector);
        block.scales[vector] = group_scales<Codes>(header, vector);
        block.offsets[vector] = group_offsets<Codes>(matrix.quantization, header, vector);
      }
      block.ends_group = (index + 1) % group_blocks == 0;
    }
  }
};

// Gives the bits of QuantizedTile. A block's sums are scaled while the next one's are made.
inline void multiply_stretch(const Stretch& stretch, const float* inputs, int height, Prefetcher& prefetch,
                             float* sums, int64_t sums_stride) {
  const int64_t block_words = int64_t{Codes::kBlockWords} * height;
  TileSums<Ints> stored;
  const auto scale = [&](int index) {
    const Stretch::Block& block = stretch.blocks[index - stretch.range.begin];
    const float* words = inputs + index * block_words;
    for (int64_t vector = 0; vector < 2; ++vector) {
      const Vec scales = block.scales[vector];
      const Vec offsets = block.offsets[vector];
      float* total = sums + vector * kLanes;
      for (int row = 0; row < height; ++row, total += sums_stride) {
        Vec sum =
            multiply_add(to_float(stored.rows[vector][row]), scales * words[Codes::kScaleWord * height + row],
                         index > 0 ? load(total) : Vec{});
        if (block.ends_group)
          sum = multiply_add(offsets, splat(words[Codes::kGroupSumWord * height + row]), sum);
        store(total, sum);
      }
    }
  };
  for (int index = stretch.range.begin; index < stretch.range.end; ++index) {
    const Stretch::Block& block = stretch.blocks[index - stretch.range.begin];
    clear_sums();
    for (int step = 0; step < Codes::kSteps; step += kLines) {
      prefetch();
      add_products<Element::kByte>(
          {inputs + index * block_words + step, Codes::kBlock, kLines * Codes::kBlock},
          {&block.codes[0][step], kLineBytes, sizeof(block.codes[0])}, height);
    }
    if (index > stretch.range.begin) scale(index - 1);
    stored.take(height);
  }
  scale(stretch.range.end - 1);
}

inline void multiply_nibbles(const Product& product, Range rows, Range panels, float* sums, int64_t stride) {
  const PackedMatrix& matrix = *product.matrix;
  const Range blocks{0, matrix.inputs / Codes::kBlock};
  const int length = even_part(blocks.size(), Stretch::kMostBlocks);
  const int tiles = ceil_div(rows.size(), product.tile_rows);
  const Registers registers;
  Stretch stretch;
  for (int panel = panels.begin; panel < panels.end; ++panel, sums += matrix.panel_width()) {
    Prefetcher prefetch(matrix.panel(panel + 1), matrix.panel_bytes(),
                        tiles * blocks.size() * Codes::kSteps / kLines);
    for (int part = 0; part * length < blocks.size(); ++part) {
      stretch.range = blocks.part(part, length);
      stretch.fill(matrix, panel);
      for (int index = 0; index < tiles; ++index) {
        const Range tile = rows.part(index, product.tile_rows);
        multiply_stretch(stretch,
                         product.packed_in + int64_t{tile.begin} * blocks.size() * Codes::kBlockWords,
                         tile.size(), prefetch, sums + (tile.begin - rows.begin) * stride, stride);
      }
    }
  }
}

inline bool takes(const PackedMatrix& matrix) {
  return matrix.format == PanelFormat::kBf16Pairs || has_long_blocks(matrix);
}

// Returns false for what vectors do better: other formats, and a few rows of integers.
inline bool multiply(const Product& product, Range rows, Range panels, float* sums, int64_t stride) {
  const PackedMatrix& matrix = *product.matrix;
  if (!takes(matrix) || (matrix.quantized() && product.tile_rows <= kMaxIntegerTileRows)) return false;
  (matrix.quantized() ? multiply_nibbles : multiply_pairs)(product, rows, panels, sums, stride);
  return true;
}

}  // namespace lanner::cpu::LANNER_ISA::tmul
