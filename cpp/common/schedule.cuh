// The persistent tile scheduler: it gives each CTA its output tiles, and its part of their K.
#pragma once

#include <algorithm>

#include "common/divisor.cuh"
#include "common/launch.cuh"
#include "common/tile.cuh"

namespace nvfp4 {

struct ScheduleArgs : FusedArgs {
  int32_t split;            // how many CTAs of a cluster share a tile's K
  int32_t streamed;         // whether to use stream-K; split is then 1
  int32_t assisted_chunks;  // how many of each tile's last chunks go to spare SMs, if there are any
};

struct Work {
  int batch, first_row, first_token;
  int first_chunk, end_chunk;
  // If not negative, this counts the tile's chunks whose sums the CTA must collect from earlier
  // CTAs. Otherwise it is the complement of the mailbox through which the CTA sends its own sums
  // (see stream_k.cuh). Wide tiles have no register for a second field.
  int exchange;

  __device__ bool sends() const { return exchange < 0; }
};

// A CTA's current unit of work, and what it has left to do.
struct Progress {
  unsigned item;
  unsigned share_left;  // chunks of its stream-K share
  Work work;
};

// Items go to the CTAs round-robin, and item i is part i % split of tile i / split. There are two
// ways to use the SMs that a last, partly filled wave would leave idle:
//
// Under stream-K the last tiles are not items. Their chunks form one long run, of which each CTA
// takes an equal share.
//
// With a single wave, the first CTAs can be assistants, which take the tiles' last chunks in turn.
// All the other CTAs then still read the same activations at the same time, and so hit in L2.
template <class C>
struct Schedule {
  // Tiles that run together form a band of this many token tiles, which keeps both operands in L2.
  static constexpr unsigned kBand = 1024 / C::kTokens;

  Divisor split, chunks, batch_tiles, band_tiles, last_band;
  unsigned full_bands, columns, tile_tokens, ctas, items;
  unsigned share, longer_shares;
  unsigned tiles, assistants, own_chunks;
  bool has_one_token_tile;  // and only one batch

  static int64_t row_tiles(const ScheduleArgs& args) {
    return ceil_div<int64_t>(args.n, tile_columns<C>(args));
  }
  static int64_t token_tiles(const GemmArgs& args) { return ceil_div<int64_t>(args.m, C::kTokens); }
  // TMA is slow to fill rows past the edge, so the tiles share the tokens evenly and load no more.
  // Their other rows hold stale bytes, whose sums are never stored. But a kernel that decodes its
  // tokens gathers their scales, which needs tiles that start at multiples of their size.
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
    // Streaming one more full wave makes each share reach a tile's end, so no CTA waits long.
    const unsigned streamed = args.streamed && tiles % sms ? std::min(tiles, tiles % sms + sms) : 0;
    const unsigned run = streamed * chunks.value;
    items = (tiles - streamed) * split.value;
    ctas = split.value > 1 ? items : std::min(sms, streamed ? run : items);
    share = run / ctas;
    longer_shares = run % ctas;
    // Assistants must come in whole clusters.
    assistants = args.assisted_chunks && items < sms ? std::min(tiles, sms - items) : 0;
    assistants -= assistants % split;
    own_chunks = chunks.value - (assistants ? args.assisted_chunks : 0);
    ctas += assistants;
  }

  __device__ bool assists() const { return blockIdx.x < assistants; }

  __device__ unsigned share_start(unsigned cta) const {
    return cta * share + min(cta, longer_shares);
  }

  __device__ Progress begin(unsigned cta) const {
    Progress progress = {cta - (assists() ? 0 : assistants), share + (cta < longer_shares)};
    progress.work = next(progress.item, progress.share_left);
    return progress;
  }

  template <class Body>
  __device__ void for_each(Progress progress, Body body) const {
    while (true) {
      body(progress.work);
      if (progress.item >= items && progress.share_left == 0) break;
      progress.work = next(progress.item, progress.share_left);
    }
  }

 private:
  // A CTA works through its share backwards, so that the sums which a later CTA needs come first.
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
