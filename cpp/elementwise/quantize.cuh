// Quantizes floats to NVFP4, bit for bit as the PyTorch implementation does.
//
// A thread encodes a block of 16 values at a time. If the global scale is to be fitted to the data,
// a first kernel leaves kMaxima partial maxima, and every warp of the second finishes the reduction
// for itself. That needs no atomics, no zeroed memory and no trip to the host.
#pragma once

#include "common/encode.cuh"
#include "common/epilogue.cuh"
#include "common/launch.cuh"

namespace nvfp4::quantize {

struct Args {
  Operand x;         // its scales are the ones to write, and its global scale the one to use
  uint2* codes;      // contiguous
  uint32_t* maxima;  // scratch, if the global scale is to be fitted
  float* fitted;     // receives the fitted global scale, or is null
  FloatType type;
  int32_t batch, rows, blocks;
  int32_t padded_rows, padded_blocks;  // the scales' extent; zero is written past rows and blocks
  float host_scale;
  Queue queue;
};

constexpr int kMaxima = 128, kMaximumThreads = 1024, kThreads = 256;

template <class T>
__device__ inline Block<T> load_block(const Args& args, unsigned batch, unsigned row,
                                      unsigned block) {
  return reinterpret_cast<const Block<T>*>(args.x.row(batch, row))[block];
}

template <class T>
__global__ void __launch_bounds__(kMaximumThreads) find_maxima(const __grid_constant__ Args args) {
  __shared__ uint32_t warp_maxima[kMaximumThreads / 32];
  let_successor_start();
  wait_for_predecessor();
  constexpr unsigned kStride = kMaxima * kMaximumThreads;
  const unsigned first = threadIdx.x % 32 + 32 * (blockIdx.x + kMaxima * (threadIdx.x / 32));
  const unsigned blocks = args.blocks, row_step = kStride / blocks, block_step = kStride % blocks;
  uint32_t largest = 0;
  for (unsigned row = first / blocks, block = first % blocks; row < args.batch * args.rows;) {
    largest = max(largest, load_block<T>(args, row / args.rows, row % args.rows, block).largest());
    block += block_step;
    row += row_step + (block >= blocks);
    if (block >= blocks) block -= blocks;
  }
  largest = __reduce_max_sync(~0u, largest);
  if (threadIdx.x % 32 == 0) warp_maxima[threadIdx.x / 32] = largest;
  __syncthreads();
  largest = __reduce_max_sync(~0u, warp_maxima[threadIdx.x % 32]);
  if (threadIdx.x == 0) args.maxima[blockIdx.x] = largest;
}

__device__ inline float fit_global_scale(const Args& args) {
  const uint4 some = reinterpret_cast<const uint4*>(args.maxima)[threadIdx.x % 32];
  const uint32_t largest = __reduce_max_sync(~0u, max(max(some.x, some.y), max(some.z, some.w)));
  const float scale = __uint_as_float(largest) / (6.f * 448.f);
  return scale == 0 ? 1.f : scale;
}

// A warp takes `span` blocks of one row, 32 at a time.
template <class T>
__global__ void __launch_bounds__(kThreads) kernel(const __grid_constant__ Args args, int span) {
  const unsigned warps_per_row = ceil_div(args.padded_blocks, span);
  const unsigned warp = blockIdx.x * (kThreads / 32) + threadIdx.x / 32;
  const unsigned row = warp / warps_per_row % args.padded_rows;
  const unsigned batch = warp / warps_per_row / args.padded_rows;
  const int first = warp % warps_per_row * span, end = min(first + span, args.padded_blocks);
  const int values_end = row < args.rows ? min(end, args.blocks) : 0;
  int block = first + threadIdx.x % 32;
  let_successor_start();
  wait_for_predecessor();
  if (batch >= args.batch) return;

  Block<T> next;
  if (block < values_end) next = load_block<T>(args, batch, row, block);
  const float global_scale =
      args.fitted ? fit_global_scale(args)
                  : load_float(args.x.global_scale, batch, values_end ? row : 0, args.host_scale);
  if (args.fitted && warp == 0 && block == 0) *args.fitted = global_scale;

  uint2* codes = args.codes + (int64_t{batch} * args.rows + row) * args.blocks;
  uint8_t* scales = const_cast<uint8_t*>(args.x.scales.row(batch, row)) + block % 4;
#pragma unroll 1
  for (; block < end; block += 32) {
    const Block<T> values = next;
    if (block + 32 < values_end) next = load_block<T>(args, batch, row, block + 32);
    scales[unsigned(block) / 4 * args.x.scales.group_stride] =
        block < values_end ? quantize_block(values, global_scale, codes[block]) : 0;
  }
}

template <class T>
Status run_as(const Args& args) {
  // Long spans amortize a warp's index arithmetic, and short ones finish a small tensor sooner.
  const int64_t rows = int64_t{args.batch} * args.padded_rows;
  const int span = int64_t{args.batch} * args.rows * args.blocks > (1 << 20) ? 128 : 32;
  const int64_t warps = rows * ceil_div(args.padded_blocks, span);
  if (warps > INT32_MAX) return "the tensor needs more than 2^31 - 1 warps";
  if (args.fitted) {
    if (Status failure = launch(find_maxima<T>, {kMaxima, kMaximumThreads}, args.queue, args)) {
      return failure;
    }
  }
  return launch(kernel<T>, {ceil_div<int64_t>(warps, kThreads / 32), kThreads}, args.queue, args,
                span);
}

inline Status run(const Args& args) {
  if (args.type == FloatType::kFloat16) return run_as<__half>(args);
  return args.type == FloatType::kBFloat16 ? run_as<__nv_bfloat16>(args) : run_as<float>(args);
}

}  // namespace nvfp4::quantize
