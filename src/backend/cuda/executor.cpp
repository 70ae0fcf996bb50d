#include "backend/cuda/executor.h"

#include <algorithm>

#include "backend/cuda/collectives.h"
#include "backend/cuda/elementwise.h"
#include "backend/cuda/rank_kernels.h"
#include "backend/cuda/vision_kernels.h"
#include "base/error.h"

namespace lanner::cuda {
namespace {

// A NaN in every floating-point type, so that a read of memory that nothing wrote cannot pass unseen.
constexpr uint8_t kPoison = 0xFF;

template <typename T>
void copy_to_device(void* to, const std::vector<T>& from) {
  check(
      cudaMemcpyAsync(to, from.data(), from.size() * sizeof(T), cudaMemcpyHostToDevice, cudaStreamPerThread),
      "copying a table");
  check(cudaStreamSynchronize(cudaStreamPerThread), "copying a table");
}

bool may_overlap(const Operation& previous) {
  const auto* sum = std::get_if<op::SumRanks>(&previous);
  return sum == nullptr || sum->residual.has_value();
}

}  // namespace

Executor::Executor(const Program& program, const StepLimits& limits, MemoryMap map, int pages,
                   Multiplier& linear, Link* link, bool checked)
    : program_(program),
      limits_(limits),
      map_(std::move(map)),
      pages_(pages),
      linear_(linear),
      link_(link),
      checked_(checked),
      weights_(allocate_device(map_.weight_bytes, 0, "weights")),
      workspace_(allocate_device(map_.workspace.bytes, kPoison, "activations")),
      state_(allocate_device(map_.state.bytes, 0, "sequence state")),
      cache_(allocate_device(map_.page_bytes * pages, kPoison, "the cache")),
      window_cache_(
          allocate_device(map_.window_page_bytes * (limits.window_pages + 1), kPoison, "the window pages")),
      recurrent_states_(
          allocate_device(map_.recurrent_bytes * limits.states, kPoison, "the recurrent states")),
      places_{program.buffers, map_.workspace.buffers, workspace_.get(), map_.weights, weights_.get()} {
  for (const Operation& operation : program.operations) {
    if (const auto* angles = std::get_if<op::RotaryAngles>(&operation)) {
      copy_to_device(state(map_.state.tables[angles->out]), angles->frequencies);
      if (!angles->axes.empty()) copy_to_device(axes(*angles), angles->axes);
      if (!angles->long_frequencies.empty())
        copy_to_device(long_frequencies(*angles), angles->long_frequencies);
    } else if (const auto* reorder = std::get_if<op::Reorder>(&operation)) {
      copy_to_device(state(map_.state.tables[reorder->out]), reorder->order);
    }
  }
  for (int layer = 0; layer < std::ssize(map_.state.key_balances); ++layer) {
    set_key_balance(layer, neutral_key_balance(program.attention_layers[layer].kv_width()));
  }
  for (int layer = 0; layer < std::ssize(program.attention_layers); ++layer) {
    if (!program.attention_layers[layer].in_window_pages) continue;
    const LayerCache cache = layer_cache(layer);
    copy_to_device(static_cast<std::byte*>(cache.data) + map_.parts.blank_window_page * cache.page_bytes(),
                   std::vector<std::byte>(cache.page_bytes()));
  }
}

BufferView Executor::view(BufferId id, DType dtype) const {
  return {buffer(id), program_.buffers[id].float32 ? DType::kFloat32 : dtype, width(id)};
}

std::vector<float> Executor::read_buffer(BufferId id, DType dtype, int rows) const {
  const BufferView from = view(id, dtype);
  std::vector<float> values(static_cast<size_t>(rows) * program_.buffers[id].width);
  const size_t row_bytes = program_.buffers[id].width * size_of(from.type);
  std::vector<std::byte> bytes(rows * row_bytes);
  check(cudaMemcpy2D(bytes.data(), row_bytes, from.data, from.stride * size_of(from.type), row_bytes, rows,
                     cudaMemcpyDeviceToHost),
        "reading a buffer");
  convert(bytes.data(), from.type, values.data(), DType::kFloat32, values.size());
  return values;
}

void Executor::set_key_balance(int layer, const KeyBalance& balance) {
  if (program_.cache_format == CacheFormat::kFloat) return;
  const int channels = program_.attention_layers.at(layer).kv_width();
  if (std::ssize(balance.centres) != channels || std::ssize(balance.scales) != channels) {
    fail(ErrorKind::kInternal, "the key balance of layer {} needs {} centres and scales", layer, channels);
  }
  auto* centres = static_cast<float*>(state(map_.state.key_balances[layer]));
  copy_to_device(centres, balance.centres);
  copy_to_device(centres + channels, balance.scales);
}

void Executor::write_matrix(WeightId stack, int index, const std::vector<float>& values) {
  const Weight& whole = program_.weights.at(stack);
  const WeightPlace& place = map_.weights[stack];
  if (index < 0 || index >= whole.count || std::ssize(values) * whole.count != place.entries) {
    fail(ErrorKind::kInternal, "{} values are not matrix {} of {} by {}", values.size(), index,
         whole.rows_each(), whole.columns);
  }
  std::vector<uint16_t> narrowed(values.size());
  convert(values.data(), DType::kFloat32, narrowed.data(), place.type, values.size());
  copy_to_device(weights() + place.offset + std::ssize(values) * kElementBytes * index, narrowed);
}

void Executor::prepare() {
  for (const Operation& operation : program_.operations) {
    if (const auto* linear = std::get_if<op::Linear>(&operation)) {
      linear_.prepare(product(*linear), max_rows(program_.buffers[linear->out], limits_), scratch());
    } else if (const auto* route = std::get_if<op::Route>(&operation)) {
      const RoutePlan plan = route_plan(*route);
      linear_.prepare(plan.product, limits_.max_tokens, scratch() + plan.logit_bytes);
    }
  }
}

void Executor::forward(const Queue& queue, const StepSize& size, int first, int end) const {
  for (int i = first; i < end; ++i) {
    Queue own = queue;
    // No kernel may start before the input has arrived.
    own.overlap = queue.overlap && i > first && may_overlap(program_.operations[i - 1]);
    const int started = i;
    try {
      if (i + 1 < end && run_together(own, size, program_.operations[i], program_.operations[i + 1])) {
        ++i;
      } else {
        std::visit([&](const auto& typed) { run(own, size, typed); }, program_.operations[i]);
      }
      if (checked_) await(link_, queue.stream, "running it");
    } catch (const Error& error) {
      const std::string partner = i > started ? fmt::format(" and {}", name_of(program_.operations[i])) : "";
      fail(error.kind(), "operation {} ({}{}) on {} rows: {}", started, name_of(program_.operations[started]),
           partner, size.rows, error.what());
    }
  }
}

bool Executor::run_together(const Queue& queue, const StepSize& size, const Operation& first,
                            const Operation& second) const {
  if (const auto* adapt = std::get_if<op::Adapt>(&second)) {
    const auto* base = std::get_if<op::Linear>(&first);
    if (base == nullptr || base->in != adapt->in || base->out != adapt->out || size.adapter_tiles == 0 ||
        !linear_.run_sharing(queue, product(*base), size.rows,
                             scratch() + AdaptPlan(program_, *adapt, size.rows).bytes)) {
      return false;
    }
    run(queue, size, *adapt, true);
    return true;
  }
  const auto* norm = std::get_if<op::RmsNorm>(&first);
  const auto* linear = std::get_if<op::Linear>(&second);
  if (norm == nullptr || linear == nullptr || linear->in != norm->out) return false;
  const NormArguments arguments = norm_arguments(places_, *norm);
  const int count = rows(linear->out, size);
  return count > 0 && arguments.width == width(norm->out) &&
         linear_.run_with_norm(queue, arguments, product(*linear), count);
}

void Executor::sample(const Queue& queue, int samples) const {
  sample_tokens(queue, std::min(samples, map_.sampler_blocks),
                {.input = step_input(),
                 .tokens = token_state(),
                 .logits = static_cast<const float*>(buffer(program_.logits)),
                 .vocab_size = program_.vocab_size(),
                 .stride = map_.logit_stride,
                 .samples = samples,
                 .scratch = reinterpret_cast<float*>(scratch()),
                 .results = reinterpret_cast<TokenValue*>(results()),
                 .masks = reinterpret_cast<const uint32_t*>(masks()),
                 .mask_words = mask_words(program_.vocab_size())});
  if (checked_) await(link_, queue.stream, "sampling");
}

void Executor::run(const Queue& queue, const StepSize& size, const op::Embed& operation) const {
  embed(queue, size.rows,
        {.input = step_input(),
         .tokens = token_state(),
         .table = weight(operation.table),
         .width = width(operation.out),
         .out = buffer(operation.out)});
  if (!operation.feature_token) return;
  embed_feature_token(queue, size.rows,
                      {.rows = vision_rows(),
                       .token = *operation.feature_token,
                       .table = weight(operation.table),
                       .width = width(operation.out),
                       .out = buffer(operation.out)});
}

void Executor::run(const Queue& queue, const StepSize& size, const op::RotaryAngles& operation) const {
  const AngleArguments arguments{
      .input = step_input(),
      .frequencies = static_cast<const float*>(state(map_.state.tables[operation.out])),
      .count = static_cast<int>(operation.frequencies.size()),
      .amplitude = operation.amplitude,
      .out = static_cast<float*>(buffer(operation.out))};
  const VariedAngleArguments varied{
      .angles = arguments,
      .rows = vision_rows(),
      .axes = operation.axes.empty() ? nullptr : axes(operation),
      .long_frequencies = operation.long_frequencies.empty() ? nullptr : long_frequencies(operation)};
  if (varied.axes == nullptr && varied.long_frequencies == nullptr) {
    rotary_angles(queue, size.rows, arguments);
  } else {
    varied_rotary_angles(queue, size.rows, varied);
  }
}

void Executor::run(const Queue& queue, const StepSize& size, const op::RmsNorm& operation) const {
  run_on_rows(queue, rows(operation.out, size), places_, operation);
}

void Executor::run(const Queue& queue, const StepSize& size, const op::Add& operation) const {
  run_on_rows(queue, rows(operation.out, size), places_, operation);
}

void Executor::run(const Queue& queue, const StepSize& size, const op::Gate& operation) const {
  run_on_rows(queue, rows(operation.out, size), places_, operation);
}

void Executor::run(const Queue& queue, const StepSize& size, const op::Scale& operation) const {
  if (rows(operation.x, size) == 0) return;
  scale_columns(queue, rows(operation.x, size), program_.buffers[operation.x].float32,
                {.x = buffer(operation.x),
                 .width = width(operation.x),
                 .factor = operation.factor,
                 .scales = places_.table(operation.scale),
                 .scale_count = operation.scale ? places_.entries(*operation.scale) : 0});
}

void Executor::run(const Queue& queue, const StepSize& size, const op::SoftCap& operation) const {
  if (rows(operation.logits, size) == 0) return;
  soft_cap(queue, rows(operation.logits, size),
           {.logits = static_cast<float*>(buffer(operation.logits)),
            .stride = width(operation.logits),
            .cap = operation.cap});
}

void Executor::run(const Queue& queue, const StepSize& size, const op::Reorder& operation) const {
  if (rows(operation.out, size) == 0) return;
  const ReorderArguments arguments{
      .in = buffer(operation.in),
      .order = static_cast<const int32_t*>(state(map_.state.tables[operation.out])),
      .width = width(operation.out),
      .out = buffer(operation.out)};
  if (width(operation.in) == arguments.width) {
    reorder(queue, rows(operation.out, size), arguments);
  } else {
    pick_columns(queue, rows(operation.out, size), {arguments, width(operation.in)});
  }
}

void Executor::run(const Queue& queue, const StepSize& size, const op::Linear& operation) const {
  if (rows(operation.out, size) == 0) return;
  linear_.run(queue, product(operation), rows(operation.out, size), scratch());
}

void Executor::run(const Queue& queue, const StepSize& size, const op::SelectSampled& operation) const {
  if (size.samples == 0) return;
  select_sampled(queue, size.samples,
                 {.input = step_input(),
                  .in = buffer(operation.in),
                  .width = width(operation.out),
                  .out = buffer(operation.out)});
}

void Executor::run(const Queue& queue, const StepSize& size, const op::PlaceFeatures& operation) const {
  place_features(queue, size.rows,
                 {.rows = vision_rows(),
                  .features = {.store = workspace() + map_.workspace.features,
                               .stride = program_.vision ? program_.vision->feature_width : 0,
                               .first = operation.first_column,
                               .count = width(operation.x)},
                  .add = operation.add,
                  .x = buffer(operation.x)});
}

void Executor::run(const Queue& queue, const StepSize& size, const op::SumRanks& operation) const {
  if (rows(operation.x, size) == 0) return;
  sum_ranks(*link_, queue, rows(operation.x, size),
            {.width = width(operation.x),
             .x = buffer(operation.x),
             .residual = operation.residual ? buffer(*operation.residual) : nullptr,
             .gathered = map_.deterministic ? scratch() : nullptr});
}

void Executor::run(const Queue& queue, const StepSize& size, const op::GatherRanks& operation) const {
  gather_ranks(*link_, queue, rows(operation.out, size),
               {.in = buffer(operation.in),
                .in_stride = width(operation.in),
                .starts = operation.starts,
                .float32 = program_.buffers[operation.out].float32,
                .out = buffer(operation.out),
                .out_stride = width(operation.out),
                .scratch = scratch()});
}

TokenState Executor::token_state() const {
  return {.last_sampled = static_cast<int32_t*>(state(map_.state.last_sampled)),
          .ids = reinterpret_cast<int32_t*>(cache_.get()),
          .page_tokens = limits_.page_tokens};
}

Product Executor::product(const op::Linear& operation) const {
  Product product = map_.product_of(program_, operation);
  product.in = buffer(operation.in);
  product.weight = weight(operation.weight);
  product.bias = operation.bias ? weight(*operation.bias) : nullptr;
  product.out = buffer(operation.out);
  if (product.packed.coding != Coding::kFloat) {
    product.packed =
        packed_weight_at(static_cast<const std::byte*>(product.weight),
                         program_.weights[operation.weight].format, map_.weights[operation.weight].packed);
  }
  return product;
}

}  // namespace lanner::cuda
