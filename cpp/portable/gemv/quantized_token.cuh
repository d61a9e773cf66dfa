// Lets each CTA quantize a 16-bit token to NVFP4 for itself, which saves a launch.
//
// This is only for plain products with aligned pieces and K up to 16384. It is used only on Hopper,
// because the first-use check that other GPUs depend on does not cover it.
#pragma once

#include "common/encode.cuh"
#include "common/epilogue.cuh"
#include "common/pieces.cuh"

namespace nvfp4::gemv {

// A layer's scales and bias are not in cache, and without a prefetch their misses would add up.
__device__ inline void prefetch_terms(const GemmArgs& args, int batch, int column) {
  auto prefetch = [=](const Floats& floats, int row) {
    if (!floats.data) return;
    const int64_t index = batch * floats.batch_stride + row * floats.row_stride;
    prefetch_to_l2(static_cast<const uint16_t*>(floats.data) +
                   (index << (floats.type == FloatType::kFloat32)));
  };
  prefetch(args.a.global_scale, 0);
  prefetch(args.b.global_scale, column);
  prefetch(args.bias, column);
}

// A quantized token in shared memory.
class QuantizedToken {
  uint2* codes_;
  uint8_t* scales_;
  unsigned blocks_;

 public:
  static int bytes(int k) { return k / 2 + k / 16; }

  __device__ QuantizedToken(void* place, unsigned k)
      : codes_(static_cast<uint2*>(place)),
        scales_(static_cast<uint8_t*>(place) + k / 2),
        blocks_(k / 16) {}

  // Every thread of the CTA must call this.
  template <class T>
  __device__ void fill(const GemmArgs& args, int batch, int token, unsigned thread,
                       unsigned threads) const {
    const auto* values = reinterpret_cast<const Block<T>*>(args.a.row(batch, token));
#pragma unroll 1
    for (unsigned block = thread; block < blocks_; block += threads) {
      const Block<T> own = values[block];
      const float global_scale = load_float(args.a.global_scale, batch, token, 1);
      scales_[block] = quantize_block(own, global_scale, codes_[block]);
    }
    __syncthreads();
  }

  // Returns one piece of the token, or zeros past K.
  __device__ PackedPiece piece(unsigned index) const {
    if (index * 2 >= blocks_) return {};
    return {reinterpret_cast<const uint4*>(codes_)[index],
            reinterpret_cast<const uint16_t*>(scales_)[index]};
  }
};

}  // namespace nvfp4::gemv
