// Flags by which a warp tells a warp of a later CTA that its partial sums are in the workspace.
//
// The GPU starts CTAs in the order of their index, so waiting for an earlier CTA cannot deadlock.
//
// The workspace is never cleared. A flag is set while it equals a 64-bit key made from its own
// address, which other data matches by a chance of 2^-64, and its reader clears it again. All lanes
// write it, because after a branch on the lane ptxas uses no uniform registers in the mainloop.
#pragma once

#include <cstdint>

namespace nvfp4 {

__device__ inline uint64_t key_of(const uint64_t* flag) {
  return 0x9D2C5680F3A7B1E5 ^ reinterpret_cast<uintptr_t>(flag);
}

// Makes all that the warp has stored visible to whoever sees a flag that it sets afterwards.
__device__ inline void publish_stores() {
  __syncwarp();
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
}

__device__ inline void set_flag(uint64_t* flag) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(flag), "l"(key_of(flag)) : "memory");
}

// Waits until every lane's flag is set, and clears them. A whole warp must call this.
__device__ inline void take_flag(uint64_t* flag) {
  uint64_t seen;
  do {
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(flag) : "memory");
  } while (__any_sync(~0u, seen != key_of(flag)));
  *flag = 0;
}

}  // namespace nvfp4
