// Two or more tokens against the weights on Hopper, with wgmma.
//
// Weights are wgmma's 64-row operand, decoded in registers; tokens lie on its N axis and are read
// from shared memory. A block owns kRows x kTokens outputs. Either it walks over many tiles, or
// the blocks of a cluster share one tile; see schedule.cuh.
//
//   weights -----TMA--> packed ring -----------------------------> math warpgroups --> out
//   activations -TMA--> panel ring --(staging warpgroup, in place)------^
//
// wgmma gives each thread of a quad two of every eight values along K, while a word of codes holds
// eight neighbours. One side has to be rearranged, and the Feed says which:
//
//   kDirect    the weights, by gathering bytes: dearer per weight, which many tokens hide
//   kStaged    the activations, in every block, which is cheap while they are few
//   kPrepared  the activations, once, by a launch of its own
//
// The last two also decode NVFP4 activations. A fourth, kFp8, is kDirect for e4m3 weights, which
// need no rearranging; see fp8.cuh.
//
// A gate and a residual are chosen at run time; see Fusing, and finish.cuh.
//
// K must be a multiple of 64 (for kFp8, of 16), operands 16-byte aligned, and scales 4-byte
// aligned.
#pragma once

#include "sm90/finish.cuh"
#include "sm90/gather.cuh"
#include "sm90/prepare.cuh"
#include "sm90/reduce.cuh"
#include "sm90/stage.cuh"
#include "sm90/stream.cuh"
#include "sm90/tensor_map.cuh"

