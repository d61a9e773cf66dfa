// Many tokens against the weights on Hopper, with wgmma.
//
// Weights are wgmma's 64-row operand, decoded in registers; tokens lie on its N axis and are read
// from shared memory. A block owns kRows x kTokens outputs. Either it walks over many tiles, or
// the k_split blocks of a cluster share one tile and add their sums through shared memory.
//
//   global --TMA, cp.async--> packed ring --------------------------> math warpgroups --> out
//      |                           '--> staging warpgroup (kDecoded)        ^
//      |                                       v                            |
//      '---TMA-------------------------> panel ring ------------------------'
//                                          '--> staging warpgroup, in place (kTransposed)
//
// wgmma gives each thread of a quad two of every eight values along K, while a word of codes holds
// eight neighbours. One side has to be rearranged, and the Feed says which:
//
//   kDirect      the weights, by gathering bytes: dearer per weight, which many tokens hide
//   kTransposed  16-bit activations, which is cheap while they are few
//   kDecoded     NVFP4 activations, at no extra cost as they are decoded
//
// K must be a multiple of 64, operands 16-byte aligned, and scales 4-byte aligned.
#pragma once

#include <atomic>

#include "sm90/finish.cuh"
#include "sm90/load.cuh"
#include "sm90/stage.cuh"
#include "sm90/tensor_map.cuh"

namespace nvfp4::sm90 {

template <class C, int kRegisters>
__device__ inline void set_register_count() {
  if constexpr (kRegisters * C::kGroups > C::kRegisterPool) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
  }
}

template <class C>
__device__ inline void init_barriers(const GemmArgs& args, typename C::Shared& shared) {
  // Barriers are made one at a time, so each warp takes a share.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (cute::elect_one_sync()) {
#pragma unroll 1
    for (int slot = warp; slot < max(C::kPackedSlots, C::kPanelSlots); slot += C::kThreads / 32) {
      shared.packed_ring.init(slot, kPackedLoaders + 1,
                              C::kMathWarps + (C::kFeed == Feed::kDecoded ? 4 : 0));
      shared.panel_ring.init(slot, C::kStages ? 4 : 1, C::kMathWarps);
      if (C::kFeed == Feed::kTransposed && slot < C::kPanelSlots)
        shared.panels_landed[slot].init(1);
    }
    if (warp == C::kThreads / 32 - 1) SplitSum<C>::init(shared, args.k_split);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
}

template <class C>
__device__ inline void compute(const GemmArgs& args, typename C::Shared& shared) {
  Multiplier<C> multiplier;
  const int split = args.k_split;
  auto start = [](const Work&) { wait_for_predecessor(); };
  Schedule<C>::for_each(args, start, [&](const Work& work) {
    const TileWriter<C> writer(args, work);
    float sums[C::kTokens / 2];
    multiplier.run(shared, work, sums);
    if (split == 1 || SplitSum<C>::reduce(shared, split, sums)) {
      writer.write(args, work, sums);
    }
    __syncwarp();
  });
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kBlocksPerSm)
    kernel(const __grid_constant__ GemmArgs args, const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<typename C::Shared*>(shared_bytes);
  // The shuffle tells the compiler that a warp agrees on its role.
  const int group = __shfl_sync(~0u, threadIdx.x / kWarpgroup, 0);
  const int thread = threadIdx.x % kWarpgroup;

  let_successor_start();
  if (threadIdx.x == 32) {
    cute::prefetch_tma_descriptor(&maps.weights);
    cute::prefetch_tma_descriptor(&maps.activations);
  }
  init_barriers<C>(args, shared);

  if (group < C::kMathGroups) {
    set_register_count<C, C::kMathRegisters>();
    compute<C>(args, shared);
  } else if (group == C::kMathGroups) {
    set_register_count<C, C::kLoadRegisters>();
    if (thread < kPackedLoaders) {
      load_packed<C>(args, maps, shared, thread);
    } else if (C::kFeed != Feed::kDecoded && thread == kPackedLoaders) {
      load_panels<C>(args, maps, shared);
    }
  } else if constexpr (C::kStages) {
    set_register_count<C, C::kStageRegisters>();
    stage<C>(args, shared, thread);
  }
}

template <class C>
Status run(const GemmArgs& args) {
  constexpr int kSharedBytes = sizeof(typename C::Shared);
  static_assert(kSharedBytes <= 227 * 1024);
  const int split = args.k_split;
  if (!SplitSum<C>::fits(split)) return "the partial sums of this split do not fit shared memory";
  const int64_t items = Schedule<C>::tiles(args) * split;
  if (items > INT32_MAX) return "the problem has more than 2^31 - 1 tiles";

  static std::atomic<uint64_t> prepared_devices = 0;
  const uint64_t device_bit = args.queue.device < 64 ? 1ull << args.queue.device : 0;
  if (!(prepared_devices & device_bit)) {
    NVFP4_RETURN_IF_FAILED(
        cudaFuncSetAttribute(kernel<C>, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
    prepared_devices |= device_bit;
  }

  TensorMaps maps;
  const int64_t token_bytes = kIsNvfp4<typename C::Input> ? args.k / 2 : int64_t{args.k} * 2;
  make_tensor_map(maps.weights, args.b, args.batch, args.n, args.k / 2, C::kRows);
  make_tensor_map(maps.activations, args.a, args.batch, args.m, token_bytes, C::kTokens);
  if (Status failure = take_tma_failure()) return failure;
  const int64_t blocks =
      split > 1 ? items : std::min<int64_t>(items, args.queue.sm_count * C::kBlocksPerSm);
  return launch(kernel<C>, {blocks, C::kThreads, kSharedBytes, split}, args.queue, args, maps);
}

}  // namespace nvfp4::sm90
