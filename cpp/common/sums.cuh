// Moves a thread's accumulators to and from memory.
#pragma once

#include "common/barrier.cuh"
#include "common/rounding.cuh"

namespace nvfp4 {

template <int kSums>
__device__ inline void put_vectors(const float (&sums)[kSums], float4* parts, int stride) {
#pragma unroll
  for (int v = 0; v < kSums / 4; ++v) {
    parts[v * stride] = {sums[4 * v], sums[4 * v + 1], sums[4 * v + 2], sums[4 * v + 3]};
  }
}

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

// Adds all teams' sums into team 0's. Set `reuse` if an earlier tile's may still be being read.
template <class C, int kSums>
__device__ inline void add_teams(typename C::Shared& shared, int team, bool reuse,
                                 float (&sums)[kSums]) {
  constexpr int kVectors = kSums / 4;
  if constexpr (C::kTeams > 1) {
    float4* own = shared.team_sums + threadIdx.x % C::kTeamThreads;
    auto sync_teams = [&] { sync_named(C::kTeams * C::kTeamThreads, 0); };
    if (reuse) sync_teams();
    if (team > 0) put_vectors(sums, own + (team - 1) * kVectors * C::kTeamThreads, C::kTeamThreads);
    sync_teams();
#pragma unroll
    for (int other = 0; other < C::kTeams - 1; ++other) {
      if (team == 0) add_vectors(sums, own + other * kVectors * C::kTeamThreads, C::kTeamThreads);
    }
  }
}

// Returns whether every even column can be stored together with the next.
template <class Out>
__host__ __device__ inline bool has_aligned_pairs(const Output& out, int columns) {
  return out.column_stride == 1 && (columns | out.row_stride | out.batch_stride) % 2 == 0 &&
         uintptr_t(out.data) % (2 * sizeof(Out)) == 0;
}

// These stores are predicated by hand. The compiler would branch around each, and serialize them.
#define NVFP4_STORE_IF_LESS(rest, ...)                                                        \
  asm volatile("{ .reg .pred p; setp.lt.s32 p, %0, %1; @p st.global" rest "; }" ::"r"(index), \
               "r"(count), "l"(address), __VA_ARGS__)
__device__ inline void store_if_less(int index, int count, char* address, uint16_t bits) {
  NVFP4_STORE_IF_LESS(".b16 [%2], %3", "h"(bits));
}
__device__ inline void store_if_less(int index, int count, char* address, uint32_t bits) {
  NVFP4_STORE_IF_LESS(".b32 [%2], %3", "r"(bits));
}
__device__ inline void store_if_less(int index, int count, char* address, float2 two) {
  NVFP4_STORE_IF_LESS(".v2.f32 [%2], {%3, %4}", "f"(two.x), "f"(two.y));
}
#undef NVFP4_STORE_IF_LESS

}  // namespace nvfp4
