// Divides by a number that the host knows, with a multiply and a shift. A true division takes some
// 25 instructions, and a prologue's divisions would take a tenth of a short kernel's time.
#pragma once

#include <cstdint>

namespace nvfp4 {

// The results are exact for dividends below 2^31.
struct Divisor {
  uint32_t value, multiplier, shift;

  Divisor() = default;
  explicit Divisor(uint32_t divisor) : value(divisor), shift(31) {
    while (uint64_t{1} << (shift - 31) < value) ++shift;
    multiplier = ((uint64_t{1} << shift) + value - 1) / value;
  }
  __host__ __device__ friend uint32_t operator/(uint32_t dividend, const Divisor& by) {
    return uint64_t{dividend} * by.multiplier >> by.shift;
  }
  __host__ __device__ friend uint32_t operator%(uint32_t dividend, const Divisor& by) {
    return dividend - dividend / by * by.value;
  }
};

}  // namespace nvfp4
