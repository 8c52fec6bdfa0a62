// The inner loops. They alone know element types and instruction sets, so each method is compiled once.
#pragma once

#include <cstdint>

#include "problem.h"

namespace jgather {

// A lookup whose id is in range: which row of the values goes to which row of a tile.
struct Entry {
  uint32_t row;
  uint32_t lookup;
};

struct Entries {
  const Entry* data;
  int64_t count;
};

// The ids of a stack of slices, each with its own rows and lookups. Both are numbered through the whole
// stack. With one id for each column, every element counts as a row or a lookup of its own.
struct Ids {
  const int32_t* data;
  int64_t bound;    // An id is in range if it is below this,
  int64_t wrap;     // after this is added to a negative one.
  int64_t columns;  // The width if each column has its own ids, or else 1.
  int64_t lookups;  // Of a slice.
  int64_t rows;     // From one slice to the next.
  int64_t outer;    // This many slices in turn have the same ids.
};

struct Range {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
  Range operator*(int64_t factor) const { return {begin * factor, end * factor}; }
  // One of `count` nearly equal parts.
  Range part(int64_t index, int64_t count) const {
    return {begin + size() * index / count, begin + size() * (index + 1) / count};
  }
};

// The most lookups that are decoded at once.
constexpr int64_t kBlock = 512;

// Where an entry's elements lie.
struct Strides {
  int64_t width;         // Of a row of the tile.
  int64_t values_width;  // From one row of the values to the next.
  // Each entry applies to this many slices, which lie so many rows apart in the tile and in the values.
  int64_t slices = 1;
  int64_t rows = 0;
  int64_t lookups = 0;
  bool far_tile = false;  // Too large for a core's own cache, so that even narrow rows are worth prefetching.
};

// Slices with one column are summed this many at a time. While one waits for the last addition to a
// popular row, the others go ahead.
constexpr int kInterleavedSlices = 4;

// Combines rows of `values` into rows of `tile`, in the order of the entries.
using Scatter = void (*)(void* tile, const void* values, Entries entries, const Strides& strides);
using Convert = void (*)(void* to, const void* from, int64_t count);

// An operation on given types. A tile is a run of table elements, held in the type of the arithmetic.
struct Loops {
  // Writes an entry for each of up to kBlock `lookups` that falls in `rows`, counting from `rows.begin`.
  // This is the only code that reads ids, and so the only code that must check them.
  Entries (*decode)(const Ids& ids, Range lookups, Range rows, Entry* entries);
  Scatter scatter;
  Scatter merge;  // Takes its values from another tile.
  void (*fill_identity)(void* tile, int64_t count);
  Convert widen;   // From the table to a tile.
  Convert narrow;  // And back.
  int64_t table_bytes;
  int64_t value_bytes;
  int64_t tile_bytes;
};

enum class InstructionSet { kBaseline, kAvx2, kAvx512 };

InstructionSet best_instruction_set();

// `scatter` is null if there are no loops for the problem's operation and types.
Loops find_loops(const Problem& problem, InstructionSet instructions);

Loops baseline_loops(const Problem& problem);
Loops avx2_loops(const Problem& problem);
Loops avx512_loops(const Problem& problem);

}  // namespace jgather
