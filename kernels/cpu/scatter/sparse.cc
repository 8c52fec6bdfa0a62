// Updates a few rows of a table in place, or of a table of zeros, in time and memory that follow the lookups.
//
// Repeats must meet each other, in at least float32, before a row is rounded. So the lookups are sorted by
// row, the distinct rows are dealt into tiles, and a task opens a tile's rows, combines their lookups and
// rounds them back. A few hundred lookups need no sort, and those that are alone in their row no tile.
#include <algorithm>
#include <cstring>

#include "accumulator.h"
#include "common/radix_sort.h"
#include "hot_rows.h"

namespace jgather {
namespace {

// A tile has no more rows than this, so that narrow rows still make several tasks.
constexpr int64_t kMaxTileRows = 1024;

class Sparse {
 public:
  Sparse(const Job& job, Scratch& scratch)
      : job_(job),
        lookups_(job.problem.batch * job.lookups),
        tile_rows_(std::clamp<int64_t>(kTileBytes / job.row_bytes(), 1, std::min(lookups_, kMaxTileRows))),
        max_tiles_(ceil_div(lookups_, tile_rows_)),
        sorter_(scratch, lookups_, job.problem.batch * job.rows, job.problem.max_threads),
        distinct_rows_(scratch.take<Entry>(lookups_)),
        tile_starts_(scratch.take<uint32_t>(max_tiles_ + 1)),
        tiles_(
            scratch.take_slots(std::min(job.problem.max_threads, max_tasks()), tile_rows_ * job.row_bytes())),
        accumulator_(job, scratch, max_tasks(), std::min(lookups_, tile_rows_ * job.problem.lookups),
                     job.width),
        hits_(scratch, map_room()) {}

  void run() {
    job_.skip({0, job_.slices * job_.rows * job_.width});
    const bool are_few = lookups_ <= std::min(kBlock, tile_rows_) && job_.threads.count() == 1;
    if (are_few && job_.values && job_.loops.scatter_rounding) {
      return job_.threads.for_each(1, [this](int64_t, int64_t) { update_few(); });
    }
    sort_by_row();
    const int64_t distinct = deal_into_tiles(), tiles = ceil_div(distinct, tile_rows_);
    job_.threads.for_each(tiles * job_.problem.outer, [&](int64_t task, int64_t thread) {
      const int64_t tile = task % tiles;
      update(tile, std::min(tile_rows_, distinct - tile * tile_rows_), task / tiles, thread);
    });
  }

 private:
  int64_t max_tasks() const { return max_tiles_ * job_.problem.outer; }
  int64_t map_room() const { return std::min(2 * lookups_, kBlock); }

  // Moves the entries whose row has a hash of its own to the front, and the others to `suspects`, without a
  // branch. Returns how many stay.
  static int64_t sift(Entry* entries, int64_t count, Entry* suspects) {
    constexpr int kSpareBits = 5;
    const int bits = floor_log2(count | 1) + kSpareBits;
    uint8_t hits[kBlock << kSpareBits];  // A bit for each of the last eight.
    std::memset(hits, 0, 1 << bits);
    for (int64_t i = 0; i < count; ++i) {
      uint8_t& own = hits[hash_of_row(entries[i].row, bits)];
      own = 2 * own + 1;
    }
    int64_t singles = 0;
    for (int64_t i = 0; i < count; ++i) {
      const Entry entry = entries[singles] = suspects[i - singles] = entries[i];
      singles += hits[hash_of_row(entry.row, bits)] == 1;
    }
    return singles;
  }

