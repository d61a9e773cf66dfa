// Rounds fp32 values to an output type. Each returns the bits of one element, or of two neighbours.
#pragma once

#include "common/decode.cuh"

namespace nvfp4 {

template <class Out>
__device__ inline auto rounded_bits(float value) {
  return bit_cast<std::conditional_t<sizeof(Out) == 2, uint16_t, uint32_t>>(Out(value));
}

template <class Out>
__device__ inline auto rounded_bits(float first, float second) {
  if constexpr (sizeof(Out) == 4) {
    return float2{first, second};
  } else if constexpr (kIsHalf<Out>) {
    return bit_cast<uint32_t>(__floats2half2_rn(first, second));
  } else {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(first, second));
  }
}

}  // namespace nvfp4
