// The 16-bit floats. CUDA's own host conversions are too slow for a kernel's main loop.
#pragma once

#include <algorithm>

#include "blackwell/block_scaled.h"

namespace emulator {

// Each type converts its bits to a float exactly, and a float to its bits by rounding to even.
struct F16 {
  static constexpr const char* kName = ".f16";

  static float widen(u32 bits) {
    const u32 size = bits & 0x7fff, sign = (bits & 0x8000) << 16;
    const u32 normal = (size << 13) + (112u << 23), special = size << 13 | 0x7f800000;
    const u32 subnormal = bit_cast<u32>(int(size) * 0x1p-24f);
    return bit_cast<float>(sign | (size < 0x400 ? subnormal : size < 0x7c00 ? normal : special));
  }

  static u32 narrow(float value) {
    const u32 size = bit_cast<u32>(value) & 0x7fffffff, sign = bit_cast<u32>(value) >> 16 & 0x8000;
    const u32 normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    // A float near 0.5 has steps of 2^-24, as a subnormal has, so this addition rounds.
    const u32 subnormal = bit_cast<u32>(bit_cast<float>(size) + 0.5f) - bit_cast<u32>(0.5f);
    const u32 rounded = size < (113u << 23) ? subnormal : std::min(normal, 0x7c00u);
    return size > 0x7f800000 ? 0x7fff : sign | rounded;
  }
};

struct Bf16 {
  static constexpr const char* kName = ".bf16";

  static float widen(u32 bits) { return bit_cast<float>(bits << 16); }

  static u32 narrow(float value) {
    const u32 bits = bit_cast<u32>(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

// Returns the value of the e2m1 code in the lowest four bits.
inline float e2m1_value(u32 code) {
  const int doubled = 0xc8643210 >> 4 * (code & 7) & 15;
  return bit_cast<float>(bit_cast<u32>(doubled * 0.5f) | (code & 8) << 28);
}

}  // namespace emulator
