// Fits a global scale to one row, so that its largest value gets the largest code and block scale.
#pragma once

#include <cstdint>

namespace nvfp4 {

// Returns the scale of the row that this CTA holds. `largest` is the maximum Block::largest() of
// the thread. The whole CTA must call this, and only once.
__device__ inline float fit_to_row(uint32_t largest) {
  __shared__ uint32_t warp_maxima[32];
  const unsigned lane = threadIdx.x % 32;
  largest = __reduce_max_sync(~0u, largest);
  if (lane == 0) warp_maxima[threadIdx.x / 32] = largest;
  __syncthreads();
  largest = __reduce_max_sync(~0u, lane < blockDim.x / 32 ? warp_maxima[lane] : 0);
  return __uint_as_float(largest) * (1 / (6.f * 448.f));
}

}  // namespace nvfp4
