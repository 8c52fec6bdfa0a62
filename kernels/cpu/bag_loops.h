// The inner loops of bags. They alone know element types and instruction sets.
#pragma once

#include <cstdint>

#include "bags.h"

namespace jgather {

// Each row of a result reduces a list of source rows: a bag's rows of the table, or, for the table's
// gradient, the bags that hold a row. The lists lie end to end.
struct Lists {
  const BagProblem& problem;
  const BagOperands& operands;
  const Entry*
      sorted;         // Each position's source and lookup. If null, position `i` is lookup `i`, with its id.
  int64_t positions;  // In all lists.
  const uint32_t* counts;  // If not null, each source is a bag, and is divided by its count.
};

// Consecutive lists, or a part of one.
struct ListBlock {
  int64_t first;  // The result's row for the first of them.
  int64_t count;
  const uint32_t* bounds;  // `count + 1` positions.
};

struct Tally {
  uint32_t kept;
  bool has_bad_id;
};

// A lookup that is not left out.
struct Member {
  uint32_t row;
  uint32_t bag;
  uint32_t lookup;
};

// `rows` are `width` elements each, in the type of the arithmetic.
struct BagLoops {
  // Writes a row and a tally for each list. Tests every source.
  void (*reduce)(const Lists& lists, ListBlock block, void* rows, Tally* tallies);
  // Combines the rows for two parts of one list.
  void (*merge)(void* row, const void* other, int64_t width);
  // Applies the problem's `mean`, `poison` and `zero_if_empty`.
  void (*finish)(const BagProblem& problem, void* rows, const Tally* tallies, int64_t count);
  // Writes the members' elements of the weights' gradient.
  void (*dots)(const BagProblem& problem, const BagOperands& operands, const uint32_t* counts,
               const Member* members, int64_t count);
};

BagLoops baseline_bag_loops(const BagProblem& problem);
BagLoops avx2_bag_loops(const BagProblem& problem);
BagLoops avx512_bag_loops(const BagProblem& problem);

}  // namespace jgather
