// Adds a cluster's split-K sums through distributed shared memory, in a fixed order.
#pragma once

#include "common/sums.cuh"
#include "hopper/sm90/config.cuh"

namespace nvfp4::sm90 {

// CTA w % split of the cluster finishes the rows of warp w, and the others send it their sums.
template <class C>
struct SplitSum {
  static constexpr int kVectors = C::kTokens / 8;  // of four sums, per thread
  static constexpr int kWarpBytes = kVectors * 32 * sizeof(float4);

  __host__ __device__ static int inbox_bytes(const Divisor& split) {
    return (C::kTeamWarps + split.value - 1) / split * (split.value - 1) * kWarpBytes;
  }
  __device__ static bool overlays_rings(const Divisor& split) {
    return inbox_bytes(split) > C::kInboxVectors * sizeof(float4);
  }
  static bool fits(const Divisor& split) {
    return inbox_bytes(split) <=
           C::kPackedSlots * C::kPackedBytes + C::kPanelSlots * C::kPanelsBytes;
  }

  __device__ static void init(typename C::Shared& shared, const Divisor& split) {
    const int owned_warps = (C::kTeamWarps - blockIdx.x % split + split.value - 1) / split;
    shared.partial_sums_landed.init(1);
    shared.partial_sums_landed.arrive_and_expect_tx(owned_warps * (split.value - 1) * kWarpBytes);
  }

  // Every thread calls this. A CTA may be sent sums once all its threads have arrived at the
  // cluster's barrier, or exited. If the inbox does not overlay the rings, they can arrive at once.
  __device__ static void open_inbox(const Divisor& split) {
    if (split.value > 1 && !overlays_rings(split)) cluster_arrive();
  }

  // Warps that have no sums call this, because each arrival must be followed by a wait.
  __device__ static void wait_without_sums(const Divisor& split) {
    __syncwarp();
    if (split.value > 1 && !overlays_rings(split)) cluster_wait();
  }

  // Narrow tiles build this before the mainloop, so that little is left to compute after it.
  __device__ SplitSum(typename C::Shared& shared, const Divisor& split)
      : overlays_(overlays_rings(split)) {
    const int warp = threadIdx.x / 32, rank = blockIdx.x % split, owner = warp % split;
    const float4* mine = inbox_of(shared, split) + (rank - (rank > owner)) * kVectors * 32;
    address_ = cute::set_block_rank(cute::cast_smem_ptr_to_uint(mine), owner);
    barrier_at_ =
        rank == owner
            ? 0
            : cute::set_block_rank(cute::cast_smem_ptr_to_uint(&shared.partial_sums_landed), owner);
    asm volatile("" : "+r"(address_), "+r"(barrier_at_));
  }

  // Returns whether this warp of team 0 is to finish its rows.
  __device__ bool keep_or_send(const float (&sums)[kVectors * 4]) const {
    if (overlays_) cluster_arrive();
    cluster_wait();
    if (__all_sync(~0u, barrier_at_ == 0)) return true;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      asm volatile(
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
          "[%5];" ::"r"(address_ + v * 512),
          "f"(sums[4 * v]), "f"(sums[4 * v + 1]), "f"(sums[4 * v + 2]), "f"(sums[4 * v + 3]),
          "r"(barrier_at_)
          : "memory");
    }
    return false;
  }

  __device__ static void receive(typename C::Shared& shared, const Divisor& split,
                                 float (&sums)[kVectors * 4]) {
    const float4* inbox = inbox_of(shared, split);
    shared.partial_sums_landed.wait(0);
#pragma unroll 1
    for (int sender = 1; sender < split.value; ++sender, inbox += kVectors * 32) {
      add_vectors(sums, inbox, 32);
    }
  }

 private:
  // Returns this thread's place in the inbox of the CTA that finishes its rows.
  __device__ static float4* inbox_of(typename C::Shared& shared, const Divisor& split) {
    return (overlays_rings(split) ? reinterpret_cast<float4*>(&shared) : shared.inbox) +
           threadIdx.x / 32 / split * (split.value - 1) * kVectors * 32 + threadIdx.x % 32;
  }

  uint32_t address_, barrier_at_;  // in the finishing CTA; barrier_at_ is 0 if that is this one
  bool overlays_;
};

}  // namespace nvfp4::sm90
