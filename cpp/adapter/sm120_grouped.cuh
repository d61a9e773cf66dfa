// Groups of NVFP4 x NVFP4 on RTX 50, RTX PRO and DGX Spark: sm120.cuh's tiles, in CUTLASS's
// pointer-array kernel.
#pragma once

#include "adapter/grouped.cuh"
#include "adapter/sm120.cuh"

namespace nvfp4::sm120_grouped {

template <class Plain>
struct Description : Plain {
  using MainloopSchedule = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative;
};

template <class Out, int kTileM, int kTileN, int kTileK, bool kSwapped>
struct Gemm : adapter::GroupedGemm<
                  Description<sm120::Description<Out, kTileM, kTileN, kTileK, kSwapped, false>>> {
  // As in sm120.cuh.
  using Tiles = typename Gemm::Mainloop::TensorStorage;
  static_assert(alignof(Tiles) % 128 == 0 && offsetof(Tiles, smem_SFA) % 128 == 0 &&
                offsetof(Tiles, smem_SFB) % 128 == 0);
};

}  // namespace nvfp4::sm120_grouped
