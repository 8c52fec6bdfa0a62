// One call of the bag primitive, as jgather/_bags/cpu.py sends it. jgather/_bags/primitive.py defines it.
#pragma once

#include <cstdint>

#include "loops.h"
#include "memory.h"
#include "problem.h"
#include "threads.h"

namespace jgather {

enum class BagResult : int64_t { kBags, kTable, kWeights, kMaxima, kTies };
enum class Grouping : int64_t { kEqualSizes, kOffsets, kSegmentIds };

// No length is 0, and `rows`, `lookups` and `bags` are below 2^31.
struct BagProblem {
  BagResult result;
  Grouping grouping;
  Dtype dtype;            // Of `max_table`. Weights and maxima that are read have the type of its arithmetic,
  int64_t table_is_wide;  // and these two have either.
  int64_t bags_are_wide;  // This covers any result with a row for each bag.
  int64_t rows;
  int64_t lookups;
  int64_t bags;
  int64_t width;
  int64_t max_table_rows;  // 0 if there is none. Row `r` of the table meets its row `r % max_table_rows`.
  int64_t wrap_negative;
  int64_t mean;
  int64_t poison;
  int64_t marks_padding;  // With the lowest int32, which then poisons nothing.
  int64_t zero_if_empty;
  int64_t max_threads;  // The scratch is sized for this many.
};

// An operand that the call lacks is null. `ids` and `groups` may hold any values.
struct BagOperands {
  const int32_t* ids;
  const int32_t* groups;  // Offsets or segment ids.
  const void* table;
  const void* weights;
  const void* bags;
  const void* max_table;
  const void* max_weights;
  const void* maxima;
  void* output;
};

// With a measuring `scratch`, this only takes what it needs. `threads` must not outnumber `max_threads`.
void run_bags(const BagProblem& problem, const BagOperands& operands, const Threads& threads,
              InstructionSet instructions, Scratch& scratch);

inline int64_t bag_scratch_bytes(const BagProblem& problem) {
  Scratch scratch;
  run_bags(problem, {}, Threads(), InstructionSet::kBaseline, scratch);
  return scratch.bytes();
}

}  // namespace jgather
