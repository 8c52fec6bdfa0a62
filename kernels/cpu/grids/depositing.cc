// Adds the points to the grid, in an order that the threads do not change.
//
// Work is shared in three ways, as in scatter/streamed.cc. Examples are independent, and small ones are
// grouped. Many points in a small grid are cut into chunks with private grids, merged in a fixed order. If
// threads are still idle, each takes a slab of the first axis, which changes no cell's order of additions.
#include <algorithm>
#include <cstring>

#include "common/drift.h"
#include "interior.h"

namespace jgather {
namespace {

constexpr int64_t kMaxGrids = 16;
static_assert(kBlock % kPoints == 0, "a stretch must end with a block of points");

int64_t examples_per_group(const GridJob& job) {
  const GridProblem& problem = job.problem;
  if (can_drift(problem.points)) return 1;
  return std::max<int64_t>(kTaskBytes / (problem.example_bytes() + problem.points * job.point_bytes() / 4),
                           1);
}

// A private grid must be cleared and merged, so they stay small beside the points' own arrays.
int64_t count_chunks(const GridJob& job) {
  const GridProblem& problem = job.problem;
  const int64_t fitting = problem.points * (problem.width + problem.depth) / problem.stride(-1);
  const int64_t affordable = std::max<int64_t>(fitting / 8, problem.batch == 1 && fitting >= 2 ? 2 : 1);
  const int64_t worthwhile = problem.points * job.point_bytes() / (4 * kTaskBytes);
  const int64_t chunks = std::min({affordable, worthwhile, ceil_div(kMaxGrids, problem.batch)});
  return chunks > 1 && examples_per_group(job) == 1 ? int64_t{1} << floor_log2(chunks) : 1;
}

// Every corner of a stretch's pick is set aside, so points with many corners get longer stretches.
int64_t stretch_of(const GridProblem& problem, int64_t points) {
  return stretch_for(can_drift(points) ? points * ceil_div(problem.corners(), kMaxGroup) : points);
}

class Deposit {
 public:
  Deposit(const GridJob& job, Scratch& scratch)
      : job_(job),
        problem_(job.problem),
        group_size_(examples_per_group(job)),
        chunks_(count_chunks(job)),
        streams_(ceil_div(problem_.batch, group_size_) * chunks_),
        stretch_(stretch_of(problem_, ceil_div(problem_.points, chunks_))),
        private_grids_(scratch.take_slots(problem_.batch * (chunks_ - 1), problem_.example_bytes())),
        moved_from_(take_moved(scratch, sizeof(uintptr_t))),
        moved_rows_(take_moved(scratch, problem_.wide_row_bytes())) {}

  void run() const {
    const int64_t grids = problem_.batch * chunks_ * problem_.example_bytes();
    const int64_t cleared = problem_.start == Start::kEmpty ? grids : 0;
    const Threads threads =
        job_.threads.for_bytes(cleared + problem_.batch * problem_.points * job_.point_bytes() / 4);
    const int64_t slabs = std::clamp<int64_t>(threads.count() / streams_, 1, max_slabs());
    threads.for_each(streams_ * slabs, [&](int64_t task, int64_t thread) {
      const int64_t stream = task / slabs;
      add_chunk(stream / chunks_, stream % chunks_, Range{0, problem_.held(0)}.part(task % slabs, slabs),
                thread);
    });
    if (chunks_ == 1) return;
    const int64_t pieces = ceil_div(problem_.example_bytes() * chunks_, kTaskBytes);
    threads.for_bytes(grids).for_each(problem_.batch * pieces, [&](int64_t task, int64_t) {
      merge_chunks(task / pieces, Range{0, problem_.stride(-1)}.part(task % pieces, pieces));
    });
  }

 private:
  // Each slab's task locates every point, which is most of the work if the rows are narrow and near.
  int64_t max_slabs() const {
    if (group_size_ > 1) return 1;
    const int64_t worthwhile =
        std::max(problem_.example_bytes() / (4 * kTaskBytes), problem_.wide_row_bytes() / 32);
    return std::clamp<int64_t>(worthwhile, 1, problem_.held(0));
  }

  Slots take_moved(Scratch& scratch, int64_t bytes_each) const {
    const int64_t picks = ceil_div(problem_.points, chunks_) / stretch_;
    return scratch.take_slots(std::min(problem_.max_threads, streams_ * max_slabs()),
                              picks * problem_.corners() * bytes_each);
  }

  char* grid_of(int64_t example, int64_t chunk) const {
    if (chunk == 0) return static_cast<char*>(job_.buffers.output) + example * problem_.example_bytes();
    return private_grids_[example * (chunks_ - 1) + chunk - 1];
  }

  void add_chunk(int64_t group, int64_t chunk, Range slab, int64_t thread) const {
    const Range examples{group * group_size_, std::min((group + 1) * group_size_, problem_.batch)};
    char* grid = grid_of(examples.begin, chunk);
    if (chunk > 0 || problem_.start == Start::kEmpty) {
      const Range bytes = slab * (problem_.stride(0) * bytes_of(problem_.grid_dtype));
      std::memset(grid + bytes.begin, 0, bytes.size() * examples.size());
    }
    const Window window = job_.window(grid, examples.begin, slab, thread);
    const Range stream = (examples * problem_.points).part(chunk, chunks_);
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
    // An interior pass has an order of its own, so it must not depend on whether threads take slabs.
    if (job_.on_interior && group_size_ == 1 && (InteriorPass::takes_slabs(problem_) || max_slabs() == 1)) {
      InteriorPass pass(job_, window, examples.begin, thread);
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

  void* moved_from(int64_t number, int64_t thread) const {
    return reinterpret_cast<void*>(reinterpret_cast<uintptr_t*>(moved_from_[thread])[number]);
  }

  char* moved_row(int64_t number, int64_t thread) const {
    return moved_rows_[thread] + number * problem_.wide_row_bytes();
  }

  void set_aside(int64_t number, int64_t thread) const {
    void* row = moved_from(number, thread);
    std::memcpy(moved_row(number, thread), row, problem_.wide_row_bytes());
    std::memset(row, 0, problem_.wide_row_bytes());
  }

  void merge_chunks(int64_t example, Range elements) const {
    const int64_t offset = elements.begin * bytes_of(problem_.grid_dtype);
    for (int64_t chunk = 1; chunk < chunks_; ++chunk) {
      job_.on_rows.merge(grid_of(example, 0) + offset, grid_of(example, chunk) + offset, elements.size());
    }
  }

  const GridJob& job_;
  const GridProblem& problem_;
  const int64_t group_size_;
  const int64_t chunks_;
  const int64_t streams_;
  const int64_t stretch_;
  const Slots private_grids_;
  const Slots moved_from_;
  const Slots moved_rows_;
};

}  // namespace

void deposit_points(const GridJob& job, Scratch& scratch) {
  const Deposit method(job, scratch);
  if (!scratch.measuring()) method.run();
}

}  // namespace jgather
