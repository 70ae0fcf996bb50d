// Compiled once for each instruction set; CMakeLists.txt defines the LANNER_ISA macros.

#include "backend/cpu/kernels.h"

#include "backend/cpu/kernels/activations.h"
#include "backend/cpu/kernels/attention.h"
#include "backend/cpu/kernels/delta_net.h"
#include "backend/cpu/kernels/patch_attention.h"
#include "backend/cpu/kernels/product.h"
#include "backend/cpu/kernels/rows.h"

namespace lanner::cpu {

extern const Kernels LANNER_ISA_KERNELS;
constinit const Kernels LANNER_ISA_KERNELS = {
    .name = LANNER_ISA_NAME,
    .lanes = LANNER_ISA::kLanes,
    .bf16_format = LANNER_ISA::Bf16Format::kFormat,
    .max_tile_rows = LANNER_ISA::max_tile_rows,
    .pack_inputs = LANNER_ISA::pack_inputs,
    .multiply = LANNER_ISA::multiply,
    .normalize = LANNER_ISA::normalize,
    .gate = LANNER_ISA::gate,
    .layer_norm = LANNER_ISA::layer_norm,
    .activate = LANNER_ISA::activate,
    .add_scaled = LANNER_ISA::add_scaled,
    .add_times = LANNER_ISA::add_times,
    .rescale = LANNER_ISA::rescale,
    .soft_cap = LANNER_ISA::soft_cap,
    .gate_clamped = LANNER_ISA::gate_clamped,
    .rotate = LANNER_ISA::rotate,
    .rotate_neighbours = LANNER_ISA::rotate_neighbours,
    .store_in_cache = LANNER_ISA::store_in_cache,
    .attend = LANNER_ISA::attend,
    .attend_segment = LANNER_ISA::attend_segment,
    .merge_segments = LANNER_ISA::merge_segments,
    .attend_patches = LANNER_ISA::attend_patches,
    .convolve = LANNER_ISA::convolve,
    .advance_state = LANNER_ISA::advance_state,
    .scan_logits = LANNER_ISA::scan_logits,
    .sum_exponentials = LANNER_ISA::sum_exponentials,
};

}  // namespace lanner::cpu
