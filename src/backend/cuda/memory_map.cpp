#include "backend/cuda/memory_map.h"

#include <algorithm>
#include <tuple>

#include "backend/cuda/gather_plan.h"
#include "backend/cuda/pass_input.h"
#include "backend/cuda/product_call.h"
#include "backend/cuda/regions.h"
#include "backend/cuda/supported.h"
#include "base/overloaded.h"
#include "program/workspace.h"

namespace lanner::cuda {
namespace {

constexpr int kLogitMultiple = 64;

StepParts step_parts(const Program& program, const StepLimits& limits) {
  StepParts parts{.recurrent = !program.delta_layers.empty(),
                  .page_window = program.page_window,
                  .blank_window_page = limits.window_pages};
  const Overloaded note{[&](const op::Embed& embed) { parts.vision_rows |= embed.feature_token.has_value(); },
                        [&](const op::RotaryAngles& angles) { parts.vision_rows |= !angles.axes.empty(); },
                        [&](const op::PlaceFeatures&) { parts.vision_rows = true; },
                        [&](const op::Adapt& adapt) { parts.adapters = program.weights[adapt.shrink].count; },
                        [](const auto&) {}};
  for (const Operation& operation : program.operations) std::visit(note, operation);
  return parts;
}

void for_each_attention(const Program& program, const auto& visit) {
  for_each_op<op::Attention>(program, visit);
  for_each_op<op::LatentAttention>(program, visit);
}

bool is_head(const Program& program, const op::Linear& linear) { return program.buffers[linear.out].float32; }

void map_weights(const Program& program, DType dtype, const Processor& processor, MemoryMap& map) {
  std::vector<int> rows;
  for (const Weight& weight : program.weights) rows.push_back(weight.rows);
  WeightId head = -1;
  map.weights.assign(program.weights.size(), {.type = dtype});
  for_each_op<op::Linear>(program, [&](const op::Linear& linear) {
    if (!is_head(program, linear)) return;
    rows[linear.weight] = map.stride(program, linear.out);
    head = linear.weight;
    if (!linear.bias) return;
    rows[*linear.bias] = rows[linear.weight];
    map.weights[*linear.bias].type = DType::kFloat32;
  });
  for_each_op<op::Route>(program, [&](const op::Route& route) {
    rows[route.weight] = RoutePlan(program, route, 0).product.outputs;
  });
  RegionCounter regions;
  for (WeightId id = 0; id < std::ssize(map.weights); ++id) {
    WeightPlace& place = map.weights[id];
    const Weight& weight = program.weights[id];
    place.entries = int64_t{weight.rows} * weight.columns;
    if (weight.kind == WeightKind::kExact) place.type = DType::kFloat32;
    if (weight.format.coding == Coding::kFloat) {
      place.bytes = int64_t{rows[id]} * weight.columns * static_cast<int64_t>(size_of(place.type));
    } else {
      // cuBLASLt's FP8 products take no float32 bias, so the head's inputs keep their 16 bits.
      if (id != head && weight.kind != WeightKind::kStack) {
        place.byte_product = byte_product(weight.format, weight.columns, processor);
      }
      place.packed = lay_out_packed(weight.format, rows[id], weight.columns,
                                    place.byte_product == ByteProduct::kBlockScaled);
      place.bytes = place.packed.bytes;
    }
    place.offset = regions.add(place.bytes);
  }
  map.weight_bytes = regions.bytes();
}

int64_t scratch_bytes(const Program& program, const StepLimits& limits, const Processor& processor,
                      const MemoryMap& map) {
  constexpr int64_t kFloatBytes = sizeof(float);
  int64_t bytes = kFloatBytes * map.sampler_blocks * map.logit_stride;
  const int rows = padded_rows(limits.max_tokens);
  const auto need = [&](int64_t more) { bytes = std::max(bytes, more); };
  for_each_attention(program, [&](const auto& attention) {
    const AttentionKind& kind = map.kinds[map.kind_of(describe_attention(program, attention))];
    need(AttentionScratch(kind, limits, moved_query_width(program, attention)).bytes);
  });
  for (const DeltaShape& shape : program.delta_layers) need(DeltaScratch(shape, rows).bytes);
  for_each_op<op::Route>(program, [&](const op::Route& route) {
    const RoutePlan plan(program, route, rows);
    need(plan.logit_bytes + product_scratch_bytes(plan.product, rows, processor));
  });
  for_each_op<op::Experts>(program, [&](const op::Experts& experts) {
    need(ExpertsPlan(program, experts, rows, map.deterministic).bytes);
  });
  for_each_op<op::Adapt>(program, [&](const op::Adapt& adapt) {
    const Product base{.outputs = program.buffers[adapt.out].width};
    need(AdaptPlan(program, adapt, rows).bytes + streamed_scratch_bytes(base, kMostSharingRows, processor));
  });
  for_each_op<op::Linear>(program, [&](const op::Linear& linear) {
    const Buffer& out = program.buffers[linear.out];
    bytes = std::max(
        bytes, product_scratch_bytes(map.product_of(program, linear), max_rows(out, limits), processor));
  });
  for_each_op<op::GatherRanks>(program, [&](const op::GatherRanks& gather) {
    const Buffer& out = program.buffers[gather.out];
    const GatherPlan plan = plan_gather(gather.starts, out.float32);
    bytes = std::max(bytes, plan.scratch_bytes(padded_rows(max_rows(out, limits))));
  });
  const auto need_gathered = [&](const op::SumRanks&) { need(map.deterministic ? kGatherRoundBytes : 0); };
  for_each_op<op::SumRanks>(program, need_gathered);
  if (!program.vision) return bytes;
  const VisionProgram& tower = *program.vision;
  for_each_op<op::SumRanks>(tower, need_gathered);
  for_each_op<op::Linear>(tower, [&](const op::Linear& linear) {
    bytes = std::max(bytes, product_scratch_bytes(product_of(tower, linear),
                                                  max_rows(tower, linear.out, limits), processor));
  });
  return bytes;
}

void map_tower(const VisionProgram& tower, const StepLimits& limits, RegionCounter& regions,
               MemoryMap::Workspace& workspace) {
  const PatchGeometry& geometry = tower.geometry;
  // Products round their rows up, be those patches or cells.
  StepLimits padded_limits = limits;
  padded_limits.max_patches =
      std::max(padded_rows(limits.max_patches),
               padded_rows(max_cells(geometry, limits)) * geometry.patches_per_cell());
  const WorkspaceLayout layout = lay_out_workspace(tower, padded_limits, kElementBytes);
  const int64_t start = regions.add(layout.bytes);
  for (const int64_t offset : layout.offsets) workspace.tower_buffers.push_back(start + offset);
  workspace.pass_input_bytes = max_pass_input_bytes(geometry, limits);
  workspace.pass_input = regions.add(workspace.pass_input_bytes);
  workspace.features = regions.add(int64_t{kElementBytes} * limits.feature_rows * tower.feature_width);
}

void map_workspace(const Program& program, const StepLimits& limits, const Processor& processor,
                   MemoryMap& map) {
  Program padded{.buffers = program.buffers, .operations = program.operations, .hidden = program.hidden};
  padded.buffers[program.logits].width = map.logit_stride;
  StepLimits padded_limits = limits;
  padded_limits.max_tokens = padded_rows(limits.max_tokens);
  padded_limits.max_samples = padded_rows(limits.max_samples);
  WorkspaceLayout layout = lay_out_workspace(padded, padded_limits, kElementBytes);

  MemoryMap::Workspace& workspace = map.workspace;
  RegionCounter regions;
  regions.add(layout.bytes);
  workspace.buffers = std::move(layout.offsets);
  workspace.input_bytes = max_step_input_bytes(limits, map.kinds, map.parts);
  workspace.input = regions.add(workspace.input_bytes);
  workspace.result_bytes = int64_t{sizeof(TokenValue)} * limits.max_samples * (1 + kMaxTopLogprobs);
  workspace.results = regions.add(workspace.result_bytes);
  workspace.scratch = regions.add(scratch_bytes(program, limits, processor, map));
  if (program.vision) map_tower(*program.vision, limits, regions, workspace);
  workspace.mask_bytes = int64_t{sizeof(uint32_t)} * limits.max_sequences * mask_words(program.vocab_size());
  workspace.masks = regions.add(workspace.mask_bytes);
  workspace.bytes = regions.bytes();
}

void map_state(const Program& program, const StepLimits& limits, MemoryMap& map) {
  constexpr int64_t kWordBytes = 4;
  int arrivals = 0;
  for (const AttentionKind& kind : map.kinds) {
    arrivals = std::max(arrivals, max_decode_splits(limits.max_sequences, kind) * kind.head_tiles());
  }
  for_each_op<op::Adapt>(program, [&](const op::Adapt& adapt) {
    const int tiles = max_stack_tiles(padded_rows(limits.max_tokens), map.parts.adapters, kTiledStackEntries);
    arrivals = std::max(arrivals, tiles * ceil_div(AdaptPlan(program, adapt, 0).rank, kShrinkBlockRanks));
  });
  RegionCounter regions;
  map.state.last_sampled = regions.add(kWordBytes * limits.max_sequences);
  map.state.arrivals = regions.add(kWordBytes * arrivals);
  map.state.tables.resize(program.buffers.size());
  for_each_op<op::RotaryAngles>(program, [&](const op::RotaryAngles& angles) {
    map.state.tables[angles.out] =
        regions.add(kWordBytes * (std::ssize(angles.frequencies) + std::ssize(angles.axes) +
                                  std::ssize(angles.long_frequencies)));
  });
  for_each_op<op::Reorder>(program, [&](const op::Reorder& reorder) {
    map.state.tables[reorder.out] = regions.add(kWordBytes * std::ssize(reorder.order));
  });
  if (program.cache_format != CacheFormat::kFloat) {
    for (const AttentionShape& shape : program.attention_layers) {
      map.state.key_balances.push_back(regions.add(kWordBytes * 2 * shape.kv_width()));
    }
  }
  map.state.bytes = regions.bytes();
}

void map_pools(const Program& program, int page_tokens, MemoryMap& map) {
  map.page_bytes = int64_t{sizeof(int32_t)} * page_tokens;
  for (const AttentionShape& shape : program.attention_layers) {
    int64_t& bytes = shape.in_window_pages ? map.window_page_bytes : map.page_bytes;
    map.layer_starts.push_back(bytes);
    bytes +=
        LayerCache{nullptr, shape.kv_heads, shape.head_size, page_tokens, program.cache_format}.page_bytes();
  }
  for (const LatentShape& shape : program.latent_layers) {
    map.latent_starts.push_back(map.page_bytes);
    map.page_bytes += int64_t{kElementBytes} * page_tokens * shape.cached_width();
  }
  for (const DeltaShape& shape : program.delta_layers) {
    map.delta_starts.push_back(map.recurrent_bytes);
    map.recurrent_bytes += int64_t{sizeof(float)} * shape.state_floats();
  }
}

}  // namespace

size_t MemoryMap::kind_of(const AttentionKind& described) const {
  const auto key = [](const AttentionKind& kind) {
    return std::tie(kind.shape.query_heads, kind.shape.kv_heads, kind.shape.head_size,
                    kind.shape.in_window_pages, kind.window, kind.wide, kind.sees_spans);
  };
  return std::ranges::find(kinds, key(described), key) - kinds.begin();
}

Product MemoryMap::product_of(const Program& program, const op::Linear& linear) const {
  const WeightPlace& place = weights[linear.weight];
  return {.inputs = program.buffers[linear.in].width,
          .outputs = stride(program, linear.out),
          .epilogue = linear.epilogue,
          .float32_out = is_head(program, linear),
          .packed = {.coding = program.weights[linear.weight].format.coding, .groups = place.packed.groups},
          .bytes = place.byte_product};
}

int max_rows(const VisionProgram& tower, BufferId buffer, const StepLimits& limits) {
  return tower.buffers[buffer].rows == Rows::kPatches ? limits.max_patches
                                                      : max_cells(tower.geometry, limits);
}

Product product_of(const VisionProgram& tower, const op::Linear& linear) {
  return {.inputs = tower.buffers[linear.in].width,
          .outputs = tower.buffers[linear.out].width,
          .epilogue = linear.epilogue};
}

MemoryMap map_memory(const Program& program, const StepLimits& limits, DType dtype,
                     const Processor& processor) {
  require_supported(program, limits);
  MemoryMap map{.deterministic = processor.deterministic,
                .logit_stride = round_up(program.vocab_size(), kLogitMultiple),
                .sampler_blocks = std::min(limits.max_samples, processor.multiprocessors),
                .parts = step_parts(program, limits)};
  for_each_attention(program, [&](const auto& attention) {
    AttentionKind kind = describe_attention(program, attention);
    kind.wanted_splits =
        make_attention_kind(kind.shape, kind.window, processor.multiprocessors).wanted_splits;
    kind.deterministic = processor.deterministic;
    if (map.kind_of(kind) == map.kinds.size()) map.kinds.push_back(kind);
  });
  map_weights(program, dtype, processor, map);
  map_workspace(program, limits, processor, map);
  map_state(program, limits, map);
  map_pools(program, limits.page_tokens, map);
  return map;
}

}  // namespace lanner::cuda
