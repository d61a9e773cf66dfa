// Builds a CUTLASS GEMM from a description, and runs it on Args. The sm100, sm120 and dense kernels
// differ only in that description, which has these members:
//
//   Arch, OperatorClass     CUTLASS's tags
//   Element, Out            the types of the operands and of the output
//   MmaTile, CtaTile        the tile of one MMA, which two SMs may share, and a CTA's part of it
//   Cluster                 a static shape, or Shape<int, int, _1> to take it from Args
//   MainloopSchedule, EpilogueSchedule, EpilogueTile, as CUTLASS's builders take them
//   kSwapped                whether the weights are CUTLASS's A and the tokens its B, so that few
//                           tokens can use a narrow tile; the output is then column-major
//   kSplitK                 whether CTAs share a tile's K, and add their sums in a fixed order
//   kSharedLimit            the target's bytes of shared memory for one CTA
//
// Dependent launch stays off, because CUTLASS reads some of its inputs before it waits.
#pragma once

#include "adapter/scale_and_bias.cuh"

namespace nvfp4::adapter {

struct Args : GemmArgs {
  int32_t splits;                // how many CTAs share a tile's K, under kSplitK
  int32_t cluster_m, cluster_n;  // along CUTLASS's axes, unless the Cluster is static
};

template <class T>
using CutlassType =
    std::conditional_t<std::is_same_v<T, __half>, cutlass::half_t,
                       std::conditional_t<std::is_same_v<T, float>, float, cutlass::bfloat16_t>>;

using BlockScaled = cutlass::nv_float4_t<cutlass::float_e2m1_t>;

// CUTLASS's types for the description D, whose epilogue applies Node.
template <class D, class Node, class ProblemShape, bool kGrouped>
struct Collectives {
  static constexpr bool kBlockScaled = std::is_same_v<typename D::Element, BlockScaled>;
  static constexpr int kElementBits = kBlockScaled ? 4 : 16;
  using Out = CutlassType<typename D::Out>;
  // A pointer to a layout asks CUTLASS for a stride for each group.
  using Rows = std::conditional_t<kGrouped, cutlass::layout::RowMajor*, cutlass::layout::RowMajor>;
  using Columns =
      std::conditional_t<kGrouped, cutlass::layout::ColumnMajor*, cutlass::layout::ColumnMajor>;
  using OutLayout = std::conditional_t<D::kSwapped, Columns, Rows>;

  // The result is rounded to the output type once, after everything else.
  using Fusion = cutlass::epilogue::fusion::Sm90EVT<
      cutlass::epilogue::fusion::Sm90Compute<cutlass::epilogue::thread::Identity, Out, float,
                                             cutlass::FloatRoundStyle::round_to_nearest>,
      Node>;
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      typename D::Arch, typename D::OperatorClass, typename D::MmaTile, typename D::Cluster,
      typename D::EpilogueTile, float, float, void, OutLayout, 16 / sizeof(Out), Out, OutLayout,
      16 / sizeof(Out), typename D::EpilogueSchedule, Fusion>::CollectiveOp;

  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      typename D::Arch, typename D::OperatorClass, typename D::Element, Rows, 128 / kElementBits,
      typename D::Element, Columns, 128 / kElementBits, float, typename D::MmaTile,
      typename D::Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<int(
          sizeof(typename Epilogue::SharedStorage))>,
      typename D::MainloopSchedule>::CollectiveOp;

  using Kernel = cutlass::gemm::kernel::GemmUniversal<
      ProblemShape, Mainloop, Epilogue,
      std::conditional_t<D::kSplitK, cutlass::gemm::StreamKScheduler, void>>;
  using Device = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;
  // CUTLASS 4.2.0 is known to count one pipeline stage too many for some tiles.
  static_assert(sizeof(typename Kernel::SharedStorage) <= D::kSharedLimit);
};

template <class D>
struct Gemm {
  using Types = Collectives<D, ScaleAndBias<typename D::CtaTile, D::kSwapped>,
                            cute::Shape<int, int, int, int>, false>;
  using Device = typename Types::Device;
  using Arguments = typename Device::Arguments;
  static constexpr int kElementBits = Types::kElementBits;

