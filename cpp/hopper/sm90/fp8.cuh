// Decodes FP8 (e4m3) weights in the true order of K, so thread t of a quad takes pair t of eight.
#pragma once

#include "common/fp8.cuh"
#include "hopper/sm90/config.cuh"

namespace nvfp4::sm90 {

// Selects the kernel for scales by block. It is separate because they make decoding 25% dearer.
template <class C>
struct WithFp8Blocks : C {
  static constexpr bool kHasFp8Blocks = true, kLocatesEarly = C::kTokens < 128;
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
      fragment[r] = multipliers[r].decode(bytes.x, bytes.y, threadIdx.x % 4);
      fragment[r + 2] = multipliers[r].decode(bytes.z, bytes.w, threadIdx.x % 4);
    }
  }
};

}  // namespace nvfp4::sm90
