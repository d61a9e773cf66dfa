# cmake -S examples/cmake -B build && cmake --build build && build/gemv
cmake_minimum_required(VERSION 3.20)
set(CMAKE_CUDA_ARCHITECTURES 80 CACHE STRING "The kernels use the features of the oldest of these")
project(nvfp4_example LANGUAGES CUDA)

if(NOT NVFP4_INCLUDE)
  find_package(Python REQUIRED)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import nvfp4_cutlass as nv; print(nv.get_include())"
    OUTPUT_VARIABLE NVFP4_INCLUDE OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()

add_executable(gemv gemv.cu)
# The headers in hopper/ and adapter/ also need CUTLASS's include/ and tools/util/include/.
target_include_directories(gemv PRIVATE "${NVFP4_INCLUDE}")
target_compile_features(gemv PRIVATE cuda_std_17)
target_compile_options(gemv PRIVATE --expt-relaxed-constexpr)
