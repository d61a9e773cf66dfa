// Which output tiles, and which part of K, a block works on.
#pragma once

#include "common/divisor.cuh"
#include "sm90/config.cuh"

namespace nvfp4::sm90 {

struct Args : FusedArgs {
  int32_t split;     // how many blocks of a cluster share a tile's K
  int32_t streamed;  // whether to use stream-K; split is then 1
};

struct Work {
  int batch, first_row, first_token;
  int first_chunk, end_chunk;
  // Stream-K: how many of the chunks before first_chunk this block must collect from earlier
  // blocks, or that it must hand its sums to a later one.
  int chunks_to_collect;
  bool hands_on;
};

// Items are dealt to the blocks in turn; item i is part i % split of tile i / split. Under stream-K
// the last tiles are not items: their chunks form one long run, of which each block takes an equal
// share, so that no SM idles through a last, partly filled wave.
template <class C>
struct Schedule {
  // Tiles that run together form a band of this many token tiles, which keeps both operands in L2.
  static constexpr unsigned kBand = 1024 / C::kTokens;

  Divisor split, chunks, batch_tiles, band_tiles, last_band;
  unsigned full_bands, columns, tile_tokens, blocks, items;
  unsigned share, longer_shares;

  static int64_t row_tiles(const Args& args) {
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
  static bool fits(const Args& args) {
    const int64_t tiles = row_tiles(args) * token_tiles(args);
    return tiles <= INT32_MAX && tiles * args.batch <= INT32_MAX / args.split;
  }

  explicit Schedule(const Args& args)
      : split(args.split),
        chunks(ceil_div(args.k, kChunk)),
        batch_tiles(row_tiles(args) * token_tiles(args)),
        band_tiles(row_tiles(args) * std::min<int64_t>(kBand, token_tiles(args))),
        last_band(std::max<int64_t>(1, token_tiles(args) % kBand)),
        full_bands(token_tiles(args) / kBand),
        columns(tile_columns<C>(args)),
        tile_tokens(tokens_per_tile(args)) {
    const unsigned tiles = args.batch * batch_tiles.value, sms = args.queue.sm_count;
    // With a full wave more, every share reaches the end of a tile, and is collected without delay.
    const unsigned streamed = args.streamed && tiles % sms ? std::min(tiles, tiles % sms + sms) : 0;
    const unsigned run = streamed * chunks.value;
    items = (tiles - streamed) * split.value;
    blocks = split.value > 1 ? items : std::min(sms, streamed ? run : items);
    share = run / blocks;
    longer_shares = run % blocks;
  }

  __device__ unsigned share_start(unsigned block) const {
    return block * share + min(block, longer_shares);
  }

  // The first work is found before `start`, while the predecessor may still be running.
  template <class Start, class Body>
  __device__ void for_each(Start start, Body body) const {
    unsigned item = blockIdx.x, share_end = share_start(blockIdx.x + 1);
    Work work = next(item, share_end);
    start(work);
    while (true) {
      body(work);
      if (item >= items && share_end == share_start(blockIdx.x)) break;
      work = next(item, share_end);
    }
  }

 private:
  // A share is taken from its end, so that what a later block waits for comes first.
  __device__ Work next(unsigned& item, unsigned& share_end) const {
    Work work = {};
    unsigned tile;
    if (item < items) {
      tile = item / split;
      work.first_chunk = chunks.value * (item % split) / split;
      work.end_chunk = chunks.value * (item % split + 1) / split;
      item += gridDim.x;
    } else {
      const unsigned streamed_tile = (share_end - 1) / chunks, base = streamed_tile * chunks.value;
      tile = items + streamed_tile;
      work.first_chunk = max(share_start(blockIdx.x), base) - base;
      work.end_chunk = share_end - base;
      work.hands_on = work.end_chunk < chunks.value;
      work.chunks_to_collect = work.hands_on ? 0 : work.first_chunk;
      share_end = base + work.first_chunk;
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

// The kernel's parameters.
template <class C>
struct Params {
  TensorMaps maps;
  Schedule<C> schedule;
  FusedArgs args;
};

}  // namespace nvfp4::sm90
