// Quantizes one block of 16 floats to its e2m1 codes and its e4m3 scale.
#pragma once

#include <cuda_fp8.h>

#include "common/decode.cuh"

namespace nvfp4 {

template <class T>
struct alignas(16) Block {
  // With 16-bit elements the compiler would unpack the block at once, and so stall on its load.
  uint32_t words[4 * sizeof(T)];

  __device__ float value(int i) const {
    if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(words[i]);
    } else if constexpr (kIsHalf<T>) {
      return i % 2 ? __high2float(pair(i / 2)) : __low2float(pair(i / 2));
    } else {
      return __uint_as_float(i % 2 ? words[i / 2] & 0xFFFF0000 : words[i / 2] << 16);
    }
  }
  __device__ Pair<T> pair(int i) const { return bit_cast<Pair<T>>(words[i]); }

  // Returns the bits of the largest magnitude. As integers such bits keep their order, NaN last.
  __device__ uint32_t largest() const {
    if constexpr (std::is_same_v<T, float>) {
      float size = 0;
#pragma unroll
      for (int i = 0; i < 16; ++i)
        asm("max.NaN.f32 %0, %0, %1;" : "+f"(size) : "f"(fabsf(value(i))));
      return __float_as_uint(size);
    } else {
      Pair<T> sizes = __habs2(pair(0));
#pragma unroll
      for (int i = 1; i < 8; ++i) sizes = __hmax2_nan(sizes, __habs2(pair(i)));
      return __float_as_uint(__hmax_nan(sizes.x, sizes.y));
    }
  }
};

constexpr float kRound = 0x1p23f;
constexpr uint32_t kRoundBits = 0x4B000000;

// Returns kRoundBits plus the nearest magnitude code, with ties to even. The code is the minimum of
// three linear functions of the value, the last of them capped. Adding kRound rounds each.
__device__ inline uint32_t nearest_code(float size) {
  return __vimin3_u32(__float_as_uint(fmaf(size, 2, kRound)), __float_as_uint(size + (kRound + 2)),
                      __float_as_uint(__saturatef(fmaf(size, .5f, -2)) + (kRound + 6)));
}

template <class T, class Divide>
__device__ inline uint2 encode(const Block<T>& block, Divide divide) {
  uint32_t words[2] = {};
#pragma unroll
  for (int i = 15; i >= 0; --i) {
    const float quotient = __fadd_rn(divide(block.value(i)), 0);  // -0 gets no sign
    const uint32_t with_sign = __funnelshift_l(__float_as_uint(quotient), words[i / 8], 1);
    words[i / 8] = with_sign * 8 + nearest_code(fabsf(quotient));
  }
  // Each nearest_code() added kRoundBits, and all but the last two have been shifted out.
  return {words[0] - kRoundBits * 17, words[1] - kRoundBits * 17};
}

// Returns the codes of values / step, with the quotient rounded as IEEE division rounds it.
template <class T>
__device__ inline uint2 encode_block(const Block<T>& block, float largest, float step) {
  // A correction with an exact remainder gives the rounded quotient from one reciprocal, unless
  // something overflows or underflows on the way. One is enough for every 16-bit dividend.
  if (step > 0x1p-60f && step <= 0x1p20f && largest < 0x1p60f) {
    const float reciprocal = __frcp_rn(step);
    return encode(block, [=](float value) {
      float quotient = value * reciprocal;
      if (sizeof(T) > 2) quotient = fmaf(fmaf(-quotient, step, value), reciprocal, quotient);
      return fmaf(fmaf(-quotient, step, value), reciprocal, quotient);
    });
  }
  return encode(block, [=](float value) {
    const float quotient = value / step;
    return isnan(quotient) ? 0.f : quotient;
  });
}

template <class T>
__device__ inline uint8_t quantize_block(const Block<T>& block, float global_scale, uint2& codes) {
  const float largest = __uint_as_float(block.largest());
  float wanted = largest / (6 * global_scale);
  // Under a global scale of 0, a block of zeros gives 0 / 0.
  wanted = wanted == 0 || largest == 0 ? 1 : fminf(fmaxf(wanted, 0x1p-9f), 448);
  const bool usable = isfinite(largest) && isfinite(global_scale) && global_scale >= 0;
  const uint8_t scale = usable ? __nv_cvt_float_to_fp8(wanted, __NV_SATFINITE, __NV_E4M3) : 0x7F;
  codes = encode_block(block, largest, __fmul_rn(__low2float(e4m3_to_half(scale)), global_scale));
  return scale;
}

}  // namespace nvfp4
