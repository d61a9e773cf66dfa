// Loads operands from global memory straight into the registers that mma.sync reads.
//
// A dot product ignores the order of K. So a thread loads a "piece" of a row, 32 neighbouring
// values with their two scales, and uses it as its fragments of eight m16n8k16 steps. It loads the
// same piece of the activations, and nothing moves between threads. The weights are the MMA's
// 16-row operand, and the tokens lie on its 8-wide axis.
#pragma once

#include "common/decode.cuh"
#include "common/launch.cuh"

namespace nvfp4 {

constexpr int kPieceValues = 32;

// Returns row r of a group of four rows, 32 apart, whose scales the blocked layout keeps together.
__device__ inline unsigned row_of_blocked_group(unsigned group, unsigned r) {
  return group / 32 * 128 + group % 32 + r * 32;
}

// Returns whether a piece can be read with one load for its codes and one for its scales.
inline bool has_aligned_pieces(const Operand& operand) {
  const Scales& scales = operand.scales;
  return (uintptr_t(operand.data) | operand.row_stride | operand.batch_stride) % 16 == 0 &&
         (uintptr_t(scales.data) | scales.row_stride_1 | scales.batch_stride) % 2 == 0;
}
inline bool has_aligned_pieces(const GemmArgs& args) {
  return args.k % kPieceValues == 0 && has_aligned_pieces(args.a) && has_aligned_pieces(args.b);
}

// Weights are read once, so they should not push activations and scales out of L1. The
// non-coherent path is avoided: its loads may be moved ahead of wait_for_predecessor().
__device__ inline uint4 load_once(const uint8_t* address) {
  uint4 words;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(address));
  return words;
}

// A warp needs only part of a line of scales. Memory is quicker if L2 fetches its neighbours' too.
__device__ inline uint32_t load_scale_pair(const uint8_t* address) {
  uint32_t pair;
  asm volatile("ld.global.L2::256B.u16 %0, [%1];" : "=r"(pair) : "l"(address));
  return pair;
}

template <class T>
__device__ inline T load_cached(const uint8_t* address) {
  return __ldca(reinterpret_cast<const T*>(address));
}

struct PackedPiece {
  uint4 codes = {};
  uint32_t scales = 0;

  template <bool kAligned, bool kReadOnce>
  __device__ void load(const uint8_t* codes_at, const uint8_t* scales_at, bool has_second_half) {
    if constexpr (kAligned) {
      codes = kReadOnce ? load_once(codes_at) : load_cached<uint4>(codes_at);
      scales = kReadOnce ? load_scale_pair(scales_at) : load_cached<uint16_t>(scales_at);
    } else {
      const uint2 low = load_cached<uint2>(codes_at);
      const uint2 high = has_second_half ? load_cached<uint2>(codes_at + 8) : uint2{};
      codes = {low.x, low.y, high.x, high.y};
      scales = load_cached<uint8_t>(scales_at);
      if (has_second_half) scales |= load_cached<uint8_t>(scales_at + 1) << 8;
    }
  }

  template <class T>
  __device__ uint32_t pair(int word, int index) const {
    return decode_pair<T>(word_of(codes, word), index,
                          broadcast(decode_scales<T>(scales), word / 2));
  }
};

struct DensePiece {
  uint4 values[4] = {};

  template <class T>
  __device__ uint32_t pair(int word, int index) const {
    return matching_pair<T>(values[word], index);
  }
};

// Reads the pieces of one row.
template <class Input, bool kAligned>
struct RowReader {
  using Piece = std::conditional_t<kIsNvfp4<Input>, PackedPiece, DensePiece>;
  const uint8_t* data;
  const uint8_t* scales;

  RowReader() = default;
  __device__ RowReader(const Operand& operand, int batch, int row)
      : data(operand.row(batch, row)), scales(operand.scales.row(batch, row)) {
    // Without this empty asm, the compiler adds the operand's base again at every load.
    asm("" : "+l"(data), "+l"(scales));
  }

  __device__ const uint8_t* codes_at(unsigned piece) const { return data + uint64_t{piece} * 16; }
  __device__ const uint8_t* scales_at(const Operand& operand, unsigned piece) const {
    return scales + (piece / 2 * operand.scales.group_stride + piece % 2 * 2);
  }

  // Activations past K read as zero. Weights there need only be finite, so the last piece is read
  // again in their place. Neither load touches the padding of the scales.
  template <bool kWeights>
  __device__ Piece load(const Operand& operand, unsigned piece, unsigned k) const {
    if (kWeights) piece = min(piece, (k - 1) / kPieceValues);
    const bool first_half = kWeights || piece * kPieceValues < k;
    const bool second_half = kAligned ? first_half : piece * kPieceValues + 16 < k;
    Piece loaded;
    if constexpr (!kIsNvfp4<Input>) {
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        if (word < 2 ? first_half : second_half) {
          loaded.values[word] = load_cached<uint4>(data + uint64_t{piece} * 64 + word * 16);
        }
      }
    } else if (first_half) {
      loaded.template load<kAligned, kWeights>(codes_at(piece), scales_at(operand, piece),
                                               second_half);
    }
    return loaded;
  }
};

template <class T>
__device__ inline void mma_m16n8k16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
#define NVFP4_MMA(type)                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kIsHalf<T>) {
    NVFP4_MMA("f16");
  } else {
    NVFP4_MMA("bf16");
  }
#undef NVFP4_MMA
}

}  // namespace nvfp4
