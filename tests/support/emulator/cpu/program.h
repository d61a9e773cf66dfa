// A kernel as the interpreter runs it, and the table of instructions that it knows.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "blackwell/block_scaled.h"

namespace emulator {

struct Warp;

// A stalled instruction has had no effect on the registers, and is tried again later.
enum class Outcome { kDone, kStalled, kJumped, kExited };

// Executes an instruction for the warp's active lanes.
using Handler = std::function<Outcome(Warp&)>;

struct Operand {
  u32 slot;
  int32_t offset;  // An address adds this to the register. For a label, it is the target.
};

struct Instruction {
  Handler handler;
  std::vector<Operand> operands;
  int guard;  // This is the predicate's slot, or -1.
  bool is_negated;
  int line;
  std::string opcode;
};

// A register that holds `base` plus `offset` from the start; ptx.py lists the bases.
struct Preset {
  u32 slot;
  std::string base;
  u64 offset;
};

struct Kernel {
  struct Parameter {
    u32 offset, size;
  };
  std::string name;
  u32 most_threads, slots, static_shared_bytes, local_bytes;
  std::vector<Parameter> parameters;
  std::vector<Preset> constants, specials;
  std::vector<Instruction> code;
};

using Program = std::map<std::string, Kernel>;

// Reads what cpu/__init__.py writes. It throws if an opcode is not in the table.
Program read_program(const std::string& text);

// The key is a whole opcode, with all its modifiers, so that no modifier is ever overlooked.
using Table = std::map<std::string, Handler>;

void define_arithmetic(Table&);
void define_conversions(Table&);
void define_memory_access(Table&);
void define_control(Table&);
void define_matrix_instructions(Table&);
void define_async_copies(Table&);
void define_tma(Table&);
void define_tcgen05(Table&);

}  // namespace emulator
