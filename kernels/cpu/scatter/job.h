// One call, in the terms that all methods share, and the methods themselves.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>

#include "common/memory.h"
#include "common/threads.h"
#include "loops.h"
#include "problem.h"

namespace jgather {

struct Operands {
  const void* table;  // Not read unless the operation is a gather or starts from Start::kTable.
  const int32_t* ids;
  const void* values;  // For a gather, the fill value.
  void* output;
};

// A long stream of lookups is cut into at most this many chunks, however many threads there are.
constexpr int64_t kMaxChunks = 64;

// A stack of `slices` tables of `rows` by `width`, each with `lookups` rows of values. With one id for each
// column, every element is a row. An element that is only copied is so many columns of one byte.
struct Job {
  // `available` must not outnumber `problem.max_threads`.
  Job(const Problem& problem, const Operands& operands, const Threads& available,
      InstructionSet instructions);

  // Of a row in a tile.
  int64_t row_bytes() const { return width * loops.tile_bytes; }
  // The rows of values and of the table that one slice reads or writes in full.
  int64_t touched_rows() const { return lookups + (start == Start::kInPlace ? 0 : rows); }
  int64_t touched_bytes() const { return slices * touched_rows() * row_bytes(); }
  // Whether the output can be its own tile, for which the arithmetic must be in the table's type.
  bool direct() const { return loops.tile_bytes == loops.table_bytes && !adds_table_last; }
  // Whether a row's small values would be rounded away if they were added to it one by one.
  bool may_lose_terms() const {
    return problem.operation == Operation::kSum && problem.table_dtype != Dtype::kInt32 &&
           start != Start::kEmpty && direct();
  }
  // Whether the lookups of one row may be shared among tiles. Overwriting has no identity to start from.
  bool mergeable() const { return loops.merge != nullptr; }

  // Whether two threads may stream into a whole table each. The lookups must repay the second table's
  // clearing and merging, and its size is limited to 32 bytes a lookup and row, or an eighth of the values.
  bool affords_two_tables() const {
    const int64_t extra_bytes = (2 - direct()) * rows * row_bytes();
    return mergeable() && lookups >= rows * (row_bytes() <= 8 ? 1 : 2) &&
           extra_bytes <= std::max(32 * (lookups + rows), lookups * width * loops.value_bytes / 8);
  }

  // Whether a thread can pick its own rows' lookups out of a slice's ids, with their values.
  bool selects() const { return values && loops.scatter_straight && width * loops.value_bytes == 4; }

  // A slice's other ids follow this one.
  const int32_t* id_of(int64_t lookup) const {
    return ids.data + lookup / lookups / ids.outer * lookups + lookup % lookups;
  }

  // The ids with each batch entry as one slice, for methods that order them once for all outer slices.
  Ids batch_ids() const {
    Ids once = ids;
    once.outer = 1;
    return once;
  }

  // An entry of `batch_ids()`, renumbered for the arrays, where other outer slices lie between batch entries.
  Entry with_outer_slices(Entry entry) const {
    const int64_t skipped = problem.outer == 1 ? 0 : entry.lookup / lookups * (problem.outer - 1);
    return {static_cast<uint32_t>(entry.row + skipped * rows),
            static_cast<uint32_t>(entry.lookup + skipped * lookups)};
  }

  // Where the tile that begins at an element of the table lives: in the output if it can, or else `spare`.
  char* home(int64_t element, char* spare) const {
    return direct() ? output + element * loops.table_bytes : spare;
  }

  // What a reduction of nothing gives. A sum's identity is -0, which is not that.
  void clear(char* tile, int64_t count) const {
    if (problem.operation != Operation::kSum) return loops.fill_identity(tile, count);
    std::memset(tile, 0, count * loops.tile_bytes);
  }

  // Gives a tile the values that these elements of the table start from.
  void open(char* tile, Range elements) const {
    if (adds_table_last) {
      loops.fill_identity(tile, elements.size());
    } else if (start == Start::kEmpty) {
      clear(tile, elements.size());
    } else if (const char* from = table + elements.begin * loops.table_bytes; from != tile) {
      loops.widen(tile, from, elements.size());
    }
  }

  // Finishes elements that no lookup hits, without a tile. Only a sum may be both empty and not direct.
  void skip(Range elements) const {
    const Range bytes = elements * loops.table_bytes;
    if (start == Start::kEmpty) std::memset(output + bytes.begin, 0, bytes.size());
    if (start == Start::kTable) std::memcpy(output + bytes.begin, table + bytes.begin, bytes.size());
  }

  void merge(char* tile, const char* other, int64_t count) const {
    const Entry whole{0, 0};
    loops.merge(tile, other, {&whole, 1}, {count, count});
  }

  // Rounds a finished tile into the output.
  void close(const char* tile, Range elements) const {
    char* to = output + elements.begin * loops.table_bytes;
    if (adds_table_last) {
      skip(elements);
      merge(to, tile, elements.size());
    } else if (!direct()) {
      loops.narrow(to, tile, elements.size());
    }
  }

  const Problem& problem;
  Threads threads;
  Loops loops;
  Start start;
  int64_t slices, rows, lookups, width;
  int64_t lookups_per_private_row = 32;  // For wide rows, so many repay a private table.
  bool values_in_order = true;  // Whether consecutive lookups' values are read from consecutive memory.
  // For a sum onto a table in the type of the arithmetic: a row's values meet each other before they meet it.
  bool adds_table_last = false;
  Ids ids;
  const char* table;
  const char* values;
  char* output;
  // Combines the entries' values, from `first_value` elements on, into a tile. By default they are read
  // from `values`. A family that computes them instead gets every method by replacing this.
  std::function<void(char* tile, int64_t first_value, Entries entries, const Strides& strides)> combine;
};

void gather(const Job& job);
void scatter_streamed(const Job& job, Scratch& scratch);
void scatter_bucketed(const Job& job, Scratch& scratch);
void scatter_sparse(const Job& job, Scratch& scratch);
void sum_in_place(const Job& job, Scratch& scratch);

enum class Method { kGather, kStreamed, kInPlace, kBucketed, kSparse };

// Depends on the problem's shape and types alone, as the bits of the result must.
Method choose_method(const Job& job);

// With a measuring `scratch`, this only takes what it needs.
void run(const Job& job, Scratch& scratch);

}  // namespace jgather
