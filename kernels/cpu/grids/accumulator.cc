#include "accumulator.h"

#include <algorithm>
#include <cstring>

#include "common/drift.h"
#include "interior.h"

namespace jgather {

static_assert(kBlock % kPoints == 0, "a stretch must end with a block of points");

PointAccumulator::PointAccumulator(const GridJob& job, Scratch& scratch, int64_t tasks, int64_t longest)
    : job_(job), problem_(job.problem) {
  // Every corner of a stretch's pick is set aside, so points with many corners get longer stretches.
  stretch_ = stretch_for(can_drift(longest) ? longest * ceil_div(problem_.corners(), kMaxGroup) : longest);
  const int64_t threads = std::min(problem_.max_threads, tasks),
                capacity = longest / stretch_ * problem_.corners();
  moved_from_ = scratch.take_slots(threads, capacity * sizeof(uintptr_t));
  moved_rows_ = scratch.take_slots(threads, capacity * problem_.wide_row_bytes());
}

void PointAccumulator::add(const Window& window, int64_t example, Range stream, bool interior_first,
                           int64_t thread) const {
  if (stream.size() == 0) return;
  const auto stretch_from = [&](int64_t at) { return Range{at, at + std::min(stretch_, stream.end - at)}; };
  Range stretch = stretch_from(stream.begin);
  int64_t picked = pick_in(stretch, stream), moved = 0;
  // `note(point, rows)` writes the addresses of a point's corners, or of those in the group at hand.
  const auto guard_against_drift = [&](Range points, bool is_whole, auto note) {
    if (stretch.end == stream.end) return;
    uintptr_t* rows = reinterpret_cast<uintptr_t*>(moved_from_[thread]) + moved;
    if (picked >= points.begin && picked < points.end) note(picked - points.begin, rows);
    if (!is_whole || points.end < stretch.end) return;
    for (const int64_t end = moved + problem_.corners(); moved < end; ++moved) set_aside(moved, thread);
    stretch = stretch_from(stretch.end);
    picked = pick_in(stretch, stream);
  };
  if (job_.on_interior && interior_first) {
    InteriorPass pass(job_, window, example, thread);
    for (int64_t at = stream.begin; at < stream.end; at += kPoints) {
      const Range points{at, std::min(at + kPoints, stream.end)};
      pass.visit(points);
      guard_against_drift(points, true, [&](int i, uintptr_t* rows) { pass.find_rows(i, rows); });
    }
    pass.visit_skipped();
  } else {
    const auto add = [&](Range points, const Corners& corners, const Ahead& ahead) {
      job_.add_group(window, corners, ahead, job_.wide_values(points, thread));
      guard_against_drift(points, corners.group + 1 == job_.groups,
                          [&](int i, uintptr_t* rows) { corners.copy_rows(i, rows); });
    };
    job_.for_each_group(job_.buffers, window, stream, add);
  }
  for (int64_t k = 0; k < moved; ++k) {
    job_.on_rows.merge(moved_from(k, thread), moved_row(k, thread), problem_.width);
  }
}

void* PointAccumulator::moved_from(int64_t number, int64_t thread) const {
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t*>(moved_from_[thread])[number]);
}

char* PointAccumulator::moved_row(int64_t number, int64_t thread) const {
  return moved_rows_[thread] + number * problem_.wide_row_bytes();
}

void PointAccumulator::set_aside(int64_t number, int64_t thread) const {
  void* row = moved_from(number, thread);
  std::memcpy(moved_row(number, thread), row, problem_.wide_row_bytes());
  std::memset(row, 0, problem_.wide_row_bytes());
}

}  // namespace jgather
