// A shortcut for rows of a few floats, where finding every corner's address would be most of the work.
//
// Most points are interior: no boundary touches them, so one offset finds all their corners, and neighbours
// along the last axis are one load. The other points wait until they fill a block for the general loops.
#pragma once

#include "job.h"

namespace jgather {

// Visits points of one example. The window must hold that example's whole grid, but for a deposit on several
// axes or with other than two taps, where it may be a slab.
class InteriorPass {
 public:
  // Null if the pass does not suit the problem.
  static InteriorLoop loop_for(const GridProblem& problem, InstructionSet instructions);
  // Whether it quickly passes over the points that miss a slab.
  static bool filters_slabs(const GridProblem& problem) { return problem.taps() != 2; }

  InteriorPass(const GridJob& job, const Window& window, int64_t example, int64_t thread);

  void visit(Range block);
  // Must follow the last block.
  void visit_skipped();

  // Whether the latest block went to the general loops whole.
  bool skipped_all() const { return skipped_ == kAllPoints; }
  // The addresses of the corners of a point in the latest block.
  void find_rows(int point, uintptr_t* rows) const;

 private:
  template <typename Visit>
  void for_each_group(const float* coords, int64_t count, Visit visit) const;
  void visit_generally(const float* coords, int64_t count, const float* values, float* result) const;

  const GridJob& job_;
  const int64_t thread_;
  const GridOperation operation_;
  // The floats that a point has in each array: 0 in one that the operation lacks.
  const int64_t depth_;
  const int64_t values_width_;
  const int64_t result_width_;
  const float* const coords_;
  const float* const values_;
  float* const result_;
  Window window_;
  Interior grid_;

  Range block_;
  uint64_t skipped_;
  alignas(kCacheLine) int32_t offsets_[kPoints];

  int64_t waiting_ = 0;
  int64_t waiting_points_[kPoints];
};

}  // namespace jgather
