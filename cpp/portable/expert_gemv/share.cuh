// How the blocks of expert_gemv divide the work.
#pragma once

#include <algorithm>

#include "common/divisor.cuh"
#include "common/fusion.cuh"
#include "portable/gemv/dot.cuh"

namespace nvfp4::expert_gemv {

using gemv::kGroupRows;

// The first bytes of each expert's part of an array. All three are multiples of 16.
struct Prefix {
  const uint8_t* data;
  int64_t batch_stride, bytes;
};

struct Args : FusedArgs {
  Floats weights;  // of the second product: a batch for each token, which m then counts
  // What the second product reads first. Memory would otherwise idle between the two.
  Prefix next_codes, next_scales;

  bool is_second() const { return weights.data != nullptr; }
};

constexpr int kMostThreads = 1024;  // of a block and of an SM, at 64 registers each
// A block has as many teams as fit in these. They were the fastest on an H100, by a few percent.
constexpr unsigned kFirstQuads = 64, kSecondQuads = 128;
constexpr int kBlockSharedBytes = 47 * 1024, kSmSharedBytes = 128 * 1024;

// A run is the quads along one row of one expert. A vector is a pair, or in the second product a
// token, and its blocks take the groups in turn, so that together they read in order.
struct Params {
  Args args;
  int64_t code_offsets[kGroupRows], scale_offsets[kGroupRows];  // from a group's first row
  Divisor vectors, run_quads, slots, top_k;
  unsigned group_columns, groups, group_code_bytes, group_scale_bytes;
  unsigned padded_quads;  // an odd stride spares the final sums bank conflicts
  unsigned teams, threads, blocks, vector_blocks, most_sums, shared_bytes;

  explicit Params(const Args& args)
      : args(args),
        vectors(args.m),
        run_quads(ceil_div(args.k, 4 * kPieceValues)),
        slots(args.is_second() ? args.groups.top_k : 1),
        top_k(args.groups.top_k),
        group_columns(kGroupRows >> args.is_gated()),
        groups(args.n / group_columns),
        group_code_bytes(group_columns * args.b.row_stride),
        group_scale_bytes(group_columns * args.b.scales.row_stride_1),
        padded_quads(run_quads.value | 1) {
    const Operand& b = args.b;
    for (int r = 0, gated = args.is_gated(); r < kGroupRows; ++r) {
      const Operand& side = r & gated ? args.up : b;
      code_offsets[r] = side.data - b.data + (r >> gated) * b.row_stride;
      scale_offsets[r] =
          side.scales.data - b.scales.data + (r >> gated) * int64_t{b.scales.row_stride_1};
    }

    const unsigned team_quads = slots.value * run_quads.value;
    teams = std::max(1u, (args.is_second() ? kSecondQuads : kFirstQuads) / team_quads);
    threads = ceil_div(teams * team_quads, 8u) * 32;
    // Whole waves of blocks, and so many that their sums fit.
    const unsigned group_bytes =
        slots.value * (padded_quads * sizeof(float4) + kGroupRows * sizeof(ColumnTerms));
    const int blocks_per_sm = std::max(1u, kMostThreads / threads);
    const unsigned room = std::min(kBlockSharedBytes, kSmSharedBytes / blocks_per_sm);
    const unsigned wave = args.queue.sm_count * blocks_per_sm;
    blocks = ceil_div(args.m * ceil_div(groups, std::max(1u, room / group_bytes)), wave) * wave;
    vector_blocks = blocks / args.m;
    const unsigned most_groups = ceil_div(groups, vector_blocks);
    most_sums = most_groups * slots.value * padded_quads;
    shared_bytes = most_groups * group_bytes;
  }
};

// A thread's part. It is first worked out as if every id named an expert.
template <bool kSecond>
struct Share {
  unsigned vector, block, blocks, run, team, teams, slot;
  unsigned with_expert;  // a bit for each pair, or in the second product for each slot

  __device__ explicit Share(const Params& params)
      : vector(blockIdx.x % params.vectors),
        block(blockIdx.x / params.vectors),
        blocks(params.vector_blocks),
        run(threadIdx.x / 4 / params.run_quads),
        team(kSecond ? run / params.slots : run),
        teams(params.teams),
        slot(kSecond ? run % params.slots : 0) {}

  __device__ unsigned pair(const Params& params) const {
    return kSecond ? vector * params.slots.value + slot : vector;
  }
  __device__ unsigned group(unsigned index) const { return index * blocks + block; }

  // Gives the thread's expert. What has none, as under expert parallelism, is given other work.
  __device__ int read_ids(const Params& params) {
    const Ids& ids = params.args.groups.ids;
    const unsigned lane = threadIdx.x % 32, count = (kSecond ? params.slots : params.vectors).value;
    const int expert = lane < count ? ids.at(kSecond ? vector * count + lane : lane) : -1;
    with_expert = __ballot_sync(~0u, expert >= 0);
    const unsigned used = __popc(with_expert);
    if (used == 0) {
      teams = 0;
      if (!kSecond) blocks = 0;
    } else if (used < count && kSecond) {
      teams = teams * count / used;
      team = run / used;
      slot = __fns(with_expert, 0, run % used + 1);
    } else if (used < count) {
      blocks = gridDim.x / used;
      block = blockIdx.x / used;
      vector = __fns(with_expert, 0, blockIdx.x % used + 1);
    }
    return max(0, __shfl_sync(~0u, expert, kSecond ? slot : vector));
  }
};

}  // namespace nvfp4::expert_gemv
