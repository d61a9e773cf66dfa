// Which output tiles, and which part of K, a block works on.
#pragma once

#include "sm90/config.cuh"

namespace nvfp4::sm90 {

struct Work {
  int batch, first_row, first_token;
  int first_chunk, end_chunk;
};

template <class C>
struct Schedule {
  // Tiles that run together form a band of this many token tiles, which keeps both operands in L2.
  static constexpr unsigned kBand = 1024 / C::kTokens;

  __host__ __device__ static unsigned row_tiles(const GemmArgs& args) {
    return ceil_div<unsigned>(args.n, C::kRows);
  }
  __host__ __device__ static unsigned token_tiles(const GemmArgs& args) {
    return ceil_div<unsigned>(args.m, C::kTokens);
  }
  __host__ __device__ static int64_t tiles(const GemmArgs& args) {
    return int64_t{args.batch} * row_tiles(args) * token_tiles(args);
  }

  // Work item i is part i % k_split of tile i / k_split.
  __device__ static Work work(const GemmArgs& args, unsigned item) {
    const unsigned split = args.k_split, part = item % split, tile = item / split;
    const unsigned rows = row_tiles(args), tokens = token_tiles(args);
    const unsigned in_batch = tile % (rows * tokens);
    const unsigned band_start = in_batch / rows / kBand * kBand;
    const unsigned in_band = in_batch - band_start * rows;
    const unsigned band = min(kBand, tokens - band_start);
    const unsigned chunks = ceil_div<unsigned>(args.k, kChunk);
    return {int(tile / (rows * tokens)), int(in_band / band * C::kRows),
            int((band_start + in_band % band) * C::kTokens), int(chunks * part / split),
            int(chunks * (part + 1) / split)};
  }

  // The first item is worked out before `start`, while the predecessor may still be running.
  template <class Start, class Body>
  __device__ static void for_each(const GemmArgs& args, Start start, Body body) {
    Work current = work(args, blockIdx.x);
    start(current);
    for (unsigned item = blockIdx.x;;) {
      body(current);
      item += gridDim.x;
      if (item >= unsigned(tiles(args)) * args.k_split) break;
      current = work(args, item);
    }
  }
};

}  // namespace nvfp4::sm90
