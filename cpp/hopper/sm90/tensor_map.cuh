// The TMA descriptors of the sm90 kernel.
#pragma once

#include "hopper/sm90/config.cuh"
#include "hopper/tma.cuh"

namespace nvfp4::sm90 {

inline int64_t box_row_stride(const Scales& scales) {
  return scales.is_blocked() ? scales.row_stride_128 : scales.row_stride_1;
}

inline ScaleRoute scale_route(const FusedArgs& args) {
  auto fits_tma = [](const Scales& scales) {
    const int64_t row_stride = box_row_stride(scales);
    return row_stride && (uintptr_t(scales.data) | row_stride | scales.batch_stride) % 16 == 0;
  };
  const bool blocked = args.b.scales.is_blocked();
  // A box of blocked scales is too large for half a tile, and may end in padding.
  if (!fits_tma(args.b.scales) || (blocked && args.k % 64) ||
      (args.is_gated() && (blocked || !fits_tma(args.up.scales)))) {
    return ScaleRoute::kGathered;
  }
  return blocked ? ScaleRoute::kBlockedBox : ScaleRoute::kLinearBox;
}

inline ScaleRoute fp8_scale_route(const FusedArgs& args) {
  return args.b.scales.data ? ScaleRoute::kGathered : ScaleRoute::kAbsent;
}

// Describes the weights' scales, one chunk to a box. Blocked ones are contiguous for 128 rows.
inline void describe_scales(CUtensorMap& map, const Scales& scales, const GemmArgs& args,
                            cuuint32_t box_rows) {
  const bool blocked = scales.is_blocked();
  const int64_t row_stride = box_row_stride(scales);
  const TmaArray boxes =
      blocked ? TmaArray{scales.data, CU_TENSOR_MAP_DATA_TYPE_UINT64,
                         args.batch,  ceil_div<int64_t>(args.n, 128),
                         args.k,      scales.batch_stride,
                         row_stride,  1,
                         kChunk}
              : TmaArray{scales.data, CU_TENSOR_MAP_DATA_TYPE_UINT8, args.batch, args.n,
                         args.k / 16, scales.batch_stride,           row_stride, box_rows,
                         kChunk / 16};
  boxes.describe(map, CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

}  // namespace nvfp4::sm90
