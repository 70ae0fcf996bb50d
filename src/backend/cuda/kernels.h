// Every kernel's arguments and launcher. An untyped pointer holds elements of the queue's type, in dense
// rows whose width is a multiple of 8.
#pragma once

#include <cstdint>

#include "backend/cuda/few_rows_plan.h"
#include "backend/cuda/page_layout.h"
#include "backend/cuda/product.h"
#include "backend/cuda/runtime.h"
#include "backend/cuda/step_input.h"
#include "backend/cuda/streamed_plan.h"

namespace lanner::cuda {

// Of the kernels that the driver picks for this GPU; see generation.h. Throws if none was built for it.
int kernel_generation();
// Whether they are those for sm_90a. The streamed kernels are empty in all others.
bool has_streamed_kernels();

// What the device remembers of sequences, besides keys and values.
struct TokenState {
  int32_t* last_sampled = nullptr;  // for each slot
  int32_t* ids = nullptr;           // see token_id_index()
  int page_tokens = 0;
};

// Also records each row's token id in its page.
struct EmbedArguments {
  const StepInput* input;
  TokenState tokens;
  const void* table;
  int width;
  void* out;
};
void embed(const Queue& queue, int rows, const EmbedArguments& arguments);

struct AngleArguments {
  const StepInput* input;
  const float* frequencies;
  int count;
  float amplitude;
  float* out;
};
void rotary_angles(const Queue& queue, int rows, const AngleArguments& arguments);

struct NormArguments {
  const void* in;
  const void* scale;
  float epsilon;
  int width;
  void* out;
  float offset = 0;
};
void rms_norm(const Queue& queue, int rows, const NormArguments& arguments);

struct ReorderArguments {
  const void* in;
  const int32_t* order;
  int width;
  void* out;
};
void reorder(const Queue& queue, int rows, const ReorderArguments& arguments);

struct GateArguments {
  const void* in;  // rows of 2 * width
  int width;
  void* out;
};
void apply_silu_gate(const Queue& queue, int rows, const GateArguments& arguments);

struct SelectArguments {
  const StepInput* input;
  const void* in;
  int width;
  void* out;
};
void select_sampled(const Queue& queue, int samples, const SelectArguments& arguments);

struct RotateArguments {
  const StepInput* input;
  void* qkv;
  const float* angles;
  const void* query_scale;  // both null without a head norm
  const void* key_scale;
  float epsilon;
  int query_heads;
  int rows;
  LayerCache cache;
  const float* key_balance;  // centres, then scales; for a quantized cache
};
void rotate_and_cache(const Queue& queue, const RotateArguments& arguments);
void rotate_and_code(const Queue& queue, const RotateArguments& arguments);  // for a quantized cache

struct AttentionArguments {
  const AttentionInput* input;
  AttentionKind kind;
  DType dtype;
  LayerCache cache;
  const void* qkv;
  void* out;
  float* partials;     // [decode split][query head][partial_floats()]
  int32_t* arrivals;   // [decode split][head tile]; zero between launches
  const float* sinks;  // may be null
};
// `splits` may exceed the input's count.
void attend_decode(const Queue& queue, int splits, const AttentionArguments& arguments);
void attend_prefill(const Queue& queue, int tiles, const AttentionArguments& arguments);
void attend_prefill_streamed(const Queue& queue, int tiles, const AttentionArguments& arguments);

// If `norm` has a scale, the product's input is its output, and is computed here.
void multiply_single_row(const Queue& queue, const Product& product, const SingleRowPlan& plan,
                         const NormArguments& norm);
void multiply_few_rows(const Queue& queue, int rows, const Product& product, const FewRowsPlan& plan);
// `partials` has room for [split][row][weight row], if there are several splits. The next kernel starts only
// once the input is whole.
void multiply_streamed(const Queue& queue, int rows, const Product& product, const Streaming& plan,
                       float* partials);

void multiply_thin(const Queue& queue, int rows, const Product& product);

void multiply_packed_thin(const Queue& queue, int rows, const Product& product, int multiprocessors);
// `partials` has room for [split][row][weight row], if there are several splits.
void multiply_packed_tiled(const Queue& queue, int rows, const Product& product, const Tiling& tiling,
                           float* partials);
void unpack_weight(const Queue& queue, const Product& product, void* out);

// Rounds to int8 or E4M3. A row or block that is not finite gets a scale that is not.
struct RoundingArguments {
  const void* in;
  int width;
  bool integers;
  int block_stride;  // 0 gives each row a scale; otherwise they lie as [block][row], blocks this far apart
  void* out;
  float* scales;
};
void round_inputs(const Queue& queue, int rows, const RoundingArguments& arguments);

// Adds up and scales the sums of a product with packed weights, and applies its bias and epilogue.
struct FinishArguments {
  Product product;
  int rows;
  const void* sums;  // [split][row][weight row], in 32 bits
  int splits = 1;
  bool integers = false;                // only with one split
  const float* input_scales = nullptr;  // for each row
};
void finish_product(const Queue& queue, const FinishArguments& arguments);

struct SampleArguments {
  const StepInput* input;
  TokenState tokens;
  const float* logits;
  int vocab_size;
  int stride;  // of rows of logits and of scratch; a multiple of 4
  int samples;
  float* scratch;       // a row for each block
  TokenValue* results;  // one for each sample, then the top logprobs
  const uint32_t* masks;
  int mask_words;
};
void sample_tokens(const Queue& queue, int blocks, const SampleArguments& arguments);

}  // namespace lanner::cuda
