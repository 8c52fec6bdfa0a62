// Finds the distinct rows among some ids, and the lookups of each.
#include <algorithm>
#include <numeric>

#include "common/radix_sort.h"
#include "job.h"

namespace jgather {
namespace {

// Sorting a lookup takes as long as a pass over this many bytes.
constexpr int64_t kBytesPerLookup = 32;
constexpr int64_t kLeastLookupsPerPart = 8192;

}  // namespace

void group_ids(const RowProblem& problem, const Buffers& buffers, const Threads& all_threads,
               Scratch& scratch) {
  const int64_t lookups = problem.lookups, slots = problem.slots;
  const uint32_t no_row = problem.rows;
  const RadixSort sorter(scratch, lookups, no_row, problem.max_threads);
  int64_t* const slots_before = scratch.take<int64_t>(problem.max_threads + 1);
  if (scratch.measuring()) return;

  const Threads threads = all_threads.for_bytes(lookups * kBytesPerLookup);
  const auto* ids = static_cast<const uint32_t*>(buffers.inputs[0]);
  const Entry* sorted = sorter.sort(threads, [=](Range range, Entry* block) {
    for (int64_t i = range.begin; i < range.end; ++i) {
      block[i - range.begin] = {std::min(ids[i], no_row), static_cast<uint32_t>(i)};
    }
    return Entries{block, range.size()};
  });
  const int64_t kept =
      std::partition_point(sorted, sorted + lookups, [=](Entry entry) { return entry.row < no_row; }) -
      sorted;

  auto* rows = static_cast<uint32_t*>(buffers.output);
  uint32_t *starts = rows + slots, *order = starts + slots + 1;
  const int64_t parts = std::clamp<int64_t>(lookups / kLeastLookupsPerPart, 1, threads.count());
  threads.for_each(parts, [&](int64_t part, int64_t) {
    const Range all = Range{0, lookups}.part(part, parts), own = Range{0, kept}.part(part, parts);
    for (int64_t i = all.begin; i < all.end; ++i) order[i] = sorted[i].lookup;
    uint32_t changes = own.begin == 0 && own.end > 0;
    for (int64_t i = std::max<int64_t>(own.begin, 1); i < own.end; ++i)
      changes += sorted[i].row != sorted[i - 1].row;
    slots_before[part + 1] = changes;
  });
  slots_before[0] = 0;
  std::partial_sum(slots_before, slots_before + parts + 1, slots_before);
  threads.for_each(parts, [&](int64_t part, int64_t) {
    int64_t slot = slots_before[part];
    for_each_new_row(sorted, Range{0, kept}.part(part, parts), [&](int64_t start) {
      starts[slot] = start;
      rows[slot++] = sorted[start].row;
    });
    const Range spare = Range{slots_before[parts], slots}.part(part, parts);
    std::fill(rows + spare.begin, rows + spare.end, no_row);
    std::fill(starts + spare.begin, starts + spare.end, kept);
  });
  starts[slots] = kept;
}

}  // namespace jgather
