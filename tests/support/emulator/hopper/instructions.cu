// The instructions that sm_90a lacks, as device functions. tcgen05.h has those of the tensor cores.
#include "hopper/tcgen05.h"

namespace emulator {

// This follows each failed test of an mbarrier, in a kernel that has no tensor memory.
INSTRUCTION void emulated_wait(State* state, u32 line, u32) { check_for_hang(state, line); }

// Hopper cannot cancel a launch. So only the clusters that fit the GPU at once do any work, and
// try_cancel hands them the others in order.
__device__ u32 working_clusters(State* state) { return state->sm_count / cluster_size(); }

// Returns whether this CTA must exit at once, because another will cancel it.
INSTRUCTION u32 emulated_enter(State* state, u32 can_be_cancelled) {
  if (threadIdx.x == 0) atomicCAS(&state->launch.began, 0ull, nanoseconds());
  return can_be_cancelled && cluster_index() >= working_clusters(state);
}

// The ISA keeps the answer opaque. Here it is the cancelled cluster's first CTA, and then a flag.
INSTRUCTION void emulated_try_cancel(State* state, u32 response, u32 mbarrier) {
  const dim3 count = __clusterGridDimInClusters(), shape = __clusterDim();
  const u32 index = working_clusters(state) + atomicAdd(&state->launch.cancelled_clusters, 1);
  const uint4 answer = {index % count.x * shape.x, index / count.x % count.y * shape.y,
                        index / count.x / count.y * shape.z, index < count.x * count.y * count.z};
  for (u32 rank = 0; rank < cluster_size(); ++rank) {
    store_shared(in_cta(response, rank), answer);
    complete_bytes(mbarrier, rank, 16);
  }
}

// This is sm_120's mma.sync m16n8k64. A pair of neighbouring lanes holds each block of a row, so an
// INT8 MMA in which the other pair gives zeros yields one block's dot products.
INSTRUCTION float4 emulated_mma_sync(State* state, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1,
                                     float c0, float c1, float c2, float c3, u32 a_scales,
                                     u32 a_byte, u32 a_selector, u32 b_scales, u32 b_byte,
                                     u32 b_selector) {
  if (a_byte || b_byte || a_selector > 1 || b_selector > 3) {
    fail(state, "an illegal selector of scales:", a_selector << 16 | b_selector);
  }
  int dots[4][kMmaBlocks];
  for (u32 block = 0; block < kMmaBlocks; ++block) {
    const u32 upper = block < 2 ? a0 : a2, lower = block < 2 ? a1 : a3;
    const u32 b = lane() % 4 / 2 != block % 2 ? 0 : block < 2 ? b0 : b1;
    asm volatile(
        "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {0, 0, 0, 0};"
        : "=r"(dots[0][block]), "=r"(dots[1][block]), "=r"(dots[2][block]), "=r"(dots[3][block])
        : "r"(doubled(upper)), "r"(doubled(lower)), "r"(doubled(upper >> 16)),
          "r"(doubled(lower >> 16)), "r"(doubled(b)), "r"(doubled(b >> 16)));
  }
  float sums[] = {c0, c1, c2, c3};
  for (u32 i = 0; i < 4; ++i) {
    const u32 row = lane() / 4 + i / 2 * 8, column = lane() % 4 * 2 + i % 2;
    sums[i] = add_blocks(sums[i], dots[i],
                         __shfl_sync(~0u, a_scales, lane_with_row_scales(row, a_selector)),
                         __shfl_sync(~0u, b_scales, lane_with_column_scales(column, b_selector)));
  }
  return {sums[0], sums[1], sums[2], sums[3]};
}

// Hopper's TMA has no 4-bit type, so a map of codes counts bytes along its first axis.
INSTRUCTION u32 emulated_first_axis(State* state, const volatile HopperTensorMap* map,
                                    u32 elements) {
  if (map->type() != HopperTensorMap::kPackedFp4) return elements;
  if (elements % 2) fail(state, "an odd coordinate or size of packed FP4:", elements);
  return int(elements) / 2;
}

// Hopper's TMA has no SWIZZLE_128B_ATOM_32B, so this undoes it in place before a plain store. It
// returns whether to store: CUTLASS issues one store from all 32 lanes, and only one may do both.
INSTRUCTION u32 emulated_prepare_store(State*, const volatile HopperTensorMap* map, u32 box) {
  if (map->type() != HopperTensorMap::kFloatsInWideAtoms) return true;
  if (lane() != 0) return false;
  for (u32 at = box, end = box + map->box_bytes(); at < end; at += 16) {
    const u32 other = swizzled_in_32_byte_atoms(at);
    if (other <= at) continue;
    const uint4 first = load_shared(at), second = load_shared(other);
    store_shared(at, second), store_shared(other, first);
  }
  asm volatile("fence.proxy.async;" ::: "memory");
  return true;
}

// A load with cta_group::2 may signal the other CTA's mbarrier, which Hopper's TMA cannot. So it
// first signals the warp's spare one, whose address this returns. That lies in the 1 KB that CUDA
// reserves before a kernel's shared memory, since the kernel may use all the rest.
INSTRUCTION u32 emulated_begin_pair_load(State*, const volatile HopperTensorMap* map,
                                         u32 shared_start) {
  const u32 spare = shared_start - 8 * (1 + threadIdx.x / 32);
  asm volatile(
      "mbarrier.init.shared::cta.b64 [%0], 1;"
      "fence.mbarrier_init.release.cluster;"
      "fence.proxy.async;"
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(spare),
      "r"(map->box_bytes())
      : "memory");
  return spare;
}

// Waits for that load, and then multicasts and signals by hand. A mask of 0 stands for no
// multicast.
INSTRUCTION void emulated_end_pair_load(State* state, u32 line, const volatile HopperTensorMap* map,
                                        u32 spare, u32 box, u32 mbarrier, u32 mask) {
  for (u32 has_arrived = 0; !has_arrived; check_for_hang(state, line)) {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, "
        "p; }"
        : "=r"(has_arrived)
        : "r"(spare)
        : "memory");
  }
  asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(spare) : "memory");
  u32 signalled;
  asm("getctarank.shared::cluster.u32 %0, %1;" : "=r"(signalled) : "r"(mbarrier));
  if (!mask) mask = 1 << own_rank();
  if (!(mask >> own_rank() & 1) || signalled / 2 != own_rank() / 2) {
    fail(state, "a load for a pair that is not emulated; mask:", mask);
  }
  for (const u32 bytes = map->box_bytes(); mask; mask &= mask - 1) {
    const u32 rank = __ffs(mask) - 1;
    for (u32 i = 0; rank != own_rank() && i < bytes; i += 16) {
      store_shared(in_cta(box + i, rank), load_shared(box + i));
    }
    complete_bytes(mbarrier, rank / 2 * 2 + signalled % 2, bytes);
  }
}

}  // namespace emulator
