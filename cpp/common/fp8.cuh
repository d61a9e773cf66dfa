// Decodes FP8 (e4m3) weights to fp16 or bf16.
//
// As with e2m1 (see decode.cuh), moving the bits gives the value times a power of two, which a
// multiply undoes exactly. A scale for each row or tensor is b's global scale. Scales for blocks
// arrive as one float for every 64 values, and go into that multiply.
#pragma once

#include "common/rounding.cuh"

namespace nvfp4 {

// Holds a float as the sum of two 16-bit floats, so that a weight is in effect rounded only once.
template <class T, bool kHasLow>
struct Fp8Multiplier {
  Pair<T> parts;  // high, then low

  // `scale` must be less than 255.
  __device__ static Fp8Multiplier of(float scale) {
    scale *= kIsHalf<T> ? 0x1p8f : 0x1p120f;
    return {bit_cast<Pair<T>>(rounded_bits<T>(scale, scale - float(T(scale))))};
  }

  __device__ Fp8Multiplier from_thread_of_quad(int thread) const {
    return {bit_cast<Pair<T>>(__shfl_sync(~0u, bit_cast<uint32_t>(parts), thread, 4))};
  }

  // Decodes bytes 2 index and 2 index + 1 of these eight.
  __device__ uint32_t decode(uint32_t first, uint32_t second, unsigned index) const {
    uint32_t extended;  // both bytes sign-extended to 16 bits, which __byte_perm cannot do
    asm("prmt.b32 %0, %1, %2, %3;"
        : "=r"(extended)
        : "r"(first), "r"(second), "r"(index * 0x2222 + 0x9180));
    const auto values =
        bit_cast<Pair<T>>(kIsHalf<T> ? extended << 7 & 0xBF80BF80 : extended << 4 & 0x87F087F0);
    const Pair<T> high = broadcast(parts, 0), low = broadcast(parts, 1);
    return bit_cast<uint32_t>(kHasLow ? __hfma2(values, high, __hmul2(values, low))
                                      : __hmul2(values, high));
  }
};

}  // namespace nvfp4
