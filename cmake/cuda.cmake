# The CUDA back end. -DCMAKE_CUDA_ARCHITECTURES="80;90a" chooses the GPUs; by default it is built for those in this
# machine or, where there is none, for one of each family.
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(CMAKE_CUDA_COMPILER nvcc PATHS /usr/local/cuda/bin /opt/cuda/bin REQUIRED)
endif()
if(NOT CMAKE_CUDA_ARCHITECTURES)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE architectures ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" architectures "${architectures}")
  list(TRANSFORM architectures REPLACE "\\." "")
  list(FILTER architectures EXCLUDE REGEX "^[1-7].$")
  list(TRANSFORM architectures REPLACE "^90$" "90a")
  list(REMOVE_DUPLICATES architectures)
  if(NOT architectures)
    set(architectures 80 90a)
    if(NOT CMAKE_CUDA_COMPILER)
      set(CMAKE_CUDA_COMPILER $ENV{CUDACXX})
    endif()
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE codes)
    if(codes MATCHES sm_120) # from CUDA 12.8
      list(APPEND architectures 120)
    endif()
  endif()
  set(CMAKE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "The GPUs to build for")
endif()

set(CMAKE_CUDA_RUNTIME_LIBRARY None) # linked by name below, so that programs in C get it too
enable_language(CUDA)
find_package(CUDAToolkit 12.1 REQUIRED)
set(CMAKE_CUDA_FLAGS_RELEASE "-O2")

file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS src/backend/cuda/*.cu)
target_sources(winnow_kernels PRIVATE ${cuda_sources})
target_compile_definitions(winnow_kernels PUBLIC WN_WITH_CUDA)
target_compile_options(winnow_kernels PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:-lineinfo;-Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers>")
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.4) # one jump picks a weight type, not a search through far code
  target_compile_options(winnow_kernels PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--jump-table-density=25>")
endif()
target_link_libraries(winnow_kernels PUBLIC CUDA::cudart_static CUDA::cublasLt)
set_target_properties(winnow_kernels PROPERTIES CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" CUDA_STANDARD 17
                      CUDA_VISIBILITY_PRESET hidden)
