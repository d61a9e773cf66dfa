// Gives each CTA its tile of the output, and its part of K.
//
// The tiles that fill whole waves come first, with one CTA each. Each of the rest is split along K
// between adjacent CTAs, of which the last adds up the sums. With 4 SMs, 6 tiles and a split of 2:
//
//   CTA    0  1  2  3  4  5  6  7
//   tile   0  1  2  3  4  4  5  5
#pragma once

#include "common/divisor.cuh"
#include "portable/sm80/config.cuh"

namespace nvfp4::sm80 {

struct Work {
  int batch, first_column, first_token, tokens;
  int first_k, end_k;
  int part, parts;    // of the tile's K
  int first_mailbox;  // where part 0 leaves its sums

  __device__ const Operand& weights(const Args& args, int half) const {
    return half && args.is_gated() ? args.up : args.b;
  }
  // Returns the output column of the first row in a half of the tile.
  template <class C>
  __device__ int column_of_half(const Args& args, int half) const {
    return first_column + (args.is_gated() ? 0 : half * C::kHalfRows);
  }
  // Under groups, only the weights have batches.
  __device__ int input_batch(const Args& args) const { return args.groups.exist() ? 0 : batch; }
  __device__ int input_row(const Args& args, int token) const {
    return args.groups.gather ? args.groups.gather[first_token + token] : first_token + token;
  }
};

struct Schedule {
  // Tiles that run together form a band of this many token tiles, which keeps both operands in L2.
  static constexpr unsigned kBand = 8;

  Divisor split, batch_tiles, band_tiles, last_band;
  unsigned full_bands, whole_tiles, split_tiles, k_stages, ctas;
  bool is_one_band;  // whether all tiles are in the last band of one plain product

  template <class C>
  static int64_t row_tiles(const Args& args) {
    return ceil_div<int64_t>(args.n, C::kRows >> args.is_gated());
  }
  template <class C>
  static int64_t token_tiles(const Args& args) {
    return args.groups.exist() ? args.groups.most_tiles : ceil_div<int64_t>(args.m, C::kTokens);
  }
  static int batches(const Args& args) { return args.groups.exist() ? 1 : args.batch; }

  template <class C>
  static bool fits(const Args& args) {
    const int64_t most = INT32_MAX - args.split * args.queue.sm_count;
    return row_tiles<C>(args) * token_tiles<C>(args) <= most / batches(args);
  }

  template <class C>
  static Schedule of(const Args& args) {
    const unsigned across = row_tiles<C>(args), down = token_tiles<C>(args);
    const unsigned tiles = batches(args) * across * down, k_stages = ceil_div(args.k, C::kDepth);
    // A row's place in its group varies between runs, so its sums must not depend on that place.
    const unsigned split = args.groups.exist() ? 1 : std::min<unsigned>(args.split, k_stages);
    const unsigned split_tiles = split > 1 ? tiles % args.queue.sm_count : 0;
    return {Divisor(split),
            Divisor(across * down),
            Divisor(across * std::min(kBand, down)),
            Divisor(std::max(1u, down % kBand)),
            down / kBand,
            tiles - split_tiles,
            split_tiles,
            k_stages,
            tiles + split_tiles * (split - 1),
            !args.groups.exist() && args.batch == 1 && down < kBand};
  }

  int64_t mailboxes() const { return split_tiles * (split.value - 1); }

  // Fills in this CTA's part of K, and returns its tile.
  template <class C>
  __device__ unsigned find_part(const Args& args, Work& work) const {
    unsigned tile = blockIdx.x;
    work.end_k = args.k;
    work.parts = 1;
    if (tile >= whole_tiles) {
      const unsigned split_tile = (tile - whole_tiles) / split;
      work.parts = split.value;
      work.part = tile - whole_tiles - split_tile * split.value;
      work.first_mailbox = split_tile * (split.value - 1);
      work.first_k = k_stages * work.part / split * C::kDepth;
      work.end_k = min(k_stages * (work.part + 1) / split * C::kDepth, unsigned(args.k));
      tile = whole_tiles + split_tile;
    }
    return tile;
  }

  // Fills in the rest of the work. With groups, a CTA may get no tokens.
  template <class C>
  __device__ void find_place(const Args& args, unsigned tile, Work& work) const {
    const unsigned in_batch = tile % batch_tiles;
    const unsigned band = in_batch / band_tiles, in_band = in_batch % band_tiles;
    const bool is_full = band < full_bands;
    const unsigned row_tile = is_full ? in_band / kBand : in_band / last_band;
    const unsigned token_tile = band * kBand + (is_full ? in_band % kBand : in_band % last_band);
    work.first_column = row_tile * (C::kRows >> args.is_gated());

    // A plain product is like one group that has all the tokens.
    const GroupTile group = args.groups.exist()
                                ? args.groups.tiles[token_tile]
                                : GroupTile{int(tile / batch_tiles), 0, args.m, int(token_tile)};
    work.batch = group.group;
    work.first_token = group.first_token + group.index * C::kTokens;
    work.tokens = min(C::kTokens, group.tokens - group.index * C::kTokens);
  }
};

struct Params {
  Args args;
  Schedule schedule;
  int64_t row_strides[2];            // of the codes in each half of a tile
  bool has_aligned_fours, is_plain;  // see epilogue.cuh
};

}  // namespace nvfp4::sm80
