// Sorts edges that come in no order at either end, and then reduces them as edges in order.
//
// Otherwise each edge would read one far row and update another. Sorted, it only reads.
#include <algorithm>
#include <cstring>

#include "common/radix_sort.h"
#include "job.h"

namespace jgather {
namespace {

// A smaller result stays near a core, and a narrower row costs less than its sorting.
constexpr int64_t kLeastTableBytes = 1 << 20;
constexpr int64_t kLeastRowBytes = 2 * kCacheLine;

constexpr int64_t kLeastEdgesPerRow = 4;
constexpr int64_t kMostRows = 1 << 17;  // With more, the sources are seldom in the cache either.
constexpr int64_t kEdgesPerTask = 1 << 12;

// Edges as bags, whose ids are the sources.
struct Bags {
  int32_t* offsets;
  int32_t* ids;
  uint32_t* weights;
};

// An entry's row is its target plus one, so that edges without a target come before the first offset. Its
// lookup is its source, unless the edge's number is needed to find a weight.
Entries entries_of(const EdgeJob& job, Range edges, Entry* __restrict block) {
  const uint32_t rows = job.problem.target_rows, wrap = job.problem.target_wraps ? rows : 0;
  const int32_t *targets = job.target.ids() + edges.begin, *sources = job.source.ids() + edges.begin;
  const uint32_t count = edges.size(), first = edges.begin, keeps_edge = job.problem.has_weights ? ~0u : 0;
  for (uint32_t i = 0; i < count; ++i) {
    const uint32_t row = count_from_start(targets[i], wrap);
    block[i].row = row < rows ? row + 1 : 0;
    block[i].lookup = ((first + i) & keeps_edge) | (sources[i] & ~keeps_edge);
  }
  return {block, count};
}

// Writes a part of the edges, and the offsets of the rows that begin in it.
void write_bags(const EdgeJob& job, const Entry* sorted, Range part, const Bags& bags) {
  for_each_new_row(sorted, part, [&](int64_t at) {
    std::fill(bags.offsets + (at ? sorted[at - 1].row : 0), bags.offsets + sorted[at].row, at);
  });
  if (part.end == job.problem.edges) {
    std::fill(bags.offsets + sorted[part.end - 1].row, bags.offsets + job.problem.target_rows, part.end);
  }
  if (!job.problem.has_weights) {
    for (int64_t at = part.begin; at < part.end; ++at) bags.ids[at] = sorted[at].lookup;
    return;
  }
  const int32_t* const sources = job.source.ids();
  const char* const weights = static_cast<const char*>(job.terms.weights);
  for (int64_t at = part.begin; at < part.end; ++at) {
    bags.ids[at] = sources[sorted[at].lookup];
    std::memcpy(bags.weights + at, weights + sorted[at].lookup * sizeof(uint32_t), sizeof(uint32_t));
  }
}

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
  const RadixSort sorter(scratch, problem.edges, problem.target_rows, problem.max_threads);
  Bags bags{scratch.take<int32_t>(problem.target_rows), nullptr, nullptr};
  if (!scratch.measuring()) {
    const Entry* sorted =
        sorter.sort(threads, [&](Range edges, Entry* block) { return entries_of(job, edges, block); });
    bags.ids = reinterpret_cast<int32_t*>(sorter.spare(sorted));
    if (problem.has_weights) bags.weights = reinterpret_cast<uint32_t*>(bags.ids + problem.edges);
    const int64_t tasks = ceil_div(problem.edges, kEdgesPerTask);
    threads.for_each(tasks, [&](int64_t task, int64_t) {
      write_bags(job, sorted, Range{0, problem.edges}.part(task, tasks), bags);
    });
  }
  problem.target_indexing = Indexing::kOffsets;
  problem.target_wraps = false;
  Buffers buffers{{}, job.output};
  buffers.inputs[kSource] = job.terms.source;
  buffers.inputs[kSourceIndex] = bags.ids;
  buffers.inputs[kTargetIndex] = bags.offsets;
  buffers.inputs[kWeights] = bags.weights;
  EdgeFamily::run(problem, buffers, job.machine, scratch);
}

}  // namespace jgather
