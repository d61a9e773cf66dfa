// Builds the table of token tiles that grouped kernels read, with no help from the host.
//
// Groups are given by their end rows, or by an expert id for each (token, slot) pair. Pairs are
// sorted by expert, in an order within each that varies from run to run but changes no result:
//
//   ids [2, 0 | 2, 1], top_k 2   ->   tokens_of_rows [0, 1, 0, 1], rows_of_pairs [2, 0, 3, 1]
//
// Every CTA computes all the groups' offsets for itself, one thread to a group, so that none waits
// for another. The first two also write the tables. Further CTAs may arrange the activations.
#pragma once

#include <algorithm>

#include "common/arrange.cuh"
#include "common/fusion.cuh"
#include "common/overlap.cuh"

namespace nvfp4::routing {

struct Table {
  GroupTile* tiles;
  int32_t most_tiles, tile_tokens;
};

struct Args {
  Table first, second;  // one for each product of an expert layer, whose tiles may differ
  int32_t rows;
  // These describe groups by their ends. The rows of `out` past the last end are zeroed.
  const int32_t* ends;
  Output out;
  int32_t groups, columns;
  // These describe groups by ids. A pair that has no expert gets the row -1.
  Ids ids;
  int32_t *tokens_of_rows, *rows_of_pairs;
  int32_t* used_rows;  // if not null, gets the count of pairs that have an expert
  int32_t top_k;
  // If `overlap` is not null, the groups of the first table's last `late_tiles` tiles are late.
  Overlap* overlap;
  int32_t late_tiles, reports;
  Arrangement arrangement;
  Queue queue;
};

constexpr int kThreads = 1024;

struct Scanned {
  int before, total;
};

// Returns an exclusive scan over the CTA's threads from `start`. No value may be negative.
template <class Combine>
__device__ inline Scanned scan(int value, int start, Combine combine) {
  __shared__ int warp_totals[kThreads / 32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  auto up_to_own_lane = [&](int running) {
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const int other = __shfl_up_sync(~0u, running, step);
      if (lane >= step) running = combine(running, other);
    }
    return running;
  };
  const int in_warp = up_to_own_lane(value);
  __syncthreads();  // an earlier scan has been read
  if (lane == 31) warp_totals[warp] = in_warp;
  __syncthreads();
  const int warps = up_to_own_lane(warp_totals[lane]);
  const int earlier_warps = __shfl_sync(~0u, warps, max(warp - 1, 0));
  const int earlier_lanes = __shfl_up_sync(~0u, in_warp, 1);
  return {combine(start, combine(warp ? earlier_warps : 0, lane ? earlier_lanes : 0)),
          combine(start, __shfl_sync(~0u, warps, 31))};
}

__device__ inline Scanned sum_scan(int value, int start) {
  return scan(value, start, [](int a, int b) { return a + b; });
}

// Appends each thread's group to a table of `tiles` entries, and returns the new count.
__device__ inline int append_tiles(const Table& table, int tiles, int group, int first, int count) {
  const Scanned place = sum_scan(ceil_div<unsigned>(count, table.tile_tokens), tiles);
  for (int i = 0; i * table.tile_tokens < count; ++i) {
    const int done = i / kBandTiles * kBandTiles * table.tile_tokens;
    table.tiles[place.before + i] = {
        group, first + done, min(kBandTiles * table.tile_tokens, count - done), i % kBandTiles};
  }
  return place.total;
}

__device__ inline void close_table(const Table& table, int tiles) {
  for (int i = tiles + threadIdx.x; i <= table.most_tiles; i += kThreads) table.tiles[i] = {};
}

// Each end is clamped between the ends before it and the number of rows.
__device__ inline void from_ends(const Args& args, int ctas) {
  int last_end = 0, tiles = 0;
  for (int window = 0; window < args.groups; window += kThreads) {
    const int group = window + threadIdx.x;
    const int end = group < args.groups ? min(max(args.ends[group], 0), args.rows) : 0;
    const Scanned ends = scan(end, last_end, [](int a, int b) { return max(a, b); });
    last_end = ends.total;
    if (blockIdx.x == 0) {
      tiles = append_tiles(args.first, tiles, group, ends.before, max(end - ends.before, 0));
    }
  }
  if (blockIdx.x == 0) close_table(args.first, tiles);
  for (int row = last_end + blockIdx.x; row < args.rows; row += ctas) {
    for (int column = threadIdx.x; column < args.columns; column += kThreads) {
      store_output(args.out, output_index(args.out, 0, row, column), 0);
    }
  }
}

// Every CTA counts all the pairs, and places one slice of them.
__device__ inline void from_ids(const Args& args, int ctas) {
  __shared__ int earlier[kThreads],
      others[kThreads];  // by expert: pairs before the slice, and the rest
  const int slice = ceil_div<unsigned>(args.rows, ctas);
  const int first = blockIdx.x * slice, end = first + min(slice, args.rows - first);
  int rows = 0, tiles = 0;
  const Table& table = blockIdx.x == 0 ? args.first : args.second;
  for (int window = 0; window < args.ids.experts; window += kThreads) {
    earlier[threadIdx.x] = others[threadIdx.x] = 0;
    __syncthreads();
    constexpr int kInFlight = 8;
    for (int64_t base = threadIdx.x; base < args.rows; base += kInFlight * kThreads) {
      unsigned experts[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int64_t pair = base + i * kThreads;
        experts[i] = (pair < args.rows ? args.ids.at(pair) : -1) - window;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        int* counts = base + i * kThreads < first ? earlier : others;
        if (experts[i] < kThreads) atomicAdd(counts + experts[i], 1);
      }
    }
    __syncthreads();
    const int count = earlier[threadIdx.x] + others[threadIdx.x];
    const Scanned place = sum_scan(count, rows);
    rows = place.total;
    earlier[threadIdx.x] += place.before;  // now the slice's next row
    if (blockIdx.x < 2)
      tiles = append_tiles(table, tiles, window + threadIdx.x, place.before, count);
    __syncthreads();
    for (int pair = first + threadIdx.x; pair < end; pair += kThreads) {
      const int expert = args.ids.at(pair);
      if (expert < 0) {
        args.rows_of_pairs[pair] = -1;
      } else if (unsigned(expert - window) < kThreads) {
        const int row = atomicAdd(earlier + expert - window, 1);
        args.rows_of_pairs[pair] = row;
        args.tokens_of_rows[row] = pair / args.top_k;
      }
    }
    __syncthreads();
  }
  if (blockIdx.x < 2) close_table(table, tiles);
  if (blockIdx.x == 0 && threadIdx.x == 0 && args.used_rows) *args.used_rows = rows;
  if (blockIdx.x == 0 && threadIdx.x == 0 && args.overlap) {
    const int early_tiles = tiles - args.late_tiles;
    *args.overlap = {early_tiles > 0 ? table.tiles[early_tiles].group : 0, args.reports};
  }
}

static __global__ void __launch_bounds__(kThreads, 1)
    kernel(const __grid_constant__ Args args, int routers) {
  let_successor_start();
  wait_for_predecessor();
  if (blockIdx.x >= routers) {
    args.arrangement.run((blockIdx.x - routers) * int64_t{kThreads} + threadIdx.x,
                         (gridDim.x - routers) * kThreads);
  } else if (args.ends) {
    from_ends(args, routers);
  } else {
    from_ids(args, routers);
  }
}

inline Status run(const Args& args) {
  const int sms = args.queue.sm_count;
  const int routers = args.ends       ? std::min(args.rows, 32)
                      : args.ids.data ? std::clamp(ceil_div(args.rows, kThreads), 2, 32)
                                      : 0;
  const int arrangers =
      std::min<int64_t>(ceil_div<int64_t>(args.arrangement.parts(), kThreads), 8 * sms);
  return launch(kernel, {routers + arrangers, kThreads}, args.queue, args, routers);
}

}  // namespace nvfp4::routing
