#pragma once

// Intel's matrix unit (TMUL) and its eight registers, of up to 16 lines of 64 bytes. g++'s intrinsics take
// only literal register numbers, and do not tell the compiler which memory they read.

#include <cstdint>

#include "backend/cpu/kernels/simd.h"

namespace lanner::cpu::LANNER_ISA::tmul {

constexpr int kLines = 16;
constexpr int kLineBytes = 64;
constexpr int kRegisterBytes = kLines * kLineBytes;
// A tile's sums lie in registers 0 to 3: up to two of rows, by two vectors of outputs. Its inputs lie in 4
// and 5, and the weights in 6 and 7.
constexpr int kMaxRows = 2 * kLines;

// While it lives, this thread has all the registers at their full size.
class Registers {
 public:
  Registers() {
    struct {
      uint8_t palette[16] = {1};
      uint16_t line_bytes[16] = {};
      uint8_t lines[16] = {};
    } shapes;
    for (int index = 0; index < 8; ++index) {
      shapes.line_bytes[index] = kLineBytes;
      shapes.lines[index] = kLines;
    }
    asm volatile("ldtilecfg %0" ::"m"(shapes));
  }
  // Otherwise each switch of tasks would save them.
  ~Registers() { asm volatile("tilerelease"); }
  Registers(const Registers&) = delete;
  Registers& operator=(const Registers&) = delete;
};

// Bytes are signed inputs and unsigned codes.
enum class Element : uint8_t { kBf16, kByte };

// Where two registers' worth of lines lie. The distances are in bytes.
struct Operand {
  const void* first;
  int line_distance;
  int register_distance;
};

template <int kRegister>
void load_lines(const Operand& from) {
  const char* start = static_cast<const char*>(from.first) + int64_t{kRegister % 2} * from.register_distance;
  asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(start), "r"(int64_t{from.line_distance}), "i"(kRegister)
               : "memory");
}

template <int kRegister>
void store_lines(void* to) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(to), "r"(int64_t{kLineBytes}), "i"(kRegister) : "memory");
}

template <Element kElement, int kSums>
void add_product() {
  if constexpr (kElement == Element::kBf16) {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(4 + kSums / 2),
                 "i"(6 + kSums % 2));
  } else {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(4 + kSums / 2), "i"(6 + kSums % 2));
  }
}

inline void clear_sums() { asm volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3"); }

template <Element kElement>
void add_products(const Operand& inputs, const Operand& weights, int rows) {
  load_lines<4>(inputs);
  load_lines<6>(weights);
  add_product<kElement, 0>();
  load_lines<7>(weights);
  add_product<kElement, 1>();
  if (rows <= kLines) return;
  load_lines<5>(inputs);
  add_product<kElement, 2>();
  add_product<kElement, 3>();
}

template <typename Vector>
struct TileSums {
  Vector rows[2][kMaxRows];  // for each vector of outputs

  void take(int count) {
    store_lines<0>(rows[0]);
    store_lines<1>(rows[1]);
    if (count <= kLines) return;
    store_lines<2>(rows[0] + kLines);
    store_lines<3>(rows[1] + kLines);
  }
};

}  // namespace lanner::cpu::LANNER_ISA::tmul
