// NVFP4 x NVFP4 on B200 and B300: CUTLASS's block-scaled tcgen05 GEMM.
//
// A tile of 128 along M runs on one SM, and a tile of 256 on a pair. The cluster shape is a
// run-time argument, because each build is slow. Scales must be in the blocked layout.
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
  using BlockTile = cute::Shape<cute::_128, cute::Int<kTileN>, cute::Int<kTileK>>;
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
