// Builds a grouped CUTLASS GEMM from a description as in gemm.cuh, with pointer-array schedules
// and a static Cluster. A call is two launches: group_setup.cuh's, and then CUTLASS's.
//
// Under a gate, one launch multiplies by both b and `up`, and `out` has a batch for each. Nothing
// here applies an activation. The weights' scales must be blocked; the tokens' may be linear.
#pragma once

#include "adapter/gemm.cuh"
#include "adapter/group_setup.cuh"

namespace nvfp4::adapter {

// ScaleAndBias, where CUTLASS's batch is a group: the table says whose terms it has.
template <class BlockTile, bool kSwapped>
struct GroupedScaleAndBias : ScaleAndBias<BlockTile, kSwapped> {
  using Base = ScaleAndBias<BlockTile, kSwapped>;

  struct Params {
    GemmArgs sides[2];
    const GroupTile* tiles;
    int gated;

    __host__ __device__ const GemmArgs& side_of(int group) const { return sides[group & gated]; }
    __host__ __device__ GroupTile band_of(int group) const { return tiles[group >> gated]; }
  };
  using Arguments = Params;

  template <class Shapes, class... Ignored>
  static constexpr Params to_underlying_arguments(const Shapes&, const Params& given, Ignored...) {
    return given;
  }

  const Params* groups = nullptr;

  GroupedScaleAndBias() = default;
  CUTLASS_HOST_DEVICE GroupedScaleAndBias(const Params& params,
                                          const typename Base::SharedStorage& shared)
      : Base(params.sides[0], shared), groups(&params) {}

  template <bool kReferenceSource, class StoreArgs>
  CUTLASS_DEVICE auto get_consumer_store_callbacks(const StoreArgs& store) {
    const int group = cute::get<3>(store.tile_coord_mnkl);
    this->params = &groups->side_of(group);
    auto callbacks = Base::template get_consumer_store_callbacks<kReferenceSource>(store);
    const GroupTile band = groups->band_of(group);
    callbacks.batch = band.group;
    // The base took the band to end with the last of all the rows.
    callbacks.first_token += band.first_token + band.tokens - this->params->m;
    return callbacks;
  }
};

template <class Mainloop, bool kBlockScaled>
struct ScaleLayoutOf {
  using Type = typename Mainloop::InternalLayoutSFA;
  static_assert(std::is_same_v<Type, typename Mainloop::InternalLayoutSFB>);
};
template <class Mainloop>
struct ScaleLayoutOf<Mainloop, false> {
  using Type = char;
};

template <class D>
struct GroupedGemm {
  static constexpr bool kSwapped = D::kSwapped;
  static constexpr bool kBlockScaled = std::is_same_v<typename D::Element, BlockScaled>;
  static constexpr int kElementBits = kBlockScaled ? 4 : 16;
  using Out = CutlassType<typename D::Out>;
  using OutLayout =
      std::conditional_t<kSwapped, cutlass::layout::ColumnMajor, cutlass::layout::RowMajor>;

  using Node = GroupedScaleAndBias<typename D::BlockTile, kSwapped>;
  using Fusion = cutlass::epilogue::fusion::Sm90EVT<
      cutlass::epilogue::fusion::Sm90Compute<cutlass::epilogue::thread::Identity, Out, float,
                                             cutlass::FloatRoundStyle::round_to_nearest>,
      Node>;

  // A pointer to a layout asks for a stride for each group.
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      typename D::Arch, typename D::OperatorClass, typename D::MmaTile, typename D::Cluster,
      typename D::EpilogueTile, float, float, void, OutLayout*, 16 / sizeof(Out), Out, OutLayout*,
      16 / sizeof(Out), typename D::EpilogueSchedule, Fusion>::CollectiveOp;

  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      typename D::Arch, typename D::OperatorClass, typename D::Element, cutlass::layout::RowMajor*,
      128 / kElementBits, typename D::Element, cutlass::layout::ColumnMajor*, 128 / kElementBits,
      float, typename D::MmaTile, typename D::Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<int(
          sizeof(typename Epilogue::SharedStorage))>,
      typename D::MainloopSchedule>::CollectiveOp;

  using Kernel = cutlass::gemm::kernel::GemmUniversal<
      cutlass::gemm::GroupProblemShape<cute::Shape<int, int, int>>, Mainloop, Epilogue>;
  using Device = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;
  using Arguments = typename Device::Arguments;
  using Stride = typename Kernel::InternalStrideA;
  using OutStride = typename Kernel::InternalStrideD;
  using ScaleLayout = typename ScaleLayoutOf<Mainloop, kBlockScaled>::Type;
  static_assert(std::is_same_v<Stride, typename Kernel::InternalStrideB>);
  static_assert(sizeof(typename Kernel::SharedStorage) <= D::kSharedLimit);

