// The TMA descriptors of the sm90 kernel.
#pragma once

#include "common/tma_encode.cuh"

namespace nvfp4::sm90 {

// Describes an operand as [batch, rows, row_bytes] bytes, read in swizzled boxes 128 bytes wide.
// What a box holds beyond the edges reads as zero.
inline void make_tensor_map(CUtensorMap& map, const Operand& operand, int batch, int rows,
                            int64_t row_bytes, int box_rows) {
  const bool shared_by_batches = operand.batch_stride == 0;
  const cuuint64_t sizes[3] = {cuuint64_t(row_bytes), cuuint64_t(rows),
                               cuuint64_t(shared_by_batches ? 1 : batch)};
  const cuuint64_t strides[2] = {
      cuuint64_t(operand.row_stride),
      cuuint64_t(shared_by_batches ? operand.row_stride : operand.batch_stride)};
  const cuuint32_t box[3] = {128, cuuint32_t(box_rows), 1}, steps[3] = {1, 1, 1};
  encode_tma(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, const_cast<uint8_t*>(operand.data), sizes,
             strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

}  // namespace nvfp4::sm90
