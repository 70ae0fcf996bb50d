set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
# Kernels ask for -O3 themselves; elsewhere it only lengthens the build.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
# g++ 12 warns wrongly about std::string (-Wrestrict) and about designated initializers that skip fields.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
                    "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-restrict>")
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  # As on x86-64, where the results are checked: char is signed, and only the kernels fuse products with sums.
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsigned-char;-ffp-contract=off>")
endif()

find_program(LANNER_CCACHE ccache)
if(LANNER_CCACHE)
  # Paths relative to the checkout let a second clone reuse the first one's objects.
  set(ccache_environment ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR})
  set(CMAKE_CXX_COMPILER_LAUNCHER ${ccache_environment} ${LANNER_CCACHE})
  # nvcc preprocesses for one architecture only, so ccache would miss a change to another's code.
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${ccache_environment} CCACHE_DEPEND=1 ${LANNER_CCACHE})
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)

set(LANNER_HAS_CUDA OFF)
if(LANNER_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-arch OUTPUT_VARIABLE nvcc_architectures)
    string(CONCAT use_cuda_12_9 "Delete ${PROJECT_BINARY_DIR}, and set CUDACXX to the nvcc of CUDA 12.9. "
      "scripts/cuda12 installs one and prints its path.")
    if(NOT CMAKE_CUDA_ARCHITECTURES)
      set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
      set(add_old_architectures ON)
    elseif(CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)([0-6][0-9])(-|;|$)")
      message(FATAL_ERROR "Lanner's kernels need compute capability 7.0 (Volta) or later, but "
        "CMAKE_CUDA_ARCHITECTURES is ${CMAKE_CUDA_ARCHITECTURES}. -DLANNER_CUDA=OFF builds for the CPU alone.")
    elseif(CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)7[02]" AND NOT nvcc_architectures MATCHES "compute_70")
      message(FATAL_ERROR "${CMAKE_CUDA_COMPILER} cannot compile for Volta (compute capability 7.0), which CUDA 13 "
        "dropped. ${use_cuda_12_9}")
    endif()
    # Machine code for 9.0 runs on Hopper alone, so it may as well have all of Hopper's instructions.
    list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90-real$" "90a-real")
    list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90$" "90a-real;90-virtual")
    enable_language(CUDA)
    find_package(CUDAToolkit 12.0 REQUIRED)
    # Older toolkits lack bfloat16 arithmetic for GPUs without the type.
    if(CUDAToolkit_VERSION VERSION_LESS 12.2)
      if(CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)7[0-9](-|;|$)")
        message(FATAL_ERROR "Kernels for Volta and Turing need CUDA 12.2 or later, but ${CMAKE_CUDA_COMPILER} is "
          "${CUDAToolkit_VERSION}. ${use_cuda_12_9}")
      endif()
    elseif(add_old_architectures)
      list(PREPEND CMAKE_CUDA_ARCHITECTURES 75-real)
      if(nvcc_architectures MATCHES "compute_70")
        list(PREPEND CMAKE_CUDA_ARCHITECTURES 70-real)
      endif()
    endif()
    if(nvcc_architectures MATCHES "compute_70")
      add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:-Wno-deprecated-gpu-targets>)
    endif()
    # CMake 3.25.1 does not know that nvcc has C++20.
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
    set(LANNER_HAS_CUDA ON)
  elseif(NOT LANNER_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "LANNER_CUDA is ${LANNER_CUDA}, but nvcc was not found. Put it on PATH or set CUDACXX.")
  endif()
endif()