  // Gives the same bits as the sort would.
  void update_few() {
    constexpr uint32_t kFirstSlot = kBlock + 1;  // More than any number of hits.
    Entry block[kBlock], repeats[kBlock];
    const int64_t count =
        job_.loops.decode(job_.batch_ids(), {0, lookups_}, {0, job_.problem.batch * job_.rows}, block).count;
    if (job_.problem.batch > 1) {
      for (int64_t i = 0; i < count; ++i) block[i] = job_.with_outer_slices(block[i]);
    }
    uint32_t singles = sift(block, count, repeats), repeated = 0, distinct = 0;
    const int64_t suspects = count - singles;
    hits_.reset(std::min(2 * suspects, map_room()));
    for (int64_t i = 0; i < suspects; ++i) ++hits_[repeats[i].row];
    for (int64_t i = 0; i < suspects; ++i) {
      const Entry entry = repeats[i];
      uint32_t& number = hits_[entry.row];
      if (number == 1) {
        block[singles++] = entry;
        continue;
      }
      if (number < kFirstSlot)
        distinct_rows_[distinct] = {entry.row, distinct}, number = kFirstSlot + distinct++;
      repeats[repeated++] = {number - kFirstSlot, entry.lookup};
    }
    entries_ = repeats, tile_starts_[0] = 0, tile_starts_[1] = repeated;
    const int64_t bytes = job_.width * job_.loops.table_bytes;
    for (int64_t outer = 0; outer < job_.problem.outer; ++outer) {
      job_.loops.scatter_rounding(job_.output + outer * job_.rows * bytes,
                                  job_.values + outer * job_.lookups * bytes, {block, singles},
                                  {job_.width, job_.width});
      if (distinct) update(0, distinct, outer, 0);
    }
  }

  void sort_by_row() {
    const Ids ids = job_.batch_ids();
    const Range rows{0, job_.problem.batch * job_.rows};
    entries_ = sorter_.sort(
        job_.threads, [&](Range range, Entry* block) { return job_.loops.decode(ids, range, rows, block); });
  }

  // Renumbers each entry's row within its tile, and returns the number of distinct rows.
  int64_t deal_into_tiles() const {
    const int64_t total = sorter_.total();
    int64_t distinct = 0, tiles = 0, slot = tile_rows_ - 1, previous = -1;
    for (int64_t i = 0; i < total; ++i) {
      Entry& entry = entries_[i];
      const Entry in_arrays = job_.with_outer_slices(entry);
      if (entry.row != previous) {
        previous = entry.row;
        if (++slot == tile_rows_) slot = 0, tile_starts_[tiles++] = i;
        distinct_rows_[distinct++] = {in_arrays.row, static_cast<uint32_t>(slot)};
      }
      entry = {static_cast<uint32_t>(slot), in_arrays.lookup};
    }
    tile_starts_[tiles] = total;
    return distinct;
  }

  void update(int64_t index, int64_t row_count, int64_t outer, int64_t thread) const {
    const Entries rows{distinct_rows_ + index * tile_rows_, row_count};
    const int64_t width = job_.width, bytes = width * job_.loops.table_bytes;
    char *const table = job_.output + outer * job_.rows * bytes, *const tile = tiles_[thread];
    for (int64_t slot = 0; slot < row_count; ++slot) {
      for (int64_t at = 0; at < bytes; at += kCacheLine) prefetch(table + rows.data[slot].row * bytes + at);
    }
    if (job_.adds_table_last) {
      job_.loops.fill_identity(tile, row_count * width);
    } else {
      job_.loops.widen_rows(tile, table, rows, width);
    }
    accumulator_.add(thread, tile, outer * job_.lookups * width, width, entries_,
                     {tile_starts_[index], tile_starts_[index + 1]});
    if (job_.adds_table_last) {
      job_.loops.merge(table, tile, rows, {width, width});
    } else {
      job_.loops.narrow_rows(table, tile, rows, width);
    }
  }

  const Job& job_;
  const int64_t lookups_;  // Of one outer slice of every batch entry.
  const int64_t tile_rows_;
  const int64_t max_tiles_;
  const RadixSort sorter_;
  Entry* entries_ = nullptr;
  Entry* const distinct_rows_;  // Each with its row of a tile.
  uint32_t* const tile_starts_;
  const Slots tiles_;
  const Accumulator accumulator_;
  RowMap hits_;
};

}  // namespace

void scatter_sparse(const Job& job, Scratch& scratch) {
  Sparse method(job, scratch);
  if (!scratch.measuring()) method.run();
}

}  // namespace jgather
