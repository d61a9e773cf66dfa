// The schedule of a grouped product: the blocks walk over the table that routing.cuh wrote.
#pragma once

#include "common/divisor.cuh"
#include "sm90/config.cuh"

namespace nvfp4::sm90 {

// Tiles that share tokens run together, and their group's weights follow one another in memory.
template <class C>
struct GroupedSchedule {
  static constexpr unsigned tile_tokens = C::kTokens;
  const GroupTile* tiles;
  Divisor row_tiles;
  unsigned chunks, columns, blocks;

  static int64_t most_items(const Args& args) {
    return row_tile_count<C>(args) * args.groups.most_tiles;
  }
  static bool fits(const Args& args) { return most_items(args) <= INT32_MAX; }

  explicit GroupedSchedule(const Args& args)
      : tiles(args.groups.tiles),
        row_tiles(row_tile_count<C>(args)),
        chunks(ceil_div(args.k, kChunk)),
        columns(tile_columns<C>(args)),
        blocks(std::min<int64_t>(args.queue.sm_count, most_items(args))) {}

  // Nothing is known before the predecessor ends, so there is no early start. There may be no work.
  template <class Start, class Body>
  __device__ void for_each(Start, Body body) const {
    wait_for_predecessor();
    const unsigned items = tiles[0].tokens * row_tiles.value;
#pragma unroll 1
    for (unsigned item = blockIdx.x; item < items; item += gridDim.x) {
      const GroupTile tile = tiles[1 + item / row_tiles];
      Work work = {tile.group, int(item % row_tiles * columns), tile.first_token, 0, int(chunks)};
      work.tokens = tile.tokens;
      body(work);
    }
  }
};

}  // namespace nvfp4::sm90
