// A product's operands, as boxes for the copy engine. A box of weights has some columns of several sets of
// rows. In those of a gated product, sets of gates and of their values take turns.
#pragma once

#include "backend/cuda/box_ring.cuh"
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

struct WeightMaps {
  CUtensorMap codes{};  // a box is [row][byte], and swizzled if its rows have the size for that
  CUtensorMap terms{};  // a box is [set][group][row]; none without groups

  WeightMaps(const Product& p, int box_rows, int box_bytes, int box_groups)
      : codes(map_sets(p, p.weight, box_rows, kSetRows, p.inputs / chunk_columns(p.packed.coding) * 16,
                       box_bytes, box_bytes == kSwizzledRowBytes)) {
    if (box_groups == 0) return;
    terms = map_sets(p, p.packed.terms, box_rows, 1, p.packed.groups * kSetGroupBytes,
                     box_groups * kSetGroupBytes, false);
  }
};

// A box is [row][column] of the input, swizzled.
inline CUtensorMap map_inputs(const Product& p, int rows, int box_rows) {
  return map_tensor(p.in, kElementBytes,
                    {Axis{p.inputs, kBatchColumns}, {rows, box_rows, p.inputs * kElementBytes}}, true);
}

// The one thread that fills a ring with weights, from before the previous kernel has ended.
template <Coding kCoding>
class WeightCopier {
 public:
  __device__ static void prefetch_maps(const WeightMaps& maps) {
    prefetch_map(maps.codes);
    if (kCoding != Coding::kFloat) prefetch_map(maps.terms);
  }

  __device__ WeightCopier(const Product& product, const WeightMaps& maps, const BoxRing& ring,
                          int stage_bytes, int flying_stages, bool read_once = true)
      : p_(product),
        maps_(maps),
        ring_(ring),
        oldest_(ring),
        stage_bytes_(stage_bytes),
        flying_stages_(flying_stages),
        read_once_(read_once) {}

  __device__ int stage() const { return ring_.stage(); }

  // Fills the next stage. `set` counts outputs, by eights.
  __device__ void copy(int set, int column, uint32_t codes_to, uint32_t terms_to) {
    if (copied_ == ring_.stages()) await_previous_kernel();
    if (copied_++ >= flying_stages_) {
      oldest_.await_boxes();
      oldest_.advance();
    }
    ring_.claim(stage_bytes_);
    ring_.copy_box(codes_to, maps_.codes, corner(set, column / chunk_columns(kCoding) * 16), read_once_);
    if constexpr (kCoding != Coding::kFloat) {
      ring_.copy_box(terms_to, maps_.terms, corner(set, (column >> p_.packed.group_shift) * kSetGroupBytes),
                     read_once_);
    }
    ring_.advance();
  }

 private:
  __device__ static int4 corner(int set, unsigned byte) {
    return {static_cast<int>(byte / kBoxElementBytes), 0, 0, set};
  }

  const Product& p_;
  const WeightMaps& maps_;
  BoxRing ring_;
  BoxRing oldest_;  // of the stages that may be in flight
  int stage_bytes_;
  int flying_stages_;
  bool read_once_;
  int copied_ = 0;
};

}  // namespace lanner::cuda
