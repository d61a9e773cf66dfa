// The main loop of a math warpgroup: decode 64 weight rows into registers, and feed wgmma.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <cute/layout.hpp>
#include <utility>

#include "sm90/schedule.cuh"

namespace nvfp4::sm90 {

// The two rows of the tile behind a thread's MMA rows (g, g + 8). They are neighbours, so that it
// can store two outputs at once. Odd quads take them in reverse, which avoids bank conflicts.
__device__ inline bool has_reversed_rows() { return threadIdx.x / 4 % 2; }
__device__ inline int first_thread_row() { return threadIdx.x / 4 * 2; }
__device__ inline int thread_row(int r) { return first_thread_row() + (r ^ has_reversed_rows()); }

// Weights in the staged order of K (see stage.cuh): a thread decodes whole words.
template <class C>
struct StagedWeights {
  using T = typename C::T;
  uint4 codes[2][2];
  uint32_t scales[2];
  static constexpr int kStepOfLastLoad = 8;  // the first that needs it

  __device__ void decode(const PackedChunk<C::kRows>& chunk, int step, uint32_t (&fragment)[4]) {
    const int quarter = threadIdx.x % 4, block = step / 4, pair = step % 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (step == 0) {
        codes[r][0] = chunk.codes[swizzled(thread_row(r), 2 * quarter)];
        codes[r][1] = chunk.codes[swizzled(thread_row(r), 2 * quarter + 1)];
        scales[r] = reinterpret_cast<const uint32_t*>(&chunk.scales[thread_row(r)])[quarter];
      }
      const Pair<T> scale = broadcast(decode_scales<T>(scales[r], block / 2), block % 2);
      fragment[r] = decode_pair<T>(word_of(codes[r][block / 2], block % 2 * 2), pair, scale);
      fragment[r + 2] =
          decode_pair<T>(word_of(codes[r][block / 2], block % 2 * 2 + 1), pair, scale);
    }
  }
};

// Weights in the true order of K: thread t of a quad needs byte t of every word.
template <class C>
struct NaturalWeights {
  using T = typename C::T;
  uint4 next_codes[2];
  uint32_t gathered[2], scales[2];
  static constexpr int kStepOfLastLoad = 14;

  // Byte t of four words, rearranged so that pair i of the result is the byte from word i.
  __device__ static uint32_t gather(const uint4& words) {
    const uint32_t byte_t = threadIdx.x % 4 * 0x11 + 0x40;
    const uint32_t bytes = __byte_perm(__byte_perm(words.x, words.z, byte_t),
                                       __byte_perm(words.y, words.w, byte_t), 0x5410);
    // Low nibbles to the low half, high nibbles to the high half.
    return select_bits<0xF0F00F0F>(bytes, select_bits<0x0000FFFF>(bytes >> 12, bytes << 12));
  }

  __device__ void decode(const PackedChunk<C::kRows>& chunk, int step, uint32_t (&fragment)[4]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (step == 0) next_codes[r] = chunk.codes[swizzled(thread_row(r), 0)];
      if (step % 4 == 0) {
        scales[r] = reinterpret_cast<const uint32_t*>(&chunk.scales[thread_row(r)])[step / 4];
      }
      if (step % 2 == 0) {
        gathered[r] = gather(next_codes[r]);
        if (step < 14) next_codes[r] = chunk.codes[swizzled(thread_row(r), step / 2 + 1)];
      }
      const Pair<T> scale = broadcast(decode_scales<T>(scales[r], step / 2 % 2), step % 2);
      fragment[r] = decode_pair<T>(gathered[r], step % 2 * 2, scale);
      fragment[r + 2] = decode_pair<T>(gathered[r], step % 2 * 2 + 1, scale);
    }
  }
};

