// A stable parallel counting sort of entries.
#pragma once

#include <algorithm>
#include <utility>

#include "ids.h"
#include "memory.h"
#include "threads.h"

namespace jgather {

class CountingSort {
 public:
  // For at most `count` positions.
  CountingSort(Scratch& scratch, int64_t count, int64_t buckets, int64_t max_threads)
      : buckets_(buckets),
        pieces_(std::clamp<int64_t>(count / std::max(kMinPiece, 4 * buckets), 1, max_threads)),
        cursors_(scratch.take_slots(pieces_, buckets * sizeof(uint32_t))),
        starts_(scratch.take<uint32_t>(buckets + 1)) {}

  // Sorts by `bucket_of(entry)`, and keeps only the bits of each row that are in `row_mask`.
  // `entries_of(range, block)` gives the entries for at most kBlock of the `count` positions, and may put
  // them in `block`. It is asked for each range twice.
  template <typename EntriesOf, typename BucketOf>
  void sort(const Threads& threads, int64_t count, EntriesOf entries_of, BucketOf bucket_of,
            uint32_t row_mask, Entry* sorted) const {
    const int64_t pieces = std::min(pieces_, threads.count());
    const auto for_each_entry = [&](int64_t piece, auto visit) {
      const Range range = Range{0, count}.part(piece, pieces);
      Entry block[kBlock];
      for (int64_t at = range.begin; at < range.end; at += kBlock) {
        const Entries entries = entries_of(Range{at, std::min(at + kBlock, range.end)}, block);
        for (int64_t i = 0; i < entries.count; ++i) visit(entries.data[i]);
      }
    };
    threads.for_each(pieces, [&](int64_t piece, int64_t) {
      uint32_t* counts = cursors(piece);
      std::fill_n(counts, buckets_, 0);
      for_each_entry(piece, [=](Entry entry) { ++counts[bucket_of(entry)]; });
    });
    uint32_t total = 0;
    for (int64_t bucket = 0; bucket < buckets_; ++bucket) {
      starts_[bucket] = total;
      for (int64_t piece = 0; piece < pieces; ++piece) total += std::exchange(cursors(piece)[bucket], total);
    }
    starts_[buckets_] = total;
    threads.for_each(pieces, [&](int64_t piece, int64_t) {
      uint32_t* next = cursors(piece);
      for_each_entry(piece, [=](Entry entry) {
        Entry* place = sorted + next[bucket_of(entry)]++;
        *place = {entry.row & row_mask, entry.lookup};
        prefetch(place, kCacheLine);
      });
    });
  }

  // Where a bucket lies after `sort`.
  Range bucket(int64_t index) const { return {starts_[index], starts_[index + 1]}; }
  int64_t total() const { return starts_[buckets_]; }

 private:
  static constexpr int64_t kMinPiece = 16384;

  uint32_t* cursors(int64_t piece) const { return reinterpret_cast<uint32_t*>(cursors_[piece]); }

  int64_t buckets_;
  int64_t pieces_;
  Slots cursors_;
  uint32_t* starts_;
};

}  // namespace jgather
