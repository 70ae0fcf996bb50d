#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "backend/cpu/packed_matrix.h"
#include "base/math.h"
#include "program/program.h"

// What the kernels are given. Each call is one thread's task; the code that plans the tasks is compiled
// once and knows an instruction set only through a Kernels table.
namespace lanner::cpu {

// Adding it to a small float leaves the nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23F;

struct Range {
  int begin = 0;
  int end = 0;

  int size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  Range within(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
  // Number `index` of its consecutive parts of `length`; the last may be shorter.
  Range part(int index, int length) const {
    return within({begin + index * length, begin + (index + 1) * length});
  }
};

// The size of the parts when `count` is cut as evenly as possible into parts of at most `limit`.
inline int even_part(int count, int limit) { return ceil_div(count, ceil_div(count, limit)); }

// Of any instruction set.
constexpr int kMostTileRows = 32;
// A product may read this far past its packed inputs.
constexpr int kInputOverreadBytes = 2048;

// A Linear operation on `rows` rows, which are cut into tiles of `tile_rows`.
struct Product {
  const PackedMatrix* matrix = nullptr;
  const float* bias = nullptr;  // may be null
  op::Epilogue epilogue = op::Epilogue::kStore;
  int rows = 0;
  int tile_rows = 0;
  const float* in = nullptr;
  float* packed_in = nullptr;  // tile after tile, as pack_inputs() lays them out
  float* out = nullptr;
  // Floats from row to row, where 0 is dense, and which rows to take, where null is all in order.
  int64_t in_stride = 0;
  int64_t out_stride = 0;
  const int32_t* in_rows = nullptr;
  const int32_t* out_rows = nullptr;

  const float* in_row(int row) const {
    return in + (in_rows != nullptr ? in_rows[row] : row) * (in_stride != 0 ? in_stride : matrix->inputs);
  }
  float* out_row(int row) const {
    return out +
           (out_rows != nullptr ? out_rows[row] : row) * (out_stride != 0 ? out_stride : matrix->outputs);
  }
};

// The cache holds blocks of this many tokens.
constexpr int kBlockTokens = 32;
// Attention takes a softmax over each aligned run of this many positions, and merges the runs in order.
constexpr int kSegmentTokens = 128;

// In fp16, for each token of a quantized block.
struct BlockScales {
  struct Vectors {
    std::array<uint16_t, kBlockTokens> scales, offsets;
  };
  Vectors keys, values;
};

// One KV head of one layer, as one sequence sees it. A block is its keys as [head_size][kBlockTokens], then
// its values as [kBlockTokens][padded_size], in fp16 or as codes, which BlockScales follow. A byte of 4-bit
// codes holds neighbouring elements of a key, or elements of a value that lie `lanes` apart.
//
// A latent layer's block has only the values, in fp16. They serve as keys too.
struct CachedHead {
  std::byte* in_page_zero = nullptr;
  int64_t page_bytes = 0;
  const int32_t* pages = nullptr;
  int page_tokens = 0;
  CacheFormat format = CacheFormat::kFloat;
  int lanes = 0;
  int head_size = 0;
  int padded_size = 0;
  int latent_size = 0;  // of a latent layer: the first elements, which alone are blended

  // A whole number of vectors, which 4-bit codes fill in pairs.
  static int pad(int head_size, CacheFormat format, int lanes) {
    return round_up(head_size, format == CacheFormat::kInt4 ? 2 * lanes : lanes);
  }

  bool quantized() const { return format != CacheFormat::kFloat; }
  int64_t bytes_of(int64_t elements) const {
    return format == CacheFormat::kInt4 ? elements / 2 : quantized() ? elements : 2 * elements;
  }
  bool is_latent() const { return latent_size > 0; }
  int key_size() const { return is_latent() ? 0 : head_size; }
  int64_t element_bytes() const { return kBlockTokens * bytes_of(key_size() + padded_size); }
  int64_t block_bytes() const { return element_bytes() + (quantized() ? int64_t{sizeof(BlockScales)} : 0); }
  // Of the block that holds `position`.
  std::byte* keys(int position) const {
    return in_page_zero + pages[position / page_tokens] * page_bytes +
           position % page_tokens / kBlockTokens * block_bytes();
  }
  BlockScales& scales(int position) const {
    return *reinterpret_cast<BlockScales*>(keys(position) + element_bytes());
  }
  // Of that token.
  std::byte* value(int position) const {
    return keys(position) + bytes_of(kBlockTokens * key_size() + position % kBlockTokens * padded_size);
  }
};

// Consecutive tokens of one sequence, and the query heads that share one KV head.
struct QueryTile {
  CachedHead cache;
  Range positions;
  int window = 0;
  int group_size = 0;
  const float* queries = nullptr;  // the first token's first head
  int64_t query_stride = 0;
  float* out = nullptr;
  int64_t out_stride = 0;
  float scale = 0;
  const float* sinks = nullptr;        // for each head of the group, or null
  const int32_t* span_ends = nullptr;  // for each token, or null; they never fall

