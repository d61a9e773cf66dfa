// One token against the weights, bound by memory.
//
// A block owns kRows weight rows, and all its threads lie along K, so a warp reads 512 adjacent
// bytes of each row. The tensor core serves as eight separate dot products: quad g supplies both
// row g of the weights operand and column g of the activations operand, and the wanted sums
// appear on the diagonal of the result. The other entries mix different parts of K and are dropped.
#pragma once

#include "common/epilogue.cuh"
#include "common/register_loop.cuh"

namespace nvfp4::gemv {

constexpr int kMaxWarps = 16;

template <class Input, int kRows, bool kAhead, bool kAligned>
__global__ void __launch_bounds__(kMaxWarps * 32) kernel(const __grid_constant__ GemmArgs args) {
  __shared__ float partial[kMaxWarps][kRows];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const BlockTile<kRows, 1> tile(args);
  RegisterLoop<Input, kAligned, kRows, 1, kAhead> loop(args, tile.batch, tile.first_position,
                                                       tile.first_token);
  let_successor_start();
  loop.prefetch(args, threadIdx.x, blockDim.x, args.prefetch_steps);
  wait_for_predecessor();

  const int column = row_at_position(tile.first_position + threadIdx.x);
  const bool stores = threadIdx.x < kRows && column < args.n;
  ColumnBits column_bits;
  TokenBits<Input> token_bits;
  loop.run(args, warp * 32, lane, blockDim.x, [&] {
    if (!stores) return;
    column_bits = {args, tile.batch, column};
    token_bits = {args, tile.batch, tile.first_token};
  });

  // Lane 4g + t holds columns 2t and 2t + 1 of row g, so the diagonal is in lanes 0, 4, 9, 13, ...
  const int quad = lane / 4;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const float (&sums)[4] = loop.sums[r / 2][0];
    float sum = quad % 2 ? sums[r % 2 * 2 + 1] : sums[r % 2 * 2];
    for (int other : {4, 9, 18}) sum += __shfl_xor_sync(~0u, sum, other);
    if (lane == 0) partial[warp][r] = sum;
  }
  __syncthreads();
  if (!stores) return;
  float sum = 0;
#pragma unroll 1
  for (int w = 0; w < blockDim.x / 32; ++w) sum += partial[w][threadIdx.x];
  store_output(
      args.out, output_index(args.out, tile.batch, tile.first_token, column),
      column_bits.terms(args, kDecodeCorrection<Input>).apply(sum, token_bits.scale(args)));
}

template <class Input, int kRows, bool kAhead>
Status run(const GemmArgs& args) {
  return launch(has_aligned_pieces(args) ? kernel<Input, kRows, kAhead, true>
                                         : kernel<Input, kRows, kAhead, false>,
                {BlockTile<kRows, 1>::count(args), args.k_split * 32}, args.queue, args);
}

}  // namespace nvfp4::gemv
