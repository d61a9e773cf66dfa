// The loading warps: global memory into the two rings.
#pragma once

#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "sm90/schedule.cuh"

namespace nvfp4::sm90 {

constexpr int kFirstInFlight = 4;  // chunks

// A tensor map has no batch axis of stride 0, so a shared operand is described as one batch.
__device__ inline int map_batch(int64_t batch_stride, int batch) {
  return batch_stride == 0 ? 0 : batch;
}

struct Box {
  const CUtensorMap& map;
  int element, row, batch;

  __device__ void load(void* destination, Barrier& barrier) const {
    cute::SM90_TMA_LOAD_3D::copy(&map, barrier.raw(),
                                 uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL), destination,
                                 element, row, batch);
  }
  __device__ void prefetch() const {
    cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&map, element, row, batch);
  }
};

template <class C>
__device__ inline void fill_panel_slot(const Params<C>& params, typename C::Shared& shared,
                                       const Work& work, int first_panel, int index) {
  const GemmArgs& args = params.args;
  const TensorMaps& maps = params.maps;
  auto box = [&](int along_k) {
    return Box{maps.activations, along_k * 128, work.first_token,
               map_batch(args.a.batch_stride, work.batch)};
  };
  auto& slot = shared.panels[index];
  Barrier& landed = C::kStages ? shared.panels_landed[index] : shared.panel_ring().full[index];
  const unsigned box_bytes = params.schedule.tile_tokens * 128;
  if constexpr (C::kDecodes) {
    landed.arrive_and_expect_tx(box_bytes);
    box(first_panel / kChunkPanels).load(slot.packed.codes, landed);
  } else {
    landed.arrive_and_expect_tx(C::kSlotPanels * box_bytes);
#pragma unroll
    for (int i = 0; i < C::kSlotPanels; ++i) box(first_panel + i).load(slot.units[i], landed);
  }
}

// Run by one thread. TMA serves requests in order, so with one ring it also asks for each chunk's
// activations, just ahead of its weights.
template <class C>
__device__ inline void load_weights(const Params<C>& params, typename C::Shared& shared) {
  const GemmArgs& args = params.args;
  const TensorMaps& maps = params.maps;
  const bool blocked = maps.scale_route == ScaleRoute::kBlockedBox;
  const bool with_scales = maps.scale_route != ScaleRoute::kGathered;
  const int bytes = C::kRows * kChunk / 2 + with_scales * (blocked ? 128 : C::kRows) * kChunk / 16;
  auto codes = [&](const Work& work, int chunk) {
    return Box{maps.weights, chunk * (kChunk / 2), work.first_row,
               map_batch(args.b.batch_stride, work.batch)};
  };
  auto scales = [&](const Work& work, int chunk) {
    return Box{maps.scales, chunk * (blocked ? kChunk : kChunk / 16),
               work.first_row >> (blocked ? 7 : 0),
               map_batch(args.b.scales.batch_stride, work.batch)};
  };
  auto start = [&](const Work& work) {
    // The preparing kernel lets this one start only once all earlier work is done.
    if constexpr (C::kFeed == Feed::kPrepared) return;
    codes(work, work.first_chunk).prefetch();
    if (with_scales) scales(work, work.first_chunk).prefetch();
    wait_for_predecessor();
  };
  typename C::PackedCursor at;
  bool first_lap = true;
  params.schedule.for_each(start, [&](const Work& work) {
#pragma unroll 1
    for (int chunk = work.first_chunk; chunk < work.end_chunk; ++chunk, at.advance()) {
      shared.packed_ring.wait_empty(at);
      // Memory serves a long queue in no order, which would hold up the first chunks.
      first_lap &= at.phase == 0;
      if (first_lap && at.slot >= kFirstInFlight) {
        shared.packed_ring.full[at.slot - kFirstInFlight].wait(0);
      }
      if constexpr (C::kOneRing) {
        fill_panel_slot<C>(params, shared, work, chunk * kChunkPanels, at.slot);
      }
      Barrier& full = shared.packed_ring.full[at.slot];
      full.arrive_and_expect_tx(bytes);
      if (with_scales) scales(work, chunk).load(shared.packed[at.slot].scales, full);
      codes(work, chunk).load(shared.packed[at.slot].codes, full);
    }
  });
}

// Run by one thread, where the panels have a ring of their own.
template <class C>
__device__ inline void load_activations(const Params<C>& params, typename C::Shared& shared) {
  typename C::PanelCursor at;
  auto start = [](const Work&) { wait_for_predecessor(); };
  params.schedule.for_each(start, [&](const Work& work) {
#pragma unroll 1
    for (int panel = work.first_chunk * kChunkPanels; panel < work.end_chunk * kChunkPanels;
         panel += C::kSlotPanels, at.advance()) {
      shared.panel_ring().wait_empty(at);
      fill_panel_slot<C>(params, shared, work, panel, at.slot);
    }
  });
}

// A chunk's scales by cp.async, a group of four at a time. That is slower than TMA, but it takes
// either layout at any 4-byte alignment, and leaves zeros past the edges.
template <int kRows>
__device__ inline void gather_chunk(uint4* destination, Barrier& landed, const Scales& scales,
                                    int batch, int first_row, int rows, int chunk, int k,
                                    int thread) {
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
  landed.arrive_after_copies();
}

// Run by kScaleGatherers threads, for the scales that TMA does not bring.
template <class C>
__device__ inline void gather_scales(const Params<C>& params, typename C::Shared& shared,
                                     int thread) {
  const GemmArgs& args = params.args;
  const TensorMaps& maps = params.maps;
  const bool of_weights = maps.scale_route == ScaleRoute::kGathered;
  if (!of_weights && !C::kDecodes) return;
  typename C::PackedCursor packed;
  typename C::PanelCursor panels;
  auto start = [](const Work&) { wait_for_predecessor(); };
  params.schedule.for_each(start, [&](const Work& work) {
#pragma unroll 1
    for (int chunk = work.first_chunk; chunk < work.end_chunk; ++chunk) {
      if constexpr (C::kDecodes) {
        shared.panel_ring().wait_empty(panels);
        gather_chunk<C::kTokens>(shared.panels[panels.slot].packed.scales,
                                 shared.panels_landed[panels.slot], args.a.scales, work.batch,
                                 work.first_token, args.m, chunk, args.k, thread);
        panels.advance();
      }
      if (of_weights) {
        shared.packed_ring.wait_empty(packed);
        gather_chunk<C::kRows>(shared.packed[packed.slot].scales,
                               shared.packed_ring.full[packed.slot], args.b.scales, work.batch,
                               work.first_row, args.n, chunk, args.k, thread);
        packed.advance();
      }
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace nvfp4::sm90
