// Adds the points to the grid, in an order that the threads do not change.
//
// Work is shared in three ways, as in scatter/streamed.cc. Examples are independent, and small ones are
// grouped. Many points in a small grid are cut into chunks with private grids, merged in a fixed order. If
// threads are still idle, each takes a slab of the first axis, which changes no cell's order of additions.
// Every slab's task locates all the points, so many points with narrow rows are sorted first (sorted.cc).
#include <algorithm>
#include <cstring>

#include "accumulator.h"
#include "common/drift.h"
#include "interior.h"

namespace jgather {
namespace {

constexpr int64_t kMaxGrids = 16;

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

class Deposit {
 public:
  Deposit(const GridJob& job, Scratch& scratch)
      : job_(job),
        problem_(job.problem),
        group_size_(examples_per_group(job)),
        chunks_(count_chunks(job)),
        streams_(ceil_div(problem_.batch, group_size_) * chunks_),
        private_grids_(scratch.take_slots(problem_.batch * (chunks_ - 1), problem_.example_bytes())),
        accumulator_(job, scratch, streams_ * max_slabs(), ceil_div(problem_.points, chunks_)) {}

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
    // An interior pass has an order of its own, so it must not depend on whether threads take slabs.
    const bool interior_first =
        group_size_ == 1 && (InteriorPass::filters_slabs(problem_) || max_slabs() == 1);
    accumulator_.add(job_.window(grid, examples.begin, slab, thread), examples.begin,
                     (examples * problem_.points).part(chunk, chunks_), interior_first, thread);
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
  const Slots private_grids_;
  const PointAccumulator accumulator_;
};

}  // namespace

void deposit_points(const GridJob& job, Scratch& scratch) {
  if (count_chunks(job) == 1 && repays_sorting(job.problem)) return deposit_sorted(job, scratch);
  const Deposit method(job, scratch);
  if (!scratch.measuring()) method.run();
}

}  // namespace jgather
