// Two producer warps gather the scales that TMA cannot bring into the rings.
//
// That is slower than TMA, but it takes either layout at any even alignment, and leaves zeros past
// the edges. A thread takes one group of four scales from every 16th row. For FP8, the four bytes
// are one float, which serves two or four groups if their stride is 2 or 1.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "common/pieces.cuh"
#include "hopper/sm90/load.cuh"

namespace nvfp4::sm90 {

// Returns whether every scale group is complete and aligned, as cp.async needs.
__device__ inline bool has_whole_groups(const Scales& scales, int k) {
  return k % 64 == 0 &&
         (uintptr_t(scales.data) | scales.row_stride_1 | scales.batch_stride) % 4 == 0;
}

// Gathers one thread's share of the scales of kRows rows, which start at a multiple of kRows.
template <int kRows, bool kIsFp8 = false>
class GatheredRows {
  static constexpr int kEach = ceil_div(kRows, 16);
  const Scales& scales_;
  const uint8_t* first_;
  int rows_left_;

  __device__ static int row() { return threadIdx.x % kGatherers / 4; }
  __device__ static int group(int chunk) { return chunk * 4 + threadIdx.x % 4; }
  __device__ const uint8_t* source(int chunk, int i) const {
    return first_ + (int64_t{group(chunk)} * scales_.group_stride & (kIsFp8 ? ~3 : ~0)) +
           (i % 2 * 16 * scales_.row_stride_1 + i / 2 * scales_.row_stride_32);
  }
  __device__ static uint32_t& place(uint4* slot, int i) {
    return reinterpret_cast<uint32_t*>(slot + 16 * i)[threadIdx.x % kGatherers];
  }

 public:
  struct Loaded {
    uint32_t pairs[kEach][2];
  };

  __device__ GatheredRows(const Scales& scales, int batch, int first_row, int rows)
      : scales_(scales),
        first_(scales.row(batch, first_row + row())),
        rows_left_(min(rows - first_row, kRows) - row()) {}

  __device__ void copy_groups(uint4* slot, int chunk, int k) const {
    if (row() >= kRows) return;
    const int left = group(chunk) * 64 < k ? rows_left_ : 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL<uint32_t>::copy(
          *reinterpret_cast<const uint32_t*>(source(chunk, i)), place(slot, i), 16 * i < left);
    }
  }

  // These two copy through registers, for scale groups that cp.async cannot take.
  __device__ Loaded load_pairs(int chunk, int k) const {
    Loaded loaded;
#pragma unroll
    for (int i = 0; i < 2 * kEach; ++i) {
      const bool inside = i / 2 * 16 < rows_left_ && group(chunk) * 64 + i % 2 * 32 < k;
      loaded.pairs[i / 2][i % 2] = inside ? load_scale_pair(source(chunk, i / 2) + i % 2 * 2) : 0;
    }
    return loaded;
  }
  __device__ static void store_pairs(uint4* slot, const Loaded& loaded) {
    if (row() >= kRows) return;
#pragma unroll
    for (int i = 0; i < kEach; ++i) place(slot, i) = loaded.pairs[i][0] | loaded.pairs[i][1] << 16;
  }
};

// `others` are the scales of the tile's second half, whose rows start `offset` after the first's.
template <class C>
__device__ __forceinline__ void gather_halves(const Params<C>& params, typename C::Shared& shared,
                                              const Progress& progress, const Scales& others,
                                              int offset) {
  constexpr int kHalf = C::kRows / 2;
  using Half = GatheredRows<kHalf, C::kIsFp8>;
  const FusedArgs& args = params.args;
  const bool of_weights = params.scale_route == ScaleRoute::kGathered;
  if (!of_weights && !C::kDecodes) return;
  auto is_whole = [&](const Scales& scales) { return has_whole_groups(scales, args.k); };
  const bool by_groups = C::kIsFp8 || (is_whole(args.b.scales) && is_whole(others) &&
                                       (!C::kDecodes || is_whole(args.a.scales)));
  auto report = [&](Barrier& full) { by_groups ? full.arrive_after_copies() : full.arrive(); };
  typename C::PackedCursor packed;
  typename C::PanelCursor panels;
  wait_for_predecessor();
  params.schedule.for_each(progress, [&](const Work& work) {
    const Half first(args.b.scales, work.batch, work.first_row, args.n);
    const Half second(others, work.batch, work.first_row + offset, args.n);
#pragma unroll 1
    for (int chunk = work.first_chunk; chunk < work.end_chunk; ++chunk) {
      if constexpr (C::kDecodes) {
        const GatheredRows<C::kTokens> tokens(args.a.scales, work.batch, work.first_token, args.m);
        uint4* slot = shared.panels[panels.slot].packed.scales;
        shared.panel_ring().wait_empty(panels);
        by_groups ? tokens.copy_groups(slot, chunk, args.k)
                  : tokens.store_pairs(slot, tokens.load_pairs(chunk, args.k));
        report(shared.panels_landed[panels.slot]);
        panels.advance();
      }
      if (!of_weights) continue;
      uint4* slot = shared.packed[packed.slot].scales;
      shared.packed_ring.wait_empty(packed);
      if (by_groups) {
        first.copy_groups(slot, chunk, args.k);
        second.copy_groups(slot + kHalf, chunk, args.k);
      } else {
        // To overlap their latency, both halves are loaded at once if there are registers for it.
        const auto early = first.load_pairs(chunk, args.k);
        if (C::kMovesRegisters) Half::store_pairs(slot, early);
        const auto late = second.load_pairs(chunk, args.k);
        if (!C::kMovesRegisters) Half::store_pairs(slot, early);
        Half::store_pairs(slot + kHalf, late);
      }
      report(shared.packed_ring.full[packed.slot]);
      packed.advance();
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// kGatherers threads run this. Testing for a gate inside the loop would take too many registers.
template <class C>
__device__ inline void gather(const Params<C>& params, typename C::Shared& shared,
                              const Progress& progress) {
  if (is_gated<C>(params.args)) {
    gather_halves<C>(params, shared, progress, params.args.up.scales, 0);
  } else {
    gather_halves<C>(params, shared, progress, params.args.b.scales, C::kRows / 2);
  }
}

}  // namespace nvfp4::sm90
