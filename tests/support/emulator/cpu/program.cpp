#include "cpu/program.h"

#include <sstream>
#include <stdexcept>

namespace emulator {
namespace {

const Handler& handler_for(const Instruction& instruction) {
  static const Table table = [] {
    Table all;
    for (auto define :
         {define_arithmetic, define_conversions, define_memory_access, define_control,
          define_matrix_instructions, define_async_copies, define_tma, define_tcgen05}) {
      define(all);
    }
    return all;
  }();
  const auto found = table.find(instruction.opcode);
  if (found == table.end()) {
    throw std::runtime_error("line " + std::to_string(instruction.line) + " of the PTX has " +
                             instruction.opcode + ", which is not emulated");
  }
  return found->second;
}

// Reads a count, and then that many items.
template <class Item, class Read>
void read_list(std::istream& in, std::vector<Item>& items, Read read) {
  size_t count = 0;
  in >> count;
  items.resize(count);
  for (Item& item : items) read(item);
}

}  // namespace

Program read_program(const std::string& text) {
  std::istringstream in(text);
  Program program;
  for (std::string name; in >> name;) {
    Kernel& kernel = program[name];
    kernel.name = name;
    in >> kernel.most_threads >> kernel.slots >> kernel.static_shared_bytes >> kernel.local_bytes;
    read_list(in, kernel.parameters, [&](auto& each) { in >> each.offset >> each.size; });
    for (auto* presets : {&kernel.constants, &kernel.specials}) {
      read_list(in, *presets, [&](Preset& each) { in >> each.slot >> each.base >> each.offset; });
    }
    read_list(in, kernel.code, [&](Instruction& each) {
      in >> each.line >> each.opcode >> each.guard >> each.is_negated;
      read_list(in, each.operands, [&](Operand& operand) { in >> operand.slot >> operand.offset; });
      each.handler = handler_for(each);
    });
  }
  return program;
}

}  // namespace emulator
