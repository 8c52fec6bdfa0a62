#include "job.h"

#include <algorithm>

namespace jgather {
namespace {

// A table up to this size is near enough to a core to be updated in any order.
constexpr int64_t kCachedTableBytes = 2 << 20;

// Up to this size a table still fits the shared cache, and values read in order come nearly twice as fast.
constexpr int64_t kSharedCacheTableBytes = 16 << 20;

// Narrower rows of values share cache lines, so reading them out of order wastes most of each line.
constexpr int64_t kWideRowBytes = 64;

// Sorting a lookup and fetching its row costs as much as a pass over this many rows, or elements.
constexpr int64_t kRowsPerSparseLookup = 2;
constexpr int64_t kElementsPerSparseLookup = 32;

void dispatch(const Job& job, Scratch& scratch) {
  switch (choose_method(job)) {
    case Method::kGather:
      return scratch.measuring() ? void() : gather(job);
    case Method::kStreamed:
      return scatter_streamed(job, scratch);
    case Method::kBucketed:
      return scatter_bucketed(job, scratch);
    case Method::kSparse:
      return scatter_sparse(job, scratch);
  }
}

}  // namespace

Job::Job(const Problem& problem, const Operands& operands, const Threads& available,
         InstructionSet instructions)
    : problem(problem), loops(find_loops(problem, instructions)), start(problem.start) {
  const int64_t columns = problem.per_column ? problem.width : 1;
  slices = problem.batch * problem.outer;
  rows = problem.rows * columns;
  lookups = problem.lookups * columns;
  width = problem.width / columns * (problem.table_dtype == Dtype::kBytes ? problem.element_bytes : 1);
  threads = available.for_bytes(slices * touched_rows() * row_bytes());
  ids = {operands.ids, problem.rows, problem.wrap_negative ? problem.rows : 0, columns, lookups,
         rows,         problem.outer};
  table = static_cast<const char*>(start == Start::kInPlace ? operands.output : operands.table);
  values = static_cast<const char*>(operands.values);
  output = static_cast<char*>(operands.output);
}

Method choose_method(const Job& job) {
  if (job.problem.operation == Operation::kGather) return Method::kGather;
  if (job.start == Start::kInPlace) {
    if (job.direct()) return Method::kStreamed;
    if (job.lookups * std::max(kRowsPerSparseLookup * job.width, kElementsPerSparseLookup) <=
        job.rows * job.width) {
      return Method::kSparse;
    }
  }
  const int64_t row_bytes = job.row_bytes();
  if (job.rows * row_bytes <= kCachedTableBytes) return Method::kStreamed;
  if (job.rows * row_bytes <= kSharedCacheTableBytes && job.affords_two_tables()) return Method::kStreamed;
  const bool mostly_untouched = job.lookups * kWideRowBytes < job.rows * row_bytes;
  return row_bytes >= kWideRowBytes || mostly_untouched ? Method::kBucketed : Method::kStreamed;
}

int64_t scratch_bytes(const Problem& problem) {
  const Job job(problem, {}, Threads(), InstructionSet::kBaseline);
  if (job.loops.scatter == nullptr) return -1;
  Scratch scratch;
  dispatch(job, scratch);
  // Never empty, since a null buffer would mean measuring.
  return std::max<int64_t>(scratch.bytes(), 1);
}

void run(const Job& job, void* scratch_buffer) {
  if (job.start != Start::kInPlace) {
    const int64_t output_rows = job.problem.operation == Operation::kGather ? job.lookups : job.rows;
    advise_huge_pages(job.output, job.slices * output_rows * job.width * job.loops.table_bytes);
  }
  Scratch scratch(scratch_buffer);
  dispatch(job, scratch);
}

}  // namespace jgather
