// Multiplies any number of 16-bit tokens by NVFP4 or FP8 weights, on cp.async and mma.sync.
//
// A CTA computes kRows weight rows x kTokens tokens. All its threads copy the checkpoint's own
// bytes and the tokens into a ring of stages in shared memory, and each warp decodes its weights
// from there into registers. The warps divide the tile's rows and each stage's K. In a
// 64 x 16 tile with warps of 32 x 16, and stages 256 deep:
//
//   warp w               takes rows 16 (w % 2) to + 15 of each half of the tile, and the 128 values
//                        of K from 128 (w / 2) of each stage
//   its quad g           reads rows g and g + 8 of those in each half, and tokens g and g + 8
//   that quad's thread t reads the 16 values from 16 t of every 64, which share one scale
//
// Under a gate, the tile's first half is rows of b, and its second half is the same rows of `up`.
//
// Codes must be aligned to 8 bytes, FP8 weights and tokens to 16, and blocked scales to 4.
#pragma once

#include "portable/sm80/epilogue.cuh"
#include "portable/sm80/load.cuh"
#include "portable/sm80/mainloop.cuh"
#include "portable/sm80/prefetch.cuh"

namespace nvfp4::sm80 {

template <class C, bool kRagged>
__global__ void __launch_bounds__(C::kThreads, C::kCtasPerSm)
    kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) uint8_t ring[];
  __shared__ Terms<C> terms;
  const Args& args = params.args;

  // The successor may read the routing without a wait (see combine.cuh), so wait for it first.
  if (args.groups.exist()) wait_for_predecessor();
  let_successor_start();
  const Schedule& schedule = params.schedule;
  Work work = {};
  const unsigned tile = schedule.find_part<C>(args, work);
  if (schedule.is_one_band) prefetch_weights<C>(args, tile / schedule.last_band, work);
  schedule.find_place<C>(args, tile, work);
  if (work.tokens <= 0) return;
  if (threadIdx.x == 0) terms.work = work;
  Loader<C, kRagged> loader(params, work, ring);
  wait_for_predecessor();

  // Loads return in order, so behind the ring's copies these would wait for all of its stages.
  const TermBits<C> bits(args, work);
  const unsigned ring_bytes = args.stages * C::kStageBytes;
#pragma unroll 1
  for (unsigned stage = 0; stage < ring_bytes - C::kStageBytes; stage += C::kStageBytes) {
    loader.load_burst(stage, 0, 1);
    loader.commit();
  }
  bits.store(args, terms);

  WarpTile<C> warp_tile(args, work);
  unsigned reading = 0, writing = ring_bytes - C::kStageBytes;
#pragma unroll 1
  for (int left = work.end_k - work.first_k; left > 0; left -= C::kDepth) {
    wait_for_copies(args.stages - 2);
    __syncthreads();  // Now one stage is full, and every warp has finished with the one before it.
    // All the copies at once would hold up the reads of shared memory, so they go between the MMAs.
    warp_tile.template multiply<kRagged>(
        ring + reading, [&](int burst, int bursts) { loader.load_burst(writing, burst, bursts); });
    loader.commit();
    writing = reading;
    reading = reading + C::kStageBytes == ring_bytes ? 0 : reading + C::kStageBytes;
  }
  wait_for_copies(0);
  __syncthreads();
  Epilogue<C>(params, terms.work, ring).run(warp_tile, terms);
}

template <class C, bool kRagged>
Status launch_kernel(const Params& params) {
  const Args& args = params.args;
  const int shared_bytes = std::max(args.stages * C::kStageBytes, Epilogue<C>::kSharedBytes);
  if (Status failure = allow_all_shared_memory<kernel<C, kRagged>>(args.queue, sizeof(Terms<C>))) {
    return failure;
  }
  return launch(kernel<C, kRagged>, {params.schedule.ctas, C::kThreads, shared_bytes}, args.queue,
                params);
}

template <class C>
Status run(const Args& args) {
  if (args.stages < 2 || args.stages > kMostStages) return "stages must be from 2 to 4";
  if (args.split < 1 || args.split > 32) return "split must be from 1 to 32";
  if (!Schedule::fits<C>(args)) return "the problem needs more than 2^31 - 1 thread blocks";
  const Params params = {
      args,
      Schedule::of<C>(args),
      {args.b.row_stride, (args.is_gated() ? args.up : args.b).row_stride},
      has_aligned_fours(args.out, args.n) && has_aligned_fours(args.residual, args.n),
      is_plain<typename C::T>(args)};
  if (args.workspace_bytes_wanted) {
    *args.workspace_bytes_wanted = params.schedule.mailboxes() * Mailbox<C>::kBytes;
    return nullptr;
  }
  if constexpr (C::kIsFp8) {
    if (!args.b.scales.data) return launch_kernel<WithoutScales<C>, false>(params);
  } else {
    if (has_ragged_rows(args)) return launch_kernel<C, true>(params);
  }
  return launch_kernel<C, false>(params);
}

}  // namespace nvfp4::sm80
