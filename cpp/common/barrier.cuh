// CUTLASS's barriers and fences, each with a compiler fence.
//
// Before 4.3.0 their asm has no "memory" clobber, so the compiler may move a load or a store across
// one. Kernels use these, and never CUTLASS's own.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

namespace nvfp4 {

// Stops the compiler from moving memory accesses across this point, and emits no instruction.
__device__ inline void compiler_fence() { asm volatile("" ::: "memory"); }

template <class Operation>
__device__ inline void fenced(Operation operation) {
  compiler_fence();
  operation();
  compiler_fence();
}

// An mbarrier in shared memory.
class Barrier {
  cutlass::arch::ClusterTransactionBarrier barrier_;

 public:
  __device__ uint64_t* raw() { return reinterpret_cast<uint64_t*>(&barrier_); }

  __device__ void init(uint32_t arrivals) {
    fenced([&] { barrier_.init(arrivals); });
  }
  __device__ void wait(uint32_t phase) {
    fenced([&] { barrier_.wait(phase); });
  }
  __device__ void arrive() {
    fenced([&] { barrier_.arrive(); });
  }
  __device__ void arrive_and_expect_tx(uint32_t bytes) {
    fenced([&] { barrier_.arrive_and_expect_tx(bytes); });
  }
  // Arrives once this thread's earlier cp.async copies have landed.
  __device__ void arrive_after_copies() {
    fenced([&] { cutlass::arch::cpasync_barrier_arrive_noinc(raw()); });
  }
};

__device__ inline void fence_barrier_init() {
  fenced([] { cutlass::arch::fence_barrier_init(); });
}
__device__ inline void fence_async_proxy() {
  fenced([] { cutlass::arch::fence_view_async_shared(); });
}
__device__ inline void sync_named(uint32_t threads, uint32_t id) {
  fenced([=] { cutlass::arch::NamedBarrier::sync(threads, id); });
}
__device__ inline void cluster_arrive() {
  fenced([] { cute::cluster_arrive_relaxed(); });
}
__device__ inline void cluster_wait() {
  fenced([] { cute::cluster_wait(); });
}

}  // namespace nvfp4
