// How a warp steps through a kernel, and the checks on its accesses to memory.
#include <algorithm>
#include <sstream>
#include <stdexcept>

#include "cpu/machine.h"

namespace emulator {
namespace {

// A warp that runs this many instructions without ever waiting is taken to be in an endless loop.
constexpr u64 kLongestRun = u64{1} << 27;

u32 lanes_where_true(const Register& predicate) {
  u32 lanes = 0;
  for (u32 lane = 0; lane < kWarpSize; ++lane) lanes |= (u32(predicate[lane]) & 1) << lane;
  return lanes;
}

}  // namespace

// The lanes that are furthest behind run first, so that the sides of a branch meet again.
bool Warp::run() {
  const Instruction* const code = cta->cluster->grid->kernel.code.data();
  const auto move = [&](u32 lanes, u32 to) {
    for (u32 i = 0; i < kWarpSize; ++i) pc[i] = lanes >> i & 1 ? to : pc[i];
  };
  u64 executed = 0;
  for (u32 stalled = 0; live & ~stalled;) {
    u32 at = ~0u, next_lanes_at = ~0u, lanes = 0;
    for (u32 i = 0; i < kWarpSize; ++i) at = std::min(at, (live & ~stalled) >> i & 1 ? pc[i] : ~0u);
    for (u32 i = 0; i < kWarpSize; ++i) {
      lanes |= u32(pc[i] == at) << i;
      next_lanes_at = std::min(next_lanes_at, pc[i] > at ? pc[i] : ~0u);
    }
    lanes &= live;

    Outcome outcome = Outcome::kDone;
    for (; outcome == Outcome::kDone && at != next_lanes_at; ++at, ++executed) {
      instruction = code + at;
      active = lanes;
      if (instruction->guard >= 0) {
        const u32 where_true = lanes_where_true(registers[instruction->guard]);
        active &= instruction->is_negated ? ~where_true : where_true;
        if (!active) continue;
      }
      lane = __builtin_ctz(active);
      outcome = instruction->handler(*this);
    }

    move(lanes, at);
    stalled &= ~lanes;
    if (outcome == Outcome::kJumped) move(active, instruction->operands[0].offset);
    if (outcome == Outcome::kExited) live &= ~active;
    if (outcome == Outcome::kStalled) {
      move(active, at - 1);
      stalled |= active;
      executed -= active == lanes;
    }
    if (executed > kLongestRun) fail("the kernel hangs in a loop; instructions so far", executed);
  }
  return executed > 0;
}

u8* Warp::global(u64 address, u64 bytes, u32 alignment) {
  if (address & (alignment - 1)) fail("a misaligned access to global memory at", address);
  Grid& grid = *cta->cluster->grid;
  if (!grid.readable[grid.last_range].holds(address, bytes)) {
    const auto holds = [&](const Range& range) { return range.holds(address, bytes); };
    const auto found = std::find_if(grid.readable.begin(), grid.readable.end(), holds);
    if (found != grid.readable.end()) {
      grid.last_range = found - grid.readable.begin();
    } else if (!holds({u64(local_memory.data()), local_memory.size()})) {
      fail("a stray access outside the call's tensors at", address);
    }
  }
  return reinterpret_cast<u8*>(address);
}

u8* Warp::shared(u32 address, u32 bytes, u32 alignment) {
  std::vector<Cta>& ctas = cta->cluster->ctas;
  const u32 rank = address >> kRankShift, offset = in_cta(address, 0) - kSharedStart;
  if (address & (alignment - 1)) fail("a misaligned access to shared memory at", address);
  if (rank >= ctas.size() || !Range{0, cta->shared.size()}.holds(offset, bytes)) {
    fail("a stray access outside shared memory at", address);
  }
  if (!ctas[rank].live_warps) fail("an access to a CTA that has exited, at", address);
  return &ctas[rank].shared[offset];
}

u8* Warp::own_shared(u32 address, u32 bytes, u32 alignment) {
  if (address >> kRankShift != cta->rank) fail("a shared::cta address in another CTA:", address);
  return shared(address, bytes, alignment);
}

void Warp::defer(std::vector<u32> mbarriers, bool in_order, std::function<void()> complete) {
  cta->cluster->deferred.push_back(
      {{this, lane, instruction}, std::move(mbarriers), in_order, std::move(complete)});
}

std::string describe(const Place& place) {
  const uint3 cta = place.warp->cta->index;
  std::ostringstream text;
  text << "block (" << cta.x << ", " << cta.y << ", " << cta.z << "), thread "
       << place.warp->index * kWarpSize + place.lane << ", at " << place.instruction->opcode
       << " on line " << place.instruction->line << " of the PTX";
  return text.str();
}

void Warp::fail(const std::string& what, u64 detail) const {
  std::ostringstream text;
  text << what << " " << detail << " (0x" << std::hex << detail << "), in "
       << describe({const_cast<Warp*>(this), lane, instruction});
  throw std::runtime_error(text.str());
}

}  // namespace emulator
