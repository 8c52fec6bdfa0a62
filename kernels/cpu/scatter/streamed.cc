// Reads the values once, in order, and combines them straight into the table: for tables that fit in
// cache, for rows too narrow to fetch one by one, and for updates in place.
//
// Work is shared in three ways. Slices are independent, and small ones are grouped. Many lookups into few
// rows are cut into chunks with private tables, merged in a fixed order. If threads are still idle, each
// takes a part of the rows, which changes no row's order of additions. A few such threads skip the lookups of
// other rows (row_parts.h), and for more the lookups are partitioned first (partitioned.h).
#include <algorithm>

#include "accumulator.h"
#include "job.h"
#include "partitioned.h"
#include "row_parts.h"

namespace jgather {
namespace {

// Up to this size, decoding an id costs about as much as adding its row.
constexpr int64_t kNarrowRowBytes = 16;

// Neighbouring slices that one task takes together.
class Groups {
 public:
  explicit Groups(const Job& job) {
    const int64_t fitting = kTileBytes / (job.touched_rows() * job.row_bytes());
    share_ids_ = job.problem.outer > 1 && job.row_bytes() <= kNarrowRowBytes &&
                 job.rows * job.row_bytes() <= kTileBytes && job.problem.outer * job.lookups >= kBlock;
    run_ = share_ids_ ? job.problem.outer : job.slices;
    const int64_t multiple = !share_ids_ ? 1 : run_ < 2 * kInterleavedSlices ? run_ : kInterleavedSlices;
    size_ = std::clamp(fitting / multiple * multiple, multiple, run_);
    per_run_ = ceil_div(run_, size_);
    count_ = job.slices / run_ * per_run_;
  }

  // Whether a group lies in one batch entry, and decodes its ids once for all its slices.
  bool share_ids() const { return share_ids_; }
  int64_t count() const { return count_; }
  int64_t max_size() const { return size_; }

  Range operator[](int64_t group) const {
    const int64_t run_start = group / per_run_ * run_, first = run_start + group % per_run_ * size_;
    return {first, std::min(first + size_, run_start + run_)};
  }

 private:
  bool share_ids_;
  int64_t run_;  // No group crosses a multiple of this.
  int64_t size_, per_run_, count_;
};

int64_t count_chunks(const Job& job, const Groups& groups) {
  if (!job.mergeable()) return 1;
  // A private table must be cleared and merged. That is cheap beside narrow lookups, but not wide ones.
  int64_t chunks = job.lookups / (job.rows * std::min(2 * job.width, job.lookups_per_private_row));
  // Threads that divide the rows all read through the same values, and one gets all of a popular row.
  if (groups.count() == 1 && job.affords_two_tables()) chunks = std::max<int64_t>(chunks, 2);
  chunks =
      std::min({chunks, job.lookups * job.row_bytes() / kTaskBytes, ceil_div(kMaxChunks, groups.count())});
  return chunks > 1 ? int64_t{1} << floor_log2(chunks) : 1;
}

class Streamed {
 public:
  Streamed(const Job& job, Scratch& scratch)
      : job_(job),
        groups_(job),
        chunks_(count_chunks(job, groups_)),
        spare_by_thread_(chunks_ == 1 && groups_.count() > job.problem.max_threads),
        spares_(scratch.take_slots(
            (spare_by_thread_ ? job.problem.max_threads : groups_.count()) * spares_per_group(),
            group_bytes())),
        accumulator_(job, scratch, groups_.count() * chunks_ * max_parts(),
                     ceil_div(job.lookups * (groups_.share_ids() ? 1 : groups_.max_size()), chunks_),
                     job.width * (groups_.share_ids() ? groups_.max_size() : 1)),
        partitioned_(job, accumulator_, scratch, streams(), longest(),
                     per_stream(Threads(job.problem.max_threads).for_bytes(job.touched_bytes()))) {}

  void run() const {
    if (const int64_t threads = per_stream(job_.threads); Partitioned::suits(job_, longest(), threads)) {
      partitioned_.run(list_streams(), threads);
      if (chunks_ == 1 && job_.direct()) return;
    } else {
      add_chunks();
      if (chunks_ == 1) return;
    }
    const int64_t pieces = ceil_div(group_bytes() * chunks_, kTaskBytes);
    job_.threads.for_bytes(streams() * group_bytes())
        .for_each(groups_.count() * pieces,
                  [&](int64_t task, int64_t) { merge_chunks(task / pieces, task % pieces, pieces); });
  }

 private:
  int64_t streams() const { return groups_.count() * chunks_; }
  int64_t longest() const { return ceil_div(job_.lookups, chunks_); }  // Of one slice's streams.
  int64_t group_bytes() const { return groups_.max_size() * job_.rows * job_.row_bytes(); }
  int64_t spares_per_group() const { return chunks_ - job_.direct(); }

  int64_t max_parts() const {
    if (groups_.max_size() > 1) return 1;
    const int64_t bytes = job_.touched_rows() * job_.row_bytes();
    // Every part reads all the ids, which is soon most of its work if the rows are narrow.
    const int64_t worthwhile = std::min(bytes / chunks_ / kTaskBytes, 8 + bytes / job_.lookups / 4);
    return std::clamp<int64_t>(worthwhile, 1, job_.rows);
  }

