#include "hot_rows.h"

#include <utility>

#include "common/drift.h"

namespace jgather {

HotRows::HotRows(const Job& job, Scratch& scratch, int64_t window, int64_t least)
    : ids_(job.batch_ids()),
      window_(window),
      least_(least),
      samples_(job.problem.batch * job.lookups / window),
      seen_bits_(std::min(floor_log2(samples_ + 1) + 4, 32)),
      seen_(scratch.take<uint8_t>(int64_t{1} << seen_bits_)),
      hits_(scratch, samples_),
      repeats_(scratch.take<Entry>(samples_)) {}

// Most samples are the only one in their row. This drops them without a branch, which a map cannot do.
int64_t HotRows::sample_repeats() const {
  const Ids ids = ids_;
  const uint32_t window = window_, end = samples_ * window_;
  const int bits = seen_bits_;
  uint8_t* const seen = seen_;
  Entry* next = repeats_;
  std::fill_n(seen, int64_t{1} << bits, 0);
  const auto sample = [&](uint32_t lookup, uint32_t id, uint32_t row) {
    *next = {row, lookup};
    next += std::exchange(seen[hash_of_row(row, bits)], 1) & (id < ids.bound);
  };
  if (window == 1 && ids.columns == 1 && ids.wrap == 0 && end == ids.lookups) {
    // The ids are the rows, which halves the time when all are read.
    for (uint32_t at = 0; at < end; ++at) sample(at, ids.data[at], ids.data[at]);
    return next - repeats_;
  }
  for (uint32_t at = 0; at < end; at += window) {
    const uint32_t lookup = at + (hash_of_position(at) & (window - 1));
    const uint32_t id = count_from_start(ids.data[lookup], ids.wrap);
    sample(lookup, id, row_hit_by(ids, lookup, id));
  }
  return next - repeats_;
}

Entries HotRows::find() {
  const int64_t repeats = sample_repeats();
  hits_.reset(repeats);
  int64_t count = 0;
  for (int64_t i = 0; i < repeats; ++i) {
    const Entry entry = repeats_[count] = repeats_[i];
    count += ++hits_[entry.row] == least_ - 1;
  }
  return {repeats_, count};
}

}  // namespace jgather
