// The staging warpgroup: puts activations into the order of K in which weights decode cheaply.
//
// In that order thread t of a quad owns quarter t of a chunk: 8 words of codes, 4 scale blocks.
// Step (b, i) of the chunk multiplies pair i of the two words of block b. So a 16-byte unit of a
// panel holds pair i of one word, from each of the four quarters in turn.
#pragma once

#include "sm90/schedule.cuh"

namespace nvfp4::sm90 {

// wgmma reads through the async proxy, which a barrier alone does not order after our stores.
template <class C>
__device__ inline void publish_panels(typename C::Shared& shared, typename C::PanelCursor& at) {
  cutlass::arch::fence_view_async_shared();
  arrive_as_warp(shared.panel_ring.full[at.slot]);
  at.advance();
}

// TMA has left quarter t in panel t. A 4x4 transpose in place leaves pair i in panel i.
template <class C>
__device__ inline void transpose_chunk(typename C::Shared& shared, typename C::PanelCursor& at,
                                       int thread) {
  using T = typename C::T;
  shared.panels_landed[at.slot].wait(at.phase);
  auto& panels = shared.panels[at.slot].units;
#pragma unroll 1
  for (int unit = thread; unit < C::kPanelUnits; unit += kWarpgroup) {
    const uint4 in[4] = {panels[0][unit], panels[1][unit], panels[2][unit], panels[3][unit]};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      panels[i][unit] = {matching_pair<T>(in[0], i), matching_pair<T>(in[1], i),
                         matching_pair<T>(in[2], i), matching_pair<T>(in[3], i)};
    }
  }
  publish_panels<C>(shared, at);
}

// Decodes block b of every quarter into panel b. A warp takes 8 tokens x 4 words at a time, which
// is free of bank conflicts both in and out.
template <class C>
__device__ inline void decode_chunk(typename C::Shared& shared, typename C::PackedCursor& from,
                                    typename C::PanelCursor& to, int thread) {
  using T = typename C::T;
  const int word = thread % 32 / 8;
  const int first_token = thread / 32 * 8 + thread % 8;
  shared.packed_ring.wait_full(from);
  const auto& packed = shared.packed[from.slot].tokens;
#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    const uint32_t pick_block = (half * 2 + word / 2) * 0x11 + 0x40;
    shared.panel_ring.wait_empty(to);
    uint4* panel = shared.panels[to.slot].units[word / 2];
    uint32_t codes[4];
    uint4 scales;
    auto read = [&](int token) {
      scales = packed.scales[token];
#pragma unroll
      for (int t = 0; t < 4; ++t) {
        codes[t] =
            reinterpret_cast<const uint32_t*>(&packed.codes[swizzled(token, 2 * t + half)])[word];
      }
    };
    if (first_token < C::kTokens) read(first_token);
#pragma unroll
    for (int round = 0; round < ceil_div(C::kTokens, 32); ++round) {
      const int token = first_token + round * 32;
      if (C::kTokens % 32 != 0 && token >= C::kTokens) break;
      const uint32_t words[4] = {codes[0], codes[1], codes[2], codes[3]};
      const Pair<T> low = decode_scales<T>(__byte_perm(scales.x, scales.y, pick_block));
      const Pair<T> high = decode_scales<T>(__byte_perm(scales.z, scales.w, pick_block));
      // The compiler will not move these loads above the stores that follow.
      if (token + 32 < C::kTokens) read(token + 32);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        panel[swizzled(token, 2 * i + word % 2)] = {
            decode_pair<T>(words[0], i, broadcast(low, 0)),
            decode_pair<T>(words[1], i, broadcast(low, 1)),
            decode_pair<T>(words[2], i, broadcast(high, 0)),
            decode_pair<T>(words[3], i, broadcast(high, 1))};
      }
    }
    publish_panels<C>(shared, to);
  }
  arrive_as_warp(shared.packed_ring.empty[from.slot]);
  from.advance();
}

template <class C>
__device__ inline void stage(const GemmArgs& args, typename C::Shared& shared, int thread) {
  typename C::PackedCursor packed;
  typename C::PanelCursor panels;
  Schedule<C>::for_each(
      args, [](const Work&) {},
      [&](const Work& work) {
        for (int chunk = work.first_chunk; chunk < work.end_chunk; ++chunk) {
          if constexpr (C::kFeed == Feed::kDecoded) {
            decode_chunk<C>(shared, packed, panels, thread);
          } else {
            transpose_chunk<C>(shared, panels, thread);
          }
        }
      });
}

}  // namespace nvfp4::sm90
