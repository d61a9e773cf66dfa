// Multiplies NVFP4 by NVFP4 on RTX 50, RTX PRO and DGX Spark, with CUTLASS's block-scaled mma.sync
// GEMM. These GPUs have no multicast, so a cluster is one CTA. Scales must be blocked.
#pragma once

#include "adapter/gemm.cuh"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH_FAMILY_SPECIFIC__ / 100 != 12
#error "Use -gencode=arch=compute_120f,code=sm_120f (or 120a, 121a): other targets get no MMA."
#endif

// CUTLASS declares this size unsigned, and before 4.4.2 its sm120 builder passes it to cute::Int
// with no cast. g++ makes that C<16u> where nvcc's front end makes C<16>, so the host would launch
// an instance of the kernel that was never compiled for the device.
template <class Schedule>
struct cutlass::gemm::collective::detail::blockscaled::blockscaled_type<
    Schedule, nvfp4::adapter::BlockScaled> {
  using sf_type = cutlass::float_ue4m3_t;
  using data_type = cutlass::float_e2m1_t;
  static constexpr int SfVectorSize = 16;
};

namespace nvfp4::sm120 {

template <class Out_, int kTileM, int kTileN, int kTileK, bool kSwapped_, bool kSplitK_>
struct Description {
  static_assert(kTileN == 128 && ((kTileM == 128 && (kTileK == 128 || kTileK == 256)) ||
                                  (kTileM == 256 && kTileK == 128)),
                "an sm120 tile is 128x128x128, 128x128x256 or 256x128x128");
  static constexpr bool kSwapped = kSwapped_, kSplitK = kSplitK_;
  static constexpr int kSharedLimit = 99 * 1024;

  using Arch = cutlass::arch::Sm120;
  using OperatorClass = cutlass::arch::OpClassBlockScaledTensorOp;
  using Element = adapter::BlockScaled;
  using Out = Out_;
  using MmaTile = cute::Shape<cute::Int<kTileM>, cute::Int<kTileN>, cute::Int<kTileK>>;
  using CtaTile = MmaTile;
  using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;
  // Before CUTLASS 4.4, the pingpong schedule lacks a fence.
  using MainloopSchedule = cutlass::gemm::KernelTmaWarpSpecializedCooperative;
  using EpilogueSchedule = cutlass::epilogue::collective::EpilogueScheduleAuto;
  using EpilogueTile = cutlass::epilogue::collective::EpilogueTileAuto;
};

// TMA writes to multiples of 128 bytes, which CUTLASS before 4.4 leaves to chance for the scales.
template <class G>
struct CheckedAlignment : G {
  using Tiles = typename G::Types::Mainloop::TensorStorage;
  static_assert(alignof(Tiles) % 128 == 0 && offsetof(Tiles, smem_SFA) % 128 == 0 &&
                offsetof(Tiles, smem_SFB) % 128 == 0);
};

template <class Out, int kTileM, int kTileN, int kTileK, bool kSwapped, bool kSplitK>
using Gemm =
    CheckedAlignment<adapter::Gemm<Description<Out, kTileM, kTileN, kTileK, kSwapped, kSplitK>>>;

}  // namespace nvfp4::sm120
