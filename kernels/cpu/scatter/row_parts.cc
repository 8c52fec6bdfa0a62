#include "row_parts.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace jgather {
namespace {

// A sample is short runs of lookups, evenly spaced. It repays itself only in a much longer stream.
constexpr int64_t kRun = kCacheLine / sizeof(int32_t), kRuns = 256;
constexpr int64_t kLeastSampledStream = 16 * kRun * kRuns;

// Each round of a partitioned stream has a sample of its own, with a run for so many bytes of values.
constexpr int64_t kBytesPerRun = 16 << 10, kLeastRuns = 32;

// Opening or fetching this many rows takes as long as one lookup.
constexpr double kRowsPerLookup = 4;

// Equal ranges of rows are kept unless one exceeds its share by more than the sample's noise: so many
// standard deviations.
constexpr double kTolerance = 3;

// For the same reason, a cut is not sought more exactly than this share of a part.
constexpr double kPrecision = 1.0 / 32;

class Sample {
 public:
  Sample(const Job& job, Range stream, Range rows, int64_t runs)
      : loops_(job.loops.parts), rows_(rows.size()) {
    for (int64_t run = 0; run < runs; ++run) prefetch(job.id_of(stream.part(run, runs).begin));
    for (int64_t run = 0; run < runs; ++run) {
      const int64_t begin = stream.part(run, runs).begin;
      Entry block[kRun];
      const Entries entries = job.loops.decode(job.ids, {begin, begin + kRun}, rows, block);
      for (int64_t i = 0; i < entries.count; ++i) hits_[count_++] = entries.data[i].row;
    }
    row_work_ = kRun * runs / kRowsPerLookup / stream.size();
  }

  void count_all_rows() { costly_ = {0, rows_}; }

  // Those between the least and the greatest hit. No more can be fetched than there are lookups.
  void count_hit_rows() {
    if (count_ == 0) return;
    int32_t least = hits_[0], greatest = hits_[0];
    for (int64_t i = 0; i < count_; ++i)
      least = std::min(least, hits_[i]), greatest = std::max(greatest, hits_[i]);
    costly_ = {least, greatest + 1};
    row_work_ = std::min(row_work_, static_cast<double>(count_) / costly_.size());
  }

  // Each part's first row, and then the number of rows.
  void cut(int64_t parts, int32_t* cuts) const {
    for (int64_t part = 0; part <= parts; ++part) cuts[part] = rows_ * part / parts;
    const double total = work_below(rows_);
    if (is_even(parts, cuts, total)) return;
    bisect({0, rows_}, 0, parts, parts / total, {1, parts}, cuts);
  }

 private:
  bool is_even(int64_t parts, const int32_t* cuts, double total) const {
    const double most = total / parts + kTolerance * std::sqrt(static_cast<double>(count_) / parts);
    double before = 0;
    for (int64_t part = 1; part <= parts; ++part) {
      const double after = work_below(cuts[part]);
      if (after - before > most) return false;
      before = after;
    }
    return true;
  }

  // Finds the `wanted` cuts, which lie in `rows`. Below its two ends is the work of `low` and `high` parts.
  void bisect(Range rows, double low, double high, double parts_per_work, Range wanted, int32_t* cuts) const {
    if (wanted.size() == 0) return;
    if (rows.size() == 1 || high - low <= kPrecision) {
      for (int64_t part = wanted.begin; part < wanted.end; ++part) {
        cuts[part] = part - low <= high - part ? rows.begin : rows.end;
      }
      return;
    }
    const int64_t row = rows.begin + rows.size() / 2;
    const double middle = work_below(row) * parts_per_work;
    const int64_t split = std::clamp<int64_t>(middle + 1, wanted.begin, wanted.end);
    bisect({rows.begin, row}, low, middle, parts_per_work, {wanted.begin, split}, cuts);
    bisect({row, rows.end}, middle, high, parts_per_work, {split, wanted.end}, cuts);
  }

  double work_below(int32_t row) const {
    return loops_.count_below(hits_, count_, row) +
           (std::clamp<int64_t>(row, costly_.begin, costly_.end) - costly_.begin) * row_work_;
  }

  const PartLoops& loops_;
  const int64_t rows_;
  Range costly_{0, 0};  // The rows that are work in themselves.
  double row_work_;     // Of each, in sampled lookups.
  int64_t count_ = 0;
  int32_t hits_[kRun * kRuns];
};

}  // namespace

Range part_of_rows(const Job& job, Range stream, Range rows, int64_t part, int64_t parts) {
  if (parts == 1 || stream.size() < kLeastSampledStream) return rows.part(part, parts);
  Sample sample(job, stream, rows, kRuns);
  if (job.start != Start::kInPlace || !job.direct()) sample.count_all_rows();
  std::vector<int32_t> cuts(parts + 1);
  sample.cut(parts, cuts.data());
  // A cut tends to fall among popular rows, and two threads that shared their cache line would crawl.
  const int64_t rows_per_line = ceil_div(kCacheLine, job.row_bytes());
  const auto start_of = [&](int64_t own) {
    return own == parts ? rows.end : rows.begin + cuts[own] / rows_per_line * rows_per_line;
  };
  return {start_of(part), start_of(part + 1)};
}

void cut_rows(const Job& job, Range round, Range rows, int64_t parts, int32_t* cuts) {
  Sample sample(job, round, rows,
                std::clamp(round.size() * job.row_bytes() / kBytesPerRun, kLeastRuns, kRuns));
  sample.count_hit_rows();
  sample.cut(parts, cuts);
}

}  // namespace jgather
