// A TMA descriptor. The ISA keeps its 128 bytes opaque, so this layout is the emulator's own.
#pragma once

#include <cuda.h>

#include "blackwell/block_scaled.h"

namespace emulator {

struct TensorMap {
  u64 address;
  u64 driver_flags;  // common/tma_encode.cuh clears a bit here, to mend a fault of real drivers.
  u64 sizes[5], strides[4];
  u16 box[5];
  u8 rank, element_bits, swizzle;
};
static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap));

}  // namespace emulator
