#include "backend/cuda/tensor_map.h"

#include "backend/cuda/runtime.h"
#include "base/error.h"

namespace lanner::cuda {
namespace {

using Encoder = decltype(&cuTensorMapEncodeTiled);

// The driver is not linked.
Encoder find_encoder() {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  const cudaError_t status = cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, 0);
#else
  const cudaError_t status = cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, 0);
#endif
  check(status, "looking for the driver's tensor maps");
  if (function == nullptr) fail(ErrorKind::kUnsupported, "the NVIDIA driver lacks cuTensorMapEncodeTiled");
  return reinterpret_cast<Encoder>(function);
}

}  // namespace

CUtensorMap map_tensor(const void* data, int element_bytes, const std::array<Axis, 4>& axes, bool swizzled) {
  static const Encoder encode = find_encoder();
  std::array<cuuint64_t, 4> sizes{};
  std::array<cuuint64_t, 4> strides{};
  std::array<cuuint32_t, 4> box{};
  const std::array<cuuint32_t, 4> steps{1, 1, 1, 1};
  for (size_t i = 0; i < axes.size(); ++i) {
    sizes[i] = axes[i].size;
    strides[i] = axes[i].stride_bytes;
    box[i] = axes[i].box;
  }
  const CUtensorMapDataType type =
      element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT64;
  CUtensorMap map{};
  const CUresult status = encode(&map, type, axes.size(), const_cast<void*>(data), sizes.data(), &strides[1],
                                 box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                                 swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail(ErrorKind::kInternal, "the driver refused a tensor map of {} x {} x {} x {} (error {})", sizes[0],
         sizes[1], sizes[2], sizes[3], static_cast<int>(status));
  }
  return map;
}

}  // namespace lanner::cuda
