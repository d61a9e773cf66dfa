// Builds a grouped CUTLASS GEMM from a description as in gemm.cuh, with pointer-array schedules
// and a static Cluster. A call is two launches: group_setup.cuh's, and then CUTLASS's.
//
// Under a gate, one launch multiplies by both b and `up`, and `out` has a batch for each. Nothing
// here applies an activation. The weights' scales must be blocked; the tokens' may be linear.
#pragma once

#include "adapter/gemm.cuh"
#include "adapter/group_setup.cuh"

namespace nvfp4::adapter {

// This is ScaleAndBias for a batch index that is a group, whose scales and bias the table locates.
template <class CtaTile, bool kSwapped>
struct GroupedScaleAndBias : ScaleAndBias<CtaTile, kSwapped> {
  using Base = ScaleAndBias<CtaTile, kSwapped>;

  struct Params {
    GemmArgs sides[2];
    const GroupTile* tiles;
    int gated;

    __device__ const GemmArgs& side_of(int group) const { return sides[group & gated]; }
    __device__ GroupTile band_of(int group) const { return tiles[group >> gated]; }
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
    // The base class counted back from row M, but this group ends where its band does.
    callbacks.first_token += band.first_token + band.tokens - this->params->m;
    return callbacks;
  }
};

template <class D>
struct GroupedGemm {
  static constexpr bool kSwapped = D::kSwapped;
  using Types = Collectives<D, GroupedScaleAndBias<typename D::CtaTile, kSwapped>,
                            cutlass::gemm::GroupProblemShape<cute::Shape<int, int, int>>, true>;
  using Out = typename Types::Out;
  using Device = typename Types::Device;
  using Arguments = typename Device::Arguments;
  using Stride = typename Types::Kernel::InternalStrideA;
  using OutStride = typename Types::Kernel::InternalStrideD;
  using ScaleLayout = typename Types::Mainloop::InternalLayoutSFA;
  static_assert(std::is_same_v<Stride, typename Types::Kernel::InternalStrideB> &&
                std::is_same_v<ScaleLayout, typename Types::Mainloop::InternalLayoutSFB>);

  // This holds the arguments of both launches. CUTLASS's own workspace is the first part of ours.
  struct Launches {
    GroupSetup<GroupedGemm> setup{};
    Arguments cutlass_args{};
    int64_t workspace_bytes;

    explicit Launches(const FusedArgs& args) {
      setup.args = args;
      cutlass_args.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
      cutlass_args.problem_shape.num_groups = args.groups.most_tiles << args.is_gated();
      cutlass_args.hw_info.device_id = args.queue.device;
      cutlass_args.hw_info.sm_count = args.queue.sm_count;
      // This order runs the tiles that share weights together.
      using Order = decltype(cutlass_args.scheduler.raster_order);
      cutlass_args.scheduler.raster_order = kSwapped ? Order::AlongN : Order::AlongM;
      workspace_bytes = Device::get_workspace_size(cutlass_args);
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
      const int groups = cutlass_args.problem_shape.num_groups;
      take(setup.shapes, groups);
      take(setup.outs, groups);
      take(setup.out_strides, groups);
      for (int operand = 0; operand < 2; ++operand) {
        take(setup.data[operand], groups);
        take(setup.strides[operand], groups);
        take(setup.scales[operand], groups);
        take(setup.layouts[operand], groups);
      }
      take(setup.copies.scales, args.groups.most_tiles * TokenCopies::tile_bytes(args));
      if (!args.groups.gather) return;
      take(setup.copies.codes, int64_t{args.m} * (args.k / 2));
      take(setup.copies.global_scales, args.m);
    }

    void point_at_arrays() {
      auto point = [](auto& to, const uint8_t** pointers) {
        to = reinterpret_cast<std::remove_reference_t<decltype(to)>>(pointers);
      };
      auto& mainloop = cutlass_args.mainloop;
      cutlass_args.problem_shape.problem_shapes = setup.shapes;
      point(mainloop.ptr_A, setup.data[0]);
      point(mainloop.ptr_B, setup.data[1]);
      mainloop.dA = setup.strides[0];
      mainloop.dB = setup.strides[1];
      point(mainloop.ptr_SFA, setup.scales[0]);
      point(mainloop.ptr_SFB, setup.scales[1]);
      mainloop.layout_SFA = setup.layouts[0];
      mainloop.layout_SFB = setup.layouts[1];
      cutlass_args.epilogue.ptr_D = setup.outs;
      cutlass_args.epilogue.dD = setup.out_strides;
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
      cutlass_args.epilogue.thread = {{{of_b, of_up}, args.groups.tiles, args.is_gated()}, {}};
    }
  };

  static Status run(const FusedArgs& args) {
    if (args.groups.most_tiles > INT32_MAX / 2) return "there are too many groups";
    const Launches launches(args);
    if (Device::can_implement(launches.cutlass_args) != cutlass::Status::kSuccess) {
      return "CUTLASS cannot implement this problem";
    }
    if (args.workspace_bytes_wanted) {
      *args.workspace_bytes_wanted = launches.workspace_bytes;
      return nullptr;
    }
    Device device;
    cutlass::Status status =
        device.initialize(launches.cutlass_args, args.workspace, args.queue.stream);
    if (Status failure = take_tma_failure()) return failure;
    if (status != cutlass::Status::kSuccess) return cutlassGetStatusString(status);
    const Grid grid = {launches.setup.ctas(), kSetupThreads};
    if (Status failure = launch(setup_kernel<GroupedGemm>, grid, args.queue, launches.setup))
      return failure;
    status = device.run(args.queue.stream);
    return status == cutlass::Status::kSuccess ? nullptr : cutlassGetStatusString(status);
  }
};

}  // namespace nvfp4::adapter
