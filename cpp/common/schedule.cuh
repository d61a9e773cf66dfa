// Which output tiles, and which part of K, a block works on.
#pragma once

#include <algorithm>

#include "common/divisor.cuh"
#include "common/launch.cuh"
#include "common/tile.cuh"

namespace nvfp4 {

struct ScheduleArgs : FusedArgs {
  int32_t split;            // how many blocks of a cluster share a tile's K
  int32_t streamed;         // whether to use stream-K; split is then 1
  int32_t assisted_chunks;  // how many of each tile's last chunks go to spare SMs, if there are any
};

struct Work {
  int batch, first_row, first_token;
  int first_chunk, end_chunk;
  // How many of the tile's chunks this block must collect from earlier blocks. Or else the
  // complement of the parcel in which it must hand its sums to a later one; see stream.cuh. Wide
  // tiles have no register for a second field.
  int exchange;

  __device__ bool hands_on() const { return exchange < 0; }
};

// Where a block is on its way through its works.
struct Walk {
  unsigned item;
  unsigned share_left;  // chunks
  Work work;
};

// Items are dealt to the blocks in turn; item i is part i % split of tile i / split. There are two
// ways to employ the SMs that a last, partly filled wave would leave idle:
//
// Under stream-K the last tiles are not items: their chunks form one long run, of which each block
// takes an equal share.
//
// With a single wave, the first blocks can be assistants, which take the tiles' last chunks in
// turn. All the other blocks then still read the same activations at the same time, which L2 needs.
template <class C>
struct Schedule {
  // Tiles that run together form a band of this many token tiles, which keeps both operands in L2.
  static constexpr unsigned kBand = 1024 / C::kTokens;

  Divisor split, chunks, batch_tiles, band_tiles, last_band;
  unsigned full_bands, columns, tile_tokens, blocks, items;
  unsigned share, longer_shares;
  unsigned tiles, assistants, own_chunks;
  bool has_one_token_tile;  // and one batch

  static int64_t row_tiles(const ScheduleArgs& args) {
    return ceil_div<int64_t>(args.n, tile_columns<C>(args));
  }
  static int64_t token_tiles(const GemmArgs& args) { return ceil_div<int64_t>(args.m, C::kTokens); }
  // TMA is slow to fill rows that lie past the edge, so the tiles share the tokens evenly and load
  // no more. Their other rows hold stale bytes, whose sums are never stored. Gathering the tokens'
  // scales needs tiles that start at multiples of their size.
  static int64_t tokens_per_tile(const GemmArgs& args) {
    return C::kDecodes ? std::min(args.m, C::kTokens)
                       : ceil_div<int64_t>(args.m, token_tiles(args));
  }
  static bool fits(const ScheduleArgs& args) {
    const int64_t tiles = row_tiles(args) * token_tiles(args);
    return tiles <= INT32_MAX && tiles * args.batch <= INT32_MAX / args.split;
  }

  explicit Schedule(const ScheduleArgs& args)
      : split(args.split),
        chunks(ceil_div(args.k, kChunk)),
        batch_tiles(row_tiles(args) * token_tiles(args)),
        band_tiles(row_tiles(args) * std::min<int64_t>(kBand, token_tiles(args))),
        last_band(std::max<int64_t>(1, token_tiles(args) % kBand)),
        full_bands(token_tiles(args) / kBand),
        columns(tile_columns<C>(args)),
        tile_tokens(tokens_per_tile(args)),
        tiles(args.batch * batch_tiles.value),
        has_one_token_tile(args.batch == 1 && token_tiles(args) == 1) {
    const unsigned sms = args.queue.sm_count;
    // With a full wave more, every share reaches the end of a tile, and is collected without delay.
    const unsigned streamed = args.streamed && tiles % sms ? std::min(tiles, tiles % sms + sms) : 0;
    const unsigned run = streamed * chunks.value;
    items = (tiles - streamed) * split.value;
    blocks = split.value > 1 ? items : std::min(sms, streamed ? run : items);
    share = run / blocks;
    longer_shares = run % blocks;
    // They come in whole clusters.
    assistants = args.assisted_chunks && items < sms ? std::min(tiles, sms - items) : 0;
    assistants -= assistants % split;
    own_chunks = chunks.value - (assistants ? args.assisted_chunks : 0);
    blocks += assistants;
  }

  __device__ bool assists() const { return blockIdx.x < assistants; }

  __device__ unsigned share_start(unsigned block) const {
    return block * share + min(block, longer_shares);
  }

  __device__ Walk begin(unsigned block) const {
    Walk walk = {block - (assists() ? 0 : assistants), share + (block < longer_shares)};
    walk.work = next(walk.item, walk.share_left);
    return walk;
  }

  template <class Body>
  __device__ void for_each(Walk walk, Body body) const {
    while (true) {
      body(walk.work);
      if (walk.item >= items && walk.share_left == 0) break;
      walk.work = next(walk.item, walk.share_left);
    }
  }

 private:
  // A share is taken from its end, so that what a later block waits for comes first.
  __device__ Work next(unsigned& item, unsigned& share_left) const {
    Work work = {};
    unsigned tile;
    if (assists()) {
      tile = item;
      work.first_chunk = own_chunks;
      work.end_chunk = chunks.value;
      work.exchange = ~tile;
      item = item + assistants < tiles ? item + assistants : items;
    } else if (item < items) {
      tile = item / split;
      work.first_chunk = own_chunks * (item % split) / split;
      work.end_chunk = own_chunks * (item % split + 1) / split;
      work.exchange = chunks.value - own_chunks;
      item += gridDim.x;
    } else {
      const unsigned share_begin = share_start(blockIdx.x), share_end = share_begin + share_left;
      const unsigned streamed_tile = (share_end - 1) / chunks, base = streamed_tile * chunks.value;
      tile = items + streamed_tile;
      work.first_chunk = max(share_begin, base) - base;
      work.end_chunk = share_end - base;
      work.exchange = work.end_chunk < chunks.value ? ~blockIdx.x : work.first_chunk;
      share_left -= work.end_chunk - work.first_chunk;
    }
    // The divisions below would hold up a short kernel's first load.
    if (has_one_token_tile) {
      work.first_row = tile * (C::kFuses ? columns : C::kRows);
      return work;
    }
    const unsigned in_batch = tile % batch_tiles;
    const unsigned band = in_batch / band_tiles, in_band = in_batch % band_tiles;
    const bool full = band < full_bands;
    work.batch = tile / batch_tiles;
    work.first_row =
        (full ? in_band / kBand : in_band / last_band) * (C::kFuses ? columns : C::kRows);
    work.first_token =
        (band * kBand + (full ? in_band % kBand : in_band % last_band)) * tile_tokens;
    return work;
  }
};

}  // namespace nvfp4
