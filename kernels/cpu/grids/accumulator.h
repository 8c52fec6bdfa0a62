// Adds a stream of points to a window of the grid, without the drift of a long float32 sum (common/drift.h).
#pragma once

#include "job.h"

namespace jgather {

class PointAccumulator {
 public:
  // For `tasks` streams, in which an example has at most `longest` points.
  PointAccumulator(const GridJob& job, Scratch& scratch, int64_t tasks, int64_t longest);

  // With `interior_first`, the stream lies in `example`, and takes an interior pass if the job has one.
  void add(const Window& window, int64_t example, Range stream, bool interior_first, int64_t thread) const;

 private:
  void* moved_from(int64_t number, int64_t thread) const;
  char* moved_row(int64_t number, int64_t thread) const;
  void set_aside(int64_t number, int64_t thread) const;

  const GridJob& job_;
  const GridProblem& problem_;
  int64_t stretch_;
  Slots moved_from_;
  Slots moved_rows_;
};

}  // namespace jgather
