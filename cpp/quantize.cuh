// Floats to NVFP4, bit for bit as formats/quantize.py does it in PyTorch.
//
// A thread encodes a block of 16 values at a time. If the global scale is to be fitted to the data,
// a first kernel leaves kMaxima partial maxima, and every warp of the second finishes the reduction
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

template <class T>
struct alignas(16) Block {
  // As an array of 16-bit values, a block would be unpacked, and so waited for, as it is loaded.
  uint32_t words[4 * sizeof(T)];

  __device__ float value(int i) const {
    if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(words[i]);
    } else if constexpr (kIsHalf<T>) {
      return i % 2 ? __high2float(pair(i / 2)) : __low2float(pair(i / 2));
    } else {
      return __uint_as_float(i % 2 ? words[i / 2] & 0xFFFF0000 : words[i / 2] << 16);
    }
  }
  __device__ Pair<T> pair(int i) const { return bit_cast<Pair<T>>(words[i]); }

  __device__ static Block load(const Args& args, unsigned batch, unsigned row, unsigned block) {
    return reinterpret_cast<const Block*>(args.x.row(batch, row))[block];
  }
  // The bits of the largest magnitude. As integers they sort alike, with infinity and NaN on top.
  __device__ uint32_t largest() const {
    if constexpr (std::is_same_v<T, float>) {
      float size = 0;
#pragma unroll
      for (int i = 0; i < 16; ++i)
        asm("max.NaN.f32 %0, %0, %1;" : "+f"(size) : "f"(fabsf(value(i))));
      return __float_as_uint(size);
    } else {
      Pair<T> sizes = __habs2(pair(0));
#pragma unroll
      for (int i = 1; i < 8; ++i) sizes = __hmax2_nan(sizes, __habs2(pair(i)));
      return __float_as_uint(__hmax_nan(sizes.x, sizes.y));
    }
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

constexpr float kRound = 0x1p23f;
constexpr uint32_t kRoundBits = 0x4B000000;

// kRoundBits + the nearest magnitude code, ties to even. The code is a concave function of the
// value, made of three lines of which the last has a ceiling. Adding kRound rounds to an integer.
__device__ inline uint32_t nearest_code(float size) {
  return __vimin3_u32(__float_as_uint(fmaf(size, 2, kRound)), __float_as_uint(size + (kRound + 2)),
                      __float_as_uint(__saturatef(fmaf(size, .5f, -2)) + (kRound + 6)));
}

template <class T, class Divide>
__device__ inline uint2 encode(const Block<T>& block, Divide divide) {
  uint32_t words[2] = {};
#pragma unroll
  for (int i = 15; i >= 0; --i) {
    const float quotient = __fadd_rn(divide(block.value(i)), 0);  // -0 gets no sign
    const uint32_t with_sign = __funnelshift_l(__float_as_uint(quotient), words[i / 8], 1);
    words[i / 8] = with_sign * 8 + nearest_code(fabsf(quotient));
  }
  // All but the last two kRoundBits have been shifted out.
  return {words[0] - kRoundBits * 17, words[1] - kRoundBits * 17};
}

// The codes of values / step, with the quotient rounded as IEEE division rounds it.
template <class T>
__device__ inline uint2 encode_block(const Block<T>& block, float largest, float step) {
  // A correction with an exact remainder gives the rounded quotient from one reciprocal, unless
  // something overflows or underflows on the way. One is enough for every 16-bit dividend.
  if (step > 0x1p-60f && step <= 0x1p20f && largest < 0x1p60f) {
    const float reciprocal = __frcp_rn(step);
    return encode(block, [=](float value) {
      float quotient = value * reciprocal;
      if (sizeof(T) > 2) quotient = fmaf(fmaf(-quotient, step, value), reciprocal, quotient);
      return fmaf(fmaf(-quotient, step, value), reciprocal, quotient);
    });
  }
  return encode(block, [=](float value) {
    const float quotient = value / step;
    return isnan(quotient) ? 0.f : quotient;
  });
}

template <class T>
__device__ inline uint8_t quantize_block(const Block<T>& block, float global_scale, uint2& codes) {
  const float largest = __uint_as_float(block.largest());
  float wanted = largest / (6 * global_scale);
  // Under a global scale of 0, a block of zeros gives 0 / 0.
  wanted = wanted == 0 || largest == 0 ? 1 : fminf(fmaxf(wanted, 0x1p-9f), 448);
  const bool usable = isfinite(largest) && isfinite(global_scale) && global_scale >= 0;
  const uint8_t scale = usable ? __nv_cvt_float_to_fp8(wanted, __NV_SATFINITE, __NV_E4M3) : 0x7F;
  codes = encode_block(block, largest, __fmul_rn(__low2float(e4m3_to_half(scale)), global_scale));
  return scale;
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
  if (block < values_end) next = Block<T>::load(args, batch, row, block);
  const float global_scale =
      args.fitted ? fit_global_scale(args)
                  : load_float(args.x.global_scale, batch, values_end ? row : 0, args.host_scale);
  if (args.fitted && warp == 0 && block == 0) *args.fitted = global_scale;

  uint2* codes = args.codes + (int64_t{batch} * args.rows + row) * args.blocks;
  uint8_t* scales = const_cast<uint8_t*>(args.x.scales.row(batch, row)) + block % 4;
#pragma unroll 1
  for (; block < end; block += 32) {
    const Block<T> values = next;
    if (block + 32 < values_end) next = Block<T>::load(args, batch, row, block + 32);
    scales[unsigned(block) / 4 * args.x.scales.group_stride] =
        block < values_end ? quantize_block(values, global_scale, codes[block]) : 0;
  }
}

template <class T>
Status run_as(const Args& args) {
  // Long spans share the work of finding a row; short ones finish a small tensor sooner.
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
