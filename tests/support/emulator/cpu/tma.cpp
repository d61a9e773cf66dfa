// TMA's tiled loads and stores, and the instructions that edit a descriptor.
//
// A load spoils its destination when it is issued, and fills it only when a warp waits for its
// mbarrier. A store reads shared memory only when its warp waits for it, or exits. So a buffer that
// is used too early or reused too soon gives a wrong result.
#include <algorithm>
#include <utility>

#include "blackwell/tcgen05.h"
#include "cpu/machine.h"
#include "cpu/tensor_map.h"

namespace emulator {
namespace {

// One box of a tensor, and its place in shared memory.
struct Transfer {
  TensorMap map;
  std::array<int32_t, 5> corner;
  u32 shared;

  u32 row_bytes() const { return map.box[0] * map.element_bits / 8; }
  u32 bytes() const {
    u32 total = row_bytes();
    for (u32 axis = 1; axis < map.rank; ++axis) total *= map.box[axis];
    return total;
  }

  u32 swizzled(u32 address) const {
    if (map.swizzle == CU_TENSOR_MAP_SWIZZLE_128B_ATOM_32B)
      return swizzled_in_32_byte_atoms(address);
    return address ^ (address >> 7 & ((1 << map.swizzle) - 1)) << 4;
  }

  // What lies outside the tensor is read as zeros, and is not written.
  void run(Warp& warp, bool loads) const {
    u8* const box = warp.shared(shared, bytes(), 128);
    const int64_t width = map.sizes[0] * map.element_bits / 8;
    const int64_t left = int64_t{corner[0]} * map.element_bits / 8;
    for (u32 row = 0; row < bytes() / row_bytes(); ++row) {
      u64 start = map.address;
      bool is_inside = true;
      for (u32 axis = 1, rest = row; axis < map.rank; rest /= map.box[axis++]) {
        const u64 index = int64_t{corner[axis]} + rest % map.box[axis];
        is_inside &= index < map.sizes[axis];
        start += index * map.strides[axis - 1];
      }
      for (u32 byte = 0; byte < row_bytes(); byte += 16) {
        u8* const piece = box + int32_t(swizzled(shared + row * row_bytes() + byte) - shared);
        const int64_t at = left + byte;
        const u32 count = is_inside && at >= 0 ? std::clamp<int64_t>(width - at, 0, 16) : 0;
        if (loads) memset(piece, 0, 16);
        if (!count) continue;
        u8* const global = warp.global(start + at, count, 16);
        memcpy(loads ? piece : global, loads ? global : piece, count);
      }
    }
  }
};

// The operand `map` is followed by the coordinates.
Transfer transfer_of(Warp& warp, u32 rank, u32 map, u32 shared) {
  Transfer transfer = {};
  memcpy(&transfer.map, warp.global(warp.address(map), 128, 64), sizeof(TensorMap));
  if (transfer.map.rank != rank) warp.fail("the descriptor has another rank:", transfer.map.rank);
  for (u32 axis = 0; axis < rank; ++axis) transfer.corner[axis] = warp.get(map + 1 + axis);
  transfer.shared = warp.address(shared);
  return transfer;
}

// The operands are: destination, map, coordinates, mbarrier, and perhaps a multicast mask.
void load(Warp& warp, u32 rank, bool multicasts, u32 ctas) {
  Transfer transfer = transfer_of(warp, rank, 1, 0);
  const u32 given = warp.address(2 + rank), own = transfer.shared >> kRankShift;
  if ((given >> kRankShift) / ctas != own / ctas)
    warp.fail("the mbarrier is in another CTA:", given);
  for (const u32 to :
       in_each_cta(transfer.shared, multicasts ? warp.get<u16>(3 + rank) : 1 << own)) {
    // Under cta_group::2, each pair has its mbarrier on the side that the given address names.
    const u32 mbarrier =
        in_cta(given, (to >> kRankShift) / ctas * ctas + (given >> kRankShift) % ctas);
    transfer.shared = to;
    memset(warp.shared(to, transfer.bytes(), 128), 0xff, transfer.bytes());
    warp.defer({mbarrier}, false, [=, &warp] {
      transfer.run(warp, true);
      update_mbarrier(warp, mbarrier, 0, -int32_t(transfer.bytes()));
    });
  }
}

Outcome store(Warp& warp, u32 rank) {
  Transfer last = {};
  return warp.for_each_lane([&] {
    // CUTLASS issues the same store from all 32 lanes, and once is enough.
    const Transfer transfer = transfer_of(warp, rank, 0, 1 + rank);
    if (memcmp(&transfer, &last, offsetof(Transfer, shared) + sizeof(u32)) == 0) return;
    last = transfer;
    warp.store_groups.back().push_back([=, &warp, issuer = warp.instruction] {
      const Instruction* present = std::exchange(warp.instruction, issuer);
      transfer.run(warp, false);
      warp.instruction = present;
    });
  });
}

Outcome wait_for_stores(Warp& warp) {
  for (const u32 may_remain = warp.get(0); warp.store_groups.size() > may_remain + 1;) {
    for (const auto& each : warp.store_groups.front()) each();
    warp.store_groups.pop_front();
  }
  return Outcome::kDone;
}

template <class Edit>
Handler replace_field(Edit edit) {
  return [=](Warp& warp) {
    return warp.for_each_lane([&] {
      edit(*reinterpret_cast<TensorMap*>(warp.own_shared(warp.address(0), 128, 128)), warp);
    });
  };
}

void define_descriptor_edits(Table& table) {
  const std::string prefix = "tensormap.replace.tile.", space = ".shared::cta.b1024";
  table[prefix + "global_address" + space + ".b64"] =
      replace_field([](TensorMap& map, Warp& warp) { map.address = warp.get<u64>(1); });
  table[prefix + "global_dim" + space + ".b32"] =
      replace_field([](TensorMap& map, Warp& warp) { map.sizes[warp.get(1)] = warp.get(2); });
  table[prefix + "global_stride" + space + ".b64"] = replace_field(
      [](TensorMap& map, Warp& warp) { map.strides[warp.get(1)] = warp.get<u64>(2); });
  table["tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"] =
      [](Warp& warp) {
        if (!warp.has_gathered()) return Outcome::kStalled;
        memcpy(warp.global(warp.address(0), 128, 64), warp.own_shared(warp.address(1), 128, 128),
               128);
        return Outcome::kDone;
      };
}

}  // namespace

void define_tma(Table& table) {
  for (u32 rank = 1; rank <= 5; ++rank) {
    const std::string prefix = "cp.async.bulk.tensor." + std::to_string(rank) + "d";
    const auto define_load = [&](const std::string& variant, bool multicasts, u32 ctas) {
      const std::string opcode = prefix + variant + ".global.mbarrier::complete_tx::bytes";
      table[opcode + (multicasts ? ".multicast::cluster" : "")] = [=](Warp& warp) {
        return warp.for_each_lane([&] { load(warp, rank, multicasts, ctas); });
      };
    };
    define_load(".shared::cta", false, 1);
    for (const bool multicasts : {false, true}) {
      define_load(".shared::cluster", multicasts, 1);
      define_load(".cta_group::2.shared::cluster", multicasts, 2);
    }
    table[prefix + ".global.shared::cta.bulk_group"] = [=](Warp& warp) {
      return store(warp, rank);
    };
  }
  table["cp.async.bulk.commit_group"] = [](Warp& warp) {
    warp.store_groups.emplace_back();
    return Outcome::kDone;
  };
  table["cp.async.bulk.wait_group"] = table["cp.async.bulk.wait_group.read"] = wait_for_stores;
  define_descriptor_edits(table);
}

}  // namespace emulator
