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

// For a sum onto float32 zeros (hot_sums.cc). The inputs are the ids and the values. The output is an int32
// for each id, which says whether it names a hot row; then each hot row's number, or -1; and then their sums.
struct HotSumsFamily {
  using Problem = jgather::Problem;
  static std::vector<int64_t> buffer_bytes(const Problem& problem);
  static void run(const Problem& problem, const Buffers& buffers, const Machine& machine, Scratch& scratch);
};

}  // namespace jgather
