// A multistage pipeline: a ring of slots in shared memory that producers fill and consumers drain.
#pragma once

#include "common/barrier.cuh"

namespace nvfp4 {

// Arrives once for the whole warp, after all of its lanes are done.
__device__ inline void arrive_as_warp(Barrier& barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) barrier.arrive();
}

// A thread's current slot in a ring, with the barrier phase that it waits for there.
template <int kSlots>
struct Cursor {
  uint32_t slot = 0, phase = 0;

  __device__ void advance(uint32_t steps = 1) {
    slot += steps;
    if (slot >= kSlots) {
      slot -= kSlots;
      phase ^= 1;
    }
  }
};

template <int kSlots>
struct RingBarriers {
  Barrier full[kSlots], empty[kSlots];

  __device__ void init(int slot, int producer_arrivals, int consumer_arrivals) {
    if (slot >= kSlots) return;
    full[slot].init(producer_arrivals);
    empty[slot].init(consumer_arrivals);
  }
  __device__ void wait_full(const Cursor<kSlots>& at) { full[at.slot].wait(at.phase); }
  // Returns at once on the first pass round the ring.
  __device__ void wait_empty(const Cursor<kSlots>& at) { empty[at.slot].wait(at.phase ^ 1); }
};

}  // namespace nvfp4
