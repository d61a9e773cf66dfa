// One token against the weights, bound by memory.
//
// A team of warps lies along K, so it reads whole rows at once, which is what memory likes best.
// Each thread keeps its piece of the token in registers while groups of four rows stream past. A
// block has one team or several, which take its groups in turn. The warps' sums meet in shared
// memory and are added in a fixed order.
#pragma once

#include "common/divisor.cuh"
#include "common/fusion.cuh"
#include "portable/gemv/reader.cuh"
#include "portable/gemv/rounding.cuh"

namespace nvfp4::gemv {

// Of what FusedArgs adds, either the residual, or the gate with its activation.
struct Args : FusedArgs {
  int32_t warps;        // of a block, at most
  FloatType unrounded;  // of an NVFP4 token that comes without scales; see rounding.cuh
};

// Only Access::kAny can make several passes over K, which takes more registers than 32 warps leave.
template <Access kAccess>
constexpr int kMaxWarps = kAccess == Access::kAny ? 16 : 32;
constexpr int kSmWarps = 32;  // that fit, at 64 registers a thread
constexpr int kMaxBlockGroups = 64, kWarpValues = 32 * kPieceValues;

// The grid is [batch, token, block]. The first `longer_blocks` of a token have one group more.
struct Division {
  Divisor blocks, tokens;
  unsigned block_groups, longer_blocks;
};

// The groups that a block takes, and the output that this thread finishes.
template <class Reader, bool kGated>
struct Share {
  unsigned token, batch, first_group, groups;
  unsigned position;  // of that output, among the rows of the groups

