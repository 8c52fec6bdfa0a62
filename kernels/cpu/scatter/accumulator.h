// Combines a stream of lookups into a tile, without the drift of a long float32 sum (common/drift.h).
#pragma once

#include <algorithm>
#include <cstring>

#include "common/drift.h"
#include "job.h"

namespace jgather {

class Accumulator {
 public:
  // For `tasks` streams of at most `longest` lookups, each of which updates at most `width` elements.
  Accumulator(const Job& job, Scratch& scratch, int64_t tasks, int64_t longest, int64_t width) : job_(job) {
    // No row can be hit more often than this.
    const int64_t hits = std::min(longest, job.problem.lookups);
    const bool rounds = job.problem.operation == Operation::kSum && job.problem.table_dtype != Dtype::kInt32;
    stretch_ = rounds ? stretch_for(hits) : INT64_MAX;
    const int64_t threads = std::min(job.problem.max_threads, tasks), capacity = longest / stretch_;
    moved_from_ = scratch.take_slots(threads, capacity * sizeof(Entry));
    moved_rows_ = scratch.take_slots(threads, capacity * width * job.loops.tile_bytes);
  }

  // `entries_of(range)` gives the entries for a range of at most `step` positions of `stream`.
  // `shortcut(range)` may combine them without entries, and says whether it has.
  template <typename EntriesOf, typename Shortcut = bool (*)(Range)>
  void add(
      int64_t thread, char* tile, int64_t first_value, const Strides& strides, Range stream, int64_t step,
      EntriesOf entries_of, Shortcut shortcut = [](Range) { return false; }) const {
    const int64_t width = strides.width, row_bytes = width * job_.loops.tile_bytes;
    Entry* moved = reinterpret_cast<Entry*>(moved_from_[thread]);
    int64_t moved_count = 0;
    for (int64_t at = stream.begin; at < stream.end;) {
      const Range stretch{at, at + std::min(stretch_, stream.end - at)};
      for (; at < stretch.end; at = std::min(at + step, stretch.end)) {
        const Range range{at, std::min(at + step, stretch.end)};
        if (!shortcut(range)) job_.combine(tile, first_value, entries_of(range), strides);
      }
      if (at == stream.end) break;
      const int64_t position = pick_in(stretch, stream);
      const Entries picked = entries_of(Range{position, position + 1});
      if (picked.count == 0) continue;
      const Entry entry{picked.data->row, static_cast<uint32_t>(moved_count * strides.slices)};
      for (int64_t slice = 0; slice < strides.slices; ++slice) {
        set_aside(thread, entry.lookup + slice, tile + (slice * strides.rows + entry.row) * row_bytes, width);
      }
      moved[moved_count++] = entry;
    }
    add_back(thread, tile, {moved, moved_count}, {width, width, strides.slices, strides.rows, 1});
  }

  void add(int64_t thread, char* tile, int64_t first_value, int64_t width, const Entry* entries,
           Range stream) const {
    add(thread, tile, first_value, {width, job_.width}, stream, stream.size(),
        [entries](Range range) { return Entries{entries + range.begin, range.size()}; });
  }

  // The steps of `add`, for threads that share a stream, and with it one thread's slot.
  int64_t stretch() const { return stretch_; }

  void set_aside(int64_t slot, int64_t place, char* row, int64_t width) const {
    const int64_t bytes = width * job_.loops.tile_bytes;
    std::memcpy(moved_rows_[slot] + place * bytes, row, bytes);
    job_.loops.fill_identity(row, width);
  }

  // Each entry has a row, and its place in the slot.
  void add_back(int64_t slot, char* tile, Entries moved, const Strides& strides) const {
    if (moved.count > 0) job_.loops.merge(tile, moved_rows_[slot], moved, strides);
  }

 private:
  const Job& job_;
  int64_t stretch_;
  Slots moved_from_;
  Slots moved_rows_;
};

}  // namespace jgather
