// Describes three-dimensional arrays to TMA, and loads boxes of them.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "common/barrier.cuh"
#include "common/tma_encode.cuh"

namespace nvfp4 {

// A [batch, rows, row_elements] array, with strides in bytes. A box reads zeros past its edges.
struct TmaArray {
  const uint8_t* data;
  CUtensorMapDataType type;
  int64_t batch, rows, row_elements, batch_stride, row_stride;
  cuuint32_t box_rows, box_elements, box_batch = 1;

  void describe(CUtensorMap& map, CUtensorMapSwizzle swizzle,
                CUtensorMapL2promotion promotion) const {
    const bool shared_by_batches = batch_stride == 0;
    const cuuint64_t sizes[3] = {cuuint64_t(row_elements), cuuint64_t(rows),
                                 cuuint64_t(shared_by_batches ? 1 : batch)};
    const cuuint64_t strides[2] = {cuuint64_t(row_stride),
                                   cuuint64_t(shared_by_batches ? row_stride : batch_stride)};
    const cuuint32_t box[3] = {box_elements, box_rows, box_batch}, steps[3] = {1, 1, 1};
    encode_tma(&map, type, 3, const_cast<uint8_t*>(data), sizes, strides, box, steps,
               CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion,
               CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  }
};

// Describes rows of codes or of 16-bit values, in swizzled boxes 128 bytes wide.
inline void describe_rows(CUtensorMap& map, const Operand& operand, int batch, int rows,
                          int64_t row_bytes, cuuint32_t box_rows) {
  TmaArray{operand.data,
           CU_TENSOR_MAP_DATA_TYPE_UINT8,
           batch,
           rows,
           row_bytes,
           operand.batch_stride,
           operand.row_stride,
           box_rows,
           128}
      .describe(map, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

// A tensor map has no batch axis of stride 0, so a shared operand is described as one batch.
__device__ inline int map_batch(int64_t batch_stride, int batch) {
  return batch_stride == 0 ? 0 : batch;
}

using Eviction = cute::TMA::CacheHintSm90;

struct TmaBox {
  const CUtensorMap& map;
  int element, row, batch;

  __device__ void load(void* destination, Barrier& barrier,
                       Eviction eviction = Eviction::EVICT_NORMAL) const {
    cute::SM90_TMA_LOAD_3D::copy(&map, barrier.raw(), uint64_t(eviction), destination, element, row,
                                 batch);
  }
  __device__ void prefetch() const {
    cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&map, element, row, batch);
  }
};

}  // namespace nvfp4
