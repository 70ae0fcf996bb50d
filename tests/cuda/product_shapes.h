#pragma once

#include <array>

#include "program/operations.h"

namespace lanner {

struct Shape {
  int inputs = 0;
  int outputs = 0;
  op::Epilogue epilogue = op::Epilogue::kStore;
};

// On an H100, few_rows_product.cu takes these in blocks of each height, whole and split. Some end within a
// block or a stage, some go round the rings more than once, and some end in a wave of shorter blocks.
constexpr std::array<Shape, 13> kFewRowsShapes{{{768, 8448},
                                                {7296, 2056, op::Epilogue::kAdd},
                                                {2048, 1024, op::Epilogue::kSiluGate},
                                                {512, 8192, op::Epilogue::kSiluGate},
                                                {4096, 7168},
                                                {384, 24568, op::Epilogue::kAdd},
                                                {2560, 6136, op::Epilogue::kSiluGate},
                                                {1280, 14344, op::Epilogue::kSiluGate},
                                                {2432, 12808, op::Epilogue::kAdd},
                                                {1280, 33800},
                                                {256, 58008, op::Epilogue::kAdd},
                                                {256, 20008, op::Epilogue::kSiluGate},
                                                {128, 32008, op::Epilogue::kSiluGate}}};

}  // namespace lanner
