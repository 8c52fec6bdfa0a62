// An edge program: a list of instructions that is run on each block of edges.
//
// It arrives as 64-bit words, perhaps from a saved file, so nothing in it is trusted:
//
//   header        edges, groups, parts, max_threads, registers, then how many inputs, outputs, uniforms and
//                 instructions
//   input         bytes
//   output        reduction, type, rows, width, is_rounded
//   uniform       type, input, element; or type, -1, bits
//   instruction   opcode, type, how many results and operands, their registers; then, if it names an array:
//                 array, width, column, factors; or, for a loop along the rows: their length, the most
//                 columns in a piece, and how many of the instructions that follow are in the loop
//
// Uniform register `u` is written `-1 - u`. It can be any operand of an instruction that works lane by lane,
// and any id but those of `gather` and `scatter_scaled`.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/family.h"
#include "steps.h"

namespace jgather::programs {

struct Output {
  Type type;
  Reduction reduction;
  int64_t rows;
  int64_t width;
  bool is_rounded;    // A float64 sum that the caller is given as float32.
  int64_t first_row;  // Among the rows of all the outputs.
  int64_t tables;     // That the caller is given: one for each group, if it is reduced.

  int64_t bytes() const { return rows * width * bytes_of(type); }
  int64_t given_table_bytes() const { return is_rounded ? bytes() / 2 : bytes(); }
  int64_t given_bytes() const { return tables * given_table_bytes(); }
};

struct Uniform {
  Type type;
  int64_t input;  // Negative for a constant.
  int64_t element_or_bits;
};

struct Program {
  int64_t edges;
  int64_t groups;  // Equal runs of edges, which reduce into tables of their own.
  // Each group is cut into this many parts, each with its own copy of the outputs that are reduced. The
  // copies merge in order, so the bits do not depend on the threads.
  int64_t parts;
  int64_t max_threads;
  int64_t lane_bytes;      // 8 if any number needs them, or else 4.
  int64_t register_bytes;  // Of all the registers. The uniform ones come first.
  std::vector<int64_t> input_bytes;
  std::vector<Output> outputs;
  std::vector<Uniform> uniforms;
  std::vector<Step> steps;
  int64_t record_floats = 0;  // In one stretch's records. See set_aside.h.
  int64_t rows = 0;           // Of all the outputs.
  int64_t term_bytes = 0;     // Of one block. See rounds.h.
  std::vector<const Access*> reductions;

  // What the steps point to.
  std::vector<RowLoop> row_loops;
  std::vector<Step> row_steps;
  std::vector<IdRegister> id_registers;
  std::vector<Access> accesses;
  std::vector<uint32_t> register_lists;

  Program() = default;
  Program(const Program&) = delete;
};

// The header's words, and then the instructions in the order of their opcodes, each followed by a semicolon.
const char* word_names();

// Fills `program`, or says what is wrong with `words`. A program that passes stays inside its arrays.
std::string decode(const int64_t* words, int64_t count, InstructionSet instructions, Program& program);

// Never 0, since a null buffer would mean measuring.
int64_t scratch_bytes(const Program& program);

void run(const Program& program, const void* const* inputs, char* const* outputs, const Machine& machine,
         Scratch& scratch);

}  // namespace jgather::programs