  // The threads that could share a partitioned stream.
  int64_t per_stream(const Threads& threads) const {
    return groups_.max_size() > 1 ? 1 : std::min({threads.count() / streams(), job_.rows, kMaxParts});
  }

  Range rows_of(int64_t group) const { return groups_[group] * job_.rows; }

  // The place of a row of the group, in the table of one of its chunks.
  char* locate(int64_t group, int64_t chunk, int64_t thread, int64_t row) const {
    if (chunk == 0 && job_.direct()) return job_.output + row * job_.row_bytes();
    char* spare = spares_[(spare_by_thread_ ? thread : group) * spares_per_group() + chunk - job_.direct()];
    return spare + (row - rows_of(group).begin) * job_.row_bytes();
  }

  std::vector<Stream> list_streams() const {
    std::vector<Stream> all;
    for (int64_t group = 0; group < groups_.count(); ++group) {
      const Range lookups = groups_[group] * job_.lookups, rows = rows_of(group);
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
        all.push_back({lookups.part(chunk, chunks_), rows, locate(group, chunk, 0, rows.begin), chunk == 0});
      }
    }
    return all;
  }

  void add_chunks() const {
    const int64_t parts = std::clamp<int64_t>(job_.threads.count() / streams(), 1, max_parts());
    job_.threads.for_each(streams() * parts, [&](int64_t task, int64_t thread) {
      add_chunk(task / parts / chunks_, task / parts % chunks_, task % parts, parts, thread);
    });
  }

  void add_chunk(int64_t group, int64_t chunk, int64_t part, int64_t parts, int64_t thread) const {
    Range decoded = groups_[group];
    Strides strides{job_.width, job_.width};
    if (groups_.share_ids()) {
      strides = {job_.width, job_.width, decoded.size(), job_.rows, job_.lookups};
      decoded.end = decoded.begin + 1;
    }
    const Range stream = (decoded * job_.lookups).part(chunk, chunks_);
    const Range rows = part_of_rows(job_, stream, rows_of(group), part, parts), elements = rows * job_.width;
    if (rows.size() == 0) return;
    char* tile = locate(group, chunk, thread, rows.begin);
    if (chunk == 0) {
      job_.open(tile, elements);
    } else {
      job_.loops.fill_identity(tile, elements.size());
    }
    strides.far_tile = rows.size() * job_.row_bytes() > kCoreCacheBytes;
    Entry block[kBlock];
    const bool goes_straight = groups_[group].size() == 1 && job_.values && job_.loops.scatter_straight &&
                               (parts == 1 || job_.selects());
    const int32_t* const first_id = job_.id_of(stream.begin);
    const Range own{rows.begin - rows_of(group).begin, rows.end - rows_of(group).begin};
    const auto entries_of = [&](Range lookups) {
      if (!goes_straight || lookups.size() > 1) return job_.loops.decode(job_.ids, lookups, rows, block);
      // Every thread decodes the pick of every stretch.
      const uint32_t row =
          count_from_start(first_id[lookups.begin - stream.begin], job_.ids.wrap) - own.begin;
      block[0] = {row, static_cast<uint32_t>(lookups.begin)};
      return Entries{block, row < own.size()};
    };
    accumulator_.add(thread, tile, 0, strides, stream, kBlock, entries_of, [&](Range lookups) {
      if (!goes_straight) return false;
      const auto add = [&](const void* values, const int32_t* ids, int64_t count) {
        return job_.loops.scatter_straight(tile, values, ids, count, own.size(), strides.far_tile);
      };
      const int32_t* const ids = first_id + (lookups.begin - stream.begin);
      const char* const values = job_.values + lookups.begin * job_.width * job_.loops.value_bytes;
      if (parts == 1) return add(values, ids, lookups.size());
      Selected selected;
      const int64_t count =
          job_.loops.parts.select(ids, values, lookups.size(), job_.ids.wrap, own, selected);
      return add(selected.values, selected.ids, count);
    });
    if (chunks_ == 1) job_.close(tile, elements);
  }

  void merge_chunks(int64_t group, int64_t piece, int64_t pieces) const {
    const Range rows = rows_of(group).part(piece, pieces), elements = rows * job_.width;
    if (rows.size() == 0) return;
    char* tile = locate(group, 0, 0, rows.begin);
    for (int64_t chunk = 1; chunk < chunks_; ++chunk) {
      job_.merge(tile, locate(group, chunk, 0, rows.begin), elements.size());
    }
    job_.close(tile, elements);
  }

  const Job& job_;
  const Groups groups_;
  const int64_t chunks_;
  const bool spare_by_thread_;
  const Slots spares_;
  const Accumulator accumulator_;
  const Partitioned partitioned_;
};

}  // namespace

void scatter_streamed(const Job& job, Scratch& scratch) {
  const Streamed method(job, scratch);
  if (!scratch.measuring()) method.run();
}

}  // namespace jgather
