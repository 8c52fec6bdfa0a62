// Which row each edge touches at one of its ends. Ids and offsets may hold any values.
#pragma once

#include "common/ids.h"
#include "problem.h"

namespace jgather {

class End {
 public:
  End(Indexing indexing, const void* index, int64_t rows, bool wraps, int64_t edges);

  int64_t rows() const { return rows_; }
  bool has_ids() const { return indexing_ == Indexing::kIds; }
  const int32_t* ids() const { return index_; }
  // For runs, it has no data, and the lookups of one row.
  Ids as_slice() const { return {index_, rows_, wrap_, 1, has_ids() ? edges_ : run(), rows_, 1}; }

  // The same end with ids in place of offsets, so that `row` works.
  End without_offsets(const Threads& threads, Scratch& scratch) const;

  // Calls `visit(row_of)` with the function from an edge to its row, or to at least `rows()` if it has none.
  template <typename Visit>
  auto with_rows(Visit visit) const {
    if (!has_ids()) return visit([by_run = by_run_](uint32_t edge) { return by_run.divide(edge); });
    return visit([ids = index_, wrap = wrap_](uint32_t edge) { return count_from_start(ids[edge], wrap); });
  }

  uint32_t row(int64_t edge) const {
    return with_rows([edge](auto row_of) { return row_of(edge); });
  }

  // Writes an entry for each of `edges` that has a row.
  Entries decode(Decode decode_ids, Range edges, Entry* entries) const;

  // Writes the row of each of `edges`, or 0, and whether it has one. Returns whether all do.
  bool find_rows(Range edges, uint32_t* rows, int32_t* has_row) const;

  // For an end with ids.
  int64_t count_with_rows(Range edges) const;

  // Whether an id names no row, and is not the mark of padding either.
  bool has_bad_id(bool marks_padding) const;

  // Whether each row's edges are consecutive, and the rows come in order.
  bool is_in_order(const Threads& threads) const;

  // For an end in order: writes each row's first edge, and then the end of the last row. Runs need none.
  void find_starts(const Threads& threads, uint32_t* starts) const;
  int64_t start_count() const { return indexing_ == Indexing::kRuns ? 0 : rows_ + 1; }
  int64_t run() const { return edges_ / rows_; }

 private:
  void find_starts_of_ids(const Threads& threads, uint32_t* starts) const;

  Indexing indexing_;
  const int32_t* index_;
  int64_t rows_;
  uint32_t wrap_;
  int64_t edges_;
  Divider by_run_;
};

}  // namespace jgather
