// Decodes NVFP4 to contiguous floats: code x scale x global scale in fp32, rounded once.
//
// A warp takes 1024 values of a row, and a thread four words that lie 32 apart, so that every load
// and store of the warp is contiguous.
#pragma once

#include "common/epilogue.cuh"
#include "common/launch.cuh"

namespace nvfp4::dequantize {

struct Args {
  Operand x;  // 4-byte aligned
  void* out;
  FloatType type;
  int32_t batch, rows, words;
  float host_scale;
  Queue queue;
};

constexpr int kThreads = 256, kThreadWords = 4;

template <class T>
struct alignas(16) Eight {
  T values[8];
};

template <class T>
__global__ void __launch_bounds__(kThreads) kernel(const __grid_constant__ Args args) {
  const unsigned warps_per_row = ceil_div(args.words, 32 * kThreadWords);
  const unsigned warp = blockIdx.x * (kThreads / 32) + threadIdx.x / 32;
  const unsigned first_word = warp % warps_per_row * 32 * kThreadWords + threadIdx.x % 32;
  const unsigned flat_row = warp / warps_per_row;
  const unsigned batch = flat_row / args.rows, row = flat_row % args.rows;
  let_successor_start();
  wait_for_predecessor();
  if (batch >= args.batch) return;

  uint32_t codes[kThreadWords], scales[kThreadWords];
#pragma unroll
  for (int i = 0; i < kThreadWords; ++i) {
    const unsigned word = min(first_word + 32 * i, args.words - 1);
    codes[i] = reinterpret_cast<const uint32_t*>(args.x.row(batch, row))[word];
    scales[i] = args.x.scales.row(batch, row)[word / 8 * args.x.scales.group_stride + word / 2 % 4];
  }
  const float global_scale = load_float(args.x.global_scale, batch, row, args.host_scale);
#pragma unroll
  for (int i = 0; i < kThreadWords; ++i) {
    // A code that is spread for bf16 also reads as an fp32 of its value x 2^-126.
    const float scale = __low2float(e4m3_to_half(scales[i]));
    auto value = [&](uint32_t bits) {
      return T(__uint_as_float(bits) * 0x1p126f * scale * global_scale);
    };
    Eight<T> decoded;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const uint32_t two = spread_pair<__nv_bfloat16>(codes[i], pair);
      decoded.values[pair] = value(two << 16);
      decoded.values[pair + 4] = value(two & 0xFFFF0000);
    }
    if (const unsigned word = first_word + 32 * i; word < args.words) {
      static_cast<Eight<T>*>(args.out)[int64_t{flat_row} * args.words + word] = decoded;
    }
  }
}

inline Status run(const Args& args) {
  const int64_t warps = int64_t{args.batch} * args.rows * ceil_div(args.words, 32 * kThreadWords);
  if (warps > INT32_MAX) return "the tensor has more than 2^31 - 1 runs of 1024 values";
  const auto typed = args.type == FloatType::kFloat16    ? kernel<__half>
                     : args.type == FloatType::kBFloat16 ? kernel<__nv_bfloat16>
                                                         : kernel<float>;
  return launch(typed, {ceil_div<int64_t>(warps, kThreads / 32), kThreads}, args.queue, args);
}

}  // namespace nvfp4::dequantize
