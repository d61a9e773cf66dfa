// Appended to the source of a block-scaled kernel, to run on the host all that surrounds its
// mainloop. `Built` is the adapter::Gemm under test.

#include <cutlass/util/reference/host/gett.hpp>
#include <vector>

namespace {

// CUTLASS's host reference on the mainloop's arguments, then the epilogue on its own.
void compute(const Built::Arguments& made) {
  using namespace cute;
  const auto [m, n, k, l] = made.problem_shape;
  const auto& in = made.mainloop;
  auto a = make_tensor(recast_ptr<cutlass::float_e2m1_t>(in.ptr_A), make_shape(m, k, l), in.dA);
  auto b = make_tensor(recast_ptr<cutlass::float_e2m1_t>(in.ptr_B), make_shape(n, k, l), in.dB);
  auto sfa = make_tensor(in.ptr_SFA, in.layout_SFA);
  auto sfb = make_tensor(in.ptr_SFB, in.layout_SFB);
  std::vector<float> storage(size_t(m) * n * l);
  auto sums = make_tensor(storage.data(), make_shape(m, n, l));
  namespace host = cutlass::reference::host;
  host::Gemm3x(
      host::GettBlockScalingMainloopParams<float, decltype(a), decltype(sfa), decltype(b),
                                           decltype(sfb)>{a, sfa, b, sfb},
      host::GettBlockScalingEpilogueParams<float, float, float, decltype(sums), decltype(sums)>{
          1.f, 0.f, sums, sums});

  const GemmArgs& args = made.epilogue.thread.op_0;
  auto out =
      make_tensor(const_cast<Built::Out*>(made.epilogue.ptr_D), shape(sums), made.epilogue.dD);
  for (int batch = 0; batch < l; ++batch) {
    for (int i = 0; i < m * n; ++i) {
      const int at[2] = {i % m, i / m};
      const int token = at[Built::Node::kTokenAxis], column = at[Built::Node::kColumnAxis];
      out(at[0], at[1], batch) =
          Built::Out(ColumnBits(args, batch, column)
                         .terms(args)
                         .apply(sums(at[0], at[1], batch),
                                load_float(args.a.global_scale, batch, token, 1.f)));
    }
  }
}

}  // namespace

#define HOST_API extern "C" __attribute__((visibility("default")))

HOST_API const char* host_launch(const adapter::Args* args, EncodeFunction encoder, bool computes) {
  if (args->workspace_bytes_wanted) return Built::run(*args);
  const Built::Arguments made = Built::arguments(*args);
  if (Built::Device::can_implement(made) != cutlass::Status::kSuccess) return "cannot implement";
  tma_encoder() = encoder;
  const auto params = Built::Kernel::to_underlying_arguments(made, args->workspace);
  if (Status failure = take_tma_failure()) return failure;
  const dim3 grid = Built::Device::get_grid_shape(params);
  if (std::max(grid.y, grid.z) > 65535) return "the grid is too large for CUDA";
  if (computes) compute(made);
  return nullptr;
}

HOST_API int64_t host_shared_bytes() { return Built::Kernel::SharedStorageSize; }

// Where CUTLASS looks for each scale of a [batch, rows, columns] array, as operand A and as B.
HOST_API void host_scale_offsets(int batch, int rows, int columns, int64_t* offsets) {
  using Layouts = Built::Mainloop::Sm1xxBlkScaledConfig;
  const auto problem = cute::make_shape(rows, rows, columns * 16, batch);
  for (const auto& layout :
       {Layouts::tile_atom_to_shape_SFA(problem), Layouts::tile_atom_to_shape_SFB(problem)}) {
    for (int i = 0; i < batch * rows * columns; ++i) {
      *offsets++ = layout(i / columns % rows, i % columns * 16, i / columns / rows);
    }
  }
}
