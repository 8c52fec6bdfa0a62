// What the methods of one grid call share.
#pragma once

#include <algorithm>

#include "loops.h"
#include "scatter/loops.h"

namespace jgather {

struct GridJob {
  // A task touches no more than `reach` bytes of an example's grid.
  GridJob(const GridProblem& problem, const Buffers& buffers, const Machine& machine, Scratch& scratch,
          int64_t reach);

  // The cells of `grid` in a range of the first axis that it holds. `grid` starts at example `example`.
  Window window(const void* grid, int64_t example, Range slab, int64_t thread) const;

  // Where a thread can write a block's values wide: the result itself, unless that is half precision.
  char* wide_room(Range points, int64_t thread) const;
  void round_values(Range points, int64_t thread) const;
  const void* wide_values(Range points, int64_t thread) const;

  // Calls `visit(points, corners, ahead)` for each group of each block of `all`. The corners are found a
  // step early. `inputs` has the coordinates and the directions.
  template <typename Visit>
  void for_each_group(const Buffers& inputs, const Window& window, Range all, Visit visit) const {
    const auto block_at = [&](int64_t at) { return Range{at, std::min(at + kPoints, all.end)}; };
    Stencil stencils[2];
    Corners both[2], *own = both, *next = both + 1;
    const auto find = [&](int64_t at, int64_t group, Corners& corners) {
      Stencil& stencil = stencils[(at - all.begin) / kPoints % 2];
      if (group == 0) on_points.locate(problem, inputs, window, block_at(at), stencil);
      find_corners(window, stencil, group, corners);
    };
    Ahead ahead{nullptr, fetched_corners_, problem.wide_row_bytes()};
    find(all.begin, 0, *own);
    for (int64_t at = all.begin; at < all.end; at += kPoints) {
      if (at + kPoints < all.end) fetch_ahead(block_at(at));
      for (int64_t group = 0; group < groups; ++group, std::swap(own, next)) {
        const bool is_last = group + 1 == groups, has_next = !is_last || at + kPoints < all.end;
        if (has_next) find(is_last ? at + kPoints : at, is_last ? 0 : group + 1, *next);
        ahead.corners = has_next && ahead.corner_count ? next : nullptr;
        visit(block_at(at), *own, ahead);
      }
    }
  }

  // One group's part of each operation. The arrays start at the block's first point, and values are wide.
  // The result is whole once the block's last group has been visited.
  void read_group(const Corners& corners, const Ahead& ahead, void* values, int64_t thread) const;
  void add_group(const Window& window, const Corners& corners, const Ahead& ahead, const void* values) const;
  void slope_group(const Corners& corners, const Ahead& ahead, const void* values, void* slopes,
                   int64_t thread) const;

  // Asks for the coordinates and the narrow values of a later block.
  void fetch_ahead(Range points) const;

  // What a point costs, in the bytes of a pass over memory that would take as long.
  int64_t point_bytes() const { return problem.corners() * (problem.wide_row_bytes() + 32); }

  const GridProblem& problem;
  const Buffers& buffers;
  const Machine& machine;
  const Threads& threads;
  const PointLoops on_points;
  const RowLoops on_rows;
  const InteriorLoop on_interior;  // Null if no interior pass suits the problem.
  const int64_t groups;

 private:
  void find_corners(const Window& window, const Stencil& stencil, int64_t group, Corners& corners) const;
  // How many of a group's corners are worth asking for.
  int64_t fetched_corners(int64_t reach) const;
  int64_t spare_stride() const;
  int64_t spare_bytes() const { return problem.wide_row_bytes() + (group_corners_ - 1) * spare_stride(); }
  int64_t offset_of(Range points) const {
    return points.begin * problem.width * bytes_of(problem.values_dtype);
  }
  int64_t block_bytes() const {
    return std::min<int64_t>(kPoints, problem.batch * problem.points) * problem.wide_row_bytes();
  }
  bool has_half_values() const { return problem.values_dtype != problem.wide_dtype(); }

  const int64_t group_corners_;
  const int64_t fetched_corners_;
  const Loops conversions_;
  const Slots spares_;
  const Slots widened_;
  const Slots parts_;  // What a block's groups sum in.
};

void read_points(const GridJob& job);
void deposit_points(const GridJob& job, Scratch& scratch);

// The first depends on the problem's shape and types alone, as the bits of the result must.
bool repays_sorting(const GridProblem& problem);
void deposit_sorted(const GridJob& job, Scratch& scratch);

}  // namespace jgather
