// Turns an fp32 sum into an output: global scales, alpha and bias in fp32, then one rounding.
#pragma once

#include "common/decode.cuh"

namespace nvfp4 {

// Fetching and converting are separate steps, so that several fetches can be in flight at once.
__device__ inline uint32_t fetch_bits(const Floats& floats, int batch, int row) {
  if (!floats.data) return 0;
  const int64_t index = batch * floats.batch_stride + row * floats.row_stride;
  if (floats.type == FloatType::kFloat32) return static_cast<const uint32_t*>(floats.data)[index];
  return static_cast<const uint16_t*>(floats.data)[index];
}

__device__ inline float to_float(const Floats& floats, uint32_t bits, float if_absent) {
  const float value = floats.type == FloatType::kFloat16
                          ? __half2float(__ushort_as_half(bits))
                          : bit_cast<float>(floats.type == FloatType::kFloat32 ? bits : bits << 16);
  return floats.data ? value : if_absent;
}

__device__ inline float load_float(const Floats& floats, int batch, int row, float if_absent) {
  return to_float(floats, fetch_bits(floats, batch, row), if_absent);
}

// The multiplier and bias of one column of the output, which is one row of the weights.
struct ColumnTerms {
  float multiplier, bias;

  __device__ float apply(float sum, float token_scale) const {
    return fmaf(sum * token_scale, multiplier, bias);
  }
};

// The raw inputs of ColumnTerms. Kernels fetch them before the mainloop, which hides the latency.
struct ColumnBits {
  uint32_t alpha, global_scale, bias;

  ColumnBits() = default;
  __device__ ColumnBits(const GemmArgs& args, int batch, int column)
      : alpha(fetch_bits(args.alpha, 0, 0)),
        global_scale(fetch_bits(args.b.global_scale, batch, column)),
        bias(fetch_bits(args.bias, batch, column)) {}

  // `correction` undoes any factor by which the kernel's sums are off.
  __device__ ColumnTerms terms(const GemmArgs& args, float correction = 1) const {
    return {correction * to_float(args.b.global_scale, global_scale, 1) *
                (args.host_alpha * to_float(args.alpha, alpha, 1)),
            to_float(args.bias, bias, 0)};
  }
};

// The raw global scale of a token, which only NVFP4 activations have.
template <class Input>
struct TokenBits {
  uint32_t bits;

  TokenBits() = default;
  __device__ TokenBits(const GemmArgs& args, int batch, int token)
      : bits(kIsNvfp4<Input> ? fetch_bits(args.a.global_scale, batch, token) : 0) {}

  __device__ float scale(const GemmArgs& args) const {
    return kIsNvfp4<Input> ? to_float(args.a.global_scale, bits, 1) : 1;
  }
};

__device__ inline int64_t output_index(const Output& out, int batch, int token, int column) {
  return batch * out.batch_stride + token * out.row_stride + column * out.column_stride;
}

__device__ inline void store_output(const Output& out, int64_t index, float value) {
  if (out.type == FloatType::kFloat32) {
    static_cast<float*>(out.data)[index] = value;
  } else {
    static_cast<uint16_t*>(out.data)[index] =
        out.type == FloatType::kFloat16 ? __half_as_ushort(__float2half_rn(value))
                                        : __bfloat16_as_ushort(__float2bfloat16_rn(value));
  }
}

}  // namespace nvfp4
