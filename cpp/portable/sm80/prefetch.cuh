// Starts a CTA's first weights on their way to L2.
//
// The loader takes half a microsecond to work out its addresses, and memory can use that time.
#pragma once

#include "portable/sm80/schedule.cuh"

namespace nvfp4::sm80 {

// Each thread asks for one line of codes, and one thread of each row also for its first scales.
template <class C>
__device__ inline void prefetch_weights(const Args& args, unsigned row_tile, const Work& work) {
  constexpr int kLine = 128, kValuesPerByte = kPanel / C::kPanelCodeBytes;
  const int columns = C::kRows >> args.is_gated(), row = threadIdx.x % C::kRows;
  const int column = min(int(row_tile) * columns + (row & (columns - 1)), args.n - 1);
  const bool of_up = row >= columns;
  const uint8_t* codes = of_up ? args.up.row(0, column) : args.b.row(0, column);
  const int byte = work.first_k / kValuesPerByte + threadIdx.x / C::kRows * kLine;
  if (byte < work.end_k / kValuesPerByte) prefetch_to_l2(codes + byte);
  if (C::kHasScales && threadIdx.x < columns) {
    const Scales& scales = args.b.scales;
    prefetch_to_l2(scales.row(0, column) + uint64_t(work.first_k / kPanel) * scales.group_stride);
  }
}

}  // namespace nvfp4::sm80
