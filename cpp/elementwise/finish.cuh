// Runs an epilogue that a GEMM could not fuse, on an fp32 [batch, M, N] array in the workspace.
// With GemmArgs it applies the global scales, alpha and bias to raw sums. With FusedArgs it applies
// the activation, gate and residual to finished products, and those with `up` follow those with b.
#pragma once

#include "common/fusion.cuh"
#include "common/launch.cuh"

namespace nvfp4::finish {

// A thread takes one column of kTokens tokens.
constexpr int kThreads = 256;
template <class Args>
constexpr int kTokens = std::is_same_v<Args, FusedArgs> ? 4 : 8;

template <class Args>
__global__ void __launch_bounds__(kThreads) kernel(const __grid_constant__ Args args) {
  const unsigned across = ceil_div(args.n, kThreads), down = ceil_div(args.m, kTokens<Args>);
  const int column = blockIdx.x % across * kThreads + threadIdx.x;
  const int first_token = blockIdx.x / across % down * kTokens<Args>;
  const int batch = blockIdx.x / across / down;
  wait_for_predecessor();
  if (column >= args.n) return;
  if constexpr (std::is_same_v<Args, FusedArgs>) {
    const int64_t each = int64_t{args.m} * args.n;
    const float* products = static_cast<const float*>(args.workspace) + batch * each + column;
    float first[kTokens<Args>], up[kTokens<Args>];
#pragma unroll
    for (int i = 0; i < kTokens<Args>; ++i) {
      const float* at = products + int64_t{min(first_token + i, args.m - 1)} * args.n;
      first[i] = *at;
      up[i] = args.is_gated() ? at[args.batch * each] : 0;
    }
#pragma unroll
    for (int i = 0; i < kTokens<Args>; ++i) {
      if (first_token + i < args.m)
        store_fused(args, batch, first_token + i, column, first[i], up[i]);
    }
  } else {
    const float* sums =
        static_cast<const float*>(args.workspace) + int64_t{batch} * args.m * args.n;
    float loaded[kTokens<Args>];
#pragma unroll
    for (int i = 0; i < kTokens<Args>; ++i) {
      loaded[i] = sums[int64_t{min(first_token + i, args.m - 1)} * args.n + column];
    }
    const ColumnTerms terms = ColumnBits(args, batch, column).terms(args);
#pragma unroll
    for (int i = 0; i < kTokens<Args>; ++i) {
      const int token = first_token + i;
      if (token >= args.m) break;
      store_output(args.out, output_index(args.out, batch, token, column),
                   terms.apply(loaded[i], load_float(args.a.global_scale, batch, token, 1.f)));
    }
  }
}

template <class Args>
Status run(const Args& args) {
  const int64_t token_tiles = int64_t{args.batch} * ceil_div(args.m, kTokens<Args>);
  return launch(kernel<Args>, {token_tiles * ceil_div(args.n, kThreads), kThreads}, args.queue,
                args);
}

}  // namespace nvfp4::finish
