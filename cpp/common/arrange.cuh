// The "arranged" order of K, in which sm90_grouped reads its activations, and a pass that makes it.
//
// Of every 64 values, thread t of a quad decodes scale block t, which is two words of codes. MMA
// step j multiplies pair j of both words. So a 16-byte unit of activations holds pair j of one word
// from each of the four blocks. The first unit holds k = 0, 4, 16, 20, 32, 36, 48, 52.
#pragma once

#include "common/pieces.cuh"

namespace nvfp4 {

__device__ inline unsigned arranged_position(unsigned k) {
  return k / 64 * 64 + k % 4 * 16 + k / 8 % 2 * 8 + k / 16 % 4 * 2 + k / 4 % 2;
}
__device__ inline unsigned value_at_position(unsigned p) {
  return p / 64 * 64 + p / 2 % 4 * 16 + p / 8 % 2 * 8 + p % 2 * 4 + p / 16 % 4;
}

// Arranges half of 64 16-bit values: unit 2 t + word of the input feeds units 2 j + word.
__device__ inline void arrange_units(uint4 (&units)[4]) {
  const uint4 blocks[4] = {units[0], units[1], units[2], units[3]};
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    auto of = [&](int t) { return matching_pair<__nv_bfloat16>(blocks[t], j); };
    units[j] = {of(0), of(1), of(2), of(3)};
  }
}

// Copies rows into the arranged order. NVFP4 rows become bf16, without their global scale.
struct Arrangement {
  Operand source;
  uint4* to;  // contiguous
  int32_t rows, k;
  // If not null, this [rows, copies] array gives the rows of `to` that each row goes to, or -1.
  const int32_t* places;
  int32_t copies;

  // A thread takes one part at a time, which is the same word of each of four scale blocks.
  __host__ __device__ int64_t parts() const { return int64_t{rows} * (k / 32); }

  __device__ void run(int64_t first_part, int stride) const {
    using T = __nv_bfloat16;
    for (int64_t part = first_part; part < parts(); part += stride) {
      const unsigned row = part / (k / 32), panel = part % (k / 32) / 2, word = part % 2;
      const uint8_t* data = source.row(0, row);
      uint4 units[4];
      if (source.scales.data) {
        uint32_t pairs[4][4];
        const uint8_t* scales =
            source.scales.row(0, row) + int64_t{panel} * source.scales.group_stride;
#pragma unroll
        for (int t = 0; t < 4; ++t) {
          const uint32_t codes = load_cached<uint32_t>(data + panel * 32 + t * 8 + word * 4);
          const Pair<T> scale = broadcast(decode_scales<T>(load_cached<uint8_t>(scales + t)), 0);
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            const auto small = bit_cast<Pair<T>>(decode_pair<T>(codes, j, scale));
            pairs[t][j] =
                bit_cast<uint32_t>(__hmul2(small, __float2bfloat162_rn(kDecodeCorrection<T>)));
          }
        }
#pragma unroll
        for (int j = 0; j < 4; ++j) units[j] = {pairs[0][j], pairs[1][j], pairs[2][j], pairs[3][j]};
      } else {
#pragma unroll
        for (int t = 0; t < 4; ++t) {
          units[t] = load_cached<uint4>(data + int64_t{panel} * 128 + t * 32 + word * 16);
        }
        arrange_units(units);
      }
#pragma unroll 2
      for (int copy = 0; copy < (places ? copies : 1); ++copy) {
        const int64_t place = places ? places[row * copies + copy] : int(row);
        if (place < 0) continue;
#pragma unroll
        for (int j = 0; j < 4; ++j) to[place * (k / 8) + panel * 8 + 2 * j + word] = units[j];
      }
    }
  }
};

}  // namespace nvfp4
