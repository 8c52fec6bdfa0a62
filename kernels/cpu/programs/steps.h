// Instructions in the form in which they run: checked, and with their loops and addresses found.
#pragma once

#include <cstdint>

#include "common/instructions.h"
#include "common/types.h"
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

// A block's runs of equal ids count as long if they are no more than these. See runs.h.
constexpr int kMostLongRuns = kBlockEdges / 6;

// A list of terms has room for a multiple of this many ids.
constexpr int kTermPadding = 16;

// In a loop along the rows, what the registers hold: the same columns of a few edges' rows.
struct Piece {
  int32_t first_edge;  // Within the block.
  int32_t edges;
  int32_t first_column;
  int32_t columns;
  int32_t stride;  // Lanes from one edge to the next.
  bool is_full;    // With as many edges and columns as any.
  bool is_last;    // Of the block.
};

// What the instructions of one block work on.
struct Block {
  char* registers;
  const void* const* inputs;
  char* const* outputs;
  char* terms;     // If there are any, a reduction lists its terms here. See rounds.h.
  float* records;  // For set_aside.h.
  int32_t first;   // Edge.
  int32_t count;   // The lanes past these reach no output.
  int32_t picked;  // The lane whose rows are set aside, or -1.
  Piece piece;
};

struct IdRegister {
  uint32_t offset;
  uint32_t lane_mask;  // 0 for a uniform register.

  __attribute__((always_inline)) uint32_t at(const Block& block, int lane) const {
    return reinterpret_cast<const uint32_t*>(block.registers + offset)[lane & lane_mask];
  }
};

struct Access;
struct Step;
struct Terms;
using Loop = void (*)(const Step& step, const Block& block);
using ReduceTerms = void (*)(const Access& access, const Terms& terms, Range ids, char* output);

// What an instruction reads or writes: `columns` elements of an array, from `id * width + column` on. That is
// inside the array for any id below `rows`. The column may lie past the width, as a constant offset.
struct Access {
  int64_t array;
  int64_t rows;
  int64_t width;
  int64_t column;
  int32_t columns;
  int32_t factors;      // How many rows of the matrix a product covers, or how many terms are scaled.
  int32_t targets;      // How many ids it takes.
  bool is_far;          // The array is so large that a block's rows are all fetched first.
  int64_t next_offset;  // Of a gather: bytes to the columns that its rows will be asked for next.
  int32_t edges_ahead;  // In a loop along the rows: of the row that is fetched.
  const uint32_t* column_registers;  // These are offsets in bytes, as are all registers here.
  const uint32_t* factor_registers;
  const IdRegister* id_registers;

  // The rest is for a reduction.
  bool negates;                              // A float32 sum, of the operands' negatives.
  bool has_row_per_run;                      // Each run of equal ids goes to the next row, whatever its id.
  int64_t record = -1;                       // Of a float32 sum: its place in a stretch's records.
  int64_t first_row;                         // That of id 0, among the rows of all the program's outputs.
  int64_t most_terms;                        // Of one block.
  int64_t term_head, term_ids, term_values;  // Offsets in a block's terms.
  int64_t term_factors, term_sources;        // Likewise, of a scaled scatter.
  Loop list_terms;
  Loop store;  // Writes the operands as rows.
  ReduceTerms reduce_terms;

  // The ids that name some of the program's rows.
  Range ids_within(Range program_rows) const {
    const auto id_of = [&](int64_t row) {
      return row < first_row ? 0 : row - first_row < rows ? row - first_row : rows;
    };
    return {id_of(program_rows.begin), id_of(program_rows.end)};
  }
};

// What one instruction would have reduced into its output in one block: ids, and a row of values for each.
// The terms of a scaled scatter share their rows, so each has the number of one, and a factor.
struct Terms {
  struct Head {
    int32_t count;
    bool are_valid;            // All the ids.
    uint32_t least, greatest;  // Of the valid ids.
  };

  __attribute__((always_inline)) Terms(const Access& access, char* terms)
      : head(reinterpret_cast<Head*>(terms + access.term_head)),
        ids(reinterpret_cast<uint32_t*>(terms + access.term_ids)),
        values(terms + access.term_values),
        factors(reinterpret_cast<float*>(terms + access.term_factors)),
        sources(reinterpret_cast<uint32_t*>(terms + access.term_sources)) {}

  Head* head;
  uint32_t* ids;
  char* values;
  float* factors;
  uint32_t* sources;
};

struct RowLoop {
  const Step* begin;
  const Step* end;
  int32_t length;  // Of a row.
  int32_t stride;  // The most columns in a piece.
};

struct Step {
  Loop loop;
  uint32_t result;
  uint32_t operands[4];
  uint8_t advances[4];  // In lanes, after each kUniformLanes of them: 0 for a uniform register.
  union {
    const Access* access;
    const RowLoop* row_loop;
  };
};

// Combines `count` elements of two tables into the first.
using Merge = void (*)(char* into, const char* from, int64_t count);

// For a block with a picked lane, once a scatter is done with it. See set_aside.h.
void pick_rows(const Access& access, const Block& block);

// Each of these takes only what program.cc has checked.
template <typename InstructionSet>
Loop find_arithmetic(Opcode opcode, Type type, int uniforms);  // With a bit for each uniform operand.
template <typename InstructionSet>
Loop find_reading(Opcode opcode, Type type, const Access& access);
template <typename InstructionSet>
Loop find_writing(Reduction reduction, Type type, const Access& access);
template <typename InstructionSet>
Loop find_scaled_scatter(int columns);
template <typename InstructionSet>
Loop find_product(Opcode opcode, Type type);
template <typename InstructionSet>
Loop find_along_rows(Opcode opcode, Reduction reduction, Type type, int stride);
template <typename InstructionSet>
Loop find_listing(Opcode opcode, Reduction reduction, Type type);
template <typename InstructionSet>
ReduceTerms find_term_reduction(Opcode opcode, Reduction reduction, Type type, int columns);
template <typename InstructionSet>
Merge find_merge(Reduction reduction, Type type);

}  // namespace jgather::programs
