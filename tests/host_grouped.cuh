// Appended to the source of a grouped block-scaled kernel, to run on the host all that surrounds
// its mainloop. `Built` is the adapter::GroupedGemm under test.

#include <cutlass/util/reference/host/gett.hpp>
#include <vector>

namespace {

// CUTLASS's host reference on what the set-up wrote for one group, then the epilogue's terms.
const char* compute(const Built::Arguments& made, int group) {
  using namespace cute;
  const auto [m, n, k] = made.problem_shape.get_problem_shape(group);
  if (m == 0 || n == 0) return nullptr;
  const auto& in = made.mainloop;
  auto a = make_tensor(recast_ptr<cutlass::float_e2m1_t>(in.ptr_A[group]), make_shape(m, k, 1),
                       in.dA[group]);
  auto b = make_tensor(recast_ptr<cutlass::float_e2m1_t>(in.ptr_B[group]), make_shape(n, k, 1),
                       in.dB[group]);
  auto sfa = make_tensor(in.ptr_SFA[group], in.layout_SFA[group]);
  auto sfb = make_tensor(in.ptr_SFB[group], in.layout_SFB[group]);
  auto out = make_tensor(made.epilogue.ptr_D[group], make_shape(m, n, 1), made.epilogue.dD[group]);

  // No driver sees these: the kernel writes them into its descriptors.
  const uintptr_t starts = uintptr_t(in.ptr_A[group]) | uintptr_t(in.ptr_B[group]) |
                           uintptr_t(sfa.data()) | uintptr_t(sfb.data()) | uintptr_t(out.data());
  const int64_t strides =
      stride<0>(a) / 2 | stride<0>(b) / 2 | stride<Built::kSwapped>(out) * sizeof(Built::Out);
  if ((starts | strides) % 16) return "a group is not aligned for TMA";
  for (int i = 0; k % 64 && i < std::max(m, n); ++i) {
    if ((i < m && sfa(i, k + 16, 0).storage) || (i < n && sfb(i, k + 16, 0).storage)) {
      return "the last MMA reads padding that is not zero";
    }
  }

  std::vector<float> storage(size_t(m) * n);
  auto sums = make_tensor(storage.data(), make_shape(m, n, 1));
  namespace host = cutlass::reference::host;
  host::Gemm3x(
      host::GettBlockScalingMainloopParams<float, decltype(a), decltype(sfa), decltype(b),
                                           decltype(sfb)>{a, sfa, b, sfb},
      host::GettBlockScalingEpilogueParams<float, float, float, decltype(sums), decltype(sums)>{
          1.f, 0.f, sums, sums});

  const GemmArgs& args = made.epilogue.thread.op_0.side_of(group);
  const GroupTile band = made.epilogue.thread.op_0.band_of(group);
  for (int i = 0; i < m * n; ++i) {
    const int at[2] = {i % m, i / m};
    const int token = band.first_token + at[Built::Node::kTokenAxis];
    out(at[0], at[1], 0) = Built::Out(
        ColumnBits(args, band.group, at[Built::Node::kColumnAxis])
            .terms(args)
            .apply(sums(at[0], at[1], 0), load_float(args.a.global_scale, band.group, token, 1.f)));
  }
  return nullptr;
}

}  // namespace

#define HOST_API extern "C" __attribute__((visibility("default")))

HOST_API const char* host_launch(const FusedArgs* args, EncodeFunction encoder, bool computes) {
  if (args->workspace_bytes_wanted) return Built::run(*args);
  const Built::Launches launches(*args);
  const Built::Arguments& made = launches.made;
  if (Built::Device::can_implement(made) != cutlass::Status::kSuccess) return "cannot implement";
  tma_encoder() = encoder;
  const auto params = Built::Kernel::to_underlying_arguments(made, args->workspace);
  if (Status failure = take_tma_failure()) return failure;
  // The workspace has descriptors for so many.
  const dim3 grid = Built::Device::get_grid_shape(params);
  if (grid.x * grid.y * grid.z > args->queue.sm_count) return "there are more blocks than SMs";
  if (!computes) return nullptr;
  std::memset(args->workspace, 0xFF, launches.workspace_bytes);
  for (int64_t i = 0; i < launches.setup.blocks() * adapter::kSetupThreads; ++i) {
    launches.setup.run(i / adapter::kSetupThreads, i % adapter::kSetupThreads);
  }
  for (int group = 0; group < made.problem_shape.groups(); ++group) {
    if (Status failure = compute(made, group)) return failure;
  }
  return nullptr;
}

HOST_API int64_t host_shared_bytes() { return Built::Kernel::SharedStorageSize; }
