// Two ways to run Blackwell's grouped kernels on Hopper, less their mainloop.

#include "dense.cuh"
#include "sm100_grouped.cuh"

namespace nvfp4::on_hopper {

// CUTLASS's own grouped kernel for 16-bit operands, behind the same adapter.
template <bool kSwapped>
struct Description : dense::Description<__nv_bfloat16, float, 128, 64, 64, kSwapped, false> {
  using MainloopSchedule = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative;
  using EpilogueSchedule = cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative;
};
template <bool kSwapped>
using Dense = adapter::GroupedGemm<Description<kSwapped>>;

// A block for each group, which reads only what CUTLASS's kernel would be given.
template <class G>
__global__ void multiply_plainly(const __grid_constant__ typename G::Arguments made) {
  using namespace cute;
  const int group = blockIdx.x;
  const auto [m, n, k] = made.problem_shape.get_problem_shape(group);
  const auto& in = made.mainloop;
  auto value = [&](auto codes, auto strides, auto scales, auto layouts, int row, int at) {
    const int64_t index = row * get<0>(strides[group]) + at;
    const int bits = reinterpret_cast<const uint8_t*>(codes[group])[index / 2] >> index % 2 * 4;
    return float(cutlass::float_e2m1_t::bitcast(bits & 15)) *
           float(scales[group][layouts[group](row, at, 0)]);
  };
  const GemmArgs& args = made.epilogue.thread.op_0.side_of(group);
  const GroupTile band = made.epilogue.thread.op_0.band_of(group);
  auto out = make_tensor(made.epilogue.ptr_D[group], make_shape(m, n, 1), made.epilogue.dD[group]);
  for (int i = threadIdx.x; i < m * n; i += blockDim.x) {
    const int at[2] = {i % m, i / m};
    float sum = 0;
    for (int j = 0; j < k; ++j) {
      sum += value(in.ptr_A, in.dA, in.ptr_SFA, in.layout_SFA, at[0], j) *
             value(in.ptr_B, in.dB, in.ptr_SFB, in.layout_SFB, at[1], j);
    }
    const int token = band.first_token + at[G::Node::kTokenAxis];
    out(at[0], at[1], 0) =
        typename G::Out(ColumnBits(args, band.group, at[G::Node::kColumnAxis])
                            .terms(args)
                            .apply(sum, load_float(args.a.global_scale, band.group, token, 1)));
  }
}

template <class G>
Status set_up_and_multiply(const FusedArgs& args) {
  const typename G::Launches launches(args);
  if (args.workspace_bytes_wanted) {
    *args.workspace_bytes_wanted = launches.workspace_bytes;
    return nullptr;
  }
  if (Status failure = G::set_up(launches, args.queue)) return failure;
  Grid grid = {launches.made.problem_shape.groups(), 256};
  grid.start_early = false;
  return launch(multiply_plainly<G>, grid, args.queue, launches.made);
}

// The set-up kernel of an sm100 tile, and then a plain loop.
template <bool kSwapped>
Status block_scaled(const FusedArgs& args) {
  constexpr int kTokens = kSwapped ? 64 : 128;
  return args.out.type == FloatType::kFloat32
             ? set_up_and_multiply<sm100_grouped::Gemm<float, 128, kTokens, 256, kSwapped>>(args)
             : set_up_and_multiply<sm100_grouped::Gemm<__nv_bfloat16, 128, kTokens, 256, kSwapped>>(
                   args);
}

}  // namespace nvfp4::on_hopper
