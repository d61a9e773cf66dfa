// The prologue of sm90, which a CTA runs before it waits for the predecessor. The CTA that starts
// last also ends last, so any time spent here adds to the whole call.
#pragma once

#include "hopper/sm90/split_k.cuh"
#include "hopper/tma.cuh"

namespace nvfp4::sm90 {

// A thread initializes barriers one at a time, so three producer warps share the work.
template <class C>
__device__ inline void init_barriers(const Params<C>& params, typename C::Shared& shared,
                                     int warp) {
  constexpr int kWarps = 3, kPanelProducers = C::kStages ? 4 : 1;
  const bool gathers = params.scale_route == ScaleRoute::kGathered;
  if (!cute::elect_one_sync()) return;
#pragma unroll 1
  for (int slot = warp; slot < max(C::kPackedSlots, C::kPanelSlots); slot += kWarps) {
    shared.packed_ring.init(
        slot, 1 + gathers * kGatherers + C::kOneRing * kPanelProducers,
        C::kTeamWarps * releasing_lanes(params.scale_route) + C::kDecodes * kWarpgroup);
    if (!C::kOneRing) shared.second_ring.init(slot, kPanelProducers, C::kTeamWarps);
    if (C::kStages && slot < C::kPanelSlots) {
      shared.panels_landed[slot].init(1 + C::kDecodes * kGatherers);
    }
  }
  if (warp == kWarps - 1) SplitSum<C>::init(shared, params.schedule.split);
  fence_barrier_init();
}

// The first read of each 64 bytes of the parameters misses the cache, so each warp reads one line.
template <class C>
__device__ inline uint32_t warm_parameters(const Params<C>& params, int warp) {
  constexpr int kLines = (sizeof(params) - sizeof(params.maps)) / 64;
  return reinterpret_cast<const uint32_t*>(&params.scale_route)[min(warp, kLines - 1) * 16];
}

// The math threads run this while TMA still waits for its descriptors. Prefetching more than two
// chunks would delay the first.
template <class C>
__device__ inline void prefetch_weights(const FusedArgs& args, const Work& work) {
  const unsigned in_tile = threadIdx.x % C::kRows, line = threadIdx.x / C::kRows;
  const unsigned columns = C::kRows >> is_gated<C>(args);
  const Operand& weights = in_tile >= columns ? args.up : args.b;
  const unsigned row = min(work.first_row + (in_tile & columns - 1), args.n - 1u);
  const unsigned byte = (work.first_chunk * C::kBoxes + line) * 128;
  if (line < (C::kTokens <= 32 ? 2 : C::kBoxes) && byte < args.k >> !C::kIsFp8) {
    prefetch_to_l2(weights.row(work.batch, row) + byte);
  }
  if (!C::kIsFp8 && line == 2 * C::kTeams - 1) {
    const unsigned group = min(work.first_chunk * 4 + in_tile % 4, (args.k - 1u) / 64);
    prefetch_to_l2(weights.scales.row(work.batch, row) + group * weights.scales.group_stride);
  }
}

// Every thread of the CTA must call this.
template <class C>
__device__ inline Progress prologue(const Params<C>& params, typename C::Shared& shared, int warp) {
  const TensorMaps& maps = params.maps;
  const uint32_t warmed = warm_parameters(params, warp);
  if (warp / 4 == C::kMathGroups) {
    if (threadIdx.x % kWarpgroup == 0) {
      cute::prefetch_tma_descriptor(&maps.activations);
      cute::prefetch_tma_descriptor(&maps.weights);
      if (C::has_scale_boxes(params.scale_route)) cute::prefetch_tma_descriptor(&maps.scales);
      if (is_gated<C>(params.args)) cute::prefetch_tma_descriptor(&maps.up_weights);
    }
    if (warp % 4 > 0) init_barriers<C>(params, shared, warp % 4 - 1);
  }
  const Progress progress = params.schedule.begin(blockIdx.x);
  if (warp / 4 < C::kMathGroups) prefetch_weights<C>(params.args, progress.work);
  // The compiler would drop a read that nothing uses.
  if (cute::elect_one_sync()) *static_cast<volatile uint32_t*>(&shared.discarded[warp]) = warmed;
  __syncthreads();
  return progress;
}

}  // namespace nvfp4::sm90
