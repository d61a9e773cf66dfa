// The activation, gate and residual on their own, after a GEMM that cannot fuse them. The workspace
// holds its fp32 result as a contiguous [batch, M, N], and under a gate then that for `up`.
#pragma once

#include "common/fusion.cuh"
#include "common/launch.cuh"

namespace nvfp4::finish_fusion {

// A thread takes one column of kTokens tokens.
constexpr int kThreads = 256, kTokens = 4;

__global__ void __launch_bounds__(kThreads) kernel(const __grid_constant__ FusedArgs args) {
  const unsigned across = ceil_div(args.n, kThreads), down = ceil_div(args.m, kTokens);
  const int column = blockIdx.x % across * kThreads + threadIdx.x;
  const int first_token = blockIdx.x / across % down * kTokens, batch = blockIdx.x / across / down;
  wait_for_predecessor();
  if (column >= args.n) return;
  const int64_t each = int64_t{args.m} * args.n;
  const float* products = static_cast<const float*>(args.workspace) + batch * each + column;
  float first[kTokens], up[kTokens];
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    const float* at = products + int64_t{min(first_token + i, args.m - 1)} * args.n;
    first[i] = *at;
    up[i] = args.is_gated() ? at[args.batch * each] : 0;
  }
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    if (first_token + i < args.m)
      store_fused(args, batch, first_token + i, column, first[i], up[i]);
  }
}

inline Status run(const FusedArgs& args) {
  const int64_t blocks =
      int64_t{args.batch} * ceil_div(args.m, kTokens) * ceil_div(args.n, kThreads);
  return launch(kernel, {blocks, kThreads}, args.queue, args);
}

}  // namespace nvfp4::finish_fusion
