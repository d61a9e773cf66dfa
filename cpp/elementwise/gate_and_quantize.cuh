// Turns the fp32 products with gate and up into the NVFP4 input of the next product, in one launch.
//
// The gate and activation are optional, and without them the rows may be of any float type. A CTA
// takes one row. If the global scale is not given, it is fitted to each row in a first pass.
#pragma once

#include <algorithm>

#include "common/encode.cuh"
#include "common/fusion.cuh"
#include "common/launch.cuh"
#include "common/row_scale.cuh"

namespace nvfp4::gate_and_quantize {

struct Args {
  Output values;  // rows that are contiguous and 16-byte aligned; under a gate, batch 1 is of `up`
  Activation activation;
  Operand to;                // its global scale is the one to use, if it has one
  float* fitted;             // if not null, receives each row's fitted global scale
  const int32_t* used_rows;  // if not null, later rows were never written, and count as zeros
  int32_t is_gated, rows, blocks;
  int32_t padded_rows, padded_blocks;  // the scales' extent; zero is written past rows and blocks
  float host_scale;
  Queue queue;
};

constexpr int kMaxThreads = 512;

template <class T>
__device__ inline Block<T> load_block(const Output& from, int batch, int row, int block) {
  const T* first = static_cast<const T*>(from.data) + output_index(from, batch, row, 0);
  return reinterpret_cast<const Block<T>*>(first)[block];
}

template <class T>
__device__ inline Block<T> activated_block(const Args& args, int row, int block) {
  if (args.used_rows && row >= *args.used_rows) return {};
  Block<T> values = load_block<T>(args.values, 0, row, block);
  if constexpr (kIsFloat<T>) {
    const Block<T> up = args.is_gated ? load_block<T>(args.values, 1, row, block) : Block<T>{};
    args.activation.with_curve([&](auto curve) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float gate = values.value(i);
        values.words[i] =
            __float_as_uint(args.is_gated ? args.activation.gated<curve>(gate, up.value(i))
                                          : args.activation.of<curve>(gate));
      }
    });
  }
  return values;
}

// 16-bit rows have a kernel of their own, whose few registers leave room for the product's CTAs to
// start beside it.
template <class T>
__global__ void __launch_bounds__(kMaxThreads, kIsFloat<T> ? 1 : 3)
    kernel(const __grid_constant__ Args args) {
  const int row = blockIdx.x, blocks = row < args.rows ? args.blocks : 0;
  let_successor_start();
  wait_for_predecessor();
  float global_scale = load_float(args.to.global_scale, 0, 0, args.host_scale);
  // This loop runs backwards, so that `values` ends as the thread's first block.
  Block<T> values;
  uint32_t largest = 0;
  const int rounds = args.fitted ? ceil_div<int>(blocks, blockDim.x) : 1;
#pragma unroll 1
  for (int block = threadIdx.x + (rounds - 1) * blockDim.x; block >= 0; block -= blockDim.x) {
    if (block >= blocks) continue;
    values = activated_block<T>(args, row, block);
    largest = max(largest, values.largest());
  }
  if (args.fitted && row < args.rows) {
    global_scale = fit_to_row(largest);
    if (threadIdx.x == 0) args.fitted[row] = global_scale;
  }

  uint2* codes = reinterpret_cast<uint2*>(const_cast<uint8_t*>(args.to.row(0, row)));
  uint8_t* scales = const_cast<uint8_t*>(args.to.scales.row(0, row)) + threadIdx.x % 4;
#pragma unroll 1
  for (int block = threadIdx.x; block < args.padded_blocks; block += blockDim.x) {
    if (block >= blockDim.x && block < blocks) values = activated_block<T>(args, row, block);
    scales[int64_t{block / 4} * args.to.scales.group_stride] =
        block < blocks ? quantize_block(values, global_scale, codes[block]) : 0;
  }
}

inline Status run(const Args& args) {
  const int threads = std::min(ceil_div(args.padded_blocks, 32) * 32, kMaxThreads);
  const FloatType type = args.values.type;
  const auto of_16_bits = type == FloatType::kFloat16 ? kernel<__half> : kernel<__nv_bfloat16>;
  return launch(type == FloatType::kFloat32 ? kernel<float> : of_16_bits,
                {args.padded_rows, threads}, args.queue, args);
}

}  // namespace nvfp4::gate_and_quantize