  static Arguments arguments(const Args& args) {
    const Operand& left = D::kSwapped ? args.b : args.a;
    const Operand& right = D::kSwapped ? args.a : args.b;
    Arguments cutlass_args{};
    cutlass_args.mode = cutlass::gemm::GemmUniversalMode::kGemm;
    cutlass_args.problem_shape = {D::kSwapped ? args.n : args.m, D::kSwapped ? args.m : args.n,
                                  args.k, args.batch};

    auto& mainloop = cutlass_args.mainloop;
    point(mainloop.ptr_A, left.data);
    point(mainloop.ptr_B, right.data);
    mainloop.dA = {left.row_stride * 8 / kElementBits, {}, left.batch_stride * 8 / kElementBits};
    mainloop.dB = {right.row_stride * 8 / kElementBits, {}, right.batch_stride * 8 / kElementBits};
    if constexpr (Types::kBlockScaled) {
      using Layouts = typename Types::Mainloop::Sm1xxBlkScaledConfig;
      point(mainloop.ptr_SFA, left.scales.data);
      point(mainloop.ptr_SFB, right.scales.data);
      mainloop.layout_SFA = Layouts::tile_atom_to_shape_SFA(cutlass_args.problem_shape);
      mainloop.layout_SFB = Layouts::tile_atom_to_shape_SFB(cutlass_args.problem_shape);
    }

    cutlass_args.epilogue.thread = {args, {}};
    cutlass_args.epilogue.ptr_D = static_cast<typename Types::Out*>(args.out.data);
    // A single token has no row stride of its own.
    cute::get<D::kSwapped>(cutlass_args.epilogue.dD) = args.m > 1 ? args.out.row_stride : args.n;
    cute::get<2>(cutlass_args.epilogue.dD) = args.out.batch_stride;

    cutlass_args.hw_info.device_id = args.queue.device;
    cutlass_args.hw_info.sm_count = args.queue.sm_count;
    if constexpr (!cute::is_static_v<typename D::Cluster>) {
      constexpr unsigned kSmsPerMma =
          cute::size<0>(typename D::MmaTile{}) / cute::size<0>(typename D::CtaTile{});
      cutlass_args.hw_info.cluster_shape = dim3(args.cluster_m, args.cluster_n, 1);
      // SMs that are left over run the smallest cluster, but split K allows only one shape.
      cutlass_args.hw_info.cluster_shape_fallback =
          D::kSplitK ? cutlass_args.hw_info.cluster_shape : dim3(kSmsPerMma, 1, 1);
    }
    if constexpr (D::kSplitK) {
      auto& scheduler = cutlass_args.scheduler;
      scheduler.splits = args.splits;
      scheduler.decomposition_mode = decltype(scheduler.decomposition_mode)::SplitK;
      scheduler.reduction_mode = decltype(scheduler.reduction_mode)::Deterministic;
    } else {
      cutlass_args.scheduler.max_swizzle_size = D::kSwapped ? 1 : 4;
    }
    return cutlass_args;
  }

  static Status run(const Args& args) {
    const Arguments cutlass_args = arguments(args);
    if (Device::can_implement(cutlass_args) != cutlass::Status::kSuccess) {
      return "CUTLASS cannot implement this problem";
    }
    if (args.workspace_bytes_wanted) {
      *args.workspace_bytes_wanted = Device::get_workspace_size(cutlass_args);
      return nullptr;
    }
    Device device;
    cutlass::Status status = device.initialize(cutlass_args, args.workspace, args.queue.stream);
    if (Status failure = take_tma_failure()) return failure;
    if (status == cutlass::Status::kSuccess) status = device.run(args.queue.stream);
    return status == cutlass::Status::kSuccess ? nullptr : cutlassGetStatusString(status);
  }

 private:
  template <class T>
  static void point(const T*& pointer, const uint8_t* bytes) {
    pointer = reinterpret_cast<const T*>(bytes);
  }
};

}  // namespace nvfp4::adapter
