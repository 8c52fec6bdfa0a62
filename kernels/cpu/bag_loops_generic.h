// The loops of bag_loops.h, for the instruction set of the including file.
#pragma once

#include "bag_dots.h"
#include "bag_reductions.h"

namespace jgather {
namespace {

template <typename Op, typename W>
void merge_rows(void* row, const void* other, int64_t width) {
  for_each_vector<W>(width, [=](auto lanes, int64_t at) JGATHER_INLINE {
    W* to = static_cast<W*>(row) + at;
    store<lanes()>(to, Op::combine(load<lanes()>(to), load<lanes()>(static_cast<const W*>(other) + at)));
  });
}

template <typename W>
void finish_bags(const BagProblem& problem, void* rows, const Tally* tallies, int64_t count) {
  const int64_t width = problem.width;
  for (int64_t bag = 0; bag < count; ++bag) {
    W* row = static_cast<W*>(rows) + bag * width;
    const W kept = tallies[bag].kept;
    if (problem.poison && tallies[bag].has_bad_id) {
      for (int64_t at = 0; at < width; ++at) row[at] = __builtin_nanf("");
    } else if (problem.zero_if_empty && kept == 0) {
      std::memset(row, 0, width * sizeof(W));
    } else if (problem.mean && kept > 1) {
      for_each_vector<W>(width, [=](auto lanes, int64_t at) JGATHER_INLINE {
        store<lanes()>(row + at, load<lanes()>(row + at) / kept);
      });
    }
  }
}

template <typename T, typename Table, typename Bags>
BagLoops typed_bag_loops(const BagProblem& problem) {
  using W = Wide<T>;
  const bool has_ties = problem.max_table_rows > 0;
  BagLoops loops{nullptr, merge_rows<BagSum, W>, finish_bags<W>, nullptr};
  switch (problem.result) {
    case BagResult::kBags:
      loops.reduce = has_ties ? reduce_ties<T, Table, false> : sum_lists<Table>;
      break;
    case BagResult::kTable:
      loops.reduce = has_ties ? reduce_ties<T, Bags, false> : sum_lists<Bags>;
      break;
    case BagResult::kWeights:
      loops.dots = has_ties ? dots<Table, Bags, T> : dots<Table, Bags, void>;
      break;
    case BagResult::kMaxima:
      loops.reduce = reduction_for<BagMax, Terms::kAny, T>(problem.width);
      loops.merge = merge_rows<BagMax, W>;
      break;
    case BagResult::kTies:
      loops.reduce = reduce_ties<T, T, true>;
      break;
  }
  return loops;
}

template <typename T>
BagLoops bag_loops_of(const BagProblem& problem) {
  using W = Wide<T>;
  if (problem.table_is_wide) {
    return problem.bags_are_wide ? typed_bag_loops<T, W, W>(problem) : typed_bag_loops<T, W, T>(problem);
  }
  return problem.bags_are_wide ? typed_bag_loops<T, T, W>(problem) : typed_bag_loops<T, T, T>(problem);
}

BagLoops generic_bag_loops(const BagProblem& problem) {
  if (problem.dtype == Dtype::kBfloat16) return bag_loops_of<Bfloat16>(problem);
  if (problem.dtype == Dtype::kFloat16) return bag_loops_of<Float16>(problem);
  return problem.dtype == Dtype::kFloat64 ? bag_loops_of<double>(problem) : bag_loops_of<float>(problem);
}

}  // namespace
}  // namespace jgather
