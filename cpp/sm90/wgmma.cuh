// The wgmma instruction for 64 rows in registers against kTokens rows in shared memory.
//
// CUTLASS's own selector would bring in every sparse shape too, which doubles the time to compile.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // every multiple of 8 tokens
#include <cute/arch/mma_sm90_gmma.hpp>

#include "common/decode.cuh"

namespace nvfp4::sm90 {

template <class T, int kTokens>
struct Wgmma;

#define NVFP4_WGMMA(T, tokens, types)                                                      \
  template <>                                                                              \
  struct Wgmma<T, tokens>                                                                  \
      : cute::SM90::GMMA::MMA_64x##tokens##x16_F32##types##_RS<cute::SM90::GMMA::Major::K, \
                                                               cute::SM90::GMMA::Major::K> {};
#define NVFP4_WGMMAS(tokens) \
  NVFP4_WGMMA(__half, tokens, F16F16) NVFP4_WGMMA(__nv_bfloat16, tokens, BF16BF16)
// clang-format off
NVFP4_WGMMAS(8)   NVFP4_WGMMAS(16)  NVFP4_WGMMAS(24)  NVFP4_WGMMAS(32)  NVFP4_WGMMAS(48)
NVFP4_WGMMAS(64)  NVFP4_WGMMAS(80)  NVFP4_WGMMAS(96)  NVFP4_WGMMAS(112) NVFP4_WGMMAS(128)
NVFP4_WGMMAS(144) NVFP4_WGMMAS(160) NVFP4_WGMMAS(176) NVFP4_WGMMAS(192) NVFP4_WGMMAS(208)
NVFP4_WGMMAS(224) NVFP4_WGMMAS(240) NVFP4_WGMMAS(256)
// clang-format on
#undef NVFP4_WGMMAS
#undef NVFP4_WGMMA

}  // namespace nvfp4::sm90
