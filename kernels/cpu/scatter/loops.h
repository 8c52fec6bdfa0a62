// The inner loops. They alone know element types and instruction sets, so each method is compiled once.
#pragma once

#include <cstdint>

#include "common/ids.h"
#include "common/instructions.h"
#include "partition.h"
#include "problem.h"

namespace jgather {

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

// Slices with one column are combined this many at a time, or together with the few that would be left over.
// While one waits for the last addition to a popular row, the others go ahead.
constexpr int kInterleavedSlices = 4;

// Combines rows of `values` into rows of `tile`, in the order of the entries.
using Scatter = void (*)(void* tile, const void* values, Entries entries, const Strides& strides);
// The same for consecutive lookups of one slice, from their ids as they are. It does nothing, and gives
// false, unless every id is below `bound`.
using ScatterStraight = bool (*)(void* tile, const void* values, const int32_t* ids, int64_t count,
                                 uint32_t bound, bool far_tile);
using Convert = void (*)(void* to, const void* from, int64_t count);
// The same between whole rows. Each entry has a row of the table, and as its lookup a row of the tile.
using ConvertRows = void (*)(void* to, const void* from, Entries entries, int64_t width);

// An operation on given types. A tile is a run of table elements, held in the type of the arithmetic.
struct Loops {
  Decode decode;
  Scatter scatter;
  Scatter merge;  // Takes its values from another tile.
  void (*fill_identity)(void* tile, int64_t count);
  Convert widen;   // From the table to a tile.
  Convert narrow;  // And back.
  int64_t table_bytes;
  int64_t value_bytes;
  int64_t tile_bytes;
  // For a half-precision table, and null for others: combines values straight into it, rounding each time.
  Scatter scatter_rounding = nullptr;
  ConvertRows widen_rows = nullptr, narrow_rows = nullptr;  // Likewise.
  Scatter scatter_cached = nullptr;                         // For operands that are in the cache already.
  // For single values of four bytes, and null for others: each entry holds its value in place of its lookup.
  Scatter scatter_carried = nullptr;
  ScatterStraight scatter_straight = nullptr;  // For narrow rows, which take no longer than an entry does.
  PartLoops parts{};
};

template <typename Instructions>
Loops scatter_loops(const Problem& problem);

// `scatter` is null if there are no loops for the problem's operation and types.
Loops find_loops(const Problem& problem, InstructionSet instructions);

}  // namespace jgather
