// Interpolates, or finds slopes. Each point stands alone, so tasks are runs of points.
#include <algorithm>

#include "interior.h"

namespace jgather {
namespace {

// A task ends with a block of the points that it skipped, however few they are.
constexpr int64_t kFewestInteriorBlocks = 24;

void read_generally(const GridJob& job, const Window& window, Range all, int64_t thread) {
  const GridProblem& problem = job.problem;
  job.for_each_group(job.buffers, window, all, [&](Range points, const Corners& corners, const Ahead& ahead) {
    if (problem.operation == GridOperation::kSlopes) {
      const int64_t offset = points.begin * problem.depth * bytes_of(problem.coords_dtype);
      char* slopes = static_cast<char*>(job.buffers.output) + offset;
      return job.slope_group(corners, ahead, job.wide_values(points, thread), slopes, thread);
    }
    job.read_group(corners, ahead, job.wide_room(points, thread), thread);
    if (corners.group + 1 == job.groups) job.round_values(points, thread);
  });
}

void read_interior_first(const GridJob& job, const Window& window, Range all, int64_t thread) {
  for (int64_t at = all.begin; at < all.end;) {
    const int64_t example = at / job.problem.points;
    const int64_t end = std::min(all.end, (example + 1) * job.problem.points);
    InteriorPass pass(job, window, example, thread);
    for (int64_t in_vain = 0; at < end;) {
      const Range block{at, std::min(at + kPoints, end)};
      pass.visit(block);
      in_vain = pass.skipped_all() ? in_vain + 1 : 0;
      // Only the general method fetches rows ahead, so it takes ever longer turns while the pass is no help.
      at = in_vain < 2 ? block.end : std::min(block.end + (kPoints << 2 * (in_vain - 1)), end);
      if (at > block.end) read_generally(job, window, {block.end, at}, thread);
    }
    pass.visit_skipped();
  }
}

}  // namespace

void read_points(const GridJob& job) {
  const GridProblem& problem = job.problem;
  const auto method = job.on_interior ? read_interior_first : read_generally;
  const int64_t total = problem.batch * problem.points;
  const int64_t blocks = ceil_div((job.on_interior ? 8 : 2) * kTaskBytes, job.point_bytes() * kPoints);
  const int64_t per_task = std::max(blocks, job.on_interior ? kFewestInteriorBlocks : 1) * kPoints;
  const auto read = [&](int64_t task, int64_t thread) {
    const Window window = job.window(job.buffers.inputs[kGrid], 0, {0, problem.held(0)}, thread);
    method(job, window, {task * per_task, std::min(total, (task + 1) * per_task)}, thread);
  };
  job.threads.for_bytes(total * job.point_bytes() / 4).for_each(ceil_div(total, per_task), read);
}

}  // namespace jgather
