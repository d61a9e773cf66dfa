// cp.async, by which each thread copies a few bytes from global to shared memory.
//
// A copy spoils its destination when it is issued, and fills it only when its warp waits for its
// group. So a stage that is read too early, or refilled too soon, gives a wrong result.
#include "cpu/machine.h"

namespace emulator {
namespace {

// The operands are: destination, source, size, and then what `source_bytes` reads, if anything.
template <class SourceBytes>
Handler copy(SourceBytes source_bytes) {
  return [=](Warp& warp) {
    return warp.for_each_lane([&] {
      const u32 size = warp.get(2), wanted = source_bytes(warp, size);
      if (wanted > size) warp.fail("a copy reads more than it writes:", wanted);
      u8* const to = warp.own_shared(warp.address(0), size, size);
      const u8* const from = wanted ? warp.global(warp.address(1), wanted, size) : to;
      memset(to, 0xff, size);
      warp.copy_groups.back().push_back({to, from, size, wanted});
    });
  };
}

// Groups belong to threads. Here they belong to warps, so a warp must commit and wait as a whole.
Outcome commit(Warp& warp) {
  if (!warp.has_gathered()) return Outcome::kStalled;
  warp.copy_groups.emplace_back();
  return Outcome::kDone;
}

Outcome wait(Warp& warp) {
  if (!warp.has_gathered()) return Outcome::kStalled;
  for (const u32 may_remain = warp.get(0); warp.copy_groups.size() > may_remain + 1;) {
    for (const AsyncCopy& each : warp.copy_groups.front()) {
      memcpy(each.to, each.from, each.source_bytes);
      memset(each.to + each.source_bytes, 0, each.size - each.source_bytes);
    }
    warp.copy_groups.pop_front();
  }
  return Outcome::kDone;
}

}  // namespace

// ptx.py adds ".ignoring" to a copy whose last operand is a predicate.
void define_async_copies(Table& table) {
  table["cp.async.shared.global"] =
      copy([](Warp& warp, u32 size) { return warp.operand_count() > 3 ? warp.get(3) : size; });
  table["cp.async.shared.global.ignoring"] =
      copy([](Warp& warp, u32 size) { return warp.get<bool>(3) ? 0 : size; });
  table["cp.async.commit_group"] = commit;
  table["cp.async.wait_group"] = wait;
}

}  // namespace emulator
