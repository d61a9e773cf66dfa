// From an fp32 sum to an output element: global scales, alpha and bias in fp32, then one rounding.
#pragma once

#include "common/decode.cuh"

namespace nvfp4 {

__host__ __device__ inline float load_float(const Floats& floats, int batch, int row,
                                            float if_absent) {
  if (!floats.data) return if_absent;
  const int64_t index = batch * floats.batch_stride + row * floats.row_stride;
  if (floats.type == FloatType::kFloat32) return static_cast<const float*>(floats.data)[index];
  if (floats.type == FloatType::kFloat64) return static_cast<const double*>(floats.data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(floats.data)[index];
  return floats.type == FloatType::kFloat16 ? __half2float(__ushort_as_half(bits))
                                            : __bfloat162float(__ushort_as_bfloat16(bits));
}

// What is common to a column of the output, that is, to one row of the weights. Kernels load it
// before their main loop, so that its latency is not added to the end.
struct ColumnTerms {
  float multiplier, bias;

  // `correction` undoes any factor by which the kernel's sums are off.
  __host__ __device__ static ColumnTerms load(const GemmArgs& args, int batch, int column,
                                              float correction) {
    const float alpha = args.host_alpha * load_float(args.alpha, 0, 0, 1.f);
    const float global_scale = load_float(args.b.global_scale, batch, column, 1.f);
    return {correction * global_scale * alpha, load_float(args.bias, batch, column, 0.f)};
  }

  __host__ __device__ float apply(float sum, float token_scale) const {
    return fmaf(sum * token_scale, multiplier, bias);
  }
};

template <class Input>
__device__ inline float load_token_scale(const GemmArgs& args, int batch, int token) {
  return kIsNvfp4<Input> ? load_float(args.a.global_scale, batch, token, 1.f) : 1.f;
}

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