namespace nvfp4::sm90 {

template <class C>
__device__ inline void init_barriers(const Params<C>& params, typename C::Shared& shared) {
  // Barriers are made one at a time, so each warp takes a share.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const bool gathers = params.maps.scale_route == ScaleRoute::kGathered;
  if (cute::elect_one_sync()) {
#pragma unroll 1
    for (int slot = warp; slot < max(C::kPackedSlots, C::kPanelSlots); slot += C::kThreads / 32) {
      constexpr int kPanelFillers = C::kStages ? 4 : 1;
      shared.packed_ring.init(
          slot, 1 + gathers * kGatherers + C::kOneRing * kPanelFillers,
          C::kTeamWarps * releasing_lanes(params.maps.scale_route) + C::kDecodes * kWarpgroup);
      if (!C::kOneRing) shared.second_ring.init(slot, kPanelFillers, C::kTeamWarps);
      if (C::kStages && slot < C::kPanelSlots) {
        shared.panels_landed[slot].init(1 + C::kDecodes * kGatherers);
      }
    }
    if (warp == C::kThreads / 32 - 1) SplitSum<C>::init(shared, params.schedule.split);
    fence_barrier_init();
  }
  __syncthreads();
  SplitSum<C>::open_inbox(params.schedule.split);
}

template <class C>
__device__ inline void compute(const Params<C>& params, typename C::Shared& shared, int team) {
  Multiplier<C> multiplier(team, params.maps.scale_route);
  const Divisor& split = params.schedule.split;
  bool follows_tile = false;
  auto start = [](const Work&) { wait_for_predecessor(); };
  params.schedule.for_each(start, [&](const Work& work) {
    const TileWriter<C> writer(params.args, work);
    float sums[C::kTokens / 2];
    multiplier.run(params, shared, work, sums);
    add_teams<C>(shared, team, follows_tile, sums);
    follows_tile = true;
    if (team == 0 && work.hands_on) {
      StreamedSums<C>::hand_on(params.args, sums);
    } else if (team == 0 && (split.value == 1 || SplitSum<C>::reduce(shared, split, sums))) {
      StreamedSums<C>::collect(params, work.chunks_to_collect, sums);
      writer.write(params, work, sums);
    }
    __syncwarp();
  });
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1) kernel(const __grid_constant__ Params<C> params) {
  const TensorMaps& maps = params.maps;
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<typename C::Shared*>(shared_bytes);
  // The shuffle tells the compiler that a warp agrees on its role.
  const int group = __shfl_sync(~0u, threadIdx.x / kWarpgroup, 0);
  const int thread = threadIdx.x % kWarpgroup;

  let_successor_start();
  if (threadIdx.x == 32) {
    cute::prefetch_tma_descriptor(&maps.weights);
    if (C::has_scale_boxes(maps.scale_route)) cute::prefetch_tma_descriptor(&maps.scales);
    cute::prefetch_tma_descriptor(&maps.activations);
    if (is_gated<C>(params.args)) cute::prefetch_tma_descriptor(&maps.up_weights);
  }
  init_barriers<C>(params, shared);

  if (group < C::kMathGroups) {
    set_register_count<C, C::kMathRegisters>();
    compute<C>(params, shared, C::kTeams == 1 ? 0 : group / (C::kRows / 64));
  } else if (group == C::kMathGroups) {
    set_register_count<C, C::kLoadRegisters>();
    const int warp = __shfl_sync(~0u, thread / 32, 0);
    if (warp >= 2) {
      gather<C>(params, shared, thread - 64);
    } else if (warp == 0) {
      if (cute::elect_one_sync()) load_weights<C>(params, shared);
    } else if constexpr (!C::kOneRing) {
      if (cute::elect_one_sync()) load_activations<C>(params, shared);
    }
  } else if constexpr (C::kStages) {
    set_register_count<C, C::kStageRegisters>();
    stage<C>(params.schedule, shared, thread);
  }
  if (group >= C::kRows / 64) SplitSum<C>::pass(params.schedule.split);
}

template <class C>
Status run_as(const Args& args) {
  constexpr int kSharedBytes = sizeof(typename C::Shared);
  static_assert(kSharedBytes <= 227 * 1024);
  constexpr bool kPrepares = C::kFeed == Feed::kPrepared;
  const int64_t sums_bytes = StreamedSums<C>::workspace_bytes(args);
  if (args.workspace_bytes_wanted) {
    *args.workspace_bytes_wanted = sums_bytes + (kPrepares ? prepared_bytes(args) : 0);
    return nullptr;
  }
  if (!Schedule<C>::fits(args)) return "the problem has more than 2^31 - 1 tiles";
  Params<C> params = {{}, Schedule<C>(args), args};
  if (!SplitSum<C>::fits(params.schedule.split))
    return "the partial sums of this split do not fit shared memory";

  if (Status failure = allow_shared_bytes<kernel<C>>(kSharedBytes)) return failure;

  int64_t token_bytes = C::kDecodes ? args.k / 2 : int64_t{args.k} * 2;
  if constexpr (kPrepares) {
    params.args.a = prepared_activations(args, static_cast<uint8_t*>(args.workspace) + sums_bytes);
    token_bytes = params.args.a.row_stride;
  }
  TensorMaps& maps = params.maps;
  maps.scale_route = C::kIsFp8 ? fp8_scale_route(args) : scale_route(args);
  auto describe_weights = [&](CUtensorMap& codes, CUtensorMap& scales, const Operand& weights) {
    const int64_t row_bytes = C::kIsFp8 ? args.k : args.k / 2;
    describe_rows(codes, weights, args.batch, args.n, row_bytes, tile_columns<C>(args));
    if (!C::has_scale_boxes(maps.scale_route)) return;
    describe_scales(scales, weights.scales, args, tile_columns<C>(args));
  };
  describe_weights(maps.weights, maps.scales, args.b);
  if (args.is_gated()) describe_weights(maps.up_weights, maps.up_scales, args.up);
  describe_rows(maps.activations, params.args.a, args.batch, args.m, token_bytes,
                params.schedule.tile_tokens);
  if (Status failure = take_tma_failure()) return failure;
  if constexpr (kPrepares) {
    if (Status failure = prepare<typename C::Input>(args, params.args.a)) return failure;
  }
  return launch(kernel<C>, {params.schedule.blocks, C::kThreads, kSharedBytes, args.split},
                args.queue, params);
}

template <class C>
Status run(const Args& args) {
  if constexpr (C::kIsFp8) {
    if (args.b.scales.data) return run_as<WithFp8Blocks<C>>(args);
  } else {
    if (args.is_gated() || args.residual.data) return run_as<Fusing<C>>(args);
  }
  return run_as<C>(args);
}

}  // namespace nvfp4::sm90
