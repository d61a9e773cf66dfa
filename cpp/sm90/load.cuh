// The loading warps: global memory into the two rings.
#pragma once

#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "sm90/schedule.cuh"

namespace nvfp4::sm90 {

// A tensor map has no batch axis of stride 0, so a shared operand is described as one batch.
__device__ inline int map_batch(const Operand& operand, int batch) {
  return operand.batch_stride == 0 ? 0 : batch;
}

__device__ inline void load_box(const CUtensorMap& map, void* destination, Barrier& barrier,
                                int k_byte, int row, int batch) {
  cute::SM90_TMA_LOAD_3D::copy(&map, raw(barrier), uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                               destination, k_byte, row, batch);
}

// Scales go by cp.async, a group of four at a time: unlike TMA it gathers both layouts into one,
// needs only 4-byte alignment, and leaves zeros where the padding may hold anything.
template <int kRows>
__device__ inline void load_scales(PackedChunk<kRows>& destination, const Scales& scales, int batch,
                                   int first_row, int rows, int chunk, int k, int thread) {
  const int group = chunk * 4 + thread % 4;
  const int64_t offset = int64_t{group} * scales.group_stride;
  const int end_row = group * 64 < k ? rows : 0;
  static_assert(kRows % 32 == 0 || kRows == 16, "rows 16 apart must lie in the same run of 32");
#pragma unroll 1
  for (int row = thread / 4; row < kRows; row += 32) {
    const uint8_t* source = scales.row(batch, first_row + row) + offset;
#pragma unroll
    for (int step = 0; step < min(kRows, 32); step += 16) {
      const bool inside = first_row + row + step < end_row;
      cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL<uint32_t>::copy(
          *reinterpret_cast<const uint32_t*>(inside ? source + step * scales.row_stride_1
                                                    : scales.data),
          reinterpret_cast<uint32_t*>(&destination.scales[row + step])[thread % 4], inside);
    }
  }
}

template <class C>
__device__ inline void prefetch_weights(const GemmArgs& args, const TensorMaps& maps,
                                        const Work& work, int thread) {
  const int end_chunk = min(work.end_chunk, work.first_chunk + args.prefetch_steps);
#pragma unroll 1
  for (int chunk = work.first_chunk; chunk < end_chunk; ++chunk) {
    if (thread == 0) {
      cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&maps.weights, chunk * kChunk / 2, work.first_row,
                                             map_batch(args.b, work.batch));
    }
    const int group = min(chunk * 4 + thread % 4, args.k / 64 - 1);
#pragma unroll 1
    for (int row = thread; row < C::kRows; row += kPackedLoaders) {
      prefetch_to_l2(args.b.scales.row(work.batch, min(work.first_row + row, args.n - 1)) +
                     int64_t{group} * args.b.scales.group_stride);
    }
  }
}

// Run by kPackedLoaders threads.
template <class C>
__device__ inline void load_packed(const GemmArgs& args, const TensorMaps& maps,
                                   typename C::Shared& shared, int thread) {
  constexpr bool kWithTokens = C::kFeed == Feed::kDecoded;
  typename C::PackedCursor at;
  auto start = [&](const Work& work) {
    prefetch_weights<C>(args, maps, work, thread);
    wait_for_predecessor();
  };
  Schedule<C>::for_each(args, start, [&](const Work& work) {
#pragma unroll 1
    for (int chunk = work.first_chunk; chunk < work.end_chunk; ++chunk, at.advance()) {
      shared.packed_ring.wait_empty(at);
      auto& slot = shared.packed[at.slot];
      Barrier& full = shared.packed_ring.full[at.slot];
      if (thread == 0) {
        full.arrive_and_expect_tx((C::kRows + kWithTokens * C::kTokens) * kChunk / 2);
        load_box(maps.weights, slot.weights.codes, full, chunk * kChunk / 2, work.first_row,
                 map_batch(args.b, work.batch));
        if constexpr (kWithTokens) {
          load_box(maps.activations, slot.tokens.codes, full, chunk * kChunk / 2, work.first_token,
                   map_batch(args.a, work.batch));
        }
      }
      load_scales(slot.weights, args.b.scales, work.batch, work.first_row, args.n, chunk, args.k,
                  thread);
      if constexpr (kWithTokens) {
        load_scales(slot.tokens, args.a.scales, work.batch, work.first_token, args.m, chunk, args.k,
                    thread);
      }
      cutlass::arch::cpasync_barrier_arrive_noinc(raw(full));
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Run by one thread, for 16-bit activations.
template <class C>
__device__ inline void load_panels(const GemmArgs& args, const TensorMaps& maps,
                                   typename C::Shared& shared) {
  typename C::PanelCursor at;
  auto start = [](const Work&) { wait_for_predecessor(); };
  Schedule<C>::for_each(args, start, [&](const Work& work) {
#pragma unroll 1
    for (int panel = work.first_chunk * kChunkPanels; panel < work.end_chunk * kChunkPanels;
         panel += C::kSlotPanels, at.advance()) {
      shared.panel_ring.wait_empty(at);
      Barrier& landed =
          C::kStages ? shared.panels_landed[at.slot] : shared.panel_ring.full[at.slot];
      landed.arrive_and_expect_tx(C::kPanelsBytes);
#pragma unroll
      for (int i = 0; i < C::kSlotPanels; ++i) {
        load_box(maps.activations, shared.panels[at.slot].units[i], landed,
                 (panel + i) * kPanel * 2, work.first_token, map_batch(args.a, work.batch));
      }
    }
  });
}

}  // namespace nvfp4::sm90
