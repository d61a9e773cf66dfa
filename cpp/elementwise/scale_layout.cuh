// Moves block scales between the linear and the blocked layout.
//
// The blocked layout is made of 512-byte tiles of 128 rows x 4 columns. Within one, 16 adjacent
// bytes hold rows r, r + 32, r + 64 and r + 96. A thread takes 16 columns of those four rows and
// transposes them as 4x4 words, so both sides move 16 bytes at a time.
#pragma once

#include "common/launch.cuh"

namespace nvfp4::scale_layout {

struct Args {
  uint8_t* linear;
  int64_t batch_stride, row_stride, column_stride;
  uint8_t* blocked;  // contiguous and 16-byte aligned
  int64_t batch, rows, columns;
  int64_t to_blocked;
  Queue queue;
};

// A CTA covers 128 rows x 64 columns.
constexpr int kThreads = 128;

__device__ inline bool is_one_vector(const Args& args, const uint8_t* address, int64_t count) {
  return count >= 16 && args.column_stride == 1 && uintptr_t(address) % 16 == 0;
}

// Reads up to 16 scales of a row, and pads them with zeros.
__device__ inline uint4 read_row(const Args& args, const uint8_t* address, int64_t count) {
  if (is_one_vector(args, address, count)) return *reinterpret_cast<const uint4*>(address);
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    if (i < count) words[i / 4] |= uint32_t{address[i * args.column_stride]} << i % 4 * 8;
  }
  return {words[0], words[1], words[2], words[3]};
}

__device__ inline void write_row(const Args& args, uint8_t* address, int64_t count, uint4 scales) {
  if (is_one_vector(args, address, count)) {
    *reinterpret_cast<uint4*>(address) = scales;
    return;
  }
  const uint32_t words[4] = {scales.x, scales.y, scales.z, scales.w};
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    if (i < count) address[i * args.column_stride] = words[i / 4] >> i % 4 * 8;
  }
}

__device__ inline void transpose(uint4 (&m)[4]) {
  const uint4 a = m[0], b = m[1], c = m[2], d = m[3];
  m[0] = {a.x, b.x, c.x, d.x};
  m[1] = {a.y, b.y, c.y, d.y};
  m[2] = {a.z, b.z, c.z, d.z};
  m[3] = {a.w, b.w, c.w, d.w};
}

template <bool kToBlocked>
__global__ void __launch_bounds__(kThreads) kernel(const __grid_constant__ Args args) {
  const unsigned across = ceil_div<int64_t>(args.columns, 64),
                 down = ceil_div<int64_t>(args.rows, 128);
  const unsigned band = blockIdx.x / across;
  const int64_t row = int64_t{band % down} * 128 + threadIdx.x / 4;
  const int64_t column = int64_t{blockIdx.x % across} * 64 + threadIdx.x % 4 * 16;
  uint8_t* linear = args.linear + band / down * args.batch_stride + row * args.row_stride +
                    column * args.column_stride;
  uint4* blocked = reinterpret_cast<uint4*>(args.blocked) +
                   (band * ceil_div<int64_t>(args.columns, 4) + column / 4) * 32 + threadIdx.x / 4;
  const int64_t count = args.columns - column;

  let_successor_start();
  wait_for_predecessor();
  uint4 words[4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (kToBlocked && row + 32 * i < args.rows) {
      words[i] = read_row(args, linear + 32 * i * args.row_stride, count);
    }
    if (!kToBlocked && 4 * i < count) words[i] = blocked[32 * i];
  }
  transpose(words);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (kToBlocked && 4 * i < count) blocked[32 * i] = words[i];
    if (!kToBlocked && row + 32 * i < args.rows) {
      write_row(args, linear + 32 * i * args.row_stride, count, words[i]);
    }
  }
}

inline Status run(const Args& args) {
  const int64_t ctas =
      args.batch * ceil_div<int64_t>(args.rows, 128) * ceil_div<int64_t>(args.columns, 64);
  return launch(args.to_blocked ? kernel<true> : kernel<false>, {ctas, kThreads}, args.queue, args);
}

}  // namespace nvfp4::scale_layout
