// The C interface between Python and a kernel library. Each struct has a ctypes twin, and every
// build asserts that the two agree field by field (runtime/kernel.py).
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

// Block scales in either layout. Both keep four neighbours along K (a "group") in adjacent bytes,
// and differ only in their strides, so a kernel need not know which one it reads.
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

// [batch, M, N]. Strides count elements.
struct Output {
  void* data;
  int64_t batch_stride, row_stride, column_stride;
  FloatType type;
};

struct Queue {
  cudaStream_t stream;
  int32_t device, sm_count;
};

// out = host_alpha * alpha * a @ b^T + bias. Rows of `a` are "tokens"; `b` holds the weights.
// A family's own Args derive from this, and add what its configurations vary.
struct GemmArgs {
  Operand a, b;
  Output out;
  Floats bias, alpha;
  int32_t m, n, k, batch;
  float host_alpha;
  void* workspace;
  int64_t* workspace_bytes_wanted;  // if not null, only report that, and launch nothing
  Queue queue;
};

// Stands for NVFP4 activations where a template takes __half or __nv_bfloat16 for 16-bit ones.
struct Nvfp4 {};
struct Fp8 {};

template <class T>
constexpr bool kIsFloat = std::is_same_v<T, float>;
template <class T>
constexpr bool kIsWhole = std::is_integral_v<T> || std::is_enum_v<T>;

// Null on success, else a message with static storage.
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

// What Python takes a field to be. `kind` is a type trait, such as std::is_pointer_v.
#define NVFP4_CHECK_FIELD(Args, field, offset, size, kind)                        \
  static_assert(offsetof(Args, field) == offset && sizeof(Args::field) == size && \
                    kind<decltype(Args::field)>,                                  \
                "Python and C++ disagree on " #Args "::" #field)

// Derived Args are not "standard layout", but without virtual bases their offsets are fixed.
#pragma nv_diag_suppress offset_in_non_POD_nonstandard
#pragma GCC diagnostic ignored "-Winvalid-offsetof"
