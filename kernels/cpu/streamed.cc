// Reads the values once, in order, and combines them straight into the table: for tables that fit in
// cache, for rows too narrow to fetch one by one, and for updates in place.
//
// Work is shared in three ways. Slices are independent, and small ones are grouped. Many lookups into few
// rows are cut into chunks with private tables, merged in a fixed order. If threads are still idle, each
// takes a part of the rows and skips the lookups of other rows, which changes no row's order of additions.
#include <algorithm>

#include "accumulator.h"
#include "job.h"

namespace jgather {
namespace {

int64_t count_chunks(const Job& job) {
  if (!job.mergeable()) return 1;
  // A private table must be cleared and merged. That is cheap beside narrow lookups, but not wide ones.
  const int64_t lookups_per_row = std::min<int64_t>(2 * job.width, 32);
  const int64_t chunks = std::min({job.lookups / (job.rows * lookups_per_row),
                                   job.lookups * job.width * job.loops.tile_bytes / kTaskBytes,
                                   ceil_div(kMaxChunks, job.slices)});
  return int64_t{1} << floor_log2(std::max<int64_t>(chunks, 1));
}

class Streamed {
 public:
  Streamed(const Job& job, Scratch& scratch)
      : job_(job),
        row_bytes_(job.width * job.loops.tile_bytes),
        slice_work_((job.lookups + (job.start == Start::kInPlace ? 0 : job.rows)) * row_bytes_),
        group_size_(std::clamp<int64_t>(kTileBytes / slice_work_, 1, job.slices)),
        groups_(ceil_div(job.slices, group_size_)),
        chunks_(count_chunks(job)),
        spare_by_thread_(chunks_ == 1 && groups_ > job.problem.max_threads),
        spares_(scratch.take_slots(spare_by_thread_ ? job.problem.max_threads * spares_per_group()
                                                    : groups_ * spares_per_group(),
                                   group_size_ * job.rows * row_bytes_)),
        accumulator_(job, scratch, groups_ * chunks_ * max_parts(), ceil_div(group_size_ * job.lookups, chunks_),
                     job.width) {}

  void run() const {
    const int64_t parts = std::min(ceil_div(job_.threads.count(), groups_ * chunks_), max_parts());
    job_.threads.for_each(groups_ * chunks_ * parts, [&](int64_t task, int64_t thread) {
      add_chunk(task / parts / chunks_, task / parts % chunks_, task % parts, parts, thread);
    });
    if (chunks_ == 1) return;
    const int64_t size = job_.rows * job_.width, pieces = ceil_div(job_.rows * row_bytes_ * chunks_, kTaskBytes);
    if (job_.slices * job_.rows * row_bytes_ * chunks_ <= 4 * kTaskBytes) {
      Threads().for_each(job_.slices, [&](int64_t slice, int64_t) { merge_chunks(slice, {0, size}); });
      return;
    }
    job_.threads.for_each(job_.slices * pieces, [&](int64_t task, int64_t) {
      merge_chunks(task / pieces, Range{0, size}.part(task % pieces, pieces));
    });
  }

 private:
  int64_t spares_per_group() const { return chunks_ - job_.direct(); }
  int64_t max_parts() const { return std::clamp<int64_t>(slice_work_ / chunks_ / kTaskBytes, 1, job_.rows); }

  char* table_of(int64_t group, int64_t chunk, int64_t thread) const {
    if (chunk == 0 && job_.direct()) return job_.output + group * group_size_ * job_.rows * row_bytes_;
    return spares_[(spare_by_thread_ ? thread : group) * spares_per_group() + chunk - job_.direct()];
  }

  void add_chunk(int64_t group, int64_t chunk, int64_t part, int64_t parts, int64_t thread) const {
    const Range slices{group * group_size_, std::min((group + 1) * group_size_, job_.slices)};
    const Range rows = Range{slices.begin * job_.rows, slices.end * job_.rows}.part(part, parts);
    const Range lookups = Range{slices.begin * job_.lookups, slices.end * job_.lookups}.part(chunk, chunks_);
    const Range elements{rows.begin * job_.width, rows.end * job_.width};
    char* tile = table_of(group, chunk, thread) + (rows.begin - slices.begin * job_.rows) * row_bytes_;
    if (chunk == 0) {
      job_.open(tile, elements);
    } else {
      job_.loops.fill_identity(tile, elements.size());
    }
    Entry block[kBlock];
    accumulator_.add(thread, tile, job_.values, job_.width, lookups, kBlock,
                     [&](Range range) { return job_.loops.decode(job_.ids, range, rows, block); });
    if (chunks_ == 1) job_.close(tile, elements);
  }

  // A slice that has chunks is too large to be grouped with others.
  void merge_chunks(int64_t slice, Range within) const {
    const int64_t offset = within.begin * job_.loops.tile_bytes, first = slice * job_.rows * job_.width;
    char* tile = table_of(slice, 0, 0) + offset;
    for (int64_t chunk = 1; chunk < chunks_; ++chunk) {
      job_.merge(tile, table_of(slice, chunk, 0) + offset, within.size());
    }
    job_.close(tile, {first + within.begin, first + within.end});
  }

  const Job& job_;
  const int64_t row_bytes_;
  const int64_t slice_work_;  // In bytes.
  const int64_t group_size_;
  const int64_t groups_;
  const int64_t chunks_;
  const bool spare_by_thread_;
  const Slots spares_;
  const Accumulator accumulator_;
};

}  // namespace

void scatter_streamed(const Job& job, Scratch& scratch) {
  const Streamed method(job, scratch);
  if (!scratch.measuring()) method.run();
}

}  // namespace jgather
