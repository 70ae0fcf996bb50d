lanner_layer(backend_cpu
  SOURCES adapters.cpp attention.cpp cache.cpp cache_coding.cpp cpu_backend.cpp delta_net.cpp executor.cpp
          experts.cpp instruction_sets.cpp latent_attention.cpp linear.cpp memory.cpp packed_matrix.cpp
          rotation.cpp routing.cpp row_operations.cpp sampler.cpp tower.cpp weights.cpp
  USES backend)

# Compiles the kernels once more, with the given flags, as the table NAME_kernels.
function(lanner_cpu_kernels name)
  set(target lanner_cpu_kernels_${name})
  add_library(${target} OBJECT kernels/kernels.cpp)
  target_link_libraries(${target} PRIVATE lanner_program)
  target_compile_definitions(${target} PRIVATE
    LANNER_ISA=${name} LANNER_ISA_NAME="${name}" LANNER_ISA_KERNELS=${name}_kernels)
  # Every build type needs the inlining; see kernels/simd.h. Contraction would break batch invariance.
  target_compile_options(${target} PRIVATE -O3 -ffp-contract=off -fno-math-errno ${ARGN})
  target_sources(lanner_backend_cpu PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

lanner_cpu_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512vl)
  lanner_cpu_kernels(avx2 ${avx2})
  lanner_cpu_kernels(avx512 ${avx512})
  lanner_cpu_kernels(avx512_vnni ${avx512} -mavx512vnni)
  lanner_cpu_kernels(avx512_bf16 ${avx512} -mavx512vnni -mavx512bf16)
  lanner_cpu_kernels(amx ${avx512} -mavx512vnni -mavx512bf16 -mamx-tile -mamx-bf16 -mamx-int8)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  lanner_cpu_kernels(neon_dotprod -march=armv8.2-a+dotprod)
endif()
