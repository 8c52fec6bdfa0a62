// The static facts of one call, as jgather/_backends/cpu/pair.py sends them.
#pragma once

#include "common/family.h"

namespace jgather {

// The table is [batch, outer, rows, width] and the values are [batch, outer, lookups, width]. The ids are
// [batch, lookups], or with `per_column` [batch, lookups, width], and then `outer` is 1.
struct Problem {
  // clang-format off
  JGATHER_FIELDS(
    Operation operation;
    Dtype table_dtype;
    Dtype values_dtype;
    int64_t element_bytes;  // Of the table.
    int64_t batch;
    int64_t outer;
    int64_t rows;
    int64_t lookups;
    int64_t width;
    int64_t per_column;
    int64_t wrap_negative;
    Start start;
    int64_t max_threads;  // The scratch is sized for this many.
  )
  // clang-format on
};

// The buffers are the ids, the values (for a gather, the fill value) and, unless it starts empty, the table.
struct PairFamily {
  using Problem = jgather::Problem;
  static std::vector<int64_t> buffer_bytes(const Problem& problem);
  static void run(const Problem& problem, const Buffers& buffers, const Machine& machine, Scratch& scratch);
};

// Sums the hot rows for another scatter (hot_sums.cc). The inputs are ids that do not wrap, and the values.
// It overwrites the hot rows' ids with -1. For float32 it starts empty, and the output is each hot row's
// number, or -1, and then their sums. For half precision the output is the values, in place, and one lookup
// of each hot row keeps its id and gets the sum.
struct HotSumsFamily {
  using Problem = jgather::Problem;
  static std::vector<int64_t> buffer_bytes(const Problem& problem);
  static void run(const Problem& problem, const Buffers& buffers, const Machine& machine, Scratch& scratch);
};

}  // namespace jgather
