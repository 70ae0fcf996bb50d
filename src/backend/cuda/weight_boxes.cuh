// A product's operands, as boxes for the copy engine. A box of weights has some columns of several sets of
// rows. In those of a gated product, sets of gates and of their values take turns.
#pragma once

#include "backend/cuda/page_layout.h"
#include "backend/cuda/streamed_plan.h"
#include "backend/cuda/tensor_map.h"

namespace lanner::cuda {

// A box has at most 256 of them along an axis.
constexpr int kBoxElementBytes = 8;
constexpr int kSetGroupBytes = kSetRows * sizeof(GroupTerms);

// Each set has `lines` of `line_bytes`.
inline CUtensorMap map_sets(const Product& p, const void* data, int box_rows, int lines, int line_bytes,
                            int box_bytes, bool swizzled) {
  const int halves = p.gated() ? 2 : 1;
  const int sets = p.outputs / kSetRows;
  const int64_t set_bytes = int64_t{lines} * line_bytes;
  return map_tensor(data, kBoxElementBytes,
                    {Axis{line_bytes / kBoxElementBytes, box_bytes / kBoxElementBytes},
                     {lines, lines, line_bytes},
                     {halves, halves, sets * set_bytes},
                     {sets, box_rows / kSetRows / halves, set_bytes}},
                    swizzled);
}

// A box is [row][byte], and swizzled if its rows have the size for that.
inline CUtensorMap map_codes(const Product& p, int box_rows, int box_bytes) {
  return map_sets(p, p.weight, box_rows, kSetRows, p.inputs / chunk_columns(p.packed.coding) * 16, box_bytes,
                  box_bytes == kSwizzledRowBytes);
}
// A box is [set][group][row].
inline CUtensorMap map_terms(const Product& p, int box_rows, int box_groups) {
  return map_sets(p, p.packed.terms, box_rows, 1, p.packed.groups * kSetGroupBytes,
                  box_groups * kSetGroupBytes, false);
}

// A box is [row][column] of the input, swizzled.
inline CUtensorMap map_inputs(const Product& p, int rows, int box_rows) {
  return map_tensor(p.in, kElementBytes,
                    {Axis{p.inputs, kBatchColumns}, {rows, box_rows, p.inputs * kElementBytes}}, true);
}

// `set` counts outputs, by eights.
__device__ inline int4 code_corner(int set, int byte) { return {byte / kBoxElementBytes, 0, 0, set}; }
__device__ inline int4 term_corner(int set, int group) { return code_corner(set, group * kSetGroupBytes); }

}  // namespace lanner::cuda