  // The arguments of both launches. CUTLASS's own workspace comes first in ours.
  struct Launches {
    GroupSetup<GroupedGemm> setup{};
    Arguments made{};
    int64_t workspace_bytes;

    explicit Launches(const FusedArgs& args) {
      setup.args = args;
      made.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
      made.problem_shape.num_groups = args.groups.most_tiles << args.is_gated();
      made.hw_info.device_id = args.queue.device;
      made.hw_info.sm_count = args.queue.sm_count;
      // Tiles that share weights are neighbours.
      using Order = decltype(made.scheduler.raster_order);
      made.scheduler.raster_order = kSwapped ? Order::AlongN : Order::AlongM;
      workspace_bytes = Device::get_workspace_size(made);
      divide_workspace(args);
      point_at_arrays();
      describe_terms(args);
    }

   private:
    template <class T>
    void take(T*& pointer, int64_t count) {
      workspace_bytes = ceil_div<int64_t>(workspace_bytes, 128) * 128;
      pointer = reinterpret_cast<T*>(uintptr_t(setup.args.workspace) + workspace_bytes);
      workspace_bytes += count * sizeof(T);
    }

    void divide_workspace(const FusedArgs& args) {
      const int groups = made.problem_shape.num_groups;
      take(setup.shapes, groups);
      take(setup.outs, groups);
      take(setup.out_strides, groups);
      for (int operand = 0; operand < 2; ++operand) {
        take(setup.data[operand], groups);
        take(setup.strides[operand], groups);
        take(setup.scales[operand], groups);
        take(setup.layouts[operand], groups);
      }
      if (!kBlockScaled) return;
      take(setup.copies.scales, args.groups.most_tiles * TokenCopies::tile_bytes(args));
      if (!args.groups.gather) return;
      take(setup.copies.codes, int64_t{args.m} * (args.k / 2));
      take(setup.copies.global_scales, args.m);
    }

    void point_at_arrays() {
      auto point = [](auto& to, const uint8_t** pointers) {
        to = reinterpret_cast<std::remove_reference_t<decltype(to)>>(pointers);
      };
      auto& mainloop = made.mainloop;
      made.problem_shape.problem_shapes = setup.shapes;
      point(mainloop.ptr_A, setup.data[0]);
      point(mainloop.ptr_B, setup.data[1]);
      mainloop.dA = setup.strides[0];
      mainloop.dB = setup.strides[1];
      if constexpr (kBlockScaled) {
        point(mainloop.ptr_SFA, setup.scales[0]);
        point(mainloop.ptr_SFB, setup.scales[1]);
        mainloop.layout_SFA = setup.layouts[0];
        mainloop.layout_SFB = setup.layouts[1];
      }
      made.epilogue.ptr_D = setup.outs;
      made.epilogue.dD = setup.out_strides;
    }

    void describe_terms(const FusedArgs& args) {
      GemmArgs of_b = args;
      if (setup.copies.global_scales) {
        of_b.a.global_scale = {setup.copies.global_scales, 1, 0, FloatType::kFloat32};
      }
      of_b.a.global_scale.batch_stride = 0;
      GemmArgs of_up = of_b;
      of_up.b = args.up;
      of_up.bias = args.up_bias;
      of_up.host_alpha = args.up_alpha;
      made.epilogue.thread = {{{of_b, of_up}, args.groups.tiles, args.is_gated()}, {}};
    }
  };

  static Status set_up(const Launches& launches, const Queue& queue) {
    return launch(setup_kernel<GroupedGemm>, {launches.setup.blocks(), kSetupThreads}, queue,
                  launches.setup);
  }

  static Status run(const FusedArgs& args) {
    if (args.groups.most_tiles > INT32_MAX / 2) return "there are too many groups";
    const Launches launches(args);
    if (Device::can_implement(launches.made) != cutlass::Status::kSuccess) {
      return "CUTLASS cannot implement this problem";
    }
    if (args.workspace_bytes_wanted) {
      *args.workspace_bytes_wanted = launches.workspace_bytes;
      return nullptr;
    }
    Device device;
    cutlass::Status status = device.initialize(launches.made, args.workspace, args.queue.stream);
    if (Status failure = take_tma_failure()) return failure;
    if (status != cutlass::Status::kSuccess) return cutlassGetStatusString(status);
    if (Status failure = set_up(launches, args.queue)) return failure;
    status = device.run(args.queue.stream);
    return status == cutlass::Status::kSuccess ? nullptr : cutlassGetStatusString(status);
  }
};

}  // namespace nvfp4::adapter
