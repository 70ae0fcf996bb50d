// Writes a warp's sums for a tile of 16 rows of packed weights, straight from the tensor core's registers.
//
// The next kernel waits for these writes. So whatever needs no sums happens on construction, while the warp
// would otherwise wait for its inputs.
#pragma once

#include "backend/cuda/packed_output.cuh"

namespace lanner::cuda {

// Keeps a value in a register. The compiler would rather work it out again at each use.
__device__ inline int kept(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// A warp takes up to `kTurns` eights of the input's rows. In each, a lane has a quad of sums: two rows, for
// one output of each of the tile's sets. In a gated product those are a gate and its value.
template <typename T, int kTurns>
class TileWriter {
 public:
  // Awaits the previous kernel. Each turn starts `turn_rows` after the last.
  __device__ TileWriter(const Product& product, int rows, int first_output, int first_row, int turn_rows)
      : p_(product), turn_rows_(kept(turn_rows)) {
    const int output = first_output + lane_index() / 4;
    const int row = first_row + lane_index() % 4 * 2;
    first_ = kept(row * p_.outputs + output);
#pragma unroll
    for (int set = 0; set < 2; ++set) {
      const int own = output + (p_.gated() ? 0 : set * kSetRows);
      rows_[set] = kept(own < p_.outputs ? rows - row : 0);
      const int weight_row = min(own, p_.outputs - 1) + (p_.gated() ? set * p_.outputs : 0);
      scales_[set] = p_.packed.row_scales[weight_row];
      if (p_.bias != nullptr)
        with_type([&](auto type) { biases_[set] = static_cast<const decltype(type)*>(p_.bias)[weight_row]; });
    }
    await_previous_kernel();
    if (p_.epilogue != op::Epilogue::kAdd || p_.float32_out) return;
    visit<2>(kTurns, [&](int turn, int i, int index, bool exists) {
      if (exists) addends_[turn].elements[i] = static_cast<const T*>(p_.out)[index];
    });
  }

  __device__ void write(const float (&sums)[kTurns][kQuad], int turns) const {
    const auto scaled = [&](int turn, int i) { return fmaf(sums[turn][i], scales_[i / 2], biases_[i / 2]); };
    with_type([&](auto type) {
      auto* const out = static_cast<decltype(type)*>(p_.out);
      if (p_.gated()) {
        visit<1>(turns, [&](int turn, int i, int index, bool exists) {
          store_if(exists, out + index, silu_gate(scaled(turn, i), scaled(turn, i + 2)));
        });
        return;
      }
      visit<2>(turns, [&](int turn, int i, int index, bool exists) {
        float addend = addends_[turn][i];
        if constexpr (std::is_same_v<decltype(type), float>)
          addend = exists && p_.epilogue == op::Epilogue::kAdd ? out[index] : 0;
        store_if(exists, out + index, scaled(turn, i) + addend);
      });
    });
  }

 private:
  template <typename Work>
  __device__ void with_type(Work work) const {
    if (p_.float32_out) {
      work(float{});
    } else {
      work(T{});
    }
  }

  template <int kSets, typename Visit>
  __device__ void visit(int turns, Visit visit_one) const {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (turn == turns) return;
#pragma unroll
      for (int i = 0; i < 2 * kSets; ++i) {
        const int row = turn * turn_rows_ + i % 2;
        visit_one(turn, i, first_ + row * p_.outputs + i / 2 * kSetRows, row < rows_[i / 2]);
      }
    }
  }

  // A plain `if` would branch around the work on the value too, and so keep several from overlapping.
  template <typename Out>
  __device__ static void store_if(bool wanted, Out* to, float value) {
    asm volatile("" : "+f"(value));
    if (wanted) *to = static_cast<Out>(value);
  }

  const Product& p_;
  int turn_rows_;
  int first_;    // this lane's first element of the output
  int rows_[2];  // left from this lane's first; none if the set has no output
  float scales_[2];
  float biases_[2] = {};
  Pack<T, kQuad> addends_[kTurns] = {};  // float32 addends are read late, to save registers
};

}  // namespace lanner::cuda
