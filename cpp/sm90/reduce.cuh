// Adds up the parts of K: those of a block's teams, then those of a cluster's blocks. The order is
// fixed, so the bits never vary.
#pragma once

#include "common/divisor.cuh"
#include "sm90/config.cuh"

namespace nvfp4::sm90 {

template <int kSums>
__device__ inline void add_vectors(float (&sums)[kSums], const float4* parts, int stride) {
#pragma unroll
  for (int v = 0; v < kSums / 4; ++v) {
    const float4 part = parts[v * stride];
    sums[4 * v] += part.x;
    sums[4 * v + 1] += part.y;
    sums[4 * v + 2] += part.z;
    sums[4 * v + 3] += part.w;
  }
}

// Leaves the block's sums with team 0. `reuse` says that an earlier tile may still be being read.
template <class C>
__device__ inline void add_teams(typename C::Shared& shared, int team, bool reuse,
                                 float (&sums)[C::kTokens / 2]) {
  static_assert(C::kTeams <= 2, "with more, the order would depend on whose turn a tile begins");
  if constexpr (C::kTeams == 2) {
    const int thread = threadIdx.x % C::kTeamThreads;
    auto meet = [&] { sync_named(2 * C::kTeamThreads, 0); };
    if (reuse) meet();
    if (team == 1) {
#pragma unroll
      for (int v = 0; v < C::kTokens / 8; ++v) {
        shared.team_sums[v * C::kTeamThreads + thread] = {sums[4 * v], sums[4 * v + 1],
                                                          sums[4 * v + 2], sums[4 * v + 3]};
      }
    }
    meet();
    if (team == 0) add_vectors(sums, shared.team_sums + thread, C::kTeamThreads);
  }
}

// Warp w's rows are finished by block w % split of the cluster, to which the others send theirs.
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

  // A block may be sent sums once all its threads have arrived at the cluster's barrier, or exited.
  // With an inbox of its own, that is as soon as init() is done. Called by every thread.
  __device__ static void open_inbox(const Divisor& split) {
    if (split.value > 1 && !overlays_rings(split)) cluster_arrive();
  }

  // Called in place of reduce() by the other warps: an arrival must be followed by a wait.
  __device__ static void pass(const Divisor& split) {
    __syncwarp();
    if (split.value > 1 && !overlays_rings(split)) cluster_wait();
  }

  // Returns whether this warp of team 0 now holds whole sums.
  __device__ static bool reduce(typename C::Shared& shared, const Divisor& split,
                                float (&sums)[kVectors * 4]) {
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), rank = blockIdx.x % split,
              owner = warp % split;
    const bool overlays = overlays_rings(split);
    float4* inbox = (overlays ? reinterpret_cast<float4*>(&shared) : shared.inbox) +
                    warp / split * (split.value - 1) * kVectors * 32 + threadIdx.x % 32;
    if (overlays) cluster_arrive();
    cluster_wait();
    if (rank != owner) {
      const float4* mine = inbox + (rank - (rank > owner)) * kVectors * 32;
      const uint32_t address = cute::set_block_rank(cute::cast_smem_ptr_to_uint(mine), owner);
      const uint32_t barrier =
          cute::set_block_rank(cute::cast_smem_ptr_to_uint(&shared.partial_sums_landed), owner);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        asm volatile(
            "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
            "[%5];" ::"r"(address + v * 512),
            "f"(sums[4 * v]), "f"(sums[4 * v + 1]), "f"(sums[4 * v + 2]), "f"(sums[4 * v + 3]),
            "r"(barrier)
            : "memory");
      }
      return false;
    }
    shared.partial_sums_landed.wait(0);
#pragma unroll 1
    for (int sender = 1; sender < split.value; ++sender, inbox += kVectors * 32) {
      add_vectors(sums, inbox, 32);
    }
    return true;
  }
};

}  // namespace nvfp4::sm90
