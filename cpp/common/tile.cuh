// The units in which the pipelined kernels divide K and an output tile.
#pragma once

#include "common/fusion.cuh"

namespace nvfp4 {

// A "chunk" is 256 values of K. Its 128 bytes of codes are one swizzled row of shared memory.
constexpr int kChunk = 256;
// A "panel" is [tokens, 64] 16-bit activations, again 128 bytes to a row. It feeds four MMA steps.
constexpr int kPanel = 64;
constexpr int kChunkPanels = kChunk / kPanel;

// Returns the index of a row's 16-byte unit under TMA's 128-byte swizzle.
__device__ inline int swizzled(int row, int unit) { return row * 8 + (unit ^ row % 8); }

// Under a gate, the first half of a tile's rows are of b, and the second the same rows of `up`.
template <class C>
__host__ __device__ inline int tile_columns(const FusedArgs& args) {
  return C::kRows >> args.is_gated();
}

// A thread's token i lies token_offset(i) after its first. Its sums are at sum_index(i) and + 2.
__device__ inline int token_offset(int i) { return i / 2 * 8 + i % 2; }
__device__ inline int sum_index(int i) { return i / 2 * 4 + i % 2; }

}  // namespace nvfp4
