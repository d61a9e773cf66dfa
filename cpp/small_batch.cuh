// A few tokens against the weights, on mma.sync.
//
// A block owns kRows weight rows and kTokens tokens. Each of its warps covers that whole tile for
// its turn of the runs of 128 values of K: quad g of a warp reads weight rows of its own and
// token g of every eight, and its four threads take neighbouring pieces. The warps' sums meet in
// shared memory and are added in a fixed order.
#pragma once

#include "common/epilogue.cuh"
#include "small_batch/loop.cuh"

namespace nvfp4::small_batch {

struct Args : GemmArgs {
  int32_t warps;  // of a block; they share K
};

// Wide tiles need more registers than 16 warps would leave them.
template <int kRows, int kTokens>
constexpr int kMaxWarps = kRows * kTokens <= 256 ? 16 : 8;

// Unless told that one block an SM will do, ptxas spills the unaligned loop to make room for two.
template <class Input, int kRows, int kTokens, bool kAligned>
__global__ void __launch_bounds__(kMaxWarps<kRows, kTokens> * 32, kAligned ? 0 : 1)
    kernel(const __grid_constant__ GemmArgs args, const Tiling<kRows, kTokens> tiling) {
  constexpr int kThreadRows = kRows / 8, kThreadTokens = kTokens / 8;
  extern __shared__ float shared[];
  auto* partial = reinterpret_cast<float (*)[kTokens][kRows + 1]>(shared);
  __shared__ ColumnTerms terms[kRows];
  __shared__ float token_scales[kTokens];

  const int warps = blockDim.x / 32, warp = threadIdx.x / 32;
  const int quad = threadIdx.x % 32 / 4, in_quad = threadIdx.x % 4;
  const BlockTile tile = tiling.of_this_block();
  RegisterLoop<Input, kAligned, kThreadRows, kThreadTokens> loop(
      args, tile.batch, tile.first_position + quad * kThreadRows, tile.first_token + quad);
  let_successor_start();
  wait_for_predecessor();

  loop.run(args, warp * 4, in_quad, warps * 4, [&] {
    if (threadIdx.x < kRows) {
      const int column = min(row_at_position(tile.first_position + threadIdx.x), args.n - 1);
      terms[threadIdx.x] =
          ColumnBits(args, tile.batch, column).terms(args, kDecodeCorrection<Input>);
    } else if (const int token = threadIdx.x - kRows; token < kTokens) {
      const TokenBits<Input> bits(args, tile.batch, min(tile.first_token + token, args.m - 1));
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
  const int tokens = min(kTokens, args.m - tile.first_token);
  for (int i = threadIdx.x; i < tokens * kRows; i += blockDim.x) {
    const int token = i / kRows, position = i % kRows;
    const int column = row_at_position(tile.first_position + position);
    if (column >= args.n) continue;
    float sum = 0;
#pragma unroll 4
    for (int w = 0; w < warps; ++w) sum += partial[w][token][position];
    store_output(args.out, output_index(args.out, tile.batch, tile.first_token + token, column),
                 terms[position].apply(sum, token_scales[token]));
  }
}

template <class Input, int kRows, int kTokens>
Status run(const Args& args) {
  const int warps = args.warps;
  if (warps * 32 < kRows + kTokens) return "too few warps for this tile";
  const Tiling<kRows, kTokens> tiling(args);
  return launch(
      has_aligned_pieces(args) ? kernel<Input, kRows, kTokens, true>
                               : kernel<Input, kRows, kTokens, false>,
      {tiling.blocks(args.batch), warps * 32, warps * kTokens * (kRows + 1) * int{sizeof(float)}},
      args.queue, args, tiling);
}

}  // namespace nvfp4::small_batch
