// The "staged" order of K, in which weights decode cheaply, and a kernel that writes 16-bit
// activations to a workspace in that order. Rows are padded to whole chunks.
//
// Thread t of a quad decodes quarter t of a chunk, which is 8 words of codes in 4 scale blocks. MMA
// step (b, i) multiplies pair i of both words of block b. So a 16-byte unit of activations holds
// pair i of one word from each quarter: the first holds k = 0, 4, 64, 68, 128, 132, 192, 196. Here
// block b of every quarter goes to panel b.
//
// Where NVFP4 activations are given as 16-bit values without scales, they are quantized on the way.
#pragma once

#include "common/encode.cuh"
#include "common/pieces.cuh"
#include "common/row_scale.cuh"
#include "common/tile.cuh"

namespace nvfp4 {

constexpr int kPrepareThreads = 128, kFittingThreads = 256;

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
  // Waiting first lets the main kernel load weights without a wait of its own.
  wait_for_predecessor();
  let_successor_start();
  if (index >= chunk_count) return;

  uint4 values[4] = {};
#pragma unroll
  for (int t = 0; t < 4; ++t) {
    const uint64_t quarter = chunk * 4 + t;
    if (quarter * 64 + word * 8 >= args.k) continue;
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

// Writes a chunk that 16 threads have quantized, or nothing if `chunk` is null. A thread has block
// b of quarter t, and decodes pair t of block b of each quarter. A whole warp must call this.
__device__ inline void store_quantized(uint4* chunk, const uint2& codes, uint32_t scale) {
  using T = MmaType<Nvfp4>;
  const unsigned t = threadIdx.x / 4 % 4, b = threadIdx.x % 4;
  const Pair<T> multiplier = broadcast(decode_scales<T>(scale), 0);
  uint32_t pairs[2][4];
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    auto theirs = [&](auto own) { return __shfl_sync(~0u, own, quarter * 4 + b, 16); };
    const Pair<T> their_multiplier = theirs(multiplier);
    pairs[0][quarter] = decode_pair<T>(theirs(codes.x) >> 4 * t, 0, their_multiplier);
    pairs[1][quarter] = decode_pair<T>(theirs(codes.y) >> 4 * t, 0, their_multiplier);
  }
  if (!chunk) return;
#pragma unroll
  for (int word = 0; word < 2; ++word) chunk[b * 8 + 2 * t + word] = bit_cast<uint4>(pairs[word]);
}

// A thread quantizes one block, under the global scale that it is given.
template <class Unquantized>
__global__ void __launch_bounds__(kPrepareThreads)
    quantize_kernel(const __grid_constant__ GemmArgs args, uint4* prepared, unsigned chunk_count) {
  const unsigned index = blockIdx.x * (kPrepareThreads / 16) + threadIdx.x / 16;
  const unsigned row_chunks = ceil_div<unsigned>(args.k, kChunk);
  const unsigned block = index % row_chunks * 16 + threadIdx.x % 16, row = index / row_chunks;
  const unsigned batch = row / args.m, token = row % args.m;
  if (threadIdx.x == 0) prefetch_to_l2(args.a.global_scale.data);  // each layer's is cold
  wait_for_predecessor();
  let_successor_start();

  uint2 codes = {};
  uint32_t scale = 0;
  if (index < chunk_count && block * 16 < args.k) {
    const auto values =
        reinterpret_cast<const Block<Unquantized>*>(args.a.row(batch, token))[block];
    scale = quantize_block(values, load_float(args.a.global_scale, batch, token, 1), codes);
  }
  store_quantized(index < chunk_count ? prepared + uint64_t{index} * 32 : nullptr, codes, scale);
}

// A CTA fits a global scale to one row, writes it to a's contiguous float32 global scales, and then
// quantizes that row.
template <class Unquantized>
__global__ void __launch_bounds__(kFittingThreads)
    fitting_kernel(const __grid_constant__ GemmArgs args, uint4* prepared, unsigned) {
  const unsigned row = blockIdx.x, blocks = args.k / 16,
                 row_chunks = ceil_div<unsigned>(args.k, kChunk);
  const auto* values =
      reinterpret_cast<const Block<Unquantized>*>(args.a.row(row / args.m, row % args.m));
  wait_for_predecessor();
  let_successor_start();

  uint32_t largest = 0;
  for (unsigned block = threadIdx.x; block < blocks; block += kFittingThreads) {
    largest = max(largest, Block<Unquantized>(values[block]).largest());
  }
  const float global_scale = fit_to_row(largest);
  if (threadIdx.x == 0) {
    static_cast<float*>(const_cast<void*>(args.a.global_scale.data))[row] = global_scale;
  }
#pragma unroll 1
  for (unsigned first = 0; first < blocks; first += kFittingThreads) {
    const unsigned block = first + threadIdx.x, chunk = block / 16;
    uint2 codes = {};
    uint32_t scale = 0;
    if (block < blocks)
      scale = quantize_block(Block<Unquantized>(values[block]), global_scale, codes);
    uint4* to = prepared + (uint64_t{row} * row_chunks + chunk) * 32;
    store_quantized(chunk < row_chunks ? to : nullptr, codes, scale);
  }
}

template <auto kKernel>
Status prepare_with(const GemmArgs& args, const Operand& prepared, int threads,
                    int64_t cta_chunks) {
  const int64_t chunks = prepared_bytes(args) / (kChunk * 2);
  if (chunks > INT32_MAX) return "too many activations to prepare at once";
  Grid grid = {ceil_div(chunks, cta_chunks), threads};
  // Started early, the CTAs would crowd onto the few SMs that the predecessor has left, and take
  // twice as long. Claiming shared memory spreads them over all SMs.
  constexpr int kSmBytes = 220 * 1024;
  const int64_t max_per_sm = ceil_div<int64_t>(grid.ctas, args.queue.sm_count) + 1;
  grid.shared_bytes = max_per_sm < 10 ? kSmBytes / max_per_sm - 1024 : 0;
  if (Status failure = allow_shared_bytes<kKernel>(kSmBytes / 2)) return failure;
  return launch(kKernel, grid, args.queue, args,
                reinterpret_cast<uint4*>(const_cast<uint8_t*>(prepared.data)), unsigned(chunks));
}

template <class Unquantized>
Status quantize_and_prepare(const GemmArgs& args, bool fits_rows, const Operand& prepared) {
  if (fits_rows) {
    if (args.batch > 1) return "scales can be fitted to the rows of only one batch";
    return prepare_with<fitting_kernel<Unquantized>>(args, prepared, kFittingThreads,
                                                     ceil_div(args.k, kChunk));
  }
  return prepare_with<quantize_kernel<Unquantized>>(args, prepared, kPrepareThreads,
                                                    kPrepareThreads / 16);
}

template <class Input>
Status prepare(const GemmArgs& args, FloatType unrounded, bool fits_rows, const Operand& prepared) {
  if constexpr (kIsNvfp4<Input>) {
    if (!args.a.scales.data) {
      return unrounded == FloatType::kFloat16
                 ? quantize_and_prepare<__half>(args, fits_rows, prepared)
                 : quantize_and_prepare<__nv_bfloat16>(args, fits_rows, prepared);
    }
  }
  return prepare_with<prepare_kernel<Input>>(args, prepared, kPrepareThreads, kPrepareThreads / 8);
}

}  // namespace nvfp4
