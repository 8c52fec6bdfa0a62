// A stable sort of entries by row, lowest digit first.
#pragma once

#include <algorithm>
#include <utility>

#include "counting_sort.h"

namespace jgather {

class RadixSort {
 public:
  // For `count` positions, and rows up to and including `rows`.
  RadixSort(Scratch& scratch, int64_t count, int64_t rows, int64_t max_threads)
      : count_(count),
        row_bits_(floor_log2(rows) + 1),
        digit_bits_(choose_digit_bits(rows, max_threads)),
        sorter_(scratch, count, std::min(int64_t{1} << digit_bits_, rows + 1), max_threads),
        buffers_{scratch.take<Entry>(count), scratch.take<Entry>(count)} {}

  // `entries_of` is as for CountingSort. The result lies in this sort's scratch, and has `total()` entries.
  template <typename EntriesOf>
  Entry* sort(const Threads& threads, EntriesOf entries_of) const {
    Entry *sorted = buffers_[0], *next = buffers_[1];
    for (int shift = 0; shift < row_bits_; shift += digit_bits_) {
      const auto unsorted = [&](Range range, Entry* block) {
        return shift == 0 ? entries_of(range, block) : Entries{sorted + range.begin, range.size()};
      };
      const auto digit = [shift, mask = (1u << digit_bits_) - 1](Entry entry) {
        return entry.row >> shift & mask;
      };
      sorter_.sort(threads, shift == 0 ? count_ : total(), unsorted, digit, UINT32_MAX, next);
      std::swap(sorted, next);
    }
    return sorted;
  }

  int64_t total() const { return sorter_.total(); }

  // The half of the scratch that `sort` has finished with.
  Entry* spare(const Entry* sorted) const { return buffers_[sorted == buffers_[0]]; }

 private:
  static constexpr int kMaxDigitBits = 11, kMaxLoneDigitBits = 15;

  // One pass is quicker than two, as long as each thread has several entries for each of its counters.
  int choose_digit_bits(int64_t rows, int64_t max_threads) const {
    if (row_bits_ <= kMaxLoneDigitBits && count_ >= 4 * (rows + 1) * max_threads) return row_bits_;
    return ceil_div(row_bits_, ceil_div(row_bits_, std::clamp(floor_log2(count_), 4, kMaxDigitBits)));
  }

  int64_t count_;
  int row_bits_;
  int digit_bits_;
  CountingSort sorter_;
  Entry* buffers_[2];
};

// Calls `visit(position)` for each of these sorted entries that is the first of its row. The changes of row
// are marked first, so that no branch and no store's address waits for a comparison.
template <typename Visit>
void for_each_new_row(const Entry* sorted, Range positions, Visit visit) {
  for (int64_t first = positions.begin; first < positions.end; first += 64) {
    uint64_t changes = 0;
    for (int64_t i = std::min(first + 64, positions.end); i-- > first;) {
      changes = 2 * changes + (i == 0 || sorted[i].row != sorted[i - 1].row);
    }
    for (; changes; changes &= changes - 1) visit(first + __builtin_ctzll(changes));
  }
}

}  // namespace jgather
