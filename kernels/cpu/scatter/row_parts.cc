#include "row_parts.h"

#include <algorithm>

namespace jgather {
namespace {

// A sample is short runs of lookups, evenly spaced. It repays itself only in a much longer stream.
constexpr int64_t kRun = kCacheLine / sizeof(int32_t), kRuns = 256;
constexpr int64_t kLeastSampledStream = 16 * kRun * kRuns;

// Opening this many rows takes as long as one lookup.
constexpr double kRowsPerLookup = 4;

// Equal ranges of rows are kept unless one seems this much more than its share, since a sample is noisy.
constexpr double kTolerance = 1.2;

class Sample {
 public:
  Sample(const Job& job, Range stream, Range rows)
      : rows_(rows.size()),
        row_work_(job.start == Start::kInPlace && job.direct()
                      ? 0
                      : kRun * kRuns / kRowsPerLookup / stream.size()) {
    for (int64_t run = 0; run < kRuns; ++run) {
      const int64_t begin = stream.part(run, kRuns).begin;
      Entry block[kRun];
      const Entries entries = job.loops.decode(job.ids, {begin, begin + kRun}, rows, block);
      for (int64_t i = 0; i < entries.count; ++i) hits_[count_++] = entries.data[i].row;
    }
  }

  bool is_even(int64_t parts) const {
    double before = 0, most = 0;
    for (int64_t part = 0; part < parts; ++part) {
      const double after = work_below(Range{0, rows_}.part(part, parts).end);
      most = std::max(most, after - before), before = after;
    }
    return most * parts <= kTolerance * before;
  }

  // The row at which the work below comes nearest to that of so many parts.
  int64_t cut(int64_t part, int64_t parts) const {
    if (part == 0 || part == parts) return part / parts * rows_;
    const double wanted = work_below(rows_) * part / parts;
    Range around{0, rows_};
    while (around.size() > 1) {
      const int64_t middle = around.begin + around.size() / 2;
      (work_below(middle) < wanted ? around.begin : around.end) = middle;
    }
    return wanted - work_below(around.begin) <= work_below(around.end) - wanted ? around.begin : around.end;
  }

 private:
  double work_below(int32_t row) const {
    int32_t hits = 0;
    for (int64_t i = 0; i < count_; ++i) hits += hits_[i] < row;
    return hits + row * row_work_;
  }

  const int64_t rows_;
  const double row_work_;  // In sampled lookups.
  int64_t count_ = 0;
  int32_t hits_[kRun * kRuns];
};

}  // namespace

Range part_of_rows(const Job& job, Range stream, Range rows, int64_t part, int64_t parts) {
  if (parts == 1 || stream.size() < kLeastSampledStream) return rows.part(part, parts);
  const Sample sample(job, stream, rows);
  if (sample.is_even(parts)) return rows.part(part, parts);
  return {rows.begin + sample.cut(part, parts), rows.begin + sample.cut(part + 1, parts)};
}

}  // namespace jgather
