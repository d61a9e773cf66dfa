// A first launch that writes the activations to a workspace as 16-bit values in the staged order
// of K (see stage.cuh), with block b of every quarter in panel b. Rows are padded to whole chunks.
#pragma once

#include "common/pieces.cuh"
#include "sm90/config.cuh"

namespace nvfp4::sm90 {

// Small enough to share an SM with the kernels before and after it.
constexpr int kPrepareThreads = 128;

inline int64_t prepared_row_bytes(const GemmArgs& args) {
  return ceil_div<int64_t>(args.k, kChunk) * kChunk * 2;
}

// Activations that the batches share are prepared once.
inline bool shares_activations(const GemmArgs& args) {
  return args.a.batch_stride == 0 && args.a.scales.batch_stride == 0;
}

inline int64_t prepared_bytes(const GemmArgs& args) {
  return (shares_activations(args) ? 1 : args.batch) * (args.m * prepared_row_bytes(args));
}

inline Operand prepared_activations(const GemmArgs& args, const uint8_t* place) {
  Operand prepared = args.a;
  prepared.data = place;
  prepared.row_stride = prepared_row_bytes(args);
  prepared.batch_stride = shares_activations(args) ? 0 : args.m * prepared.row_stride;
  return prepared;
}

// A thread takes the same word of each quarter of one chunk.
template <class Input>
__global__ void __launch_bounds__(kPrepareThreads)
    prepare_kernel(const __grid_constant__ GemmArgs args, uint4* prepared, unsigned chunk_count) {
  using T = MmaType<Input>;
  const unsigned index = blockIdx.x * (kPrepareThreads / 8) + threadIdx.x / 8;
  const unsigned word = threadIdx.x % 8, row_chunks = ceil_div<unsigned>(args.k, kChunk);
  const unsigned chunk = index % row_chunks, row = index / row_chunks;
  const unsigned batch = row / args.m, token = row % args.m;
  const uint8_t* data = args.a.row(batch, token);
  const uint8_t* scales = args.a.scales.row(batch, token) + word / 2;
  // In this order, so that the main kernel may load weights without a wait of its own.
  wait_for_predecessor();
  let_successor_start();
  if (index >= chunk_count) return;

  uint4 values[4] = {};
#pragma unroll
  for (int t = 0; t < 4; ++t) {
    const uint64_t quarter = chunk * 4 + t;
    if (quarter * 64 >= args.k) continue;
    if constexpr (kIsNvfp4<Input>) {
      values[t].x = load_cached<uint32_t>(data + quarter * 32 + word * 4);
      values[t].y = load_cached<uint8_t>(scales + quarter * args.a.scales.group_stride);
    } else {
      values[t] = load_once(data + quarter * 128 + word * 16);
    }
  }
  auto pair = [&](int t, int i) {
    if constexpr (kIsNvfp4<Input>) {
      return decode_pair<T>(values[t].x, i, broadcast(decode_scales<T>(values[t].y), 0));
    } else {
      return matching_pair<T>(values[t], i);
    }
  };
  uint4* panel = prepared + uint64_t{index} * 32 + word / 2 * 8;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    panel[2 * i + word % 2] = {pair(0, i), pair(1, i), pair(2, i), pair(3, i)};
  }
}

template <class Input>
Status prepare(const GemmArgs& args, const Operand& prepared) {
  const int64_t chunks = prepared_bytes(args) / (kChunk * 2);
  if (chunks > INT32_MAX) return "too many activations to prepare at once";
  return launch(prepare_kernel<Input>,
                {ceil_div<int64_t>(chunks, kPrepareThreads / 8), kPrepareThreads}, args.queue, args,
                reinterpret_cast<uint4*>(const_cast<uint8_t*>(prepared.data)), unsigned(chunks));
}

}  // namespace nvfp4::sm90
