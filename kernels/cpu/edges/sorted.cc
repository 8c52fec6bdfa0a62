// Sorts edges that come in no order at either end, and then reduces them as edges in order.
//
// Otherwise each edge would read one far row and update another. Sorted, it only reads.
#include <algorithm>
#include <cstring>

#include "common/counting_sort.h"
#include "job.h"

namespace jgather {
namespace {

// A smaller result stays near a core, and a narrower row costs less than its sorting.
constexpr int64_t kLeastTableBytes = 1 << 20;
constexpr int64_t kLeastRowBytes = 2 * kCacheLine;

constexpr int64_t kLeastEdgesPerRow = 4;
constexpr int64_t kMostRows = 1 << 17;  // The sort writes to a place for each, and those must fit the cache.
constexpr int64_t kEdgesPerTask = 1 << 15;

}  // namespace

bool repays_sorting(const EdgeJob& job) {
  const EdgeProblem& problem = job.problem;
  const bool has_one_word_weights =
      !problem.has_weights || (problem.heads == 1 && bytes_of(problem.weights_dtype) == 4);
  return job.loops.reduce && !problem.has_mask && has_one_word_weights &&
         problem.source_indexing == Indexing::kIds && job.target.has_ids() &&
         problem.start == Start::kEmpty && job.row_bytes() >= kLeastRowBytes &&
         problem.target_rows * job.row_bytes() > kLeastTableBytes && problem.target_rows <= kMostRows &&
         problem.edges >= kLeastEdgesPerRow * problem.target_rows;
}

void reduce_sorted(const EdgeJob& job, Scratch& scratch) {
  EdgeProblem problem = job.problem;
  const Threads& threads = job.machine.threads;
  const uint32_t rows = problem.target_rows;
  // Edges without a target come first, before the first offset.
  const CountingSort sorter(scratch, problem.edges, rows + 1, problem.max_threads);
  int32_t* const offsets = scratch.take<int32_t>(rows);
  int32_t* const ids = scratch.take<int32_t>(problem.edges);
  uint32_t* const weights = scratch.take<uint32_t>(problem.has_weights ? problem.edges : 0);
  Entry* const sorted = scratch.take<Entry>(problem.edges);
  if (!scratch.measuring()) {
    const auto entries_of = [sources = job.source.ids()](Range edges, Entry* block) {
      for (uint32_t i = 0; i < edges.size(); ++i) {
        const uint32_t edge = edges.begin + i;
        block[i] = {static_cast<uint32_t>(sources[edge]), edge};
      }
      return Entries{block, edges.size()};
    };
    const auto bucket_of = [targets = job.target.ids(), rows,
                            wrap = problem.target_wraps ? rows : 0](Entry entry) {
      const uint32_t row = count_from_start(targets[entry.lookup], wrap);
      return row < rows ? row + 1 : 0;
    };
    sorter.sort(threads, problem.edges, entries_of, bucket_of, UINT32_MAX, sorted);
    for (uint32_t row = 0; row < rows; ++row) offsets[row] = sorter.bucket(row + 1).begin;
    const int64_t tasks = ceil_div(problem.edges, kEdgesPerTask);
    threads.for_each(tasks, [&](int64_t task, int64_t) {
      const Range part = Range{0, problem.edges}.part(task, tasks);
      for (int64_t at = part.begin; at < part.end; ++at) ids[at] = sorted[at].row;
      if (!problem.has_weights) return;
      const char* const unsorted = static_cast<const char*>(job.terms.weights);
      for (int64_t at = part.begin; at < part.end; ++at) {
        std::memcpy(weights + at, unsorted + sorted[at].lookup * sizeof(*weights), sizeof(*weights));
      }
    });
  }
  problem.target_indexing = Indexing::kOffsets;
  problem.target_wraps = false;
  Buffers buffers{{}, job.output};
  buffers.inputs[kSource] = job.terms.source;
  buffers.inputs[kSourceIndex] = ids;
  buffers.inputs[kTargetIndex] = offsets;
  buffers.inputs[kWeights] = weights;
  EdgeFamily::run(problem, buffers, job.machine, scratch);
}

}  // namespace jgather