  int rows() const { return positions.size() * group_size; }
  Range seen_from(int position) const {
    const int last = span_ends != nullptr ? span_ends[position - positions.begin] : position;
    return {window > 0 ? std::max(0, position - window + 1) : 0, last + 1};
  }
  Range seen_by_any() const { return {seen_from(positions.begin).begin, seen_from(positions.end - 1).end}; }
  Range segments() const {
    return {seen_by_any().begin / kSegmentTokens, ceil_div(seen_by_any().end, kSegmentTokens)};
  }
};

// A softmax over part of the context is, for each query, padded_size weighted sums of values, the largest
// score and the sum of the weights. Those two take a cache line, to keep the rows aligned.
inline int64_t partial_floats(int padded_size) { return padded_size + 16; }

inline int64_t attention_scratch_floats(int rows, int padded_size) {
  return rows * (padded_size + kSegmentTokens + 2 * partial_floats(padded_size)) + round_up(rows, 16);
}

// What a latent layer takes after that: its queries transposed, a block in float32, and the block's scores.
inline int64_t latent_scratch_floats(int rows, int padded_size) {
  return int64_t{round_up(rows, 16)} * (padded_size + kBlockTokens) + int64_t{kBlockTokens} * padded_size;
}

// A causal convolution of some channels of one token, then silu, in place.
struct Convolution {
  const float* taps = nullptr;  // [tap][channel]
  float* history = nullptr;     // [tap_count - 1][channel], oldest first; it moves on by the token
  int64_t stride = 0;           // of both
  int tap_count = 0;
  int channels = 0;
};

// Consecutive tokens of one value head of a delta net. A state is key_size rows of whole vectors, in an order
// of the kernel's own.
struct DeltaRun {
  const float* state_in = nullptr;
  float* state_out = nullptr;  // may be `state_in`
  int key_size = 0;
  int value_size = 0;
  int tokens = 0;
  const float* queries = nullptr;
  const float* keys = nullptr;
  const float* values = nullptr;
  int64_t in_stride = 0;
  const float* decays = nullptr;  // these two have an entry for each token
  const float* strengths = nullptr;
  float* out = nullptr;
  int64_t out_stride = 0;
};

// A factor for each column, or one for all.
struct Factors {
  const float* values = nullptr;
  bool is_single = false;
};

// A vision tower's attention takes this many queries in a task, against blocks of this many keys.
constexpr int kPatchTileQueries = 192;
constexpr int kPatchBlockKeys = 64;
constexpr int kHeadSizeMultiple = 8;

// One head of some rows of a piece or window.
struct PatchTile {
  Range queries;
  Range seen;
  int head_size = 0;
  int64_t width = 0;           // of `out`, and of each third of `qkv`
  const float* qkv = nullptr;  // both at the head's first column, in row 0
  float* out = nullptr;
};

// The query, its weighted sum of values, its largest score and the sum of its weights.
inline int64_t patch_query_floats(int head_size) { return 2 * head_size + 2; }

inline int64_t patch_scratch_floats(int head_size) {
  return kPatchTileQueries * patch_query_floats(head_size) + 2 * kPatchBlockKeys * head_size;
}

struct LogitScan {
  float largest = 0;
  bool finite = false;
};

struct Kernels {
  const char* name;
  int lanes;
  PanelFormat bf16_format;

  int (*max_tile_rows)(const PackedMatrix& matrix);
  // Fills product.packed_in for one tile.
  void (*pack_inputs)(const Product& product, int tile);
  // `rows` starts on a tile. `sums` has room for those rows of those panels.
  void (*multiply)(const Product& product, Range rows, Range panels, float* sums);

  // In these, `out` may be the first input.
  // op::RmsNorm on one run of columns. A null `scale` counts as zeros.
  void (*normalize)(const float* in, const float* scale, float offset, float epsilon, int width, float* out);
  void (*gate)(op::GateFunction function, const float* values, Factors gates, int width, float* out);
  void (*layer_norm)(const float* in, const float* scale, const float* bias, float epsilon, int width,
                     float* out);
  void (*activate)(op::Activation function, float* values, int count);
  // out += in * scale
  void (*add_scaled)(const float* in, const float* scale, int width, float* out);
  void (*add_times)(const float* in, float factor, int width, float* out);
  // values = values * scale * factor
  void (*rescale)(float* values, Factors scale, float factor, int width);
  void (*soft_cap)(float* values, float cap, int width);
  // op::ExpertGate::kClamped. The results replace the first `width` of twice as many values.
  void (*gate_clamped)(float* values, float limit, int width);
  // The first `size` elements, paired as op::Pairing's kHalves and kNeighbours say.
  void (*rotate)(float* head, const float* angles, int size);
  void (*rotate_neighbours)(float* head, const float* angles, int size);
  // Only for an fp16 cache.
  void (*store_in_cache)(const CachedHead& cache, int position, const float* key, const float* value);

  void (*attend)(const QueryTile& tile, float* scratch);
  // These two give the same bits as attend(), but let threads share the segments. `partials` holds those
  // of all the tile's segments, in order.
  void (*attend_segment)(const QueryTile& tile, int segment, float* scratch, float* partial);
  void (*merge_segments)(const QueryTile& tile, const float* partials, float* scratch);
  void (*attend_patches)(const PatchTile& tile, float* scratch);

  void (*convolve)(const Convolution& convolution, float* values);
  void (*advance_state)(const DeltaRun& run);

  LogitScan (*scan_logits)(const float* logits, int count);
  // The sum of exp(value - shift), whose terms also go to `terms`.
  double (*sum_exponentials)(const float* values, int count, float shift, float* terms);
};

}  // namespace lanner::cpu
