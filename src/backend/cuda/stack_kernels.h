// The arguments and launchers for experts, adapters and other stacks of matrices. See stack_plan.h for
// entries and tiles. Untyped pointers are as in kernels.h.
#pragma once

#include "backend/cuda/kernels.h"

namespace lanner::cuda {

// A padding row is routed to no expert, so that it costs no weights.
struct ChoiceArguments {
  const StepInput* input;
  const float* logits;
  int stride;
  int experts;
  const float* bias;  // these three may be null
  const float* choice_bias;
  const float* expert_scales;
  op::Routing routing;
  float* routes;
};
void choose_experts(const Queue& queue, int rows, const ChoiceArguments& arguments);

// What op::Route left, as one rank's stacks see it.
struct Routes {
  const float* rows = nullptr;
  int chosen = 0;
  int first_expert = 0;
  int experts = 0;

  // Negative for another rank's expert.
  LANNER_HOST_DEVICE int matrix_of(int entry) const {
    const int matrix = static_cast<int>(rows[entry / chosen * chosen + entry]) - first_expert;
    return matrix < experts ? matrix : -1;
  }
  LANNER_HOST_DEVICE float share_of(int entry) const { return rows[(entry / chosen + 1) * chosen + entry]; }
};

// Tiles beyond those that are needed get no entries.
struct SortArguments {
  Routes routes;
  int entries;
  int tile_entries;
  int tile_count;
  StackTile* tiles;
  int32_t* order;
};
void sort_routes(const Queue& queue, const SortArguments& arguments);

// The tiles of a product are the first of these that it has: `tiles`, of entries in `order`; one for each of
// a lone row's `routes`; or those of `rows` rows that have an entry for each of `matrices` in turn.
struct StackWork {
  int tile_entries = 0;
  int tile_count = 0;
  const StackTile* tiles = nullptr;
  const int32_t* order = nullptr;
  Routes routes;
  int rows = 0;
  int matrices = 0;
};

// Row e of `out` = row e / entries_per_input of `in` * its matrix^T + bias, gated if asked.
struct StackProduct {
  StackWork work;
  const void* weights;
  PackedWeight packed;
  const float* bias;  // may be null
  int rows_each;
  int inputs;
  const void* in;
  int in_stride;
  int entries_per_input = 1;
  bool gated = false;
  op::ExpertGate gate;
  float limit;
  void* out;
  int out_stride;
};
void multiply_stack(const Queue& queue, const StackProduct& product);

struct BlendArguments {
  Routes routes;
  const void* outputs;  // a row for each entry
  int width;
  bool add;
  void* out;
};
void blend_experts(const Queue& queue, int rows, const BlendArguments& arguments);

struct AdaptArguments {
  const AdapterInput* input;
  const void* in;
  const void* shrink;
  const void* expand;
  int inputs;
  int rank;
  int outputs;
  // See AdaptPlan. Their rows are in the input's order.
  int rows;
  int splits;
  float* partials;
  void* shrunk;
  int32_t* arrivals;  // [tile][block of ranks]; zero between launches
  void* out;
  // The previous kernel writes only `out`, and lets the next start only once `in` is whole.
  bool beside_product;
};
// `tiles` may exceed the input's count.
void apply_adapters(const Queue& queue, int tiles, const AdaptArguments& arguments);

}  // namespace lanner::cuda
