#include "hot_rows.h"

#include "common/drift.h"

namespace jgather {

HotRows::HotRows(const Job& job, Scratch& scratch, int64_t window, int64_t least)
    : ids_(job.batch_ids()),
      window_(window),
      least_(least),
      samples_(job.problem.batch * job.lookups / window),
      hits_(scratch, samples_),
      found_(scratch.take<Entry>(capacity())) {}

Entries HotRows::find() {
  hits_.reset(samples_);
  const Range stream{0, samples_ * window_};
  const uint32_t columns = ids_.columns, lookups = ids_.lookups;
  int64_t count = 0;
  for (int64_t at = 0; at < stream.end; at += window_) {
    const uint32_t lookup = pick_in({at, at + window_}, stream);
    const uint32_t id = count_from_start(ids_.data[lookup], ids_.wrap);
    if (id >= ids_.bound) continue;
    uint32_t row = columns == 1 ? id : id * columns + lookup % columns;
    if (lookup >= lookups) row += lookup / lookups * ids_.rows;
    if (++hits_[row] == least_) found_[count++] = {row, lookup};
  }
  return {found_, count};
}

}  // namespace jgather
