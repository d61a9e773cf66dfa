// The epilogue on its own, after a library GEMM that cannot fuse it. The workspace holds that
// GEMM's fp32 sums, as a contiguous [batch, M, N].
#pragma once

#include "common/epilogue.cuh"
#include "common/launch.cuh"

namespace nvfp4::finish_sums {

// A thread takes one column of kTokens tokens.
constexpr int kThreads = 256, kTokens = 8;

__global__ void __launch_bounds__(kThreads) kernel(const __grid_constant__ GemmArgs args) {
  const unsigned across = ceil_div(args.n, kThreads), down = ceil_div(args.m, kTokens);
  const int column = blockIdx.x % across * kThreads + threadIdx.x;
  const int first_token = blockIdx.x / across % down * kTokens, batch = blockIdx.x / across / down;
  wait_for_predecessor();
  if (column >= args.n) return;
  const float* sums = static_cast<const float*>(args.workspace) + int64_t{batch} * args.m * args.n;
  float loaded[kTokens];
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    loaded[i] = sums[int64_t{min(first_token + i, args.m - 1)} * args.n + column];
  }
  const ColumnTerms terms = ColumnBits(args, batch, column).terms(args);
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    const int token = first_token + i;
    if (token >= args.m) break;
    store_output(args.out, output_index(args.out, batch, token, column),
                 terms.apply(loaded[i], load_float(args.a.global_scale, batch, token, 1.f)));
  }
}

inline Status run(const GemmArgs& args) {
  const int64_t blocks =
      int64_t{args.batch} * ceil_div(args.m, kTokens) * ceil_div(args.n, kThreads);
  return launch(kernel, {blocks, kThreads}, args.queue, args);
}

}  // namespace nvfp4::finish_sums
