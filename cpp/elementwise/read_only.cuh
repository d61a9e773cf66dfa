// Reads a buffer once and does nothing with it, which gives the benchmark a memory-bound baseline.
// It is launched without PDL, so it never overlaps its neighbours.
#pragma once

#include "common/launch.cuh"

namespace nvfp4::read_only {

struct Args {
  const uint4* data;
  int64_t vectors;
  uint32_t* sink;
  Queue queue;
};

constexpr int kThreads = 256, kLoads = 4;

static __global__ void __launch_bounds__(kThreads) kernel(const __grid_constant__ Args args) {
  const int64_t first = int64_t{blockIdx.x} * kThreads * kLoads + threadIdx.x;
  uint4 loaded[kLoads] = {};
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    if (first + i * kThreads < args.vectors) loaded[i] = __ldcg(args.data + first + i * kThreads);
  }
  uint32_t bits = 0;
#pragma unroll
  for (const uint4& vector : loaded) bits ^= vector.x ^ vector.y ^ vector.z ^ vector.w;
  // This is almost never true, but the compiler cannot know that, so it keeps the loads.
  if (bits == 0x9E3779B9) *args.sink = bits;
}

inline Status run(const Args& args) {
  Grid grid = {ceil_div<int64_t>(args.vectors, kThreads * kLoads), kThreads};
  grid.start_early = false;
  return launch(kernel, grid, args.queue, args);
}

}  // namespace nvfp4::read_only
