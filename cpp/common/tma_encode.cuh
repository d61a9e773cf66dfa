// Encodes every TMA descriptor, CUTLASS's too, so that failures are reported and a bug is avoided.
#pragma once

#include <cuda.h>

#include <utility>

#include "common/abi.h"

namespace nvfp4 {

// CUTLASS only prints a failed encoding and carries on, so the failure waits here to be collected.
inline thread_local Status pending_tma_failure = nullptr;

inline Status take_tma_failure() { return std::exchange(pending_tma_failure, nullptr); }

// Drivers up to CUDA 13.1 may set a descriptor bit that makes TMA fault now and then on a tensor
// of less than 128 KB. CUTLASS clears it only from 4.3.4 on.
inline void avoid_small_tensor_bug(CUtensorMap& map, uint64_t span_bytes) {
  static const bool affected = [] {
    int version = 0;
    cudaDriverGetVersion(&version);
    return version <= 13010;
  }();
  if (affected && span_bytes < 128 * 1024) map.opaque[1] &= ~(1ull << 21);
}

inline int bits_of(CUtensorMapDataType type) {
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8:
      return 8;
    case CU_TENSOR_MAP_DATA_TYPE_UINT16:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16:
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16:
      return 16;
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT32:
      return 32;
    case CU_TENSOR_MAP_DATA_TYPE_UINT64:
      return 64;
    default:  // the only other type in use is packed FP4
      return 4;
  }
}

template <class... Rest>
CUresult encode_tma(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                    const cuuint64_t* sizes, const cuuint64_t* strides, Rest... rest) {
  static const auto encode =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const CUresult result =
      encode ? encode(map, type, rank, address, sizes, strides, rest...) : CUDA_ERROR_NOT_SUPPORTED;
  if (result != CUDA_SUCCESS) {
    pending_tma_failure = "the CUDA driver could not encode a TMA descriptor";
    return result;
  }
  uint64_t span_bytes = sizes[0] * bits_of(type) / 8;
  for (cuuint32_t i = 1; i < rank; ++i) span_bytes += (sizes[i] - 1) * strides[i - 1];
  avoid_small_tensor_bug(*map, span_bytes);
  return result;
}

}  // namespace nvfp4
