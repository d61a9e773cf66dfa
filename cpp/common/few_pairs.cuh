// A sort by expert of at most 32 (token, slot) pairs, which a warp does sooner than a launch of
// routing.cuh could. Every kernel of the layer repeats it, and gets the same rows.
#pragma once

#include "common/fusion.cuh"
#include "common/launch.cuh"

namespace nvfp4 {

constexpr int kFewPairs = 32;

// Of the pair whose index is this lane's. Made by a whole warp.
struct SortedPair {
  int expert;            // or -1, and then nothing else counts
  int first_row, count;  // of its expert
  int rank;              // among them
  int first_tile;        // of its expert, for tiles of `tile_tokens`

  __device__ SortedPair(const Ids& ids, int pairs, int tile_tokens) {
    const int lane = threadIdx.x % 32;
    expert = lane < pairs ? ids.at(lane) : -1;
    const unsigned alike = __match_any_sync(~0u, expert);
    count = __popc(alike);
    rank = __popc(alike & ((1u << lane) - 1));
    // Experts are in the order of their first pairs. One scan counts both rows and tiles.
    const int own = expert >= 0 && rank == 0 ? count + 256 * ceil_div(count, tile_tokens) : 0;
    int running = own;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const int other = __shfl_up_sync(~0u, running, step);
      if (lane >= step) running += other;
    }
    const int before = __shfl_sync(~0u, running - own, __ffs(alike) - 1);
    first_row = before % 256;
    first_tile = before / 256;
  }

  __device__ int row() const { return expert < 0 ? -1 : first_row + rank; }
};

}  // namespace nvfp4
