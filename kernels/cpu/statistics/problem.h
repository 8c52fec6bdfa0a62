// A statistic of each segment, as jgather/_backends/cpu/statistics.py sends it. One pass finds it.
#pragma once

#include "common/family.h"
#include "common/ids.h"

namespace jgather {

enum class Statistic : int64_t { kArgmax, kArgmin, kMoments };

// The inputs are int32 ids [lookups], which may hold any values, and values [lookups, width].
//
// kArgmax and kArgmin give int32 [rows, width]: the first winner's lookup, or `lookups` if there is none.
// kMoments gives four arrays in the values' type, one after another. Three are [rows, width]: the rounded
// mean, what that rounding lost, and the sum of squared deviations. The last is the counts, [rows].
struct StatisticsProblem {
  // clang-format off
  JGATHER_FIELDS(
    Statistic statistic;
    Dtype dtype;          // float32 or float64.
    int64_t lookups;      // No length is 0, and all are below 2^31.
    int64_t rows;
    int64_t width;
    Start start;          // kEmpty.
    int64_t max_threads;  // The scratch is sized for this many.
  )
  // clang-format on
};

struct StatisticsFamily {
  using Problem = StatisticsProblem;
  static std::vector<int64_t> buffer_bytes(const Problem& problem);
  static void run(const Problem& problem, const Buffers& buffers, const Machine& machine, Scratch& scratch);
};

struct StatisticsLoops {
  int64_t state_bytes;  // For each segment.
  Decode decode;
  void (*add)(const StatisticsProblem& problem, const void* values, Entries entries, char* states);
  void (*finish)(const StatisticsProblem& problem, Range rows, const char* states, void* output);
};

template <typename Instructions>
StatisticsLoops statistics_loops(const StatisticsProblem& problem);

}  // namespace jgather
