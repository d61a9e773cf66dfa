// Floats to NVFP4, bit for bit as formats/quantize.py does it in PyTorch.
//
// A thread encodes one block of 16 values. If the global scale is to be fitted to the data, a
// first kernel leaves kMaxima partial maxima, and every warp of the second finishes the reduction
// for itself. That needs no atomics, no zeroed memory and no trip to the host.
#pragma once

#include <cuda_fp8.h>

#include "common/epilogue.cuh"
#include "common/launch.cuh"

namespace nvfp4::quantize {

struct Args {
  Operand x;         // its scales are the ones to write, and its global scale the one to use
  uint2* codes;      // contiguous
  uint32_t* maxima;  // scratch, if the global scale is to be fitted
  float* fitted;     // where that goes, or null
  FloatType type;
  int32_t batch, rows, blocks;
  int32_t padded_rows, padded_blocks;  // the scales' extent; zero is written past rows and blocks
  float host_scale;
  Queue queue;
};

constexpr int kMaxima = 128, kMaximumThreads = 1024, kThreads = 256;

// As unsigned integers these are ordered like the magnitudes, with infinity and NaN on top.
__device__ inline uint32_t magnitude_bits(float value) { return __float_as_uint(fabsf(value)); }

template <class T>
struct alignas(16) Block {
  T values[16];

  __device__ static Block load(const Args& args, unsigned batch, unsigned row, unsigned block) {
    return reinterpret_cast<const Block*>(args.x.row(batch, row))[block];
  }
  __device__ uint32_t largest() const {
    uint32_t bits = 0;
#pragma unroll
    for (T value : values) bits = max(bits, magnitude_bits(value));
    return bits;
  }
};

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
    largest = max(largest, Block<T>::load(args, row / args.rows, row % args.rows, block).largest());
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

// The nearest magnitude code, ties to even, in the low bits. The code is a concave function of the
// value, made of three lines and a ceiling, and adding 2^23 rounds each of them to an integer.
__device__ inline uint32_t nearest_code(float size) {
  constexpr float kRound = 0x1p23f;
  return __float_as_uint(fminf(fminf(fmaf(size, 2, kRound), size + (kRound + 2)),
                               fminf(fmaf(size, .5f, kRound + 4), kRound + 7)));
}

template <class T, class Divide>
__device__ inline uint2 encode(const Block<T>& block, Divide divide) {
  uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const float quotient = divide(float(block.values[i]));
    words[i / 8] += (nearest_code(fabsf(quotient)) % 8 + (quotient < 0 ? 8 : 0)) << i % 8 * 4;
  }
  return {words[0], words[1]};
}

// The codes of values / step, with the quotient rounded as IEEE division rounds it.
template <class T>
__device__ inline uint2 encode_block(const Block<T>& block, float largest, float step) {
  // Two corrections with an exact remainder give the rounded quotient from one reciprocal, unless
  // something overflows or underflows on the way.
  if (step > 0x1p-60f && step <= 0x1p20f && largest < 0x1p60f) {
    const float reciprocal = __frcp_rn(step);
    return encode(block, [=](float value) {
      float quotient = value * reciprocal;
      quotient = fmaf(fmaf(-quotient, step, value), reciprocal, quotient);
      return fmaf(fmaf(-quotient, step, value), reciprocal, quotient);
    });
  }
  return encode(block, [=](float value) {
    const float quotient = value / step;
    return isnan(quotient) ? 0.f : quotient;
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads) kernel(const __grid_constant__ Args args) {
  // Threads run along a row, in whole warps, and a block takes as many rows as fit.
  const unsigned warps_per_row = ceil_div(args.padded_blocks, 32);
  const unsigned warp = blockIdx.x * (kThreads / 32) + threadIdx.x / 32;
  const unsigned block = warp % warps_per_row * 32 + threadIdx.x % 32;
  const unsigned row = warp / warps_per_row % args.padded_rows;
  const unsigned batch = warp / warps_per_row / args.padded_rows;
  const bool inside = row < args.rows && block < args.blocks;
  let_successor_start();
  wait_for_predecessor();
  if (batch >= args.batch) return;

  Block<T> values;
  if (inside) values = Block<T>::load(args, batch, row, block);
  const float global_scale =
      args.fitted ? fit_global_scale(args)
                  : load_float(args.x.global_scale, batch, inside ? row : 0, args.host_scale);
  if (args.fitted && warp == 0 && block == 0) *args.fitted = global_scale;

  uint8_t scale_byte = 0;
  if (inside) {
    const float largest = __uint_as_float(values.largest());
    float wanted = largest / (6 * global_scale);
    wanted = wanted == 0 ? 1 : fminf(fmaxf(wanted, 0x1p-9f), 448);
    const bool usable = isfinite(largest) && isfinite(global_scale) && global_scale > 0;
    scale_byte = usable ? __nv_cvt_float_to_fp8(wanted, __NV_SATFINITE, __NV_E4M3) : 0x7F;
    const float step = __fmul_rn(__low2float(e4m3_to_half(scale_byte)), global_scale);
    args.codes[(int64_t{batch} * args.rows + row) * args.blocks + block] =
        encode_block(values, largest, step);
  }
  if (block < args.padded_blocks) {
    const uint8_t* group = args.x.scales.row(batch, row) + block / 4 * args.x.scales.group_stride;
    const_cast<uint8_t*>(group)[block % 4] = scale_byte;
  }
}

template <class T>
Status run_as(const Args& args) {
  const int64_t warps = int64_t{args.batch} * args.padded_rows * ceil_div(args.padded_blocks, 32);
  if (warps > INT32_MAX) return "the tensor has more than 2^31 - 1 runs of 512 values";
  if (args.fitted) {
    if (Status failure = launch(find_maxima<T>, {kMaxima, kMaximumThreads}, args.queue, args)) {
      return failure;
    }
  }
  return launch(kernel<T>, {ceil_div<int64_t>(warps, kThreads / 32), kThreads}, args.queue, args);
}

inline Status run(const Args& args) {
  if (args.type == FloatType::kFloat16) return run_as<__half>(args);
  return args.type == FloatType::kBFloat16 ? run_as<__nv_bfloat16>(args) : run_as<float>(args);
}

}  // namespace nvfp4::quantize
