// The grouped NVFP4 GEMM for B200 and B300: sm100.cuh's tiles in CUTLASS's pointer-array kernel.
#pragma once

#include "adapter/grouped.cuh"
#include "adapter/sm100.cuh"

namespace nvfp4::sm100_grouped {

template <class Plain>
struct Description : Plain {
  using Cluster = cute::Shape<cute::Int<Plain::kTwoSms ? 2 : 1>, cute::_1, cute::_1>;
  using MainloopSchedule =
      std::conditional_t<Plain::kTwoSms,
                         cutlass::gemm::KernelPtrArrayTmaWarpSpecialized2SmNvf4Sm100,
                         cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmNvf4Sm100>;
  using EpilogueSchedule =
      std::conditional_t<Plain::kTwoSms, cutlass::epilogue::PtrArrayTmaWarpSpecialized2Sm,
                         cutlass::epilogue::PtrArrayTmaWarpSpecialized1Sm>;
};

template <class Out, int kTileM, int kTileN, int kTileK, bool kSwapped>
using Gemm = adapter::GroupedGemm<
    Description<sm100::Description<Out, kTileM, kTileN, kTileK, kSwapped, false>>>;

}  // namespace nvfp4::sm100_grouped
