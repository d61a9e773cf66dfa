// Makes an instruction from a function of one lane's values, and names PTX's types.
#pragma once

#include <utility>

#include "cpu/machine.h"

namespace emulator {

// Returns a value as a register holds it. The GPU has a single NaN for all float results.
template <class T>
inline u64 to_bits(T value) {
  if constexpr (std::is_same_v<T, float>) {
    return value == value ? bit_cast<u32>(value) : 0x7fffffff;
  } else {
    return u64(value);
  }
}

template <class Function, class... Sources, size_t... kIndex>
Handler lanewise(Function function, std::index_sequence<kIndex...>) {
  return [function](Warp& warp) {
    if (warp.operand_count() != 1 + sizeof...(Sources)) {
      warp.fail("this form of the instruction is not emulated; operands:", warp.operand_count());
    }
    u64* const result = warp[0].data();
    const std::array<const u64*, sizeof...(Sources)> sources = {warp[1 + kIndex].data()...};
    const auto compute = [&](int lane) {
      result[lane] = to_bits(function(Warp::from_bits<Sources>(sources[kIndex][lane])...));
    };
    if (warp.active != ~0u) return warp.for_each_lane([&] { compute(warp.lane); });
#pragma GCC ivdep
    for (int lane = 0; lane < kWarpSize; ++lane) compute(lane);
    return Outcome::kDone;
  };
}

template <class Function, class Result, class... Sources>
Handler lanewise(Function function, Result (Function::*)(Sources...) const) {
  return lanewise<Function, Sources...>(function, std::index_sequence_for<Sources...>());
}

// The lambda's parameters are the source operands, and its result goes to the first operand.
template <class Function>
Handler lanewise(Function function) {
  return lanewise(function, &Function::operator());
}

// Returns PTX's name for an integer type, such as ".s32".
template <class T>
std::string type_name() {
  return (std::is_signed_v<T> ? ".s" : ".u") + std::to_string(8 * sizeof(T));
}

}  // namespace emulator
