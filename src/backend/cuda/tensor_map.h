// Describes an array to Hopper's copy engine, which then moves a whole box of it for one instruction.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

namespace lanner::cuda {

// A box's rows have this size when it is swizzled. They then lie as those of a Tile<64> do.
constexpr int kSwizzledRowBytes = 128;

// The first is dense, and needs no stride. What a box covers beyond `size` is filled with zeros.
struct Axis {
  int64_t size = 1;
  int box = 1;
  int64_t stride_bytes = 16;  // a multiple of 16
};

// Elements have 2 or 8 bytes.
CUtensorMap map_tensor(const void* data, int element_bytes, const std::array<Axis, 4>& axes, bool swizzled);

}  // namespace lanner::cuda
