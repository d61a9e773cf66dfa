// Decodes FP8 (e4m3) weights, in the true order of K.
//
// As with e2m1 (see common/decode.cuh), moving the bits gives the value times a power of two, which
// a multiply undoes exactly. A scale for each row or tensor is b's global scale. Scales for blocks
// arrive as one float for every 64 values, and go into that multiply.
#pragma once

#include "common/decode.cuh"
#include "common/sums.cuh"
#include "hopper/sm90/config.cuh"

namespace nvfp4::sm90 {

// Selects the kernel for scales by block. It is separate because they make decoding 25% dearer.
template <class C>
struct WithFp8Blocks : C {
  static constexpr bool kHasFp8Blocks = true, kLocatesEarly = C::kTokens < 128;
};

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

  // Decodes bytes 2t and 2t + 1 of these eight, for thread t of a quad.
  __device__ uint32_t decode(uint32_t first, uint32_t second) const {
    uint32_t extended;  // both bytes sign-extended to 16 bits, which __byte_perm cannot do
    asm("prmt.b32 %0, %1, %2, %3;"
        : "=r"(extended)
        : "r"(first), "r"(second), "r"(threadIdx.x % 4 * 0x2222 + 0x9180));
    const auto values =
        bit_cast<Pair<T>>(kIsHalf<T> ? extended << 7 & 0xBF80BF80 : extended << 4 & 0x87F087F0);
    const Pair<T> high = broadcast(parts, 0), low = broadcast(parts, 1);
    return bit_cast<uint32_t>(kHasLow ? __hfma2(values, high, __hmul2(values, low))
                                      : __hmul2(values, high));
  }
};

template <class C>
struct Fp8Weights {
  using Multiplier = Fp8Multiplier<typename C::T, C::kHasFp8Blocks>;
  Multiplier own[2], multipliers[2];  // each thread of a quad works out one of a chunk's four

  template <class Offsets>
  __device__ void decode(const typename C::Packed& chunk, const Offsets& offsets, int step,
                         uint32_t (&fragment)[4]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if constexpr (C::kHasFp8Blocks) {
        if (step == 0) own[r] = Multiplier::of(bit_cast<float>(offsets.own_group(chunk, r)));
        if (step % 4 == 0) multipliers[r] = own[r].from_thread_of_quad(step / 4);
      } else {
        multipliers[r] = Multiplier::of(1);
      }
      const uint4 bytes = offsets.unit(chunk, r, step % 8, step / 8);
      fragment[r] = multipliers[r].decode(bytes.x, bytes.y);
      fragment[r + 2] = multipliers[r].decode(bytes.z, bytes.w);
    }
  }
};

}  // namespace nvfp4::sm90
