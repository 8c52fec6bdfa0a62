// Sums a few lookups straight into a large table, without losing the small terms of a popular row.
//
// Added one by one to a large number, each small term would be rounded away. So the rows that many lookups
// hit are set aside first, and their terms meet each other before they meet the row.
#include <cstring>

#include "hot_rows.h"

namespace jgather {
namespace {

// This finds 99 in 100 of the rows with two hundred terms, and all that have several times as many.
constexpr int64_t kSampleWindow = 32;
constexpr int64_t kHotSamples = 2;

}  // namespace

void sum_in_place(const Job& job, Scratch& scratch) {
  HotRows hot_rows(job, scratch, kSampleWindow, kHotSamples);
  const int64_t capacity = HotRows::capacity_for(job.problem.batch * job.lookups, kSampleWindow, kHotSamples);
  char* const aside = scratch.take<char>(capacity * job.problem.outer * job.row_bytes());
  const Entries hot = scratch.measuring() ? Entries{} : hot_rows.find();
  const auto for_each_hot_row = [&](auto visit) {
    char* kept = aside;
    for (int64_t i = 0; i < hot.count; ++i) {
      const int64_t first = job.with_outer_slices(hot.data[i]).row;
      for (int64_t outer = 0; outer < job.problem.outer; ++outer, kept += job.row_bytes()) {
        visit(job.output + (first + outer * job.rows) * job.row_bytes(), kept);
      }
    }
  };
  for_each_hot_row([&](char* row, char* kept) {
    std::memcpy(kept, row, job.row_bytes());
    job.loops.fill_identity(row, job.width);
  });
  scatter_streamed(job, scratch);
  for_each_hot_row([&](char* row, const char* kept) { job.merge(row, kept, job.width); });
}

}  // namespace jgather
