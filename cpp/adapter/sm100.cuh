// Multiplies NVFP4 by NVFP4 on B200 and B300, with CUTLASS's block-scaled tcgen05 GEMM. The cluster
// shape is a run-time argument, because each build is slow. Scales must be in the blocked layout.
//
//   Gemm<Out, 256, 128, 256, false, false>   two CTAs share 256 tokens x 128 weight rows
//   Gemm<Out, 128, 64, 256, true, false>     one CTA takes 128 weight rows x 64 tokens
#pragma once

#include "adapter/gemm.cuh"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH_FAMILY_SPECIFIC__ / 100 != 10
#error "Use -gencode=arch=compute_100f,code=sm_100f (or 100a, 103a): other targets get no MMA."
#endif

namespace nvfp4::sm100 {

template <class Out_, int kTileM, int kTileN, int kTileK, bool kSwapped_, bool kSplitK_>
struct Description {
  static_assert((kTileM == 128 || kTileM == 256) && (kTileK == 128 || kTileK == 256) &&
                    kTileN % 64 == 0 && kTileN >= 64 && kTileN <= 256,
                "an sm100 tile has M and K of 128 or 256, and N of 64, 128, 192 or 256");
  static constexpr bool kTwoSms = kTileM == 256, kSwapped = kSwapped_, kSplitK = kSplitK_;
  static constexpr int kSharedLimit = 227 * 1024;

  using Arch = cutlass::arch::Sm100;
  using OperatorClass = cutlass::arch::OpClassBlockScaledTensorOp;
  using Element = adapter::BlockScaled;
  using Out = Out_;
  using MmaTile = cute::Shape<cute::Int<kTileM>, cute::Int<kTileN>, cute::Int<kTileK>>;
  using CtaTile = cute::Shape<cute::_128, cute::Int<kTileN>, cute::Int<kTileK>>;
  using Cluster = cute::Shape<int, int, cute::_1>;
  using MainloopSchedule =
      std::conditional_t<kTwoSms, cutlass::gemm::KernelTmaWarpSpecialized2SmNvf4Sm100,
                         cutlass::gemm::KernelTmaWarpSpecialized1SmNvf4Sm100>;
  using EpilogueSchedule = std::conditional_t<kTwoSms, cutlass::epilogue::TmaWarpSpecialized2Sm,
                                              cutlass::epilogue::TmaWarpSpecialized1Sm>;
  // The automatic choice spills registers with the widest tile.
  using EpilogueTile = std::conditional_t<kTileN == 256, cute::Shape<cute::_128, cute::_64>,
                                          cutlass::epilogue::collective::EpilogueTileAuto>;
};

template <class Out, int kTileM, int kTileN, int kTileK, bool kSwapped, bool kSplitK>
using Gemm = adapter::Gemm<Description<Out, kTileM, kTileN, kTileK, kSwapped, kSplitK>>;

}  // namespace nvfp4::sm100
