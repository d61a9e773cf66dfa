// Adds up each token's top-k rows of the experts' sorted output, weighted, in fp32 and slot order.
//
// The predecessor must be a grouped product. Those let this kernel start only once the routing is
// complete, so the routing may be read before the wait.
#pragma once

#include "common/epilogue.cuh"
#include "common/launch.cuh"

namespace nvfp4::combine {

struct Args {
  const uint4* rows;               // contiguous, of out's 16-bit type
  const int32_t* rows_of_pairs;    // [tokens, top_k]; -1 adds nothing
  Floats weights;                  // a batch for each token
  Output out;                      // contiguous along H, and 16-byte aligned
  int32_t tokens, top_k, vectors;  // a row has `vectors` runs of eight values
  Queue queue;
};

// A thread takes eight neighbouring values, with this many slots' loads in flight.
constexpr int kThreads = 128, kSlots = 8;

template <class T>
__global__ void __launch_bounds__(kThreads) kernel(const __grid_constant__ Args args) {
  const unsigned across = ceil_div(args.vectors, kThreads);
  const int token = blockIdx.x / across, vector = blockIdx.x % across * kThreads + threadIdx.x;
  let_successor_start();
  float sums[8] = {};
  for (int first = 0; first < args.top_k; first += kSlots) {
    int rows[kSlots];
    uint32_t weights[kSlots];
    uint4 values[kSlots];
#pragma unroll
    for (int s = 0; s < kSlots; ++s) {
      const int slot = min(first + s, args.top_k - 1);
      const int pair = token * args.top_k + slot;
      rows[s] = args.rows_of_pairs[pair];
      if (first + s >= args.top_k || vector >= args.vectors) rows[s] = -1;
      weights[s] = fetch_bits(args.weights, token, slot);
    }
    wait_for_predecessor();
#pragma unroll
    for (int s = 0; s < kSlots; ++s) {
      values[s] = {};
      if (rows[s] >= 0) values[s] = __ldcs(args.rows + int64_t{rows[s]} * args.vectors + vector);
    }
#pragma unroll
    for (int s = 0; s < kSlots; ++s) {
      const float weight = rows[s] < 0 ? 0 : to_float(args.weights, weights[s], 0);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto pair = bit_cast<Pair<T>>(word_of(values[s], i));
        sums[2 * i] = fmaf(pair.x, weight, sums[2 * i]);
        sums[2 * i + 1] = fmaf(pair.y, weight, sums[2 * i + 1]);
      }
    }
  }
  if (vector >= args.vectors) return;
  auto rounded = [&](int i) { return bit_cast<uint32_t>(Pair<T>(T(sums[i]), T(sums[i + 1]))); };
  T* row = static_cast<T*>(args.out.data) + token * args.out.row_stride;
  reinterpret_cast<uint4*>(row)[vector] = {rounded(0), rounded(2), rounded(4), rounded(6)};
}

inline Status run(const Args& args) {
  return launch(args.out.type == FloatType::kFloat16 ? kernel<__half> : kernel<__nv_bfloat16>,
                {int64_t{args.tokens} * ceil_div(args.vectors, kThreads), kThreads}, args.queue,
                args);
}

}  // namespace nvfp4::combine
