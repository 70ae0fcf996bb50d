#include "backend/cuda/tower.h"

#include <algorithm>

#include "backend/cuda/collectives.h"
#include "backend/cuda/vision_kernels.h"
#include "base/error.h"

namespace lanner::cuda {

Tower::Tower(const VisionProgram& program, const StepLimits& limits, const MemoryMap& map,
             const std::byte* weights, std::byte* workspace, const Queue& queue, Multiplier& linear,
             Link* link, bool checked)
    : program_(program),
      limits_(limits),
      map_(map),
      places_{program.buffers, map.workspace.tower_buffers, workspace, map.weights, weights},
      queue_(queue.serial()),
      linear_(linear),
      link_(link),
      checked_(checked) {}

void Tower::prepare() {
  for (const VisionOperation& operation : program_.operations) {
    if (const auto* linear = std::get_if<op::Linear>(&operation)) {
      linear_.prepare(product(*linear), max_rows(program_, linear->out, limits_), scratch());
    }
  }
}

void Tower::encode(const VisionStep& step, const uint8_t* pixels, std::byte* staging) {
  if (step.first_operation == 0) {
    std::byte* input = places_.workspace + map_.workspace.pass_input;
    pass_ = pack_pass(program_.geometry, limits_, step, pixels,
                      {staging, static_cast<size_t>(map_.workspace.pass_input_bytes)}, input);
    check(cudaMemcpyAsync(input, staging, pass_.bytes, cudaMemcpyHostToDevice, queue_.stream),
          "uploading pixels");
  }
  for (int i = step.first_operation; i < step.end_operation; ++i) {
    const VisionOperation& operation = program_.operations.at(i);
    try {
      std::visit([&](const auto& typed) { run(typed); }, operation);
      if (checked_) await(link_, queue_.stream, "running it");
    } catch (const Error& error) {
      fail(error.kind(), "vision operation {} ({}) on {} patches: {}", i, name_of(operation), pass_.row_count,
           error.what());
    }
  }
}

std::vector<float> Tower::read_features(int rows) const {
  std::vector<float> values(static_cast<size_t>(rows) * program_.feature_width);
  std::vector<std::byte> bytes(values.size() * kElementBytes);
  check(cudaMemcpyAsync(bytes.data(), features(), bytes.size(), cudaMemcpyDeviceToHost, queue_.stream),
        "reading features");
  check(cudaStreamSynchronize(queue_.stream), "reading features");
  convert(bytes.data(), queue_.dtype, values.data(), DType::kFloat32, values.size());
  return values;
}

void Tower::run(const op::ReadPatches& operation) const {
  PatchArguments arguments{.rows = pass_.rows,
                           .pixels = pass_.pixels,
                           .patch_size = program_.geometry.patch_size,
                           .frames = operation.frames,
                           .channels_last = operation.channels_last,
                           .width = width(operation.out),
                           .out = buffer(operation.out)};
  std::ranges::copy(operation.mean, arguments.mean);
  std::ranges::copy(operation.deviation, arguments.deviation);
  read_patches(queue_, pass_.row_count, arguments);
}

void Tower::run(const op::AddPositions& operation) const {
  add_positions(queue_, pass_.row_count,
                {.rows = pass_.rows,
                 .table = weight(operation.table),
                 .class_token = operation.class_token ? weight(*operation.class_token) : nullptr,
                 .width = width(operation.x),
                 .x = buffer(operation.x)});
}

void Tower::run(const op::LayerNorm& operation) const {
  layer_norm(queue_, rows(operation.out),
             {.in = buffer(operation.in),
              .scale = weight(operation.scale),
              .bias = weight(operation.bias),
              .epsilon = operation.epsilon,
              .width = width(operation.out),
              .out = buffer(operation.out)});
}

void Tower::run(const op::RmsNorm& operation) const {
  run_on_rows(queue_, rows(operation.out), places_, operation);
}

void Tower::run(const op::Add& operation) const {
  run_on_rows(queue_, rows(operation.out), places_, operation);
}

void Tower::run(const op::Gate& operation) const {
  run_on_rows(queue_, rows(operation.out), places_, operation);
}

void Tower::run(const op::Linear& operation) const {
  linear_.run(queue_, product(operation), rows(operation.out), scratch());
}

void Tower::run(const op::NormalizeQueriesAndKeys& operation) const {
  normalize_queries_and_keys(queue_, pass_.row_count,
                             {.qkv = buffer(operation.qkv),
                              .query_scale = weight(operation.query_scale),
                              .key_scale = weight(operation.key_scale),
                              .epsilon = operation.epsilon,
                              .width = width(operation.qkv) / 3});
}

void Tower::run(const op::RotatePatches& operation) const {
  PatchRotationArguments arguments{.rows = pass_.rows,
                                   .qkv = buffer(operation.qkv),
                                   .width = width(operation.qkv) / 3,
                                   .head_size = 4 * static_cast<int>(operation.frequencies.size())};
  std::ranges::copy(operation.frequencies, arguments.frequencies);
  const std::optional<op::HeadNorm>& norm = operation.norm;
  if (!operation.split_axes && !norm && operation.query_factor == 1)
    return rotate_patches(queue_, pass_.row_count, arguments);
  rotate_patches_varied(queue_, pass_.row_count,
                        {.rotation = arguments,
                         .split_axes = operation.split_axes,
                         .query_scale = norm ? weight(norm->query_scale) : nullptr,
                         .key_scale = norm ? weight(norm->key_scale) : nullptr,
                         .norm = norm.value_or(op::HeadNorm{}),
                         .query_factor = operation.query_factor});
}

void Tower::run(const op::PatchAttention& operation) const {
  const PassInput::Tiles& tiles = operation.windowed ? pass_.windows : pass_.pieces;
  attend_patches(queue_, tiles.count,
                 {.tiles = tiles.list,
                  .qkv = buffer(operation.qkv),
                  .rows = pass_.row_count,
                  .heads = width(operation.out) / operation.head_size,
                  .head_size = operation.head_size,
                  .out = buffer(operation.out)});
}

void Tower::run(const op::Activate& operation) const {
  activate(queue_, {.x = buffer(operation.x),
                    .elements = int64_t{rows(operation.x)} * width(operation.x),
                    .function = operation.function});
}

void Tower::run(const op::AddScaled& operation) const {
  add_scaled(queue_, rows(operation.out),
             {.in = buffer(operation.in),
              .scale = weight(operation.scale),
              .width = width(operation.out),
              .out = buffer(operation.out)});
}

// Rows are dense, so a cell's patches side by side are the same bytes as one below another.
void Tower::run(const op::MergePatches& operation) const {
  gather_rows(queue_, pass_.cell_count * program_.geometry.patches_per_cell(),
              {.in = buffer(operation.in),
               .rows = pass_.cell_patches,
               .width = width(operation.in),
               .out = buffer(operation.out)});
}

void Tower::run(const op::AveragePatches& operation) const {
  average_rows(queue_, pass_.cell_count,
               {.cells = {.in = buffer(operation.in),
                          .rows = pass_.cell_patches,
                          .width = width(operation.in),
                          .out = buffer(operation.out)},
                .count = program_.geometry.patches_per_cell(),
                .factor = operation.factor,
                .shift = places_.table(operation.shift),
                .scale = places_.table(operation.scale)});
}

void Tower::run(const op::ClampToStored& operation) const {
  clamp_rows(queue_, rows(operation.out),
             {.in = buffer(operation.in),
              .bounds = places_.table(operation.bounds),
              .width = width(operation.in),
              .out = buffer(operation.out),
              .out_stride = width(operation.out),
              .first_column = operation.first_column});
}

void Tower::run(const op::StoreFeatures& operation) const {
  store_features(queue_, pass_.cell_count,
                 {.in = buffer(operation.in),
                  .rows = pass_.cell_features,
                  .features = {.store = features(),
                               .stride = program_.feature_width,
                               .first = operation.first_column,
                               .count = width(operation.in)}});
}

void Tower::run(const op::SumRanks& operation) const {
  sum_ranks(*link_, queue_, rows(operation.x),
            {.width = width(operation.x),
             .x = buffer(operation.x),
             .residual = operation.residual ? buffer(*operation.residual) : nullptr,
             .gathered = map_.deterministic ? scratch() : nullptr});
}

Product Tower::product(const op::Linear& operation) const {
  Product product = product_of(program_, operation);
  product.in = buffer(operation.in);
  product.weight = weight(operation.weight);
  product.bias = operation.bias ? weight(*operation.bias) : nullptr;
  product.out = buffer(operation.out);
  return product;
}

}  // namespace lanner::cuda
