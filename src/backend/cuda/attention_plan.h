// Divides a step's attention among thread blocks. Pure functions: no device is needed.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "program/program.h"
#include "program/step.h"

namespace lanner::cuda {

// Of the prefill and decode kernels, and of their instances for sinks. The wide kernel takes all else.
constexpr int kMaxHeadSize = 256;
constexpr int kMaxSinkHeadSize = 64;
constexpr int kMaxStreamedHeadSize = 128;
constexpr int kMaxWideHeadSize = 512;
constexpr int kMaxLatentWidth = 576;
constexpr int kWideTileRows = 16;
constexpr int kDecodeTileKeys = 16;
constexpr int kDecodeTileHeads = 16;
constexpr int kMaxDecodeSplits = 32;

// The query rows that a prefill block holds: as many as its registers have room to sum.
LANNER_HOST_DEVICE constexpr int prefill_tile_rows(int head_size) { return head_size <= 128 ? 128 : 64; }

// The first key that the token at `position` sees.
LANNER_HOST_DEVICE constexpr int first_visible_key(int position, int window) {
  return window > 0 && position >= window ? position - window + 1 : 0;
}

// A decode split leaves each head's weighted sum of values, then its largest score and its sum of weights,
// padded to 16 bytes.
LANNER_HOST_DEVICE constexpr int partial_floats(int head_size) { return head_size + 4; }

// A share of the keys of a sequence of one row. A sequence's splits are consecutive in the list.
struct DecodeSplit {
  int32_t row = 0;
  int32_t first_page = 0;
  int32_t first_key = 0;
  int32_t end_key = 0;
  int32_t index = 0;  // among the sequence's splits
  int32_t count = 0;
};

// Query rows of a sequence that is not split, for any one KV head. Query row r is the sequence's token
// r / group_size in this step, and head r % group_size of the group.
struct PrefillTile {
  int32_t first_row = 0;  // the sequence's, in the step
  int32_t first_page = 0;
  int32_t cached = 0;
  int32_t first_query = 0;
  int32_t end_query = 0;
};

// Layers that agree in these share their lists.
struct AttentionKind {
  AttentionShape shape;
  int window = 0;
  int wanted_splits = 0;  // about as many as keep the GPU busy
  bool wide = false;      // attention_wide.cu does all of its work
  bool sees_spans = false;
  // Sequences of one row get tiles too, and no splits, so that every query takes its keys in one order.
  bool deterministic = false;

  bool is_split(const StepSequence& sequence) const { return sequence.rows == 1 && !deterministic; }
  int tile_rows() const { return wide ? kWideTileRows : prefill_tile_rows(shape.head_size); }
  LANNER_HOST_DEVICE int group_size() const { return shape.query_heads / shape.kv_heads; }
  // The blocks that work on one decode split.
  LANNER_HOST_DEVICE int head_tiles() const {
    return shape.kv_heads * ceil_div(group_size(), kDecodeTileHeads);
  }
};

AttentionKind make_attention_kind(const AttentionShape& shape, int window, int multiprocessors);
// Without `wanted_splits`. A latent layer is one KV head whose keys are also its values.
AttentionKind describe_attention(const Program& program, const op::Attention& attention);
AttentionKind describe_attention(const Program& program, const op::LatentAttention& attention);

// Both list the longest work first, so that the short pieces fill the gaps at the end.
std::vector<DecodeSplit> plan_decode(std::span<const StepSequence> sequences, const AttentionKind& kind);
std::vector<PrefillTile> plan_prefill(std::span<const StepSequence> sequences, const AttentionKind& kind);
// The tiles with a row that looks ahead, which the wide kernel does again after the prefill kernel. For a
// deterministic kind they hold no other row, whose kernel would otherwise depend on where its chunk began.
std::vector<PrefillTile> plan_spans(const StepPlan& plan, const AttentionKind& kind);

// Upper bounds on the lists' lengths.
int max_decode_splits(int sequences, const AttentionKind& kind);
int max_decode_tiles(int sequences, const AttentionKind& kind);
int max_prefill_tiles(const StepLimits& limits, const AttentionKind& kind);
int max_span_tiles(const StepLimits& limits, const AttentionKind& kind);

}  // namespace lanner::cuda
