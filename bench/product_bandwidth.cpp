// Times 128 projections of the Llama 8B and 70B shapes alone on the GPU, with 4-bit weights in groups of 128.
//   bench-products [ROWS...]
#include <fmt/core.h>

#include <array>
#include <chrono>
#include <exception>
#include <string>

#include "backend/cuda/cuda_backend.h"
#include "program/builder.h"

namespace lanner {
namespace {

constexpr int kLayers = 32;
constexpr int kVocab = 64;
constexpr int kMaxRows = 512;
constexpr int kSteps = 50;

struct Shape {
  const char* name;
  int hidden;
  int qkv;
  int ffn;
};
constexpr std::array<Shape, 2> kShapes{{{"8B", 4096, 6144, 14336}, {"70B", 8192, 10240, 28672}}};

// Every product but `down` reads the embedding, so that values stay finite without norms.
Program projections(const Shape& shape) {
  ProgramBuilder b;
  const Projection table = b.projection({whole("table", kVocab)}, shape.hidden);
  const BufferId in = b.embed(table.weight);
  const BufferId residual = b.embed(table.weight);
  for (int layer = 0; layer < kLayers; ++layer) {
    b.linear(in, b.projection({whole("qkv", shape.qkv)}, shape.hidden));
    b.add_linear(residual, in, b.projection({whole("o", shape.hidden)}, shape.hidden));
    const BufferId gated =
        b.linear(in, b.gated_projection(whole("gate", shape.ffn), whole("up", shape.ffn), shape.hidden));
    b.add_linear(residual, gated, b.projection({whole("down", shape.hidden)}, shape.ffn));
  }
  const BufferId selected = b.select_sampled(residual);
  Program program = std::move(b).finish(selected, table);
  for (Weight& weight : program.weights) {
    if (weight.rows != kVocab) weight.format = {Coding::kInt4, 128, true};
  }
  return program;
}

double seconds_per_step(Backend& backend, int rows) {
  StepPlan plan;
  for (int row = 0; row < rows; ++row) {
    plan.tokens.push_back(row % kVocab);
    plan.sequences.push_back({.slot = row, .first_row = row, .rows = 1, .first_page = row});
    plan.pages.push_back(row);
  }
  const auto launch = [&] {
    backend.forward(plan);
    backend.sample(plan);
  };
  launch();
  launch();
  backend.collect();
  const auto start = std::chrono::steady_clock::now();
  for (int step = 1; step < kSteps; ++step) {
    launch();
    backend.collect();
  }
  backend.collect();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / kSteps;
}

void run(const Shape& shape, const std::vector<std::string>& row_counts) {
  const Program program = projections(shape);
  const StepLimits limits{kMaxRows, kMaxRows, kMaxRows, 32, 32};
  const std::unique_ptr<Backend> backend = make_cuda_backend({});
  const auto bytes = static_cast<double>(backend->measure(program, limits).weight_bytes);
  backend->load(program, limits, kMaxRows, *random_weights());
  for (const std::string& rows : row_counts) {
    const double seconds = seconds_per_step(*backend, std::clamp(std::stoi(rows), 1, kMaxRows));
    fmt::print("{:>3} {:>4} rows  {:6.2f} ms  {:.2f} TB/s\n", shape.name, rows, seconds * 1e3,
               bytes / seconds / 1e12);
  }
}

}  // namespace
}  // namespace lanner

int main(int argc, char** argv) {
  using Counts = std::vector<std::string>;
  try {
    const Counts counts =
        argc > 1 ? Counts(argv + 1, argv + argc) : Counts{"1", "4", "8", "16", "32", "64", "256"};
    for (const lanner::Shape& shape : lanner::kShapes) lanner::run(shape, counts);
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
