// The staging warpgroup, which puts activations into the staged order of K (common/prepare.cuh).
#pragma once

#include "hopper/sm90/config.cuh"

namespace nvfp4::sm90 {

// TMA has left quarter t in panel t. A 4x4 transpose in place leaves pair i in panel i.
template <class C>
__device__ inline void transpose_chunk(typename C::Panels& slot, int thread) {
  using T = typename C::T;
  auto& panels = slot.units;
#pragma unroll 2
  for (int round = 0; round < ceil_div(C::kPanelUnits, kWarpgroup); ++round) {
    const int unit = thread + round * kWarpgroup;
    if (C::kPanelUnits % kWarpgroup != 0 && unit >= C::kPanelUnits) break;
    const uint4 in[4] = {panels[0][unit], panels[1][unit], panels[2][unit], panels[3][unit]};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      panels[i][unit] = {matching_pair<T>(in[0], i), matching_pair<T>(in[1], i),
                         matching_pair<T>(in[2], i), matching_pair<T>(in[3], i)};
    }
  }
}

// Decodes block b of every quarter into panel b. A warp takes 8 tokens x 4 words at a time, which
// is free of bank conflicts both in and out.
template <class C>
__device__ inline void decode_chunk(typename C::Panels& slot, int thread) {
  using T = typename C::T;
  const int word = thread % 32 / 8, half = thread / 32 % 2, block = half * 2 + word / 2;
  const uint32_t pick_block = block * 0x11 + 0x40;
#pragma unroll 1
  for (int token = thread / 64 * 8 + thread % 8; token < C::kTokens; token += 16) {
    const uint4 scales = slot.packed.scales[token];
    uint32_t words[4];
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      words[t] = reinterpret_cast<const uint32_t*>(
          &slot.packed.codes[swizzled(token, 2 * t + half)])[word];
    }
    const Pair<T> low = decode_scales<T>(__byte_perm(scales.x, scales.y, pick_block));
    const Pair<T> high = decode_scales<T>(__byte_perm(scales.z, scales.w, pick_block));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      slot.units[block][swizzled(token, 2 * i + word % 2)] = {
          decode_pair<T>(words[0], i, broadcast(low, 0)),
          decode_pair<T>(words[1], i, broadcast(low, 1)),
          decode_pair<T>(words[2], i, broadcast(high, 0)),
          decode_pair<T>(words[3], i, broadcast(high, 1))};
    }
  }
}

template <class C>
__device__ inline void stage(const Schedule<C>& schedule, typename C::Shared& shared,
                             const Progress& progress, int thread) {
  typename C::PanelCursor at;
  schedule.for_each(progress, [&](const Work& work) {
#pragma unroll 1
    for (int chunk = work.first_chunk; chunk < work.end_chunk; ++chunk, at.advance()) {
      shared.panels_landed[at.slot].wait(at.phase);
      if constexpr (C::kDecodes) {
        decode_chunk<C>(shared.panels[at.slot], thread);
      } else {
        transpose_chunk<C>(shared.panels[at.slot], thread);
      }
      // wgmma reads through the async proxy, which a barrier alone does not order after our stores.
      fence_async_proxy();
      arrive_as_warp(shared.panel_ring().full[at.slot]);
      // The tokens' scales came by cp.async; see releasing_lanes.
      if constexpr (C::kDecodes) shared.panel_ring().empty[at.slot].arrive();
    }
  });
}

}  // namespace nvfp4::sm90
