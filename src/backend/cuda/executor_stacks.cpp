// The Executor's operations that pick a matrix for each row: experts and adapters.
#include "backend/cuda/executor.h"

namespace lanner::cuda {

RoutePlan Executor::route_plan(const op::Route& operation) const {
  RoutePlan plan(program_, operation, limits_.max_tokens);
  plan.product.in = buffer(operation.in);
  plan.product.weight = weight(operation.weight);
  plan.product.out = scratch();
  return plan;
}

StackProduct Executor::stack_product(WeightId stack, const StackWork& work) const {
  const Weight& whole = program_.weights[stack];
  StackProduct product{
      .work = work, .weights = weight(stack), .rows_each = whole.rows_each(), .inputs = whole.columns};
  if (whole.format.coding != Coding::kFloat) {
    product.packed = packed_weight_at(static_cast<const std::byte*>(product.weights), whole.format,
                                      map_.weights[stack].packed);
  }
  return product;
}

void Executor::run(const Queue& queue, const StepSize& size, const op::Route& operation) const {
  const RoutePlan plan = route_plan(operation);
  linear_.run(queue, plan.product, size.rows, scratch() + plan.logit_bytes);
  choose_experts(queue, size.rows,
                 {.input = step_input(),
                  .logits = static_cast<const float*>(plan.product.out),
                  .stride = plan.product.outputs,
                  .experts = program_.weights[operation.weight].rows,
                  .bias = places_.table(operation.bias),
                  .choice_bias = places_.table(operation.choice_bias),
                  .expert_scales = places_.table(operation.expert_scales),
                  .routing = operation.routing,
                  .routes = static_cast<float*>(buffer(operation.out))});
}

void Executor::run(const Queue& queue, const StepSize& size, const op::Experts& operation) const {
  const ExpertsPlan plan(program_, operation, size.rows, map_.deterministic);
  const Routes routes{.rows = static_cast<const float*>(buffer(operation.routes)),
                      .chosen = plan.chosen,
                      .first_expert = operation.first_expert,
                      .experts = program_.weights[operation.up].count};
  StackWork work{.tile_entries = plan.tile_entries, .tile_count = plan.tile_count, .routes = routes};
  if (plan.sorted) {
    const SortArguments sort{.routes = routes,
                             .entries = plan.entries,
                             .tile_entries = plan.tile_entries,
                             .tile_count = plan.tile_count,
                             .tiles = reinterpret_cast<StackTile*>(scratch() + plan.tiles),
                             .order = reinterpret_cast<int32_t*>(scratch() + plan.order)};
    sort_routes(queue, sort);
    work.tiles = sort.tiles;
    work.order = sort.order;
  }

  StackProduct up = stack_product(operation.up, work);
  up.bias = places_.table(operation.up_bias);
  up.in = buffer(operation.in);
  up.in_stride = width(operation.in);
  up.entries_per_input = plan.chosen;
  up.gated = true;
  up.gate = operation.gate;
  up.limit = operation.limit;
  up.out = scratch() + plan.gated;
  up.out_stride = up.rows_each / 2;
  multiply_stack(queue, up);

  StackProduct down = stack_product(operation.down, work);
  down.bias = places_.table(operation.down_bias);
  down.in = up.out;
  down.in_stride = up.out_stride;
  down.out = scratch() + plan.outputs;
  down.out_stride = down.rows_each;
  multiply_stack(queue, down);

  blend_experts(queue, size.rows,
                {.routes = routes,
                 .outputs = down.out,
                 .width = down.rows_each,
                 .add = operation.add,
                 .out = buffer(operation.out)});
}

void Executor::run(const Queue& queue, const StepSize& size, const op::Adapt& operation,
                   bool beside_product) const {
  // With this many rows, whole tiles fill the GPU.
  constexpr int kLeastUnsplitRows = 4096;
  if (size.adapter_tiles == 0) return;
  const AdaptPlan plan(program_, operation, size.rows);
  apply_adapters(queue, size.adapter_tiles,
                 {.input = &header()->adapters,
                  .in = buffer(operation.in),
                  .shrink = weight(operation.shrink),
                  .expand = weight(operation.expand),
                  .inputs = width(operation.in),
                  .rank = plan.rank,
                  .outputs = width(operation.out),
                  .rows = size.rows,
                  .splits = size.rows < kLeastUnsplitRows || map_.deterministic ? plan.splits : 1,
                  .partials = reinterpret_cast<float*>(scratch() + plan.partials),
                  .shrunk = scratch() + plan.shrunk,
                  .arrivals = arrivals(),
                  .out = buffer(operation.out),
                  .beside_product = beside_product});
}

}  // namespace lanner::cuda
