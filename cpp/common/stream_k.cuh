// The stream-K reduction: one CTA collects a tile's partial sums from CTAs with lower indices.
//
// The sums pass from warp to warp through mailboxes in the workspace. A CTA sends before it waits
// for anything, and only to later CTAs, so the grid need not be resident all at once.
#pragma once

#include "common/flag.cuh"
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
    publish_stores();
#pragma unroll 1
    for (unsigned each = blockIdx.x; each <= mailbox; each += max(assistants, 1u)) {
      set_flag(flag_of(params.args, each));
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
      take_flag(flag_of(params.args, mailbox));
      add_vectors(sums, sums_of(params.args, mailbox), C::kTeamThreads);
    } while (!schedule.assistants && ++mailbox < blockIdx.x);
  }

 private:
  __device__ static uint64_t* flag_of(const GemmArgs& args, unsigned mailbox) {
    return static_cast<uint64_t*>(args.workspace) + mailbox * 16 + threadIdx.x / 32;
  }
  __device__ static float4* sums_of(const GemmArgs& args, unsigned mailbox) {
    return static_cast<float4*>(args.workspace) + flag_bytes(args) / sizeof(float4) +
           mailbox * C::kTileVectors + threadIdx.x;
  }
};

}  // namespace nvfp4
