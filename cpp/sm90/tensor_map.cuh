// TMA descriptors, made without linking to the driver.
#pragma once

#include <cuda.h>

#include "common/abi.h"

namespace nvfp4::sm90 {

// Describes an operand as [batch, rows, row_bytes] bytes, read in swizzled boxes 128 bytes wide.
// What a box holds beyond the edges reads as zero.
inline Status make_tensor_map(CUtensorMap& map, const Operand& operand, int batch, int rows,
                              int64_t row_bytes, int box_rows) {
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  if (!encode) return "the CUDA driver has no cuTensorMapEncodeTiled";

  const bool shared_by_batches = operand.batch_stride == 0;
  const cuuint64_t sizes[3] = {cuuint64_t(row_bytes), cuuint64_t(rows),
                               cuuint64_t(shared_by_batches ? 1 : batch)};
  const cuuint64_t strides[2] = {
      cuuint64_t(operand.row_stride),
      cuuint64_t(shared_by_batches ? operand.row_stride : operand.batch_stride)};
  const cuuint32_t box[3] = {128, cuuint32_t(box_rows), 1}, steps[3] = {1, 1, 1};
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, const_cast<uint8_t*>(operand.data), sizes,
             strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? nullptr : "the CUDA driver refused an operand's TMA descriptor";
}

}  // namespace nvfp4::sm90
