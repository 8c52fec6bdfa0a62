// Instructions in the form in which they run: checked, and with their loops and addresses found.
#pragma once

#include <cstdint>

#include "common/instructions.h"
#include "instructions.h"

namespace jgather::programs {

// A register holds one number for each edge of a block, in as many lanes.
constexpr int kBlockEdges = 128;

// A uniform register holds a number that all edges share. It has this many lanes, which are read again and
// again.
constexpr int kUniformLanes = 16;

// The most columns that one instruction moves.
constexpr int kMaxColumns = 16;

// Loops may read and write this far past a register's last lane.
constexpr int kRegisterPadding = 64;

// What the instructions of one block work on.
struct Block {
  char* registers;
  const void* const* inputs;
  char* const* outputs;
  float* records;  // For set_aside.h.
  int32_t first;   // Edge.
  int32_t count;   // The lanes past these repeat the last edge, and reach no output.
  int32_t picked;  // The lane whose rows are set aside, or -1.
};

// What an instruction reads or writes: `columns` elements of an array, from `id * width + column` on. That is
// inside the array for any id below `rows`. The column may lie past the width, as a constant offset.
struct Access {
  int64_t array;
  int64_t rows;
  int64_t width;
  int64_t column;
  int64_t record = -1;  // Of a float32 sum: its place in a stretch's records.
  bool negates;         // A float32 sum, of the operands' negatives.
  int32_t columns;
  int32_t factors;                   // Of a product: how many rows of the matrix it covers.
  const uint32_t* column_registers;  // These are offsets in bytes, as are all registers here.
  const uint32_t* factor_registers;
};

struct Step;
using Loop = void (*)(const Step& step, const Block& block);

struct Step {
  Loop loop;
  uint32_t result;
  uint32_t operands[4];
  uint8_t advances[4];  // In lanes, after each kUniformLanes of them: 0 for a uniform register.
  const Access* access;
};

// Combines `count` elements of two tables into the first.
using Merge = void (*)(char* into, const char* from, int64_t count);

void set_aside(const Access& access, const Block& block, uint32_t id);

// Each of these takes only what program.cc has checked.
template <typename InstructionSet>
Loop find_arithmetic(Opcode opcode, Type type, int uniforms);  // With a bit for each uniform operand.
template <typename InstructionSet>
Loop find_reading(Opcode opcode, Type type, const Access& access);
template <typename InstructionSet>
Loop find_writing(Reduction reduction, Type type, const Access& access);
template <typename InstructionSet>
Loop find_product(Opcode opcode, Type type);
template <typename InstructionSet>
Merge find_merge(Reduction reduction, Type type);

}  // namespace jgather::programs
