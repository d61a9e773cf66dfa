// The main loop of `gemv` and `small_batch`: operands go from global memory straight into
// registers, and from there into mma.sync.
//
// A dot product ignores the order of K. So a thread loads a "piece" of a row, 32 neighbouring
// values with their two scales, and uses it as its share of eight m16n8k16 steps. It loads the
// same piece of the activations, and nothing moves between threads. Weights are the MMA's
// 16-row operand and tokens lie on its 8-wide axis.
#pragma once

#include "common/decode.cuh"
#include "common/launch.cuh"

namespace nvfp4 {

constexpr int kPieceValues = 32;

// Rows in the order that the blocked layout stores their scales: 0, 32, 64, 96, 1, 33, ...
// A block that takes neighbouring positions uses whole sectors of them. Linear scales do not care.
__device__ inline int row_at_position(unsigned position) {
  return position / 128 * 128 + position % 4 * 32 + position % 128 / 4;
}

// The part of the output that one thread block computes. Blocks that share weights are adjacent.
template <int kRows, int kTokens>
struct BlockTile {
  static_assert(128 % kRows == 0);
  int batch, first_position, first_token;

  __host__ __device__ static unsigned row_tiles(const GemmArgs& args) {
    return ceil_div<unsigned>(args.n, 128) * (128 / kRows);
  }
  __host__ __device__ static unsigned token_tiles(const GemmArgs& args) {
    return ceil_div<unsigned>(args.m, kTokens);
  }
  static int64_t count(const GemmArgs& args) {
    return int64_t{args.batch} * row_tiles(args) * token_tiles(args);
  }
  __device__ explicit BlockTile(const GemmArgs& args) {
    const unsigned weight_tile = blockIdx.x / token_tiles(args);
    batch = weight_tile / row_tiles(args);
    first_position = weight_tile % row_tiles(args) * kRows;
    first_token = blockIdx.x % token_tiles(args) * kTokens;
  }
};

// Whether every piece is whole, and can be read with one load for its codes and one for its scales.
inline bool has_aligned_pieces(const GemmArgs& args) {
  auto aligned = [](const Operand& operand) {
    const Scales& scales = operand.scales;
    return (uintptr_t(operand.data) | operand.row_stride | operand.batch_stride) % 16 == 0 &&
           (uintptr_t(scales.data) | scales.row_stride_1 | scales.batch_stride) % 2 == 0;
  };
  return args.k % kPieceValues == 0 && aligned(args.a) && aligned(args.b);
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

template <class T>
__device__ inline T load_cached(const uint8_t* address) {
  return __ldca(reinterpret_cast<const T*>(address));
}

struct PackedPiece {
  uint4 codes = {};
  uint32_t scales = 0;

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
    // Left to itself, the compiler adds the operand's base again at every load.
    asm("" : "+l"(data), "+l"(scales));
  }

  __device__ const uint8_t* codes_at(unsigned piece) const { return data + uint64_t{piece} * 16; }
  __device__ const uint8_t* scales_at(const Operand& operand, unsigned piece) const {
    return scales + (piece / 2 * operand.scales.group_stride + piece % 2 * 2);
  }

  // Activations past K read as zero. Weights there need only be finite, so the last piece stands
  // in for them. Neither touches the padding of the scales.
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
    } else if (kAligned && first_half) {
      loaded.codes = kWeights ? load_once(codes_at(piece)) : load_cached<uint4>(codes_at(piece));
      loaded.scales = load_cached<uint16_t>(scales_at(operand, piece));
    } else if (first_half) {
      const uint2 low = load_cached<uint2>(codes_at(piece));
      const uint2 high = second_half ? load_cached<uint2>(codes_at(piece) + 8) : uint2{};
      loaded.codes = {low.x, low.y, high.x, high.y};
      loaded.scales = load_cached<uint8_t>(scales_at(operand, piece));
      if (second_half) loaded.scales |= load_cached<uint8_t>(scales_at(operand, piece) + 1) << 8;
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

// A thread's part in kRows weight rows and kTokens tokens. sums[r][t] is the MMA accumulator of
// weight rows 2r and 2r + 1 with token t.
template <class Input, bool kAligned, int kRows, int kTokens, bool kLoadAhead>
struct RegisterLoop {
  using T = MmaType<Input>;
  using TokenReader = RowReader<Input, kAligned>;

  RowReader<Nvfp4, kAligned> rows[kRows];
  TokenReader tokens[kTokens];
  float sums[kRows / 2][kTokens][4] = {};

  // Rows and tokens past the edge repeat the last one; their sums are never stored.
  __device__ RegisterLoop(const GemmArgs& args, int batch, int first_position, int first_token) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      rows[r] = {args.b, batch, min(row_at_position(first_position + r), args.n - 1)};
    }
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      tokens[t] = {args.a, batch, min(first_token + 8 * t, args.m - 1)};
    }
  }

  __device__ void prefetch(const GemmArgs& args, unsigned piece, unsigned stride, int count) const {
#pragma unroll 1
    for (; count > 0 && piece * kPieceValues < args.k; --count, piece += stride) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        prefetch_to_l2(rows[r].codes_at(piece));
        prefetch_to_l2(rows[r].scales_at(args.b, piece));
      }
    }
  }

  // Sums pieces warp_piece + lane_piece, and every `stride` after it. `meanwhile` runs once the
  // first loads are under way.
  template <class Meanwhile>
  __device__ void run(const GemmArgs& args, unsigned warp_piece, unsigned lane_piece,
                      unsigned stride, Meanwhile meanwhile) {
    PackedPiece weights[kRows];
    typename TokenReader::Piece activations[kTokens];
    load_weights(weights, args, warp_piece + lane_piece);
    load_activations(activations, args, warp_piece + lane_piece);
    meanwhile();
#pragma unroll 1
    while (true) {
      warp_piece += stride;
      PackedPiece next[kRows];
      if constexpr (kLoadAhead) load_weights(next, args, warp_piece + lane_piece);
      multiply(weights, activations);
      if (warp_piece * kPieceValues >= args.k) break;
      if constexpr (!kLoadAhead) load_weights(next, args, warp_piece + lane_piece);
      load_activations(activations, args, warp_piece + lane_piece);
#pragma unroll
      for (int r = 0; r < kRows; ++r) weights[r] = next[r];
    }
  }

 private:
  __device__ void load_weights(PackedPiece (&pieces)[kRows], const GemmArgs& args,
                               unsigned piece) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) pieces[r] = rows[r].template load<true>(args.b, piece, args.k);
  }

  __device__ void load_activations(typename TokenReader::Piece (&pieces)[kTokens],
                                   const GemmArgs& args, unsigned piece) const {
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      pieces[t] = tokens[t].template load<false>(args.a, piece, args.k);
    }
  }

  __device__ void multiply(const PackedPiece (&weights)[kRows],
                           const typename TokenReader::Piece (&activations)[kTokens]) {
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      const int word = step / 2, pair = step % 2 * 2;
#pragma unroll
      for (int r = 0; r < kRows; r += 2) {
        const uint32_t a[4] = {weights[r].template pair<T>(word, pair),
                               weights[r + 1].template pair<T>(word, pair),
                               weights[r].template pair<T>(word, pair + 1),
                               weights[r + 1].template pair<T>(word, pair + 1)};
#pragma unroll
        for (int t = 0; t < kTokens; ++t) {
          mma_m16n8k16<T>(sums[r / 2][t], a, activations[t].template pair<T>(word, pair),
                          activations[t].template pair<T>(word, pair + 1));
        }
      }
    }
  }
};

}  // namespace nvfp4
