// For a few tokens: the experts' down products and their weighted sum, in one launch.
//
// A block owns kRows outputs of one token. Its warps divide first the token's slots, and then each
// slot's K, with small_batch's loop. Their sums meet in shared memory, in slot order.
//
// `a` has a row for each (token, slot) pair, and m counts tokens. The predecessor must be the
// grouped small_batch that writes `a`: it lets this kernel start only once all earlier work is
// done, so the ids may be read before the wait.
#pragma once

#include "common/fusion.cuh"
#include "small_batch/loop.cuh"

namespace nvfp4::down_and_sum {

struct Args : FusedArgs {
  Floats weights;  // a batch for each token
  int32_t rows;    // of a block
};

constexpr int kMaxWarps = 16;

template <class Input, int kRows, bool kAligned>
__global__ void __launch_bounds__(kMaxWarps * 32, kAligned ? 0 : 1)
    kernel(const __grid_constant__ Args args, int slots, int slot_warps) {
  using small_batch::row_at_position;
  constexpr int kThreadRows = kRows / 8;
  __shared__ float partial[kMaxWarps][kRows], weights[kMaxWarps];
  __shared__ ColumnTerms terms[kMaxWarps][kRows];
  __shared__ bool has_expert[kMaxWarps];

  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, quad = lane / 4;
  const int place = warp / slot_warps, part = warp % slot_warps, top_k = args.groups.top_k;
  const int token = blockIdx.x % args.m, first_position = blockIdx.x / args.m * kRows;
  auto column = [&](int position) { return row_at_position(first_position + position); };
  let_successor_start();

  float total = 0;
  for (int first_slot = 0; first_slot < top_k; first_slot += slots) {
    const int slot = first_slot + place, pair = token * top_k + slot;
    const int expert = slot < top_k ? args.groups.ids.at(pair) : -1;
    if (first_slot) __syncthreads();
    if (part == 0 && lane == 0) has_expert[place] = expert >= 0;
    if (expert >= 0) {
      small_batch::RegisterLoop<Input, kAligned, kThreadRows, 1> loop;
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r) {
        loop.rows[r] = {args.b, expert, min(column(quad * kThreadRows + r), args.n - 1)};
      }
      loop.tokens[0] = {args.a, 0, pair};
      loop.prefetch(args, part * 4 + lane % 4, slot_warps * 4);
      wait_for_predecessor();
      loop.run(args, part * 4, lane % 4, slot_warps * 4, [&] {
        if (part != 0 || lane >= kRows) return;
        const ColumnBits bits(args, expert, min(column(lane), args.n - 1));
        if (lane == 0) weights[place] = load_float(args.weights, token, slot, 0);
        terms[place][lane] = bits.terms(args, kDecodeCorrection<Input>);
      });
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r) {
        if (lane % 4 == 0) partial[warp][quad * kThreadRows + r] = loop.sums[r / 2][0][r % 2 * 2];
      }
    }
    __syncthreads();
    for (int s = 0; threadIdx.x < kRows && s < slots; ++s) {
      if (!has_expert[s]) continue;
      float sum = 0;
      for (int w = 0; w < slot_warps; ++w) sum += partial[s * slot_warps + w][threadIdx.x];
      total = fmaf(terms[s][threadIdx.x].apply(sum, 1), weights[s], total);
    }
  }
  wait_for_predecessor();  // if there was no expert to wait for
  if (threadIdx.x < kRows && column(threadIdx.x) < args.n) {
    store_output(args.out, output_index(args.out, 0, token, column(threadIdx.x)), total);
  }
}

template <class Input, int kRows>
Status run_with(const Args& args) {
  const int slots = std::min(args.groups.top_k, kMaxWarps);
  const int slot_warps = std::min(kMaxWarps / slots, ceil_div(args.k, 4 * kPieceValues));
  const int64_t blocks = int64_t{args.m} * ceil_div(args.n, 128) * (128 / kRows);
  return launch(has_aligned_pieces(args) ? kernel<Input, kRows, true> : kernel<Input, kRows, false>,
                {blocks, slots * slot_warps * 32}, args.queue, args, slots, slot_warps);
}

template <class Input>
Status run(const Args& args) {
  return args.rows == 16 ? run_with<Input, 16>(args) : run_with<Input, 32>(args);
}

}  // namespace nvfp4::down_and_sum
