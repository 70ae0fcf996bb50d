#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/math.h"
#include "program/weight_source.h"

namespace lanner::cpu {

// A panel holds the weights of two vectors of outputs. It is a run of steps, each of which feeds those
// vectors from one input, or from two.
enum class PanelFormat : uint8_t {
  kFp16,        // the outputs in order
  kBf16Halves,  // a 32-bit word holds a lane of both vectors, so that a shift and a mask widen them
  kBf16Pairs,   // a 32-bit word holds one output's weights for two inputs, for bf16 instructions
};

// Panels are padded with zeros to a multiple of this many steps, so that kernels have no tail.
constexpr int kStepMultiple = 4;
// That of kBf16Pairs, which fills a matrix register.
constexpr int kPairStepMultiple = 16;

// Quantization groups are multiples of this, and inputs are rounded to int8 in blocks of at least as many.
constexpr int kBlockInputs = 32;
// An E4M3 code, moved into the bits of an fp16, is this much too small.
constexpr float kE4m3Factor = 256;

// A weight matrix in the order that products read it. A panel of a gated matrix holds a vector of gates
// and then the values that they gate. It does not own its memory.
//
// A quantized panel is a run of groups: the outputs' scales in float32, their zeros in bytes if there are
// any, then steps of codes. FP8 has a byte for each output in a step. Integers have a 32-bit word, for four
// inputs; with 4 bits, the panel's second vector lies in the high halves of the first's bytes. FP4 lies
// as int4 does, but a scale is one byte: the exponent field of half of it, as a float32.
struct PackedMatrix {
  PanelFormat format = PanelFormat::kFp16;  // left so when quantized
  WeightFormat quantization;
  int lanes = 0;
  bool gated = false;
  int outputs = 0;  // after gating
  int inputs = 0;
  int first_row = 0;  // in its weight, which may be a stack
  std::byte* data = nullptr;

  int panel_width() const { return 2 * lanes; }
  int outputs_per_panel() const { return gated ? lanes : panel_width(); }
  int panels() const { return ceil_div(outputs, outputs_per_panel()); }
  int inputs_per_step() const { return format == PanelFormat::kBf16Pairs ? 2 : 1; }
  int steps() const {
    return format == PanelFormat::kBf16Pairs ? round_up(ceil_div(inputs, 2), kPairStepMultiple)
                                             : round_up(inputs, kStepMultiple);
  }
  bool quantized() const { return quantization.coding != Coding::kFloat; }
  // FP4 counts, since it is multiplied as integers.
  bool has_integers() const { return quantization.has_nibbles() || quantization.coding == Coding::kInt8; }
  int groups() const { return inputs / quantization.group_size; }
  int group_header_bytes() const {
    return panel_width() * (quantization.coding == Coding::kFp4 ? 1 : quantization.has_zeros ? 5 : 4);
  }
  int64_t group_bytes() const {
    return group_header_bytes() +
           panel_width() * static_cast<int64_t>(quantization.row_bytes(quantization.group_size));
  }
  int64_t panel_bytes() const {
    return quantized() ? groups() * group_bytes() : int64_t{2} * steps() * inputs_per_step() * panel_width();
  }
  int64_t bytes() const { return panels() * panel_bytes(); }
  std::byte* panel(int index) const { return data + index * panel_bytes(); }
};

// Reads the part of `weight` that belongs in the given panels, whose memory must be zero, and packs it.
void fill_panels(const PackedMatrix& matrix, int first_panel, int panels, const Weight& weight,
                 const WeightSource& source);

// Replaces all of a matrix that is neither gated nor quantized. `values` are row-major.
void fill_matrix(const PackedMatrix& matrix, std::span<const float> values);

// One output's weights: an embedding. Not for gated matrices.
void unpack_row(const PackedMatrix& matrix, int row, float* out);

}  // namespace lanner::cpu
