// Stream-K: the block that has a tile's last chunk collects the sums of the blocks before it.
//
// They go through the workspace, warp to warp. A block hands on at most once, before it waits for
// anything, and only to a later block. The GPU starts blocks in the order of their index, so the
// grid need not be resident all at once.
//
// The workspace is never cleared. A flag is raised while it equals a 64-bit key made from its own
// address, which other data matches by a chance of 2^-64, and its reader lowers it again.
#pragma once

#include "sm90/reduce.cuh"
#include "sm90/schedule.cuh"

namespace nvfp4::sm90 {

template <class C>
struct StreamedSums {
  static constexpr int kVectors = C::kTokens / 8;  // of four sums, per thread

  // The workspace holds a flag for each warp of each SM, then their sums.
  __host__ __device__ static int64_t flag_bytes(const GemmArgs& args) {
    return args.queue.sm_count * 128;
  }
  static int64_t workspace_bytes(const Args& args) {
    if (!args.streamed) return 0;
    return flag_bytes(args) + args.queue.sm_count * C::kTileVectors * sizeof(float4);
  }

  __device__ static void hand_on(const GemmArgs& args, const float (&sums)[kVectors * 4]) {
    float4* parts = sums_of(args, blockIdx.x);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      __stcg(parts + v * C::kTeamThreads,
             {sums[4 * v], sums[4 * v + 1], sums[4 * v + 2], sums[4 * v + 3]});
    }
    __syncwarp();
    uint64_t* flag = flag_of(args, blockIdx.x);
    if (threadIdx.x % 32 == 0) {
      asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(flag), "l"(key(flag)) : "memory");
    }
  }

  __device__ static void collect(const Params<C>& params, int chunks, float (&sums)[kVectors * 4]) {
#pragma unroll 1
    for (unsigned block = blockIdx.x - 1; chunks > 0; --block) {
      uint64_t *flag = flag_of(params.args, block), seen;
      do {
        asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(flag) : "memory");
      } while (__any_sync(~0u, seen != key(flag)));
      if (threadIdx.x % 32 == 0) *flag = 0;
      add_vectors(sums, sums_of(params.args, block), C::kTeamThreads);
      chunks -= params.schedule.share + (block < params.schedule.longer_shares);
    }
  }

 private:
  __device__ static uint64_t key(const uint64_t* flag) {
    return 0x9D2C5680F3A7B1E5 ^ reinterpret_cast<uintptr_t>(flag);
  }
  __device__ static uint64_t* flag_of(const GemmArgs& args, unsigned block) {
    return static_cast<uint64_t*>(args.workspace) + block * 16 + threadIdx.x / 32;
  }
  __device__ static float4* sums_of(const GemmArgs& args, unsigned block) {
    return static_cast<float4*>(args.workspace) + flag_bytes(args) / sizeof(float4) +
           block * C::kTileVectors + threadIdx.x;
  }
};

}  // namespace nvfp4::sm90
