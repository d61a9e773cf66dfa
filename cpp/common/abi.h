// The arguments that every kernel takes, from C++ or from Python. Each struct has a ctypes copy,
// and every JIT build asserts that the two agree. docs/kernels.md defines our terms.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "common/context.h"

namespace nvfp4 {

// The oldest architecture that this file is compiled for, such as 90. nvcc sorts this list, and
// unlike __CUDA_ARCH__ it is the same for host code, which must know what the device code does.
constexpr int kTargets[] = {__CUDA_ARCH_LIST__}, kArch = kTargets[0] / 10;

enum class FloatType : int32_t { kFloat16, kBFloat16, kFloat32 };

// An optional [batch, rows] array of floats. Strides count elements, and 0 broadcasts.
struct Floats {
  const void* data;
  int64_t row_stride, batch_stride;
  FloatType type;
};

// Block scales in the linear or the blocked layout. Both keep four neighbours along K (a scale
// group) in adjacent bytes, and differ only in their strides, so one kernel reads either.
struct Scales {
  const uint8_t* data;
  int64_t batch_stride;
  uint32_t row_stride_1, row_stride_32, row_stride_128, group_stride;

  bool is_blocked() const { return group_stride != 4; }
  __host__ __device__ uint64_t row_offset(uint32_t index) const {
    return uint64_t{index % 32} * row_stride_1 + uint64_t{index / 32 % 4} * row_stride_32 +
           uint64_t{index / 128} * row_stride_128;
  }
  __host__ __device__ const uint8_t* row(uint32_t batch, uint32_t index) const {
    return data + batch * batch_stride + row_offset(index);
  }
};

// A [batch, rows, K] operand, contiguous along K. Strides count bytes. A 16-bit one has no scales.
struct Operand {
  const uint8_t* data;
  int64_t row_stride, batch_stride;
  Scales scales;
  Floats global_scale;

  __host__ __device__ const uint8_t* row(uint32_t batch, uint32_t index) const {
    return data + batch * batch_stride + index * row_stride;
  }
};

// A [batch, M, N] array. Strides count elements.
struct Output {
  void* data;
  int64_t batch_stride, row_stride, column_stride;
  FloatType type;
};

struct Queue {
  cudaStream_t stream;
  int32_t device, sm_count;
};

// Describes out = host_alpha * alpha * a @ b^T + bias. The rows of `a` are tokens, and `b` holds
// the weights. Each family derives its own Args from this.
struct GemmArgs {
  Operand a, b;
  Output out;
  Floats bias, alpha;
  int32_t m, n, k, batch;
  float host_alpha;
  void* workspace;
  int64_t* workspace_bytes_wanted;  // if not null, run() sets this and launches nothing
  Queue queue;
};

// These tags name quantized formats in templates that also take __half or __nv_bfloat16.
struct Nvfp4 {};
struct Fp8 {};

template <class T>
constexpr bool kIsFloat = std::is_same_v<T, float>;
template <class T>
constexpr bool kIsWhole = std::is_integral_v<T> || std::is_enum_v<T>;

// A Status is null on success, and otherwise a message with static storage.
using Status = const char*;

inline Status to_status(cudaError_t error) {
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace nvfp4

#define NVFP4_RETURN_IF_FAILED(call) \
  if (nvfp4::Status status_ = nvfp4::to_status(call)) return status_

// Exports a library's one entry point, `Status function(const Args&)`.
#define NVFP4_EXPORT(Args, ...)                                                                  \
  extern "C" __attribute__((visibility("default"))) const char* nvfp4_launch(const Args* args) { \
    const nvfp4::OnDevice context(args->queue.device);                                           \
    NVFP4_RETURN_IF_FAILED(context.error());                                                     \
    return __VA_ARGS__(*args);                                                                   \
  }

// Asserts a field's layout as Python sees it. `kind` is a type trait, such as std::is_pointer_v.
#define NVFP4_CHECK_FIELD(Args, field, offset, size, kind)                        \
  static_assert(offsetof(Args, field) == offset && sizeof(Args::field) == size && \
                    kind<decltype(Args::field)>,                                  \
                "Python and C++ disagree on " #Args "::" #field)

// Derived Args are not "standard layout", but without virtual bases their offsets are fixed.
#pragma nv_diag_suppress offset_in_non_POD_nonstandard
#pragma GCC diagnostic ignored "-Winvalid-offsetof"
