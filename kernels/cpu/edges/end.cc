#include "end.h"

#include <algorithm>
#include <atomic>

namespace jgather {
namespace {

// A pass over ids is so quick that only a long one is worth sharing.
constexpr int64_t kIdsPerTask = 1 << 14;
constexpr int64_t kShortRow = 16;  // In edges.

template <typename Body>
void for_each_part(const Threads& threads, Range whole, int64_t ids, Body body) {
  const int64_t parts = std::min(ceil_div(ids, kIdsPerTask), whole.size());
  threads.for_each(parts, [&](int64_t part, int64_t) { body(whole.part(part, parts)); });
}

// Whether none of these ids is above the next. It has no branch, so that it is vectorised.
bool never_falls(const int32_t* ids, Range positions) {
  int32_t falls = 0;
  for (int64_t at = positions.begin; at < positions.end; ++at) falls |= -(ids[at] > ids[at + 1]);
  return !falls;
}

}  // namespace

End::End(Indexing indexing, const void* index, int64_t rows, bool wraps, int64_t edges)
    : indexing_(indexing),
      index_(static_cast<const int32_t*>(index)),
      rows_(rows),
      wrap_(wraps ? rows : 0),
      edges_(edges),
      by_run_(std::max<int64_t>(run(), 1)) {}

End End::without_offsets(const Threads& threads, Scratch& scratch) const {
  if (indexing_ != Indexing::kOffsets) return *this;
  uint32_t* starts = scratch.take<uint32_t>(start_count());
  int32_t* ids = scratch.take<int32_t>(edges_);
  if (!scratch.measuring()) {
    find_starts(threads, starts);
    std::fill_n(ids, starts[0], -1);
    for_each_part(threads, {0, rows_}, edges_, [=](Range rows) {
      const int64_t end = starts[rows.end];
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        // Writing past a short row's end, where later rows write again, spares a mispredicted branch.
        const bool is_short = starts[row + 1] - starts[row] <= kShortRow && starts[row] + kShortRow <= end;
        is_short ? void(std::fill_n(ids + starts[row], kShortRow, row))
                 : std::fill(ids + starts[row], ids + starts[row + 1], row);
      }
    });
  }
  return End(Indexing::kIds, ids, rows_, false, edges_);
}

Entries End::decode(Decode decode_ids, Range edges, Entry* entries) const {
  if (has_ids()) return decode_ids(as_slice(), edges, {0, rows_}, entries);
  for (uint32_t edge = edges.begin; edge < edges.end; ++edge) {
    entries[edge - edges.begin] = {by_run_.divide(edge), edge};
  }
  return {entries, edges.size()};
}

bool End::find_rows(Range edges, uint32_t* __restrict rows, int32_t* __restrict has_row) const {
  const int64_t count = edges.size();
  if (!has_ids()) {
    for (int64_t i = 0; i < count; ++i) rows[i] = by_run_.divide(edges.begin + i), has_row[i] = -1;
    return true;
  }
  const int32_t* const ids = index_ + edges.begin;
  const uint32_t bound = rows_, wrap = wrap_;
  int32_t all = -1;
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t row = count_from_start(ids[i], wrap);
    all &= has_row[i] = -(row < bound);
    rows[i] = row & has_row[i];
  }
  return all;
}

int64_t End::count_with_rows(Range edges) const {
  return std::count_if(
      index_ + edges.begin, index_ + edges.end,
      [rows = uint32_t(rows_), wrap = wrap_](int32_t id) { return count_from_start(id, wrap) < rows; });
}

bool End::has_bad_id(bool marks_padding) const {
  const uint32_t rows = rows_;
  const int32_t excused = marks_padding ? INT32_MIN : 0;
  int32_t is_bad = 0;
  for (int64_t edge = 0; edge < edges_; ++edge) {
    is_bad |= -(count_from_start(index_[edge], wrap_) >= rows) & -(index_[edge] != excused);
  }
  return is_bad;
}

bool End::is_in_order(const Threads& threads) const {
  if (!has_ids()) return true;
  // Most ids that are out of order show it at once, before any thread is woken.
  if ((wrap_ && index_[0] < 0) || !never_falls(index_, {0, std::min(kBlock, edges_ - 1)})) return false;
  std::atomic<bool> in_order = true;
  for_each_part(threads, {0, edges_ - 1}, edges_ / 4 + 1, [&](Range part) {
    if (in_order && !never_falls(index_, part)) in_order = false;
  });
  return in_order;
}

void End::find_starts(const Threads& threads, uint32_t* starts) const {
  if (has_ids()) return find_starts_of_ids(threads, starts);
  if (indexing_ == Indexing::kRuns) return;
  // Offsets are nearly always in order, and these two loops work on vectors.
  const int32_t *const offsets = index_, edges = edges_;
  const int64_t rows = rows_;
  uint32_t any_falls = 0;
  for (int64_t row = 0; row < rows; ++row) starts[row] = std::clamp(offsets[row], 0, edges);
  for (int64_t row = 1; row < rows; ++row) any_falls |= offsets[row] < offsets[row - 1];
  for (int64_t row = 1; any_falls && row < rows; ++row) starts[row] = std::max(starts[row], starts[row - 1]);
  starts[rows] = edges;
}

// A part of the edges writes the starts of the rows after the last id before it, up to its own last id.
void End::find_starts_of_ids(const Threads& threads, uint32_t* starts) const {
  const int32_t* ids = index_;
  const auto first_from = [&](int64_t row) { return std::lower_bound(ids, ids + edges_, row) - ids; };
  const Range kept{first_from(0), first_from(rows_)};
  const auto rows_begun = [&](int64_t edge) { return edge == kept.begin ? 0 : ids[edge - 1] + 1; };
  for_each_part(threads, kept, kept.size(), [&](Range part) {
    const Range rows{rows_begun(part.begin), rows_begun(part.end)};
    std::fill(starts + rows.begin, starts + rows.end, UINT32_MAX);
    const int64_t first = std::max<int64_t>(part.begin, first_from(rows.begin));
    for (int64_t edge = part.end - 1; edge >= first; --edge) starts[ids[edge]] = edge;
    for (int64_t row = rows.end - 2; row >= rows.begin; --row)
      starts[row] = std::min(starts[row], starts[row + 1]);
  });
  std::fill(starts + rows_begun(kept.end), starts + rows_ + 1, kept.end);
}

}  // namespace jgather
