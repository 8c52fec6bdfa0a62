// A stable parallel counting sort of entries.
#pragma once

#include <algorithm>
#include <numeric>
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
    count_buckets(threads, count, entries_of, bucket_of);
    place(threads, count, entries_of, bucket_of, [=](Entries entries, const uint32_t* places) {
      for (int64_t i = 0; i < entries.count; ++i) {
        sorted[places[i]] = {entries.data[i].row & row_mask, entries.data[i].lookup};
        prefetch(sorted + places[i], kCacheLine);
      }
    });
  }

  // The two halves of `sort`, for a caller that moves something other than entries.
  template <typename EntriesOf, typename BucketOf>
  void count_buckets(const Threads& threads, int64_t count, EntriesOf entries_of, BucketOf bucket_of) const {
    threads.for_each(pieces(threads), [&](int64_t piece, int64_t) {
      uint32_t* counts = cursors(piece);
      std::fill_n(counts, buckets_, 0);
      for_each_block(Range{0, count}.part(piece, pieces(threads)), entries_of, [=](Entries entries) {
        if (share_a_bucket(entries, bucket_of)) {
          counts[bucket_of(entries.data[0])] += entries.count;
        } else {
          for (int64_t i = 0; i < entries.count; ++i) ++counts[bucket_of(entries.data[i])];
        }
      });
    });
    start_cursors(pieces(threads));
  }

  // Calls `put(entries, places)` for each block of entries, with their places in the sorted order.
  template <typename EntriesOf, typename BucketOf, typename Put>
  void place(const Threads& threads, int64_t count, EntriesOf entries_of, BucketOf bucket_of, Put put) const {
    threads.for_each(pieces(threads), [&](int64_t piece, int64_t) {
      uint32_t* next = cursors(piece);
      for_each_block(Range{0, count}.part(piece, pieces(threads)), entries_of, [=](Entries entries) {
        uint32_t places[kBlock];
        if (share_a_bucket(entries, bucket_of)) {
          uint32_t& cursor = next[bucket_of(entries.data[0])];
          std::iota(places, places + entries.count, std::exchange(cursor, cursor + entries.count));
        } else {
          for (int64_t i = 0; i < entries.count; ++i) places[i] = next[bucket_of(entries.data[i])]++;
        }
        put(entries, places);
      });
    });
  }

  // Where a bucket lies after `sort`.
  Range bucket(int64_t index) const { return {starts_[index], starts_[index + 1]}; }
  int64_t total() const { return starts_[buckets_]; }

 private:
  static constexpr int64_t kMinPiece = 8192;

  template <typename EntriesOf, typename Visit>
  static void for_each_block(Range range, EntriesOf entries_of, Visit visit) {
    Entry block[kBlock];
    for (int64_t at = range.begin; at < range.end; at += kBlock)
      visit(entries_of(Range{at, std::min(at + kBlock, range.end)}, block));
  }

  // As most blocks of sorted ids do. Each step of their one counter would wait for the step before.
  template <typename BucketOf>
  static bool share_a_bucket(Entries entries, BucketOf bucket_of) {
    if (entries.count == 0) return false;
    const uint32_t bucket = bucket_of(entries.data[0]);
    uint32_t differences = bucket ^ bucket_of(entries.data[entries.count - 1]);
    if (differences) return false;
    for (int64_t i = 1; i < entries.count; ++i) differences |= bucket ^ bucket_of(entries.data[i]);
    return !differences;
  }

  // Turns counts into first places. No thread shares this, so the loops over pieces work on vectors.
  void start_cursors(int64_t pieces) const {
    uint32_t* const starts = starts_;
    const int64_t buckets = buckets_;
    std::fill_n(starts, buckets + 1, 0);
    for (int64_t piece = 0; piece < pieces; ++piece) {
      uint32_t* const own = cursors(piece);
      for (int64_t bucket = 0; bucket < buckets; ++bucket)
        starts[bucket] += std::exchange(own[bucket], starts[bucket]);
    }
    uint32_t total = 0;
    for (int64_t bucket = 0; bucket <= buckets; ++bucket) total += std::exchange(starts[bucket], total);
    for (int64_t piece = 0; piece < pieces; ++piece) {
      uint32_t* const own = cursors(piece);
      for (int64_t bucket = 0; bucket < buckets; ++bucket) own[bucket] += starts[bucket];
    }
  }

  int64_t pieces(const Threads& threads) const { return std::min(pieces_, threads.count()); }
  uint32_t* cursors(int64_t piece) const { return reinterpret_cast<uint32_t*>(cursors_[piece]); }

  int64_t buckets_;
  int64_t pieces_;
  Slots cursors_;
  uint32_t* starts_;
};

}  // namespace jgather
