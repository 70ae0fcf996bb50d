# What is decided on the host. It needs no toolkit, and the front end plans memory with it.
lanner_layer(backend_cuda_plan
  SOURCES attention_plan.cpp few_rows_plan.cpp generation.cpp measure.cpp memory_map.cpp mixer_plan.cpp
          packed_weight.cpp pass_input.cpp product_call.cpp product_plan.cpp stack_plan.cpp step_input.cpp
          streamed_plan.cpp supported.cpp
  USES program)

if(NOT LANNER_HAS_CUDA)
  return()
endif()

lanner_layer(backend_cuda
  SOURCES blas.cpp collectives.cpp cuda_backend.cpp executor.cpp executor_mixers.cpp executor_stacks.cpp linear.cpp
          link.cpp link_check.cpp nccl_library.cpp nccl_link.cpp row_operations.cpp runtime.cpp staged_link.cpp
          tensor_map.cpp tower.cpp weight_upload.cpp
          adapt.cu attention_decode.cu attention_patches.cu attention_prefill.cu attention_streamed.cu
          attention_wide.cu delta_net.cu elementwise.cu packed_passes.cu packed_thin.cu packed_tiled.cu rank_rows.cu
          rotate.cu rotate_coded.cu rotate_varied.cu routing.cu row_kernels.cu sampler.cu stack_product.cu
          few_rows_product.cu single_row_product.cu streamed_product.cu thin_product.cu vision_rows.cu
  USES backend backend_cuda_plan
  LIBRARIES CUDA::cublasLt CUDA::cudart_static ${CMAKE_DL_LIBS})
