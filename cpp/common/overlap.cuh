// Lets an expert layer's second product begin while the first is finishing its last experts.
//
// Both take the experts in order. Each warp of the first reports once, when it has finished those
// before `late_group`: a report waits for the warp's stores, which is too slow for every tile. This
// cannot deadlock, because the second's CTAs start only after all of the first's have started.
#pragma once

#include "common/launch.cuh"

namespace nvfp4 {

// routing.cuh initializes this in global memory.
struct Overlap {
  int32_t late_group, reports_due;

  // A whole warp must call this.
  __device__ void report() {
    __syncwarp();
    if (threadIdx.x % 32 != 0) return;
    asm volatile("red.release.gpu.global.add.s32 [%0], -1;" ::"l"(&reports_due) : "memory");
  }

  // Waits until TMA may read this group's rows. Returns the first group that needs another wait.
  __device__ int wait_for(int group) const {
    if (group >= late_group) {
      wait_for_predecessor();
      return INT32_MAX;
    }
    for (int due = 1; due != 0;) {
      asm volatile("ld.acquire.gpu.global.s32 %0, [%1];"
                   : "=r"(due)
                   : "l"(&reports_due)
                   : "memory");
    }
    asm volatile("fence.proxy.async.global;" ::: "memory");
    __syncwarp();
    return late_group;
  }
};

}  // namespace nvfp4
