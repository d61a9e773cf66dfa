// The mainloop of small_batch, which loads its operands straight into registers.
#pragma once

#include <algorithm>

#include "portable/small_batch/fp8.cuh"

namespace nvfp4::small_batch {

// These say how a kernel reads its operands, and by what its sums must be multiplied.
template <class Input_, bool kAligned_>
struct Nvfp4Operands {
  using Input = Input_;
  using WeightReader = RowReader<Nvfp4, kAligned_>;
  using TokenReader = RowReader<Input, kAligned_>;
  static constexpr bool kAligned = kAligned_, kLoadsAhead = true;
  static constexpr float kCorrection = kDecodeCorrection<Input>;

  // Numbers the rows in the order in which the blocked layout stores their scales: 0, 32, 64, 96,
  // 1, 33, ... A CTA that takes neighbouring positions then reads whole sectors of blocked scales.
  __device__ static int row_at(unsigned position) {
    return row_of_blocked_group(position / 4, position % 4);
  }
};

template <class Input_, bool kHasBlocks>
struct Fp8Operands {
  using Input = Input_;
  using WeightReader = Fp8Reader<kHasBlocks>;
  using TokenReader = Fp8TokenReader;
  // A second step's weights would take registers, which do more good as further warps.
  static constexpr bool kAligned = true, kLoadsAhead = false;
  static constexpr float kCorrection = 1;

  __device__ static int row_at(unsigned position) { return position; }
};

// A thread's fragments of kRows weight rows and kTokens tokens. sums[r][t] is the MMA accumulator
// of weight rows 2r and 2r + 1 with token t.
template <class Operands, int kRows, int kTokens>
struct RegisterLoop {
  using T = MmaType<typename Operands::Input>;
  using TokenReader = typename Operands::TokenReader;
  using WeightPiece = typename Operands::WeightReader::Piece;

  typename Operands::WeightReader rows[kRows];
  TokenReader tokens[kTokens];
  float sums[kRows / 2][kTokens][4] = {};

  // Sums pieces warp_piece + lane_piece, and every `stride` after it. `while_loading` runs once the
  // first loads are under way.
  template <class WhileLoading>
  __device__ void run(const GemmArgs& args, unsigned warp_piece, unsigned lane_piece,
                      unsigned stride, WhileLoading while_loading) {
    WeightPiece weights[kRows];
    typename TokenReader::Piece activations[kTokens];
    load_weights(weights, args, warp_piece + lane_piece);
    load_activations(activations, args, warp_piece + lane_piece);
    while_loading();
#pragma unroll 1
    while (true) {
      warp_piece += stride;
      WeightPiece next[kRows];
      if (Operands::kLoadsAhead) load_weights(next, args, warp_piece + lane_piece);
      multiply(weights, activations);
      if (warp_piece * kPieceValues >= args.k) break;
      if (!Operands::kLoadsAhead) load_weights(next, args, warp_piece + lane_piece);
      load_activations(activations, args, warp_piece + lane_piece);
#pragma unroll
      for (int r = 0; r < kRows; ++r) weights[r] = next[r];
    }
  }

 private:
  __device__ void load_weights(WeightPiece (&pieces)[kRows], const GemmArgs& args,
                               unsigned piece) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) pieces[r] = rows[r].template load<true>(args.b, piece, args.k);
  }

  __device__ void load_activations(typename TokenReader::Piece (&pieces)[kTokens],
                                   const GemmArgs& args, unsigned piece) const {
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      pieces[t] = tokens[t].template load<false>(args.a, piece, args.k);
    }
  }

  __device__ void multiply(const WeightPiece (&weights)[kRows],
                           const typename TokenReader::Piece (&activations)[kTokens]) {
#pragma unroll
    for (int step = 0; step < kPieceValues / 4; ++step) {
      const int word = step / 2, pair = step % 2 * 2;
#pragma unroll
      for (int r = 0; r < kRows; r += 2) {
        const uint32_t a[4] = {weights[r].template pair<T>(word, pair),
                               weights[r + 1].template pair<T>(word, pair),
                               weights[r].template pair<T>(word, pair + 1),
                               weights[r + 1].template pair<T>(word, pair + 1)};
#pragma unroll
        for (int t = 0; t < kTokens; ++t) {
          mma_m16n8k16<T>(sums[r / 2][t], a, activations[t].template pair<T>(word, pair),
                          activations[t].template pair<T>(word, pair + 1));
        }
      }
    }
  }
};

}  // namespace nvfp4::small_batch