template <class C>
struct Multiplier {
  using Element = std::conditional_t<kIsHalf<typename C::T>, cute::half_t, cute::bfloat16_t>;
  using Mma = decltype(cute::SM90::GMMA::rs_op_selector<
                       Element, Element, float,
                       cute::Shape<cute::_64, cute::Int<C::kTokens>, cute::_16>>());
  using Weights = std::conditional_t<C::kStages, StagedWeights<C>, NaturalWeights<C>>;
  static constexpr int kSums = C::kTokens / 2;
  static constexpr int kSlotSteps = C::kSlotPanels * 4;
  static_assert(sizeof(typename Mma::CRegisters) == kSums * sizeof(float), "one wgmma per step");

  typename C::PackedCursor packed;
  typename C::PanelCursor panels;

  // sums[4j + 2r + c] is thread_row(r) with token 8j + 2 (lane % 4) + c.
  __device__ void run(typename C::Shared& shared, const Work& work, float (&sums)[kSums]) {
#pragma unroll
    for (float& sum : sums) sum = 0;
    pin(sums);
#pragma unroll 1
    for (int chunk = work.first_chunk; chunk < work.end_chunk; ++chunk) {
      multiply_chunk(shared, sums, chunk > work.first_chunk);
    }
    cute::warpgroup_wait<0>();
    pin(sums);
    release_previous_panels(shared);
  }

 private:
  // Keeps the compiler from moving a use of the accumulators across a wgmma fence or wait.
  __device__ static void pin(float (&sums)[kSums]) {
#pragma unroll
    for (float& sum : sums) cute::warpgroup_fence_operand(sum);
  }

  template <size_t... kIndex>
  __device__ static void wgmma(const uint32_t (&a)[4], uint64_t b, float (&sums)[kSums],
                               std::index_sequence<kIndex...>) {
    Mma::fma(a[0], a[1], a[2], a[3], b, sums[kIndex]...);
  }

  // The matrix descriptor of one step: K-major, 128-byte swizzle, 1024 bytes between 8 tokens.
  __device__ static uint64_t describe(const typename C::Panels& slot, int step) {
    constexpr uint64_t kFormat = 1ull << 62 | 64ull << 32;
    const int block = step % kSlotSteps / 4, pair = step % 4;
    const uint32_t unit = C::kFeed == Feed::kTransposed ? pair * C::kPanelUnits + block * 2
                                                        : block * C::kPanelUnits + pair * 2;
    // In a cluster, the address has the block's rank in its high bits.
    return kFormat | (cute::cast_smem_ptr_to_uint(&slot) % (1 << 18) / 16 + unit);
  }

  __device__ void release_previous_panels(typename C::Shared& shared) {
    if (threadIdx.x % 32 == 0) shared.panel_ring.empty[panels.previous_slot()].arrive();
  }

  // One batch of wgmma stays in flight while the next is decoded.
  __device__ void multiply_chunk(typename C::Shared& shared, float (&sums)[kSums],
                                 bool follows_chunk) {
    shared.packed_ring.wait_full(packed);
    Weights weights;
#pragma unroll
    for (int first = 0; first < 16; first += C::kBatchSteps) {
      uint32_t fragments[C::kBatchSteps][4];
#pragma unroll
      for (int i = 0; i < C::kBatchSteps; ++i) {
        weights.decode(shared.packed[packed.slot].weights, first + i, fragments[i]);
#pragma unroll
        for (uint32_t& pair : fragments[i]) cute::warpgroup_fence_operand(pair);
      }
      if (first % kSlotSteps == 0) shared.panel_ring.wait_full(panels);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < C::kBatchSteps; ++i) {
        wgmma(fragments[i], describe(shared.panels[panels.slot], first + i), sums,
              std::make_index_sequence<kSums>());
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      // An arrival does not wait for loads in flight, and TMA could overtake them. Once a wgmma
      // has been issued with the last one's data, they are done.
      if (Weights::kStepOfLastLoad / C::kBatchSteps * C::kBatchSteps == first) {
        arrive_as_warp(shared.packed_ring.empty[packed.slot]);
      }
      if (first % kSlotSteps == 0 && (first > 0 || follows_chunk)) release_previous_panels(shared);
      if ((first + C::kBatchSteps) % kSlotSteps == 0) panels.advance();
    }
    packed.advance();
  }
};

}  // namespace nvfp4::sm90
