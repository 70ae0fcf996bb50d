#include "backend/cuda/row_operations.h"

#include "backend/cuda/elementwise.h"
#include "backend/cuda/rank_kernels.h"

namespace lanner::cuda {

NormArguments norm_arguments(const Places& places, const op::RmsNorm& operation) {
  return {.in = places.buffer(operation.in),
          .scale = places.weight(operation.scale),
          .epsilon = operation.epsilon,
          .width = places.entries(operation.scale),
          .out = places.buffer(operation.out),
          .offset = operation.offset};
}

// Rows are dense, so each group of columns can stand as a row.
void run_on_rows(const Queue& queue, int rows, const Places& places, const op::RmsNorm& operation) {
  if (rows == 0) return;
  const NormArguments arguments = norm_arguments(places, operation);
  rms_norm(queue, rows * (places.width(operation.out) / arguments.width), arguments);
}

void run_on_rows(const Queue& queue, int rows, const Places& places, const op::Add& operation) {
  if (rows == 0) return;
  add_to_residual(queue, rows,
                  {.x = places.buffer(operation.in),
                   .width = places.width(operation.out),
                   .residual = places.buffer(operation.out)});
}

void run_on_rows(const Queue& queue, int rows, const Places& places, const op::Gate& operation) {
  if (rows == 0) return;
  apply_gate(queue, rows,
             {.values = places.buffer(operation.values),
              .value_stride = places.width(operation.values),
              .first_value = operation.first_value,
              .gates = places.buffer(operation.gates),
              .gate_stride = places.width(operation.gates),
              .first_gate = operation.first_gate,
              .one_gate = operation.one_gate,
              .function = operation.function,
              .width = places.width(operation.out),
              .out = places.buffer(operation.out)});
}

}  // namespace lanner::cuda
