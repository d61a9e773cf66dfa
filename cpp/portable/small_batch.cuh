// Multiplies a few tokens by the weights, on mma.sync.
//
// A CTA computes kRows weight rows x kTokens tokens. Each warp covers that whole tile for its own
// runs of 128 values of K, and the warps' sums are added in a fixed order through shared memory.
// Under a gate, the tile's rows alternate between b and `up`. In a 32 x 8 tile with four warps:
//
//   warp w               takes k from 128 w, then from 512 + 128 w, and so on
//   its quad g           reads rows 4 g to 4 g + 3 of the tile, and token g
//   that quad's thread t reads the 32 values from 32 t of each run
//
// FP8 weights must be aligned to 16 bytes, and a thread reads other values of their runs.
#pragma once

#include "portable/small_batch/mainloop.cuh"
#include "portable/small_batch/tiling.cuh"

namespace nvfp4::small_batch {

struct Args : FusedArgs {
  int32_t warps;  // the warps of a CTA, which divide K
};

// Wide tiles need more registers than 16 warps would leave them.
template <int kRows, int kTokens>
constexpr int kMaxWarps = kRows * kTokens <= 256 ? 16 : 8;

// Unless told that one CTA an SM is enough, ptxas spills the unaligned loop to make room for two.
template <class Operands, int kRows, int kTokens>
__global__ void __launch_bounds__(kMaxWarps<kRows, kTokens> * 32, Operands::kAligned ? 0 : 1)
    kernel(const __grid_constant__ FusedArgs args, const Tiling<kRows, kTokens> tiling) {
  constexpr int kThreadRows = kRows / 8, kThreadTokens = kTokens / 8;
  extern __shared__ float shared[];
  auto* partial = reinterpret_cast<float (*)[kTokens][kRows + 1]>(shared);
  __shared__ ColumnTerms terms[kRows];
  __shared__ float token_scales[kTokens];
  __shared__ CtaTile kept_tile;  // the mainloop has no registers for it

  const int warps = blockDim.x / 32, warp = threadIdx.x / 32;
  const int quad = threadIdx.x % 32 / 4, in_quad = threadIdx.x % 4;
  const int gated = args.is_gated();
  // The successor may read the routing without a wait (see combine.cuh), so wait for it first.
  if (args.groups.exist()) wait_for_predecessor();
  let_successor_start();
  const CtaTile tile = tiling.of_this_cta(args);
  if (tile.tokens == 0) return;
  if (threadIdx.x == 0) kept_tile = tile;

  // Rows and tokens past the edge repeat the last one; their sums are never stored.
  auto weight_row = [&](int position) {
    return min(Operands::row_at(tile.first_position + (position >> gated)), args.n - 1);
  };
  RegisterLoop<Operands, kThreadRows, kThreadTokens> loop;
#pragma unroll
  for (int r = 0; r < kThreadRows; ++r) {
    loop.rows[r] = {r & gated ? args.up : args.b, tile.batch, weight_row(quad * kThreadRows + r)};
  }
#pragma unroll
  for (int t = 0; t < kThreadTokens; ++t) {
    loop.tokens[t] = {args.a, tile.batch, tile.input_row(args.groups, quad + 8 * t)};
  }
  wait_for_predecessor();

  loop.run(args, warp * 4, in_quad, warps * 4, [&] {
    if (threadIdx.x < kRows) {
      const bool of_up = threadIdx.x & gated;
      terms[threadIdx.x] = RowBits(args, tile.batch, weight_row(threadIdx.x), of_up)
                               .terms(args, of_up, Operands::kCorrection);
    } else if (const int token = threadIdx.x - kRows; token < kTokens) {
      const TokenBits<typename Operands::Input> bits(args, tile.batch,
                                                     tile.input_row(args.groups, token));
      token_scales[token] = bits.scale(args);
    }
  });

#pragma unroll
  for (int r = 0; r < kThreadRows; ++r) {
#pragma unroll
    for (int t = 0; t < kThreadTokens * 2; ++t) {
      partial[warp][t / 2 * 8 + in_quad * 2 + t % 2][quad * kThreadRows + r] =
          loop.sums[r / 2][t / 2][r % 2 * 2 + t % 2];
    }
  }
  __syncthreads();
  const CtaTile done = kept_tile;
  for (int i = threadIdx.x << gated; i < done.tokens * kRows; i += blockDim.x << gated) {
    const int token = i / kRows, position = i % kRows;
    const int column = Operands::row_at(done.first_position + (position >> gated));
    if (column >= args.n) continue;
    auto product = [&](int at) {
      float sum = 0;
#pragma unroll 4
      for (int w = 0; w < warps; ++w) sum += partial[w][token][at];
      return terms[at].apply(sum, token_scales[token]);
    };
    store_fused(args, done.batch, done.first_token + token, column, product(position),
                gated ? product(position + 1) : 0);
  }
}

template <class Input, class Weights, int kRows, int kTokens>
auto kernel_for(const Args& args) {
  if constexpr (std::is_same_v<Weights, Fp8>) {
    return args.b.scales.data ? kernel<Fp8Operands<Input, true>, kRows, kTokens>
                              : kernel<Fp8Operands<Input, false>, kRows, kTokens>;
  } else {
    return has_aligned_pieces(args) && has_aligned_pieces(args.up)
               ? kernel<Nvfp4Operands<Input, true>, kRows, kTokens>
               : kernel<Nvfp4Operands<Input, false>, kRows, kTokens>;
  }
}

template <class Input, int kRows, int kTokens, class Weights = Nvfp4>
Status run(const Args& args) {
  const int warps = args.warps;
  if (warps * 32 < kRows + kTokens) return "too few warps for this tile";
  const Tiling<kRows, kTokens> tiling(args);
  return launch(kernel_for<Input, Weights, kRows, kTokens>(args),
                {tiling.ctas(args), warps * 32, warps * kTokens * (kRows + 1) * int{sizeof(float)}},
                args.queue, args, tiling);
}

}  // namespace nvfp4::small_batch
