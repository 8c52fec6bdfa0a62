// Turns each kind of bag call into lists of rows to reduce, or into dot products.
#include "bags.h"

#include <algorithm>
#include <cstring>

#include "bag_lists.h"
#include "bag_loops.h"
#include "bag_membership.h"
#include "counting_sort.h"

namespace jgather {
namespace {

BagLoops find_bag_loops(const BagProblem& problem, [[maybe_unused]] InstructionSet instructions) {
#ifdef __x86_64__
  if (instructions == InstructionSet::kAvx512) return avx512_bag_loops(problem);
  if (instructions == InstructionSet::kAvx2) return avx2_bag_loops(problem);
#endif
  return baseline_bag_loops(problem);
}

Loops loops_for_sums(Dtype dtype, InstructionSet instructions) {
  Problem problem{};
  problem.operation = Operation::kSum;
  problem.table_dtype = problem.values_dtype = dtype;
  return find_loops(problem, instructions);
}

class BagJob {
 public:
  BagJob(const BagProblem& problem, const BagOperands& operands, const Threads& threads,
         InstructionSet instructions, Scratch& scratch)
      : problem_(problem),
        operands_(operands),
        threads_(threads),
        scratch_(scratch),
        loops_(find_bag_loops(problem, instructions)),
        types_(loops_for_sums(problem.dtype, instructions)),
        membership_(problem, operands, scratch) {}

  // A bag's list is its own run of ids. Only segment ids that are out of order need a sort.
  void make_bags() const {
    const bool may_sort = problem_.grouping == Grouping::kSegmentIds;
    const ListReducer reducer(problem_, loops_, types_, scratch_);
    const CountingSort sorter(scratch_, problem_.lookups, may_sort ? problem_.bags : 1, problem_.max_threads);
    Entry* sorted = scratch_.take<Entry>(may_sort ? problem_.lookups : 0);
    if (scratch_.measuring()) return;
    if (membership_.find_starts(threads_)) {
      const auto start = [this](int64_t bag) { return membership_.start(bag); };
      return reducer.run({problem_, operands_, nullptr, problem_.lookups, nullptr}, start, threads_);
    }
    // A bad id stays in its list, which it may poison.
    const auto entries_of = [this, ids = operands_.ids](Range lookups, Entry* block) {
      int64_t count = 0;
      membership_.for_each_in_a_bag(lookups, [&](uint32_t at, uint32_t) {
        block[count++] = {static_cast<uint32_t>(ids[at]), at};
      });
      return Entries{block, count};
    };
    const auto bag_of = [segment_ids = operands_.groups](Entry entry) { return segment_ids[entry.lookup]; };
    sorter.sort(threads_, problem_.lookups, entries_of, bag_of, UINT32_MAX, sorted);
    reduce_sorted(reducer, sorter, sorted, nullptr);
  }

  // A row's list is the bags that hold it.
  void make_table() const {
    const ListReducer reducer(problem_, loops_, types_, scratch_);
    const CountingSort sorter(scratch_, problem_.lookups, problem_.rows, problem_.max_threads);
    Entry* sorted = scratch_.take<Entry>(problem_.lookups);
    const uint32_t* counts = prepare_gradient();
    if (scratch_.measuring()) return;
    const auto entries_of = [membership = membership_, rows = problem_.rows](Range lookups, Entry* block) {
      int64_t count = 0;
      membership.for_each_in_a_bag(lookups, [&](uint32_t at, uint32_t bag) {
        block[count] = {bag, at};
        count += membership.row(at) < rows;
      });
      return Entries{block, count};
    };
    const auto row_of = [membership = membership_](Entry entry) { return membership.row(entry.lookup); };
    sorter.sort(threads_, problem_.lookups, entries_of, row_of, UINT32_MAX, sorted);
    reduce_sorted(reducer, sorter, sorted, counts);
  }

  void make_weights() const {
    const uint32_t* counts = prepare_gradient();
    if (scratch_.measuring()) return;
    const int64_t per_task =
        ceil_div(2 * kTaskBytes, std::max(problem_.width * types_.tile_bytes, kCacheLine));
    threads_.for_each(ceil_div(problem_.lookups, per_task), [&](int64_t task, int64_t) {
      const int64_t end = std::min((task + 1) * per_task, problem_.lookups);
      for (int64_t at = task * per_task; at < end; at += kBlock)
        write_dots({at, std::min(at + kBlock, end)}, counts);
    });
  }

 private:
  // Returns each bag's count for a mean, and otherwise null.
  const uint32_t* prepare_gradient() const {
    uint32_t* counts = problem_.mean ? scratch_.take<uint32_t>(problem_.bags) : nullptr;
    if (scratch_.measuring()) return nullptr;
    if (problem_.grouping == Grouping::kOffsets) membership_.find_starts(threads_);
    if (counts) membership_.count(threads_, counts);
    return counts;
  }

  void reduce_sorted(const ListReducer& reducer, const CountingSort& sorter, const Entry* sorted,
                     const uint32_t* counts) const {
    const auto start = [&](int64_t list) { return list == 0 ? 0 : sorter.bucket(list - 1).end; };
    reducer.run({problem_, operands_, sorted, sorter.total(), counts}, start, threads_);
  }

  void write_dots(Range lookups, const uint32_t* counts) const {
    Member members[kBlock];
    int64_t count = 0;
    membership_.for_each_in_a_bag(lookups, [&](uint32_t at, uint32_t bag) {
      members[count] = {membership_.row(at), bag, at};
      count += members[count].row < problem_.rows;
    });
    const Range bytes = lookups * types_.tile_bytes;
    if (count < lookups.size())
      std::memset(static_cast<char*>(operands_.output) + bytes.begin, 0, bytes.size());
    loops_.dots(problem_, operands_, counts, members, count);
  }

  const BagProblem& problem_;
  const BagOperands& operands_;
  const Threads& threads_;
  Scratch& scratch_;
  const BagLoops loops_;
  const Loops types_;
  const Membership membership_;
};

}  // namespace

void run_bags(const BagProblem& problem, const BagOperands& operands, const Threads& threads,
              InstructionSet instructions, Scratch& scratch) {
  const BagJob job(problem, operands, threads, instructions, scratch);
  if (problem.result == BagResult::kTable) return job.make_table();
  if (problem.result == BagResult::kWeights) return job.make_weights();
  job.make_bags();
}

}  // namespace jgather
