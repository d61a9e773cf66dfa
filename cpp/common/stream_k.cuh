// The stream-K reduction: one CTA collects a tile's partial sums from CTAs with lower indices.
//
// The sums pass from warp to warp through mailboxes in the workspace. A CTA sends before it waits
// for anything, and only to later CTAs. The GPU starts CTAs in the order of their index, so the
// grid need not be resident all at once.
//
// The workspace is never cleared. A flag is set while it equals a 64-bit key made from its own
// address, which other data matches by a chance of 2^-64, and its reader clears it again. All lanes
// write it, because after a branch on the lane ptxas uses no uniform registers in the mainloop.
#pragma once

#include "common/schedule.cuh"
#include "common/sums.cuh"

namespace nvfp4 {

template <class C>
struct StreamedSums {
  static constexpr int kVectors = C::kTokens / 8;  // of four sums, per thread

  // There is a mailbox for each SM. Their flags come first, one for each warp, and then their sums.
  __host__ __device__ static int64_t flag_bytes(const GemmArgs& args) {
    return args.queue.sm_count * 128;
  }
  static int64_t workspace_bytes(const ScheduleArgs& args) {
    if (!args.streamed && !args.assisted_chunks) return 0;
    return flag_bytes(args) + args.queue.sm_count * C::kTileVectors * sizeof(float4);
  }

  template <class Params>
  __device__ static void send(const Params& params, unsigned mailbox,
                              const float (&sums)[kVectors * 4]) {
    float4* parts = sums_of(params.args, mailbox);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      __stcg(parts + v * C::kTeamThreads,
             {sums[4 * v], sums[4 * v + 1], sums[4 * v + 2], sums[4 * v + 3]});
    }
    // The fence takes a microsecond or more, so an assistant sets all its flags at the end.
    const unsigned assistants = params.schedule.assistants;
    if (assistants && mailbox + assistants < params.schedule.tiles) return;
    __syncwarp();
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
#pragma unroll 1
    for (unsigned each = blockIdx.x; each <= mailbox; each += max(assistants, 1u)) {
      uint64_t* flag = flag_of(params.args, each);
      asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(flag), "l"(key(flag)) : "memory");
    }
  }

  template <class Params>
  __device__ static void collect(const Params& params, int chunks, float (&sums)[kVectors * 4]) {
    if (chunks == 0) return;
    const Schedule<C>& schedule = params.schedule;
    unsigned mailbox = blockIdx.x;
    if (schedule.assistants) {
      mailbox = (mailbox - schedule.assistants) / schedule.split;
    } else {
#pragma unroll 1
      while (chunks > 0) chunks -= schedule.share + (--mailbox < schedule.longer_shares);
    }
    // The first mailbox was filled at the start of its CTA's share, so it is ready the soonest.
#pragma unroll 1
    do {
      uint64_t *flag = flag_of(params.args, mailbox), seen;
      do {
        asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(flag) : "memory");
      } while (__any_sync(~0u, seen != key(flag)));
      *flag = 0;
      add_vectors(sums, sums_of(params.args, mailbox), C::kTeamThreads);
    } while (!schedule.assistants && ++mailbox < blockIdx.x);
  }

 private:
  __device__ static uint64_t key(const uint64_t* flag) {
    return 0x9D2C5680F3A7B1E5 ^ reinterpret_cast<uintptr_t>(flag);
  }
  __device__ static uint64_t* flag_of(const GemmArgs& args, unsigned mailbox) {
    return static_cast<uint64_t*>(args.workspace) + mailbox * 16 + threadIdx.x / 32;
  }
  __device__ static float4* sums_of(const GemmArgs& args, unsigned mailbox) {
    return static_cast<float4*>(args.workspace) + flag_bytes(args) / sizeof(float4) +
           mailbox * C::kTileVectors + threadIdx.x;
  }
};

}  // namespace nvfp4
