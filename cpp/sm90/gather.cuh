// The gathering warps: the scales that TMA cannot bring into the rings, by cp.async.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "sm90/load.cuh"

namespace nvfp4::sm90 {

// A chunk's scales by cp.async, a group of four at a time. That is slower than TMA, but it takes
// either layout at any 4-byte alignment, and leaves zeros past the edges. For FP8, the four bytes
// are one float, which serves two or four groups if their stride is 2 or 1.
template <int kRows, bool kIsFp8 = false>
__device__ inline void gather_scales(uint4* destination, const Scales& scales, int batch,
                                     int first_row, int rows, int chunk, int k, int thread) {
  const int group = chunk * 4 + thread % 4;
  const int64_t offset = int64_t{group} * scales.group_stride & (kIsFp8 ? ~3 : ~0);
  const int end_row = group * 64 < k ? rows : 0;
  static_assert(kRows % 32 == 0 || kRows <= 16, "rows 16 apart must lie in the same run of 32");
#pragma unroll 1
  for (int row = thread / 4; row < kRows; row += 32) {
    const uint8_t* source = scales.row(batch, first_row + row) + offset;
#pragma unroll
    for (int step = 0; step < min(kRows, 32); step += 16) {
      const bool inside = first_row + row + step < end_row;
      cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL<uint32_t>::copy(
          *reinterpret_cast<const uint32_t*>(inside ? source + step * scales.row_stride_1
                                                    : scales.data),
          reinterpret_cast<uint32_t*>(&destination[row + step])[thread % 4], inside);
    }
  }
}

// Run by kGatherers threads.
template <class C>
__device__ inline void gather(const Params<C>& params, typename C::Shared& shared, int thread) {
  const FusedArgs& args = params.args;
  const bool of_weights = params.maps.scale_route == ScaleRoute::kGathered;
  if (!of_weights && !C::kDecodes) return;
  typename C::PackedCursor packed;
  typename C::PanelCursor panels;
  auto start = [](const Work&) { wait_for_predecessor(); };
  params.schedule.for_each(start, [&](const Work& work) {
#pragma unroll 1
    for (int chunk = work.first_chunk; chunk < work.end_chunk; ++chunk) {
      if constexpr (C::kDecodes) {
        shared.panel_ring().wait_empty(panels);
        gather_scales<C::kTokens>(shared.panels[panels.slot].packed.scales, args.a.scales,
                                  work.batch, work.first_token, args.m, chunk, args.k, thread);
        shared.panels_landed[panels.slot].arrive_after_copies();
        panels.advance();
      }
      if (of_weights) {
        constexpr int kHalf = C::kRows / 2;
        const bool gated = is_gated<C>(args);
        shared.packed_ring.wait_empty(packed);
#pragma unroll 1
        for (int half = 0; half < 2; ++half) {
          gather_scales<kHalf, C::kIsFp8>(shared.packed[packed.slot].scales + half * kHalf,
                                          gated && half ? args.up.scales : args.b.scales,
                                          work.batch, work.first_row + (gated ? 0 : half * kHalf),
                                          args.n, chunk, args.k, thread);
        }
        shared.packed_ring.full[packed.slot].arrive_after_copies();
        packed.advance();
      }
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace nvfp4::sm90
