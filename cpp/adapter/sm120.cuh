// NVFP4 x NVFP4 on RTX 50, RTX PRO and DGX Spark: CUTLASS's block-scaled mma.sync GEMM.
//
// These GPUs have no multicast, so the cluster is one block. Scales must be in the blocked layout.
#pragma once

#include "adapter/gemm.cuh"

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
  static constexpr bool kSwapped = kSwapped_, kSplitK = kSplitK_;
  static constexpr int kSharedLimit = 99 * 1024;

  using Arch = cutlass::arch::Sm120;
  using OperatorClass = cutlass::arch::OpClassBlockScaledTensorOp;
  using Element = adapter::BlockScaled;
  using Out = Out_;
  using MmaTile = cute::Shape<cute::Int<kTileM>, cute::Int<kTileN>, cute::Int<kTileK>>;
  using BlockTile = MmaTile;
  using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;
  // Before CUTLASS 4.4, the pingpong schedule lacks a fence.
  using MainloopSchedule = cutlass::gemm::KernelTmaWarpSpecializedCooperative;
  using EpilogueSchedule = cutlass::epilogue::collective::EpilogueScheduleAuto;
  using EpilogueTile = cutlass::epilogue::collective::EpilogueTileAuto;
};

template <class Out, int kTileM, int kTileN, int kTileK, bool kSwapped, bool kSplitK>
struct Gemm : adapter::Gemm<Description<Out, kTileM, kTileN, kTileK, kSwapped, kSplitK>> {
  // TMA writes to multiples of 128 bytes, which CUTLASS before 4.4 leaves to chance for the scales.
  using Tiles = typename Gemm::Mainloop::TensorStorage;
  static_assert(alignof(Tiles) % 128 == 0 && offsetof(Tiles, smem_SFA) % 128 == 0 &&
                offsetof(Tiles, smem_SFB) % 128 == 0);
};

}  // namespace nvfp4::sm120
