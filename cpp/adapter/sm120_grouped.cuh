// The grouped NVFP4 GEMM for sm_120: sm120.cuh's tiles in CUTLASS's pointer-array kernel.
#pragma once

#include "adapter/grouped.cuh"
#include "adapter/sm120.cuh"

namespace nvfp4::sm120_grouped {

template <class Plain>
struct Description : Plain {
  using MainloopSchedule = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative;
};

template <class Out, int kTileM, int kTileN, int kTileK, bool kSwapped>
using Gemm = sm120::CheckedAlignment<adapter::GroupedGemm<
    Description<sm120::Description<Out, kTileM, kTileN, kTileK, kSwapped, false>>>>;

}  // namespace nvfp4::sm120_grouped
