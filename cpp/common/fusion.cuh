// The operands that can be fused into a product: a gate, an activation, a residual, and groups.
#pragma once

#include "common/epilogue.cuh"

namespace nvfp4 {

enum class Curve : int32_t { kNone, kSigmoid, kErf, kRelu2 };

__device__ inline float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
__device__ inline float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// kSigmoid is g * sigmoid(linear * g + cubic * g^3) with g = min(gate, limit), and multiplies
// clamp(up, -limit, limit) + up_offset. That covers SiLU, tanh GELU and the clamped SwiGLU.
struct Activation {
  Curve curve;
  float linear, cubic, limit, up_offset;

  template <Curve kCurve>
  __device__ float of(float g) const {
    if constexpr (kCurve == Curve::kSigmoid) {
      g = min_or_nan(g, limit);
      return __fdividef(g, 1 + __expf(-g * fmaf(cubic * g, g, linear)));
    } else if constexpr (kCurve == Curve::kErf) {
      // This is the normal distribution's tail to 1e-7, by Abramowitz and Stegun's 26.2.17. erff
      // would be three times the code, and this is unrolled for every accumulator.
      const float t = __fdividef(1, fmaf(.2316419f, fabsf(g), 1));
      float tail = fmaf(1.330274429f, t, -1.821255978f);
      tail = fmaf(fmaf(fmaf(tail, t, 1.781477937f), t, -.356563782f), t, .319381530f) * t;
      tail *= .3989422804f * __expf(-.5f * g * g);
      return g * (g < 0 ? tail : 1 - tail);
    } else {
      g = max_or_nan(g, 0);
      return g * g;
    }
  }

  template <Curve kCurve>
  __device__ float gated(float gate, float up) const {
    if (kCurve == Curve::kSigmoid) up = max_or_nan(min_or_nan(up, limit), -limit) + up_offset;
    return of<kCurve>(gate) * up;
  }

  // Calls `body` with the curve as a constant, so that the choice stays outside of its loops.
  template <class Body>
  __device__ void with_curve(Body body) const {
    if (curve == Curve::kSigmoid) body(std::integral_constant<Curve, Curve::kSigmoid>());
    if (curve == Curve::kErf) body(std::integral_constant<Curve, Curve::kErf>());
    if (curve == Curve::kRelu2) body(std::integral_constant<Curve, Curve::kRelu2>());
  }
};

// A contiguous array of expert ids.
struct Ids {
  const void* data;
  int32_t are_64_bit, experts;

  // Returns -1 for an id that names no expert.
  __device__ int at(int64_t index) const {
    const int64_t id = are_64_bit ? static_cast<const int64_t*>(data)[index]
                                  : static_cast<const int32_t*>(data)[index];
    return uint64_t(id) < experts ? id : -1;
  }
};

// An entry in the table of token tiles that routing.cuh writes. A band is up to kBandTiles
// consecutive tiles of one group. Entries that are not needed have no tokens.
struct alignas(16) GroupTile {
  int32_t group, first_token, tokens;  // of the band
  int32_t index;                       // of this tile within the band
};
constexpr int kBandTiles = 8;

// Describes a grouped GEMM: each row of the output is a product with one batch of the weights. The
// predecessor writes these arrays, so none may be read before wait_for_predecessor().
struct Groups {
  GroupTile* tiles;       // most_tiles entries, and then one of zeros
  const int32_t* gather;  // if not null, the row of the activations for each row of the output
  // For few rows, ids replace both arrays: row i has group ids[i] and reads activations i / top_k.
  Ids ids;
  int32_t top_k, most_tiles;

  __host__ __device__ bool exist() const { return most_tiles != 0; }
};

// With `up`, b is the gate: out = activation(a @ b^T + bias) * (up_alpha * a @ up^T + up_bias).
// Otherwise any activation is applied to the product. The residual is added last.
struct FusedArgs : GemmArgs {
  Operand up;  // its scales must have the layout of b's
  Floats up_bias;
  float up_alpha;
  Activation activation;
  Output residual;
  Groups groups;

  __host__ __device__ bool is_gated() const { return up.data != nullptr; }
};

// This is ColumnBits for a row of either b or `up`.
struct RowBits {
  uint32_t alpha, global_scale, bias;

  RowBits() = default;
  __device__ RowBits(const FusedArgs& args, int batch, int column, bool of_up)
      : alpha(fetch_bits(args.alpha, 0, 0)),
        global_scale(fetch_bits(of_up ? args.up.global_scale : args.b.global_scale, batch, column)),
        bias(fetch_bits(of_up ? args.up_bias : args.bias, batch, column)) {}

  __device__ ColumnTerms terms(const FusedArgs& args, bool of_up, float correction) const {
    const Floats& scales = of_up ? args.up.global_scale : args.b.global_scale;
    return {correction * to_float(scales, global_scale, 1) *
                ((of_up ? args.up_alpha : args.host_alpha) * to_float(args.alpha, alpha, 1)),
            to_float(of_up ? args.up_bias : args.bias, bias, 0)};
  }
};

__device__ inline float load_element(const Output& from, int batch, int token, int column) {
  const Floats floats = {from.data, output_index(from, batch, token, column), 0, from.type};
  return load_float(floats, 0, 1, 0);
}

// Applies the activation to the product with b. The product `up` is used only under a gate.
__device__ inline float activated(const FusedArgs& args, float value, float up) {
  args.activation.with_curve([&](auto curve) {
    value = args.is_gated() ? args.activation.gated<curve>(value, up)
                            : args.activation.of<curve>(value);
  });
  return value;
}

__device__ inline void store_fused(const FusedArgs& args, int batch, int token, int column,
                                   float value, float up) {
  value = activated(args, value, up);
  if (args.residual.data) value += load_element(args.residual, batch, token, column);
  store_output(args.out, output_index(args.out, batch, token, column), value);
}

}  // namespace nvfp4
