// Finds the rows that many lookups hit, from a sample of the ids.
//
// A sum loses accuracy only in such rows, so they can be given care that would be too slow for all. The
// sample depends on the lookups' positions alone (common/drift.h), so it is the same on every run.
#pragma once

#include <algorithm>

#include "job.h"

namespace jgather {

inline uint32_t hash_of_row(uint32_t row, int bits) { return row * 0x9e3779b1u >> (32 - bits); }

// The row that a lookup with this id hits, both numbered as for `Job::batch_ids()`. The id must be in range.
inline uint32_t row_hit_by(const Ids& ids, uint32_t lookup, uint32_t id) {
  const uint32_t columns = ids.columns, lookups = ids.lookups;
  const uint32_t row = columns == 1 ? id : id * columns + lookup % columns;
  return lookup < lookups ? row : row + lookup / lookups * static_cast<uint32_t>(ids.rows);
}

// A number for each of some rows, by open addressing.
class RowMap {
 public:
  RowMap(Scratch& scratch, int64_t most_rows)
      : cells_(scratch.take<Cell>(int64_t{1} << bits_for(most_rows))) {}

  // Empties the map, which then has room for so many rows.
  void reset(int64_t rows) {
    bits_ = bits_for(rows);
    std::fill_n(cells_, int64_t{1} << bits_, Cell{kNoRow, 0});
  }

  // Starts at 0.
  uint32_t& operator[](uint32_t row) {
    Cell& cell = cell_of(row);
    cell.row = row;
    return cell.number;
  }

  uint32_t number_of(uint32_t row) const { return cell_of(row).number; }

 private:
  struct Cell {
    uint32_t row, number;
  };
  static constexpr uint32_t kNoRow = UINT32_MAX;

  static int bits_for(int64_t rows) { return floor_log2(std::max<int64_t>(rows, 1)) + 2; }

  Cell& cell_of(uint32_t row) const {
    uint32_t at = hash_of_row(row, bits_);
    // One branch for both tests, which is nearly always predicted.
    while (std::min(cells_[at].row ^ row, cells_[at].row ^ kNoRow) != 0) at = (at + 1) & ((1u << bits_) - 1);
    return cells_[at];
  }

  Cell* cells_;
  int bits_ = 0;
};

class HotRows {
 public:
  // Samples one lookup in each `window`, a power of two. A row is hot if `least` of the samples hit it, which
  // is 2 or more, and now and then if one fewer do.
  HotRows(const Job& job, Scratch& scratch, int64_t window, int64_t least);

  // The most hot rows that there can be.
  static int64_t capacity_for(int64_t lookups, int64_t window, int64_t least) {
    return lookups / window / (least - 1);
  }

  // Each hot row, with one lookup that hits it. Both are numbered as for `job.batch_ids()`.
  Entries find();

 private:
  // Returns how many of the samples may not be the first to hit their row, having put them in `repeats_`.
  int64_t sample_repeats() const;

  const Ids ids_;
  const int64_t window_, least_, samples_;
  const int seen_bits_;
  uint8_t* const seen_;  // By the hash of a row.
  RowMap hits_;
  Entry* const repeats_;
};

}  // namespace jgather