  __device__ __forceinline__ explicit Share(const Division& division) {
    const unsigned block = blockIdx.x % division.blocks, vector = blockIdx.x / division.blocks;
    token = vector % division.tokens;
    batch = vector / division.tokens;
    first_group = (block * division.block_groups + min(block, division.longer_blocks)) << kGated;
    groups = (division.block_groups + (block < division.longer_blocks)) << kGated;
    position = threadIdx.y * blockDim.x + threadIdx.x;
  }
  __device__ __forceinline__ bool has_output() const { return position < groups * kGroupRows; }
  __device__ __forceinline__ unsigned column() const {
    return Reader::row(first_group + position / kGroupRows, position % kGroupRows);
  }
};

// On Blackwell or under a gate, keeping what an output's index needs through the mainloop would
// spill a register. So there the index waits in shared memory.
template <bool kGated>
constexpr bool kParksIndex = kArch >= 100 || kGated;

using WarpSums = float[kMaxBlockGroups * kGroupRows];

// Waits for the predecessor, with prefetches of the blocked scales on either side of the wait.
template <class Reader, bool kGated>
__device__ __forceinline__ void prefetch_and_wait(const typename Reader::Args& args,
                                                  const Share<Reader, kGated>& share) {
  // Fetching more this early would slow the predecessor down.
  const unsigned early = min(share.groups, 2 * blockDim.y), position = share.position;
  if (position < early) Reader::prefetch_slice(args, share.batch, share.first_group + position);
  wait_for_predecessor();
  if (position >= early && position < share.groups) {
    Reader::prefetch_slice(args, share.batch, share.first_group + position);
  }
}

// Leaves in shared memory what the epilogue needs for this thread's output.
template <class Input, bool kAdds, class Reader, bool kGated>
__device__ __forceinline__ void fetch_terms(const typename Reader::Args& args,
                                            const Output& residual,
                                            const Share<Reader, kGated>& share, ColumnTerms* terms,
                                            int64_t* indices, float& token_scale) {
  const unsigned batch = share.batch, token = share.token, position = share.position;
  const unsigned nearest = min(share.column(), args.n - 1u);
  const bool of_up = position / kGroupRows % 2;
  const auto column_bits = [&] {
    if constexpr (kGated)
      return RowBits(args, batch, nearest, of_up);
    else
      return ColumnBits(args, batch, nearest);
  }();
  const TokenBits<Input> token_bits(args, batch, token);
  const float added = kAdds ? load_element(residual, batch, token, nearest) : 0;
  ColumnTerms own;
  if constexpr (kGated) {
    own = column_bits.terms(args, of_up, Dot<Input>::kCorrection);
  } else {
    own = column_bits.terms(args, Dot<Input>::kCorrection);
  }
  if (kAdds) own.bias += added;
  terms[position] = own;
  if constexpr (kParksIndex<kGated>) {
    indices[position] =
        share.column() < args.n ? output_index(args.out, batch, token, nearest) : -1;
  }
  if (position == 0) token_scale = token_bits.scale(args);
}

// Adds the warps' sums for this thread's output, applies the epilogue and stores the result.
template <class Reader, bool kGated>
__device__ __forceinline__ void write_output(const typename Reader::Args& args,
                                             const Share<Reader, kGated>& share,
                                             const WarpSums* partial, const ColumnTerms* terms,
                                             const int64_t* indices, const float& token_scale) {
  constexpr bool kParks = kParksIndex<kGated>;
  // The min() keeps the compiler from holding addresses in registers through the mainloop.
  const unsigned rows = share.groups * kGroupRows,
                 at = kParks ? min(share.position, rows) : share.position;
  if (at >= rows || (kParks ? indices[at] < 0 : share.column() >= args.n)) return;
  if (kGated && at / kGroupRows % 2) return;
  float sum = 0, up = 0;
#pragma unroll 8
  for (int w = 0; w < blockDim.x / 32; ++w) {
    sum += partial[w][at];
    if (kGated) up += partial[w][at + kGroupRows];
  }
  float value = terms[at].apply(sum, token_scale);
  if constexpr (kGated)
    value = activated(args, value, terms[at + kGroupRows].apply(up, token_scale));
  store_output(
      args.out,
      kParks ? indices[at] : output_index(args.out, share.batch, share.token, share.column()),
      value);
}

template <class Input, Access kAccess, bool kAdds, bool kGated, class Unrounded = void>
__global__ void __launch_bounds__(kMaxWarps<kAccess> * 32, 1)
    kernel(const __grid_constant__ typename GroupReader<kAccess, kGated>::Args args,
           const Division division, const Output residual) {
  using Reader = GroupReader<kAccess, kGated>;
  constexpr bool kRounds = !std::is_void_v<Unrounded>;
  extern __shared__ __align__(16) WarpSums partial[];  // for each warp of a team, then `rounded`
  __shared__ ColumnTerms terms[kMaxBlockGroups * kGroupRows];
  __shared__ float token_scale;
  __shared__ int64_t indices[kMaxBlockGroups * kGroupRows];  // -1 past the last column
  const unsigned lane = threadIdx.x % 32, team = threadIdx.y, teams = blockDim.y;
  const Share<Reader, kGated> share(division);
  const unsigned batch = share.batch, first_group = share.first_group, groups = share.groups;
  const RoundedToken rounded(partial + blockDim.x / 32, args.k);
  let_successor_start();
  if constexpr (kRounds) {
    if (team < groups) Reader(args, batch, threadIdx.x).prefetch(args, first_group + team);
    if (share.has_output()) prefetch_terms(args, batch, min(share.column(), args.n - 1u));
    wait_for_predecessor();
    rounded.fill<Unrounded>(args, batch, share.token, share.position, teams * blockDim.x);
  }

#pragma unroll 1
  for (unsigned first_piece = 0; team < groups;) {  // one pass over K, unless Access is kAny
    const bool is_first = first_piece == 0;
    const unsigned piece = first_piece + threadIdx.x;
    const Reader reader(args, batch, piece);
    const RowReader<Input, Reader::kAligned> token_reader(args.a, batch, share.token);
    if (is_first) {
      if (!kRounds) reader.prefetch(args, first_group + team);
      prefetch_and_wait(args, share);
    }
    Group rows;
    reader.load(rows, args, first_group + team);
    const auto activations = [&] {
      if constexpr (kRounds)
        return rounded.piece(piece);
      else
        return token_reader.template load<false>(args.a, piece, args.k);
    }();
    if (is_first && share.has_output()) {
      fetch_terms<Input, kAdds>(args, residual, share, terms, indices, token_scale);
    }
    const Dot<Input> dot(activations);
    float* slots = &partial[threadIdx.x / 32][lane / 8];
#pragma unroll 1
    for (unsigned group = team;;) {
      float sum = dot(rows);
      if (holds_sum(lane) && !is_first) sum += slots[group * kGroupRows];
      if (holds_sum(lane)) slots[group * kGroupRows] = sum;
      if ((group += teams) >= groups) break;
      reader.load(rows, args, first_group + group);
    }
    first_piece += blockDim.x;
    if (kAccess != Access::kAny || first_piece * kPieceValues >= args.k) break;
  }
  __syncthreads();
  write_output(args, share, partial, terms, indices, token_scale);
}

// A block has as many teams as fit in its warps, and the grid fills every SM once.
template <class Input, Access kAccess>
Status run_with(const Args& args) {
  const int warps_along_k = ceil_div(args.k, kWarpValues);
  const int team_warps = ceil_div(warps_along_k, ceil_div(warps_along_k, kMaxWarps<kAccess>));
  const int teams = std::max(1, std::min(args.warps, kMaxWarps<kAccess>) / team_warps);
  const int blocks_per_sm = std::max(1, kSmWarps / (teams * team_warps));
  const int64_t vectors = int64_t{args.batch} * args.m;
  const int64_t groups = GroupReader<kAccess, false>::count(args.n);
  const int64_t most_groups =
      std::min(kMaxBlockGroups, teams * team_warps * 32 / kGroupRows) >> args.is_gated();
  const int64_t blocks = std::clamp(args.queue.sm_count * blocks_per_sm / vectors,
                                    ceil_div(groups, most_groups), groups);
  const Division division = {Divisor(blocks), Divisor(args.m), unsigned(groups / blocks),
                             unsigned(groups % blocks)};
  Grid grid = {blocks * vectors, team_warps * 32,
               team_warps * kMaxBlockGroups * kGroupRows * int{sizeof(float)}};
  grid.thread_rows = teams;
  if (args.is_gated()) {
    return launch(kernel<Input, kAccess, false, true>, grid, args.queue, GatedArgs(args), division,
                  {});
  }
  if (kIsNvfp4<Input> && !args.a.scales.data) {
    if constexpr (kIsNvfp4<Input> && kAccess != Access::kAny && kArch == 90) {
      grid.shared_bytes += RoundedToken::bytes(args.k);
      return launch(args.unrounded == FloatType::kFloat16
                        ? kernel<Input, kAccess, false, false, __half>
                        : kernel<Input, kAccess, false, false, __nv_bfloat16>,
                    grid, args.queue, args, division, {});
    } else {
      return "this token cannot be rounded";
    }
  }
  // As a run-time choice, the residual would cost large plain products 2% on an H200.
  const auto chosen = args.residual.data ? kernel<Input, kAccess, true, false>
                                         : kernel<Input, kAccess, false, false>;
  return launch(chosen, grid, args.queue, args, division, args.residual);
}

template <class Input>
Status run(const Args& args) {
  const Access access = args.k > 32 * kWarpValues ? Access::kAny : access_for(args);
  if (access == Access::kLinear) return run_with<Input, Access::kLinear>(args);
  if (access == Access::kBlocked) return run_with<Input, Access::kBlocked>(args);
  return run_with<Input, Access::kAny>(args);
}

}  // namespace nvfp4::gemv
