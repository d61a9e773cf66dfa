// The mainloop of a math warpgroup, which decodes 64 weight rows into registers and issues wgmmas.
#pragma once

#include "common/arrange.cuh"
#include "hopper/sm90_grouped/config.cuh"

namespace nvfp4::sm90_grouped {

// Returns the tile's column for a thread's MMA row r. Under a gate both rows have the same column,
// of b and of `up`. Otherwise they are neighbours in the output, as are those of a warp's quads.
template <class C>
__device__ inline int thread_column(const Args& args, int r) {
  const int quad = threadIdx.x % C::kTeamThreads / 4;
  const int position = args.is_gated() ? quad : 2 * quad + r;
  return args.arranges_output && tile_columns<C>(args) % 64 == 0 ? value_at_position(position)
                                                                 : position;
}

template <class C>
class Mainloop {
  using T = typename C::T;
  // For thread t of a quad, this holds scale block t of one panel's K, in both of its rows.
  struct Piece {
    uint2 codes[2];
    uint32_t scales[2];
  };
  // The weights of wgmmas that are issued together.
  struct Batch {
    uint32_t fragments[C::kBatchSteps][4];
  };
  using PanelCursor = Cursor<C::kPanelSlots>;

  typename C::Shared& shared;
  const int team, panel_count;
  Cursor<C::kPackedSlots> packed;
  PanelCursor panels;
  uint32_t codes_at[2], scales_at[2];  // in a chunk, for its first panel

 public:
  __device__ Mainloop(const Params& params, typename C::Shared& shared, int team)
      : shared(shared), team(team), panel_count(params.panels()) {
    const int t = threadIdx.x % 4, side_rows = tile_columns<C>(params.args);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int side = r && params.args.is_gated(), column = thread_column<C>(params.args, r);
      codes_at[r] = swizzled(side * side_rows + column, t / 2) * 16 + t % 2 * 8;
      scales_at[r] =
          side * side_rows * 32 + t +
          (params.has_unaligned_scales ? column % 4 * side_rows * 8 + column / 4 * 32 +
                                             params.unaligned_offset(side, column % 4) % 16
                                       : column * 16);
      // Without this empty asm, the compiler computes these again for every chunk.
      asm("" : "+r"(codes_at[r]), "+r"(scales_at[r]));
    }
  }

  // Afterwards sums[sum_index(i) + 2 r] is the product of MMA row r and the thread's token i.
  template <int kSums>
  __device__ __forceinline__ void run(float (&sums)[kSums]) {
#pragma unroll
    for (float& sum : sums) sum = 0;
    fence_sums(sums);
    int left = panel_count - team * kChunkPanels;
    if (left >= kChunkPanels) {
      Piece first = open_chunk();
      Batch batch = decode(first, 0);
      // One batch stays in flight while the next is decoded, but none across iterations, because
      // ptxas would then reserve its registers throughout the kernel, and for each width.
#pragma unroll 1
      while (true) {
        multiply_chunk(first, batch, sums);
        close_chunk();
        if ((left -= C::kTeams * kChunkPanels) < kChunkPanels) break;
        first = open_chunk();
        batch = decode(first, 0);
        cute::warpgroup_wait<0>();
        release_panels();
      }
      cute::warpgroup_wait<0>();
      release_panels();
    }
    if (left > 0) multiply_part_of_chunk(left, sums);
    fence_sums(sums);
  }

 private:
  __device__ Piece load(int panel) const {
    const typename C::Packed& chunk = shared.packed[team][packed.slot];
    Piece piece;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      piece.codes[r] = *reinterpret_cast<const uint2*>(chunk.codes + (codes_at[r] ^ panel * 32));
      piece.scales[r] = chunk.scales[scales_at[r] + panel * 4];
    }
    return piece;
  }

  __device__ Piece open_chunk() const {
    shared.barriers[team].packed.wait_full(packed);
    return load(0);
  }

  // An arrival does not wait for shared loads in flight, but the last wgmma has consumed them all.
  __device__ void close_chunk() {
    arrive_as_warp(shared.barriers[team].packed.empty[packed.slot]);
    packed.advance();
  }

  __device__ void release_panels() {
    if (threadIdx.x % 32 == 0) shared.barriers[team].panels.empty[panels.slot].arrive();
    panels.advance();
  }

  __device__ static Batch decode(const Piece& piece, int first_step) {
    const Pair<T> scales = decode_scales<T>(piece.scales[0] + piece.scales[1] * 256);
    Batch batch;
#pragma unroll
    for (int step = 0; step < C::kBatchSteps; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint2 words = piece.codes[i % 2];
        uint32_t& pair = batch.fragments[step][i];
        pair =
            decode_pair<T>(i / 2 ? words.y : words.x, first_step + step, broadcast(scales, i % 2));
        cute::warpgroup_fence_operand(pair);
      }
    }
    return batch;
  }

  // `step` counts from the start of the slot of panels.
  template <int kSums>
  __device__ __forceinline__ void issue(const Batch& batch, const PanelCursor& at, int step,
                                        float (&sums)[kSums]) const {
    if (step == 0) shared.barriers[team].panels.wait_full(at);
    const uint64_t tokens = describe_tokens(&shared.panels[team][at.slot], C::kSlotPanels * 1024);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < C::kBatchSteps; ++i) {
      wgmma<T>(batch.fragments[i], tokens + step / 4 * 64 + (step % 4 + i) * 2, sums);
    }
    cute::warpgroup_commit_batch();
  }

  // Returns with the last batch still in flight, and its panels not yet released.
  template <int kSums>
  __device__ __forceinline__ void multiply_chunk(Piece next, Batch batch, float (&sums)[kSums]) {
    Piece piece;
#pragma unroll
    for (int step = 0; step < 4 * kChunkPanels; step += C::kBatchSteps) {
      if (step % 4 == 0) {
        piece = next;
        if (step / 4 + 1 < kChunkPanels) next = load(step / 4 + 1);
      }
      if (step > 0) batch = decode(piece, step % 4);
      const int in_slot = step % (4 * C::kSlotPanels);
      const bool changes_slot = step > 0 && in_slot == 0;
      PanelCursor at = panels;
      if (changes_slot) at.advance();
      issue(batch, at, in_slot, sums);
      if (step > 0) cute::warpgroup_wait<1>();
      if (changes_slot) release_panels();
    }
  }

  template <int kSums>
  __device__ __forceinline__ void multiply_part_of_chunk(int count, float (&sums)[kSums]) {
    shared.barriers[team].packed.wait_full(packed);
#pragma unroll 1
    for (int panel = 0; panel < count; ++panel) {
      const Piece piece = load(panel);
#pragma unroll
      for (int step = 0; step < 4; step += C::kBatchSteps) {
        issue(decode(piece, step), panels, panel % C::kSlotPanels * 4 + step, sums);
      }
      cute::warpgroup_wait<0>();
      if (C::kSlotPanels == 1 || panel == count - 1) release_panels();
    }
    close_chunk();
  }
};

}  // namespace nvfp4::sm90_grouped
