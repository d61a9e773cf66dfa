// The gathering warps: what TMA cannot bring into the rings, by cp.async.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "sm90/load.cuh"

namespace nvfp4::sm90 {

// A chunk's scales by cp.async, a group of four at a time. That is slower than TMA, but it takes
// either layout at any 4-byte alignment, and leaves zeros past the edges.
template <int kRows>
__device__ inline void gather_scales(uint4* destination, const Scales& scales, int batch,
                                     int first_row, int rows, int chunk, int k, int thread) {
  const int group = chunk * 4 + thread % 4;
  const int64_t offset = int64_t{group} * scales.group_stride;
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

// One slot of panels, for tokens that lie anywhere. Eight threads take a token's 128 bytes. Zeros
// stand past K; the rows past the tile's tokens keep stale bytes, whose sums are never stored.
template <class C>
__device__ inline void gather_tokens(typename C::Panels& slot, const FusedArgs& args,
                                     const Work& work, int first_panel, int thread) {
  constexpr int kStep = kGatherers / 8, kRounds = C::kTokens / kStep;
  constexpr int kInFlight = kRounds % 4 == 0 ? 4 : (kRounds % 2 == 0 ? 2 : 1);
  const int32_t* rows = args.groups.gather + work.first_token + thread / 8;
  const uint8_t* first_unit = args.a.data + first_panel * 128 + thread % 8 * 16;
  const int tokens = work.tokens - thread / 8, panels = args.k / kPanel - first_panel;
  const uint32_t row_stride = args.a.row_stride;
  uint4* destination = &slot.units[0][swizzled(thread / 8, thread % 8)];
#pragma unroll 1
  for (int first = 0; first < tokens; first += kInFlight * kStep) {
    uint32_t row[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      row[i] = first + i * kStep < tokens ? rows[first + i * kStep] : 0;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint8_t* source = first_unit + uint64_t{row[i]} * row_stride;
#pragma unroll
      for (int panel = 0; panel < C::kSlotPanels; ++panel) {
        cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(
            *reinterpret_cast<const uint4*>(source + panel * 128),
            destination[panel * C::kPanelUnits + (first + i * kStep) * 8],
            panel < panels && first + i * kStep < tokens);
      }
    }
  }
}

// Run by kGatherers threads.
template <class C>
__device__ inline void gather(const Params<C>& params, typename C::Shared& shared, int thread) {
  const FusedArgs& args = params.args;
  const bool of_weights = params.maps.scale_route == ScaleRoute::kGathered;
  if (!of_weights && !C::kDecodes && !gathers_tokens<C>(args)) return;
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
        const bool gated = args.is_gated();
        shared.packed_ring.wait_empty(packed);
#pragma unroll 1
        for (int half = 0; half < 2; ++half) {
          gather_scales<kHalf>(shared.packed[packed.slot].scales + half * kHalf,
                               gated && half ? args.up.scales : args.b.scales, work.batch,
                               work.first_row + (gated ? 0 : half * kHalf), args.n, chunk, args.k,
                               thread);
        }
        shared.packed_ring.full[packed.slot].arrive_after_copies();
        packed.advance();
      }
      if (!gathers_tokens<C>(args)) continue;
#pragma unroll 1
      for (int panel = 0; panel < kChunkPanels; panel += C::kSlotPanels, panels.advance()) {
        shared.panel_ring().wait_empty(panels);
        gather_tokens<C>(shared.panels[panels.slot], args, work, chunk * kChunkPanels + panel,
                         thread);
        shared.landed(panels.slot).arrive_after_copies();
      }
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace nvfp4::sm90
