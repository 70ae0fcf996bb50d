#pragma once

#include <vector>

#include "backend/backend.h"
#include "backend/cuda/kernels.h"
#include "backend/cuda/linear.h"
#include "backend/cuda/link.h"
#include "backend/cuda/memory_map.h"
#include "backend/cuda/row_operations.h"
#include "backend/cuda/stack_kernels.h"

namespace lanner::cuda {

// Owns a program's GPU memory, and turns its decoder's operations into launches.
class Executor {
 public:
  // With `checked`, it waits for each operation, so that a fault is reported by name. A lone rank has no
  // `link`.
  Executor(const Program& program, const StepLimits& limits, MemoryMap map, int pages, Multiplier& linear,
           Link* link, bool checked);

  const MemoryMap& map() const { return map_; }
  std::byte* weights() const { return weights_.get(); }
  std::byte* workspace() const { return workspace_.get(); }
  std::byte* input() const { return workspace_.get() + map_.workspace.input; }
  std::byte* masks() const { return workspace_.get() + map_.workspace.masks; }
  std::byte* results() const { return workspace_.get() + map_.workspace.results; }

  // Chooses the matrix algorithms. Needs no weights.
  void prepare();
  // These read the step from input(). sample() leaves its tokens, then their top logprobs, in results().
  void forward(const Queue& queue, const StepSize& size) const {
    forward(queue, size, 0, static_cast<int>(program_.operations.size()));
  }
  void forward(const Queue& queue, const StepSize& size, int first, int end) const;
  void sample(const Queue& queue, int samples) const;

  // With no step in flight.
  BufferView view(BufferId id, DType dtype) const;
  std::vector<float> read_buffer(BufferId id, DType dtype, int rows) const;
  void set_key_balance(int layer, const KeyBalance& balance);
  void write_matrix(WeightId stack, int index, const std::vector<float>& values);

 private:
  void run(const Queue& queue, const StepSize& size, const op::Embed& operation) const;
  void run(const Queue& queue, const StepSize& size, const op::RotaryAngles& operation) const;
  void run(const Queue& queue, const StepSize& size, const op::RmsNorm& operation) const;
  void run(const Queue& queue, const StepSize& size, const op::Reorder& operation) const;
  void run(const Queue& queue, const StepSize& size, const op::Linear& operation) const;
  void run(const Queue& queue, const StepSize& size, const op::SelectSampled& operation) const;
  void run(const Queue& queue, const StepSize& size, const op::PlaceFeatures& operation) const;
  void run(const Queue& queue, const StepSize& size, const op::SumRanks& operation) const;
  void run(const Queue& queue, const StepSize& size, const op::GatherRanks& operation) const;
  void run(const Queue& queue, const StepSize& size, const op::Add& operation) const;
  void run(const Queue& queue, const StepSize& size, const op::Scale& operation) const;
  void run(const Queue& queue, const StepSize& size, const op::Gate& operation) const;
  void run(const Queue& queue, const StepSize& size, const op::SoftCap& operation) const;
  // Runs a norm with its product, or a product with its adapters, if these are such and that is faster.
  bool run_together(const Queue& queue, const StepSize& size, const Operation& first,
                    const Operation& second) const;
  // In executor_mixers.cpp.
  void run(const Queue& queue, const StepSize& size, const op::RotateAndCache& operation) const;
  void run(const Queue& queue, const StepSize& size, const op::Attention& operation) const;
  void run(const Queue& queue, const StepSize& size, const op::LatentAttention& operation) const;
  void run(const Queue& queue, const StepSize& size, const op::DeltaNet& operation) const;
  // In executor_stacks.cpp.
  void run(const Queue& queue, const StepSize& size, const op::Route& operation) const;
  void run(const Queue& queue, const StepSize& size, const op::Experts& operation) const;
  void run(const Queue& queue, const StepSize& size, const op::Adapt& operation,
           bool beside_product = false) const;

  void* buffer(BufferId id) const { return places_.buffer(id); }
  const void* weight(WeightId id) const { return places_.weight(id); }
  void* state(int64_t offset) const { return state_.get() + offset; }
  std::byte* scratch() const { return workspace_.get() + map_.workspace.scratch; }
  const StepHeader* header() const { return reinterpret_cast<const StepHeader*>(input()); }
  const StepInput* step_input() const { return &header()->step; }
  const VisionRowInput* vision_rows() const { return vision_row_inputs(header(), map_.kinds.size()); }
  int32_t* axes(const op::RotaryAngles& angles) const {
    return static_cast<int32_t*>(state(map_.state.tables[angles.out])) + angles.frequencies.size();
  }
  float* long_frequencies(const op::RotaryAngles& angles) const {
    return reinterpret_cast<float*>(axes(angles) + angles.axes.size());
  }
  int32_t* arrivals() const { return static_cast<int32_t*>(state(map_.state.arrivals)); }
  int width(BufferId id) const { return map_.stride(program_, id); }
  int rows(BufferId id, const StepSize& size) const {
    return program_.buffers[id].rows == Rows::kTokens ? size.rows : size.samples;
  }
  TokenState token_state() const;
  LayerCache layer_cache(int layer) const;
  Product product(const op::Linear& operation) const;
  // With the addresses that a step gives it.
  RoutePlan route_plan(const op::Route& operation) const;
  // Has only what the weight decides.
  StackProduct stack_product(WeightId stack, const StackWork& work) const;

  const Program& program_;
  StepLimits limits_;
  MemoryMap map_;
  int pages_;
  Multiplier& linear_;
  Link* link_;
  bool checked_;
  DeviceMemory weights_;
  DeviceMemory workspace_;
  DeviceMemory state_;
  DeviceMemory cache_;
  DeviceMemory window_cache_;
  DeviceMemory recurrent_states_;
  Places places_;
};

}  // namespace lanner::cuda
