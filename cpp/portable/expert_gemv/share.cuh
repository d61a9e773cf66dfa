// Divides the work of expert_gemv between CTAs and threads.
#pragma once

#include <algorithm>

#include "common/divisor.cuh"
#include "common/fusion.cuh"
#include "portable/gemv/dot.cuh"

namespace nvfp4::expert_gemv {

using gemv::kGroupRows;

// The first bytes of each expert's part of an array. All three fields are multiples of 16.
struct Prefix {
  const uint8_t* data;
  int64_t batch_stride, bytes;
};

struct Args : FusedArgs {
  Floats weights;  // the routing weights, [M tokens, slots]; only the second product has them
  // The first product prefetches these for the second, since memory would idle between the two.
  Prefix next_codes, next_scales;

  bool is_second() const { return weights.data != nullptr; }
};

constexpr int kMaxThreads = 1024;  // of a CTA and of an SM, at 64 registers each
// A CTA has as many teams as fit in this many quads, which were the fastest on an H100.
constexpr unsigned kFirstQuads = 64, kSecondQuads = 128;
constexpr int kCtaSharedBytes = 47 * 1024, kSmSharedBytes = 128 * 1024;

// A run is the quads that span one row of one expert. A vector is a (token, slot) pair, or in the
// second product a token. Its CTAs take the row groups in turn, so together they read in order.
struct Params {
  Args args;
  int64_t code_offsets[kGroupRows], scale_offsets[kGroupRows];  // from a group's first row
  Divisor vectors, run_quads, slots, top_k;
  unsigned group_columns, groups, group_code_bytes, group_scale_bytes;
  unsigned padded_quads;  // an odd stride avoids bank conflicts in the final sums
  unsigned teams, threads, ctas, vector_ctas, max_sums, shared_bytes;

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
    // Launch whole waves, with enough CTAs that each one's sums fit its shared memory.
    const unsigned group_bytes =
        slots.value * (padded_quads * sizeof(float4) + kGroupRows * sizeof(ColumnTerms));
    const int ctas_per_sm = std::max(1u, kMaxThreads / threads);
    const unsigned room = std::min(kCtaSharedBytes, kSmSharedBytes / ctas_per_sm);
    const unsigned wave = args.queue.sm_count * ctas_per_sm;
    ctas = ceil_div(args.m * ceil_div(groups, std::max(1u, room / group_bytes)), wave) * wave;
    vector_ctas = ctas / args.m;
    const unsigned max_groups = ceil_div(groups, vector_ctas);
    max_sums = max_groups * slots.value * padded_quads;
    shared_bytes = max_groups * group_bytes;
  }
};

// A thread's part of the work. Until read_ids() is called, it assumes that every id has an expert.
template <bool kSecond>
struct Share {
  unsigned vector, cta, ctas, run, team, teams, slot;
  unsigned with_expert;  // a bit for each pair, or in the second product for each slot

  __device__ explicit Share(const Params& params)
      : vector(blockIdx.x % params.vectors),
        cta(blockIdx.x / params.vectors),
        ctas(params.vector_ctas),
        run(threadIdx.x / 4 / params.run_quads),
        team(kSecond ? run / params.slots : run),
        teams(params.teams),
        slot(kSecond ? run % params.slots : 0) {}

  __device__ unsigned pair(const Params& params) const {
    return kSecond ? vector * params.slots.value + slot : vector;
  }
  __device__ unsigned group(unsigned index) const { return index * ctas + cta; }

  // Returns the thread's expert. Threads whose id has none (expert parallelism) get other work.
  __device__ int read_ids(const Params& params) {
    const Ids& ids = params.args.groups.ids;
    const unsigned lane = threadIdx.x % 32, count = (kSecond ? params.slots : params.vectors).value;
    const int expert = lane < count ? ids.at(kSecond ? vector * count + lane : lane) : -1;
    with_expert = __ballot_sync(~0u, expert >= 0);
    const unsigned used = __popc(with_expert);
    if (used == 0) {
      teams = 0;
      if (!kSecond) ctas = 0;
    } else if (used < count && kSecond) {
      teams = teams * count / used;
      team = run / used;
      slot = __fns(with_expert, 0, run % used + 1);
    } else if (used < count) {
      ctas = gridDim.x / used;
      cta = blockIdx.x / used;
      vector = __fns(with_expert, 0, blockIdx.x % used + 1);
    }
    return max(0, __shfl_sync(~0u, expert, kSecond ? slot : vector));
  }
};

}  // namespace nvfp4::expert_gemv
