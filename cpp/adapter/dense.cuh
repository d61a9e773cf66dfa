// Multiplies fp16 or bf16 operands, which were decoded beforehand, with CUTLASS's Hopper GEMM.
#pragma once

#include "adapter/gemm.cuh"

namespace nvfp4::dense {

template <class Input, class Out_, int kTileM, int kTileN, int kTileK, bool kSwapped_,
          bool kSplitK_>
struct Description {
  static constexpr bool kSwapped = kSwapped_, kSplitK = kSplitK_;
  static constexpr int kSharedLimit = 227 * 1024;

  using Arch = cutlass::arch::Sm90;
  using OperatorClass = cutlass::arch::OpClassTensorOp;
  using Element = adapter::CutlassType<Input>;
  using Out = Out_;
  using MmaTile = cute::Shape<cute::Int<kTileM>, cute::Int<kTileN>, cute::Int<kTileK>>;
  using CtaTile = MmaTile;
  using Cluster = cute::Shape<cute::Int<kSplitK ? 1 : 2>, cute::_1, cute::_1>;
  using MainloopSchedule = cutlass::gemm::KernelTmaWarpSpecializedCooperative;
  using EpilogueSchedule = cutlass::epilogue::TmaWarpSpecializedCooperative;
  using EpilogueTile = cutlass::epilogue::collective::EpilogueTileAuto;
};

template <class Input, class Out, int kTileM, int kTileN, int kTileK, bool kSwapped, bool kSplitK>
using Gemm = adapter::Gemm<Description<Input, Out, kTileM, kTileN, kTileK, kSwapped, kSplitK>>;

}  // namespace nvfp4::dense
