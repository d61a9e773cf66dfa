// Reads FP8 weights, and the tokens that go with them.
//
// A piece is two units of 16 values, which lie 64 apart, so that a quad's loads fill whole sectors.
#pragma once

#include "common/fp8.cuh"
#include "common/pieces.cuh"

namespace nvfp4::small_batch {

constexpr int kUnitValues = 16;

__device__ inline unsigned unit_of(unsigned piece, int half) {
  return piece / 4 * 8 + 4 * half + piece % 4;
}

// The hint makes L2 fetch the next warp's line too, and memory is quicker with such pairs.
__device__ inline uint4 load_with_next_line(const uint8_t* address) {
  uint4 words;
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(address));
  return words;
}

template <bool kHasBlocks>
struct Fp8Reader : RowReader<Nvfp4, true> {
  using RowReader::RowReader;

  struct Piece {
    uint4 bytes[2];
    float scales[2] = {1, 1};

    template <class T>
    __device__ uint32_t pair(int word, int index) const {
      const uint4& own = bytes[word / 2];
      return Fp8Multiplier<T, kHasBlocks>::of(scales[word / 2])
          .decode(word_of(own, word % 2 * 2), word_of(own, word % 2 * 2 + 1), index);
    }
  };

  // Past K the last unit is read again, since the tokens there are zeros.
  template <bool>
  __device__ Piece load(const Operand& operand, unsigned piece, unsigned k) const {
    Piece loaded;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned unit = min(unit_of(piece, half), (k - 1) / kUnitValues);
      loaded.bytes[half] = load_with_next_line(codes_at(unit));
      // Groups of 64 values that share a float lie less than four bytes apart.
      const unsigned scale_at = unit / 4 * operand.scales.group_stride & ~3;
      if (kHasBlocks) loaded.scales[half] = load_cached<float>(scales + scale_at);
    }
    return loaded;
  }
};

struct Fp8TokenReader : RowReader<Nvfp4, true> {
  using RowReader::RowReader;

  struct Piece {
    uint4 values[4] = {};

    template <class T>
    __device__ uint32_t pair(int word, int index) const {
      return word_of(values[word], index);
    }
  };

  template <bool>
  __device__ Piece load(const Operand&, unsigned piece, unsigned k) const {
    Piece loaded;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const unsigned unit = unit_of(piece, word / 2);
      if (unit * kUnitValues < k) {
        loaded.values[word] = load_cached<uint4>(data + uint64_t{unit} * 32 + word % 2 * 16);
      }
    }
    return loaded;
  }
};

}  // namespace nvfp4::small_batch
