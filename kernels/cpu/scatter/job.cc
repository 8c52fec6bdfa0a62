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

// Past this, a pass over the table is cheap beside the lookups.
constexpr int64_t kDenseLookupsPerRow = 2;

// Sorting a lookup and fetching its row costs as much as a pass over this many rows, or elements.
constexpr int64_t kRowsPerSparseLookup = 2;
constexpr int64_t kElementsPerSparseLookup = 32;
constexpr int64_t kSlicesThatHalveASort = 4;     // Outer slices share one, but each fetches its own rows.
constexpr int64_t kFreshElementsPerElement = 3;  // A pass that reads no table is so much quicker.

}  // namespace

Loops find_loops(const Problem& problem, InstructionSet instructions) {
  return for_instruction_set(instructions, [&](auto set) {
    Loops loops = scatter_loops<decltype(set)>(problem);
    loops.parts = part_loops<decltype(set)>();
    return loops;
  });
}

Job::Job(const Problem& problem, const Operands& operands, const Threads& available,
         InstructionSet instructions)
    : problem(problem), loops(find_loops(problem, instructions)), start(problem.start) {
  const int64_t columns = problem.per_column ? problem.width : 1;
  slices = problem.batch * problem.outer;
  rows = problem.rows * columns;
  lookups = problem.lookups * columns;
  width = problem.width / columns * (problem.table_dtype == Dtype::kBytes ? problem.element_bytes : 1);
  threads = available.for_bytes(touched_bytes());
  ids = {operands.ids, problem.rows, problem.wrap_negative ? problem.rows : 0, columns, lookups,
         rows,         problem.outer};
  table = static_cast<const char*>(start == Start::kInPlace ? operands.output : operands.table);
  values = static_cast<const char*>(operands.values);
  output = static_cast<char*>(operands.output);
  adds_table_last = may_lose_terms() && (start == Start::kTable || lookups > kDenseLookupsPerRow * rows);
  const bool is_cached = slices * (rows + lookups) * row_bytes() <= kCachedTableBytes;
  combine = [scatter = is_cached ? loops.scatter_cached : loops.scatter, first = values,
             bytes = loops.value_bytes](char* tile, int64_t first_value, Entries entries,
                                        const Strides& strides) {
    scatter(tile, first + first_value * bytes, entries, strides);
  };
}

Method choose_method(const Job& job) {
  if (job.problem.operation == Operation::kGather) return Method::kGather;
  const int64_t sorting = kElementsPerSparseLookup / (job.problem.outer < kSlicesThatHalveASort ? 1 : 2);
  const int64_t fetching = kRowsPerSparseLookup * job.width;
  if (job.start == Start::kInPlace) {
    if (job.direct()) return job.may_lose_terms() ? Method::kInPlace : Method::kStreamed;
    // These values are computed and cheap, so for wide rows a sort repays itself much sooner.
    if (job.adds_table_last && job.row_bytes() >= kWideRowBytes &&
        job.lookups <= kDenseLookupsPerRow * job.rows) {
      return Method::kSparse;
    }
    if (job.lookups * std::max(fetching, sorting) <= job.rows * job.width) return Method::kSparse;
  }
  const int64_t row_bytes = job.row_bytes();
  if (job.rows * row_bytes <= kCachedTableBytes) {
    const bool rounds_zeros = job.start == Start::kEmpty && !job.direct();
    const bool is_sparse =
        job.lookups * (fetching + kFreshElementsPerElement * sorting) <= job.rows * job.width;
    return rounds_zeros && is_sparse ? Method::kSparse : Method::kStreamed;
  }
  if (job.values_in_order && job.rows * row_bytes <= kSharedCacheTableBytes && job.affords_two_tables()) {
    return Method::kStreamed;
  }
  const bool mostly_untouched = job.lookups * kWideRowBytes < job.rows * row_bytes;
  return row_bytes >= kWideRowBytes || mostly_untouched ? Method::kBucketed : Method::kStreamed;
}

void run(const Job& job, Scratch& scratch) {
  switch (choose_method(job)) {
    case Method::kGather:
      return scratch.measuring() ? void() : gather(job);
    case Method::kStreamed:
      return scatter_streamed(job, scratch);
    case Method::kInPlace:
      return sum_in_place(job, scratch);
    case Method::kBucketed:
      return scatter_bucketed(job, scratch);
    case Method::kSparse:
      return scatter_sparse(job, scratch);
  }
}

std::vector<int64_t> PairFamily::buffer_bytes(const Problem& problem) {
  if (find_loops(problem, InstructionSet::kBaseline).scatter == nullptr) return {};
  const bool only_copies = problem.table_dtype == Dtype::kBytes;
  const int64_t value = only_copies ? problem.element_bytes : bytes_of(problem.values_dtype);
  const int64_t columns = problem.batch * problem.outer * problem.width;
  const int64_t table = columns * problem.rows * problem.element_bytes,
                values = columns * problem.lookups * value;
  const int64_t ids = problem.batch * problem.lookups * (problem.per_column ? problem.width : 1) * 4;
  if (problem.operation == Operation::kGather) return {ids, value, table, values};
  if (problem.start == Start::kEmpty) return {ids, values, table};
  return {ids, values, table, table};
}

void PairFamily::run(const Problem& problem, const Buffers& buffers, const Machine& machine,
                     Scratch& scratch) {
  const Operands operands{buffers.inputs[2], static_cast<const int32_t*>(buffers.inputs[0]),
                          buffers.inputs[1], buffers.output};
  jgather::run(Job(problem, operands, machine.threads, machine.instructions), scratch);
}

}  // namespace jgather
