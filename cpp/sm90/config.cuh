// The sizes of one sm90 kernel, and its shared memory.
#pragma once

#include <cuda.h>

#include <algorithm>

#include "common/decode.cuh"
#include "common/launch.cuh"
#include "sm90/ring.cuh"

namespace nvfp4::sm90 {

// K advances in chunks: 128 bytes of codes, which is one swizzled row of shared memory.
constexpr int kChunk = 256;
// A "panel" is [tokens, 64] 16-bit activations, again 128 bytes to a row: four wgmma steps.
constexpr int kPanel = 64;
constexpr int kChunkPanels = kChunk / kPanel;
constexpr int kWarpgroup = 128;
constexpr int kPackedLoaders = 64;  // threads

// How activations get into the panels that wgmma reads. See sm90.cuh.
enum class Feed { kDirect, kTransposed, kDecoded };

// Where 16-byte unit `unit` of a 128-byte row lies under TMA's 128-byte swizzle.
__device__ inline int swizzled(int row, int unit) { return row * 8 + (unit ^ row % 8); }

// One chunk of kRows rows of an NVFP4 operand.
template <int kRows>
struct alignas(1024) PackedChunk {
  uint4 codes[kRows * 8];
  uint4 scales[kRows];
};

template <int kRows, int kTokens, bool kWithTokens>
struct PackedSlot {
  PackedChunk<kRows> weights;
};

template <int kRows, int kTokens>
struct PackedSlot<kRows, kTokens, true> {
  PackedChunk<kRows> weights;
  PackedChunk<kTokens> tokens;
};

template <class Input_, int kRows_, int kTokens_, bool kTranspose, int kBlocksPerSm_ = 1>
struct Config {
  using Input = Input_;
  using T = MmaType<Input>;
  static constexpr int kRows = kRows_, kTokens = kTokens_, kBlocksPerSm = kBlocksPerSm_;
  static constexpr Feed kFeed =
      kIsNvfp4<Input> ? Feed::kDecoded : (kTranspose ? Feed::kTransposed : Feed::kDirect);
  static_assert(kRows % 64 == 0 && kRows <= 256, "a warpgroup takes 64 rows, a TMA box 256");
  static_assert(kTokens % 8 == 0 && kTokens <= 256, "wgmma's N");

  // Warpgroups, in thread order: those that multiply, one that loads, perhaps one that stages.
  static constexpr bool kStages = kFeed != Feed::kDirect;
  static constexpr int kMathGroups = kRows / 64, kMathWarps = kMathGroups * 4;
  static constexpr int kGroups = kMathGroups + 1 + kStages;
  static constexpr int kThreads = kGroups * kWarpgroup;

  static constexpr int kRegisterPool = 512 / kBlocksPerSm / kGroups / 8 * 8 * kGroups;
  static constexpr int kLoadRegisters = kMathGroups * kBlocksPerSm > 2 ? 32 : (kStages ? 56 : 40);
  static constexpr int kStageRegisters =
      kFeed == Feed::kDecoded ? (kMathGroups > 2 ? 64 : 72) : (kStages ? 40 : 0);
  static constexpr int kMathRegisters =
      std::min(232, (kRegisterPool - kLoadRegisters - kStageRegisters) / kMathGroups / 8 * 8);
  // wgmma steps per commit. Two batches of weight fragments are live beside the accumulators.
  static constexpr int kBatchSteps =
      std::min(kMathRegisters, kRegisterPool / kGroups + 64) - kTokens / 2 >= 88 ? 4 : 2;

  static constexpr int kSlotPanels = kFeed == Feed::kDecoded                       ? 2
                                     : kFeed == Feed::kTransposed || kTokens <= 64 ? 4
                                                                                   : 1;
  static constexpr int kChunkSlots = kChunkPanels / kSlotPanels;
  static constexpr int kPanelUnits = kTokens * 8;
  using Packed = PackedSlot<kRows, kTokens, kFeed == Feed::kDecoded>;
  struct alignas(1024) Panels {
    uint4 units[kSlotPanels][kPanelUnits];
  };

  // Both rings get about the same reach along K, except that decoded panels are made nearby and
  // need not cover the latency of memory.
  static constexpr int kBudget = 228 * 1024 / kBlocksPerSm - 2048;
  static constexpr int kPackedBytes = sizeof(Packed), kPanelsBytes = sizeof(Panels);
  static constexpr int kPackedSlots =
      std::clamp(kFeed == Feed::kDecoded ? (kBudget - 3 * kPanelsBytes) / kPackedBytes
                                         : kBudget / (kPackedBytes + kChunkSlots * kPanelsBytes),
                 2, 8);
  static constexpr int kPanelSlots =
      std::min(12, (kBudget - kPackedSlots * kPackedBytes) / kPanelsBytes);
  static_assert(kPanelSlots >= 2, "the tile is too large for shared memory");

  struct Shared {
    Packed packed[kPackedSlots];
    Panels panels[kPanelSlots];
    RingBarriers<kPackedSlots> packed_ring;
    RingBarriers<kPanelSlots> panel_ring;
    Barrier panels_landed[kPanelSlots];  // Feed::kTransposed: from TMA to the staging warps
    Barrier partial_sums_landed;
  };
  using PackedCursor = Cursor<kPackedSlots>;
  using PanelCursor = Cursor<kPanelSlots>;
};

struct TensorMaps {
  CUtensorMap weights, activations;
};

}  // namespace nvfp4::sm90
