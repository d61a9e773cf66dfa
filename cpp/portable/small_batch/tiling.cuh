// Gives each CTA of small_batch its tile of the output.
#pragma once

#include "common/divisor.cuh"
#include "common/fusion.cuh"
#include "common/launch.cuh"

namespace nvfp4::small_batch {

struct CtaTile {
  int batch, first_position, first_token, tokens;

  // Returns a token's row of the activations. Tokens past the tile's last repeat that one.
  __device__ int input_row(const Groups& groups, int token) const {
    const int row = first_token + min(token, tokens - 1);
    return groups.gather ? groups.gather[row] : row;
  }
};

// CTAs that share weights have adjacent indices.
template <int kRows, int kTokens>
struct Tiling {
  static_assert(128 % kRows == 0);
  Divisor row_tiles, token_tiles;

  explicit Tiling(const FusedArgs& args)
      : row_tiles(ceil_div<unsigned>(args.n, 128) * (128 / kRows) << args.is_gated()),
        token_tiles(args.groups.exist() ? args.groups.most_tiles
                                        : ceil_div<unsigned>(args.m, kTokens)) {}
  int64_t ctas(const FusedArgs& args) const {
    return int64_t{args.groups.exist() ? 1 : args.batch} * row_tiles.value * token_tiles.value;
  }

  // With groups, a CTA may get no tokens.
  __device__ CtaTile of_this_cta(const FusedArgs& args) const {
    const unsigned weight_tile = blockIdx.x / token_tiles;
    const int index = blockIdx.x % token_tiles;
    const int first_position = weight_tile % row_tiles * (kRows >> args.is_gated());
    const Groups& groups = args.groups;
    if (!groups.exist()) {
      return {int(weight_tile / row_tiles), first_position, index * kTokens,
              min(kTokens, args.m - index * kTokens)};
    }
    const GroupTile tile = groups.tiles[index];
    const int done = tile.index * kTokens;
    return {tile.group, first_position, tile.first_token + done, min(kTokens, tile.tokens - done)};
  }
};

}  // namespace nvfp4::small_batch
