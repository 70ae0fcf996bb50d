// The arguments and launchers of the kernels that only a vision model uses. As in kernels.h, an untyped
// pointer holds elements of the queue's type, in dense rows whose width is a multiple of 8.
#pragma once

#include <cstdint>

#include "backend/cuda/kernels.h"
#include "backend/cuda/pass_input.h"
#include "program/vision.h"

namespace lanner::cuda {

// In the decoder.

// Some columns of the feature store.
struct FeatureColumns {
  void* store;
  int stride;
  int first;
  int count;

  LANNER_HOST_DEVICE int64_t index(int feature) const { return int64_t{feature} * stride + first; }
};

struct PlaceArguments {
  const VisionRowInput* rows;
  FeatureColumns features;
  bool add;
  void* x;
};
void place_features(const Queue& queue, int rows, const PlaceArguments& arguments);

// In the tower. These do not await the previous kernel, so the queue must not overlap them.

struct PatchArguments {
  const PatchRow* rows;
  const uint8_t* pixels;
  int patch_size;
  int frames;
  bool channels_last;
  float mean[3];
  float deviation[3];
  int width;
  void* out;
};
void read_patches(const Queue& queue, int rows, const PatchArguments& arguments);

struct PositionArguments {
  const PatchRow* rows;
  const void* table;
  const void* class_token;  // may be null
  int width;
  void* x;
};
void add_positions(const Queue& queue, int rows, const PositionArguments& arguments);

struct LayerNormArguments {
  const void* in;
  const void* scale;
  const void* bias;
  float epsilon;
  int width;
  void* out;
};
void layer_norm(const Queue& queue, int rows, const LayerNormArguments& arguments);

struct QueryKeyNormArguments {
  void* qkv;
  const void* query_scale;
  const void* key_scale;
  float epsilon;
  int width;  // of each third
};
void normalize_queries_and_keys(const Queue& queue, int rows, const QueryKeyNormArguments& arguments);

struct PatchRotationArguments {
  const PatchRow* rows;
  void* qkv;
  int width;  // of each third
  int head_size;
  float frequencies[kMaxPatchHeadSize / 4];
};
void rotate_patches(const Queue& queue, int rows, const PatchRotationArguments& arguments);

struct VariedPatchRotationArguments {
  PatchRotationArguments rotation;
  bool split_axes;
  const void* query_scale;  // both null without a norm
  const void* key_scale;
  op::HeadNorm norm;
  float query_factor;
};
void rotate_patches_varied(const Queue& queue, int rows, const VariedPatchRotationArguments& arguments);

struct PatchAttentionArguments {
  const PatchTile* tiles;
  const void* qkv;
  int rows;
  int heads;
  int head_size;
  void* out;
};
void attend_patches(const Queue& queue, int tiles, const PatchAttentionArguments& arguments);
void attend_patches_streamed(const Queue& queue, int tiles, const PatchAttentionArguments& arguments);

struct ActivationArguments {
  void* x;
  int64_t elements;
  op::Activation function;
};
void activate(const Queue& queue, const ActivationArguments& arguments);

struct ScaledSumArguments {
  const void* in;
  const void* scale;
  int width;
  void* out;
};
void add_scaled(const Queue& queue, int rows, const ScaledSumArguments& arguments);

struct GatherArguments {
  const void* in;
  const int32_t* rows;  // of `in`, for each row of `out`
  int width;
  void* out;
};
void gather_rows(const Queue& queue, int rows, const GatherArguments& arguments);

struct AverageArguments {
  GatherArguments cells;  // with `count` rows for each of `out`
  int count;
  float factor;
  const float* shift;  // these two may be null
  const float* scale;
};
void average_rows(const Queue& queue, int rows, const AverageArguments& arguments);

struct ClampArguments {
  const void* in;
  const float* bounds;
  int width;
  void* out;
  int out_stride;
  int first_column;
};
void clamp_rows(const Queue& queue, int rows, const ClampArguments& arguments);

struct StoreArguments {
  const void* in;
  const int32_t* rows;  // of the store, for each row of `in`
  FeatureColumns features;
};
void store_features(const Queue& queue, int rows, const StoreArguments& arguments);

}  // namespace lanner::cuda
