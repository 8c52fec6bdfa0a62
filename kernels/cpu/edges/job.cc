// Sends each kind of edge call to its method.
#include "job.h"

#include <algorithm>
#include <climits>
#include <cstring>
#include <limits>

namespace jgather {
namespace {

// With fewer edges for each row, finding where the rows start costs more than registers save.
constexpr int64_t kEdgesPerOrderedRow = 2;

// Numbers in the type of the arithmetic.
struct Constants {
  template <typename W>
  static Constants of() {
    using Limits = std::numeric_limits<W>;
    static constexpr W kOne = 1, kPoison = Limits::has_quiet_NaN ? Limits::quiet_NaN() : Limits::min();
    return {&kOne, &kPoison};
  }
  static Constants of(Dtype wide) {
    return wide == Dtype::kInt32 ? of<int32_t>() : wide == Dtype::kFloat64 ? of<double>() : of<float>();
  }

  const void* one;
  const void* poison;
};

Terms terms_of(const EdgeProblem& problem, const Buffers& buffers) {
  const int64_t wide_row_bytes = problem.width() * bytes_of(problem.wide_dtype());
  return {buffers.inputs[kSource],
          buffers.inputs[kTarget],
          problem.has_weights ? buffers.inputs[kWeights] : Constants::of(problem.wide_dtype()).one,
          problem.has_weights ? problem.heads : 0,
          static_cast<const uint8_t*>(buffers.inputs[kMask]),
          problem.mask_bytes(),
          problem.width(),
          problem.heads,
          problem.head_width,
          Divider(problem.head_width),
          problem.packing(),
          problem.source_rows * problem.source_row_bytes() + problem.target_rows * wide_row_bytes >
              kCoreCacheBytes};
}

SourceLoops source_loops(const EdgeProblem& problem, InstructionSet instructions) {
  return for_instruction_set(instructions, [&](auto set) {
    using Set = decltype(set);
    const SourceLoops loops =
        problem.operation == Operation::kDot ? dot_loops<Set>(problem) : term_loops<Set>(problem);
    return problem.code_bits ? packed_loops<Set>(problem, loops) : loops;
  });
}

// Of an edge's part of a dot, or of winners.
int64_t result_bytes_per_edge(const EdgeProblem& problem) {
  return problem.operation == Operation::kDot ? problem.heads * bytes_of(problem.weights_dtype)
                                              : problem.mask_bytes();
}

void pair_ends(const EdgeJob& job, Scratch& scratch) {
  const EdgeProblem& problem = job.problem;
  const End target = job.target.without_offsets(job.machine.threads, scratch);
  const int64_t per_task = ceil_div(2 * kTaskBytes, std::max(job.row_bytes(), kCacheLine / 4)),
                tasks = ceil_div(problem.edges, per_task);
  const Slots decoded =
      scratch.take_slots(std::min(problem.max_threads, tasks), decoded_rows(job) * job.row_bytes());
  if (scratch.measuring()) return;
  job.machine.threads.for_each(tasks, [&](int64_t task, int64_t thread) {
    const int64_t end = std::min((task + 1) * per_task, problem.edges);
    for (int64_t at = task * per_task; at < end; at += kBlock) {
      const Range edges{at, std::min(at + kBlock, end)};
      LinkBlock block;
      const Links links = job.source.with_rows([&](auto source_of) {
        return target.with_rows([&](auto target_of) {
          return block.fill(edges.size(), problem.source_rows, problem.target_rows, [=](uint32_t i) {
            const uint32_t edge = at + i;
            return Link{source_of(edge), target_of(edge), edge};
          });
        });
      });
      const Range bytes = edges * result_bytes_per_edge(problem);
      if (links.count < edges.size()) std::memset(job.output + bytes.begin, 0, bytes.size());
      pair_rows(job, links, decoded[thread]);
    }
  });
}

// Stands in for a scatter's values: each entry is a row of the tile and an edge.
void combine_entries(const EdgeJob& job, const Job& scatter, char* tile, Range columns, Entries entries) {
  if (job.loops.add_narrow) {
    if (job.loops.add_narrow(job.terms, job.source.as_slice(), entries, tile)) job.note_missing_source();
    return;
  }
  const int64_t weight_bytes = job.terms.weights_step * bytes_of(job.problem.weights_dtype);
  for (int64_t at = 0; at < entries.count; at += kBlock) {
    const Entry *first = entries.data + at, *end = entries.data + std::min(at + kBlock, entries.count);
    // Sorted entries skip through the edges.
    if (weight_bytes && end[-1].lookup - first->lookup > 16 * (end - first)) {
      for (const Entry* entry = first; entry < end; ++entry)
        prefetch(job.terms.weights, entry->lookup * weight_bytes);
    }
    LinkBlock block;
    const Links links = job.source.with_rows([&](auto source_of) {
      return block.fill(end - first, job.source.rows(), UINT32_MAX, [=](int64_t i) {
        return Link{source_of(first[i].lookup), first[i].row, first[i].lookup};
      });
    });
    if (links.count < end - first) job.note_missing_source();
    combine_terms(job, scatter, links, columns, tile);
  }
}

// Bad ids are rare, so the methods only leave them out, and this goes back for them.
void poison_targets(const EdgeJob& job, const Job& scatter, const End& target) {
  const EdgeProblem& problem = job.problem;
  char poison[sizeof(double)];
  scatter.loops.narrow(poison, Constants::of(problem.wide_dtype()).poison, 1);
  const int64_t bytes = scatter.loops.table_bytes;
  for (int64_t edge = 0; edge < problem.edges; ++edge) {
    if (job.source.row(edge) < problem.source_rows || target.row(edge) >= problem.target_rows) continue;
    if (problem.marks_padding && job.source.ids()[edge] == INT32_MIN) continue;
    char* row = job.output + target.row(edge) * problem.width() * bytes;
    for (int64_t column = 0; column < problem.width(); ++column)
      std::memcpy(row + column * bytes, poison, bytes);
  }
}

// Whether a look at the source, if that is quicker than one at the edges, shows that no term is the identity.
bool only_empty_rows_look_empty(const EdgeJob& job, const MayBeEmpty& may_be_empty) {
  const EdgeProblem& problem = job.problem;
  const bool are_rows_terms =
      !problem.has_weights && !problem.code_bits && problem.source_dtype == problem.wide_dtype();
  if (!are_rows_terms || problem.source_rows > problem.edges) return false;
  const char* const source = static_cast<const char*>(job.terms.source);
  bool has_identity = false;
  for (int64_t row = 0; row < problem.source_rows; ++row)
    has_identity |= may_be_empty(source + row * job.row_bytes());
  return !has_identity;
}

// `is_reached` has a spare place, for the edges that are left out.
void mark_reached_targets(const EdgeJob& job, uint8_t* is_reached) {
  const int64_t rows = job.problem.target_rows;
  const int64_t count = job.problem.edges;
  std::fill_n(is_reached, rows, 0);
  for (int64_t at = 0; at < count; at += kBlock) {
    const Range edges{at, std::min(at + kBlock, count)};
    uint32_t targets[kBlock], sources[kBlock];
    int32_t has_target[kBlock], has_source[kBlock];
    if (!job.target.find_rows(edges, targets, has_target) || job.misses_a_source) {
      job.source.find_rows(edges, sources, has_source);
      for (int64_t i = 0; i < edges.size(); ++i)
        targets[i] = has_source[i] & has_target[i] ? targets[i] : rows;
    }
#pragma GCC unroll 8
    for (int64_t i = 0; i < edges.size(); ++i) is_reached[targets[i]] = 1;
  }
}

// For an extreme of edges in no order.
void zero_empty_targets(const EdgeJob& job, const Job& scatter, Scratch& scratch) {
  const EdgeProblem& problem = job.problem;
  const int64_t rows = problem.target_rows, row_bytes = job.row_bytes();
  uint8_t* const is_reached = scratch.take<uint8_t>(rows + 1);
  if (scratch.measuring()) return;
  const MayBeEmpty may_be_empty(scatter);
  int64_t first = 0;
  while (first < rows && !may_be_empty(job.output + first * row_bytes)) ++first;
  if (first == rows) return;
  const bool are_told_apart = only_empty_rows_look_empty(job, may_be_empty);
  if (!are_told_apart) mark_reached_targets(job, is_reached);
  const int64_t tasks = ceil_div((rows - first) * row_bytes, 2 * kTaskBytes);
  job.machine.threads.for_each(tasks, [&](int64_t task, int64_t) {
    const Range own = Range{first, rows}.part(task, tasks);
    for (int64_t row = own.begin; row < own.end; ++row) {
      char* const result = job.output + row * row_bytes;
      if (are_told_apart ? may_be_empty(result) : !is_reached[row]) std::memset(result, 0, row_bytes);
    }
  });
}

void reduce_to_targets(const EdgeJob& job, Scratch& scratch) {
  const EdgeProblem& problem = job.problem;
  const Threads& threads = job.machine.threads;
  Problem as_scatter{};
  as_scatter.operation = problem.operation;
  as_scatter.table_dtype = as_scatter.values_dtype = problem.target_dtype;
  as_scatter.element_bytes = bytes_of(problem.target_dtype);
  as_scatter.batch = as_scatter.outer = 1;
  as_scatter.rows = problem.target_rows;
  as_scatter.lookups = problem.edges;
  as_scatter.width = problem.width();
  as_scatter.wrap_negative = problem.target_wraps;
  as_scatter.start = problem.start;
  as_scatter.max_threads = problem.max_threads;
  Job scatter(as_scatter, {nullptr, job.target.ids(), nullptr, job.output}, threads,
              job.machine.instructions);
  scatter.lookups_per_private_row *= 4;  // Terms cost less than values, which come from memory.
  // A weighted update is mostly a small step on large parameters, whose terms would be lost one by one.
  scatter.adds_table_last |= problem.has_weights && scatter.may_lose_terms();
  scatter.values_in_order = problem.source_indexing != Indexing::kIds;
  scatter.combine = [&](char* tile, int64_t column, Entries entries, const Strides& strides) {
    combine_entries(job, scatter, tile, {column, column + strides.width}, entries);
  };

  // Only one of these three uses its scratch at a time.
  Scratch ordered = scratch, unordered = scratch;
  const bool may_be_in_order =
      !job.target.has_ids() ||
      (problem.start == Start::kEmpty && problem.edges >= kEdgesPerOrderedRow * problem.target_rows);
  const bool is_in_order = may_be_in_order && (scratch.measuring() || job.target.is_in_order(threads));
  if (is_in_order) reduce_in_order(job, scatter, ordered);
  if (scratch.measuring() ? job.target.has_ids() : !is_in_order) {
    const bool sorts = repays_sorting(job);
    sorts ? reduce_sorted(job, unordered) : run(scatter, unordered);
    if (problem.empty_is_zero && !sorts) zero_empty_targets(job, scatter, unordered);
  }
  if (problem.poison &&
      (scratch.measuring() || (job.misses_a_source && job.source.has_bad_id(problem.marks_padding)))) {
    const End target = job.target.without_offsets(threads, scratch);
    if (!scratch.measuring()) poison_targets(job, scatter, target);
  }
  scratch.cover(ordered);
  scratch.cover(unordered);
}

}  // namespace

EdgeJob::EdgeJob(const EdgeProblem& problem, const Buffers& buffers, const Machine& machine, Scratch& scratch)
    : problem(problem),
      machine(machine),
      source(End(problem.source_indexing, buffers.inputs[kSourceIndex], problem.source_rows,
                 problem.source_wraps, problem.edges)
                 .without_offsets(machine.threads, scratch)),
      target(problem.target_indexing, buffers.inputs[kTargetIndex], problem.target_rows, problem.target_wraps,
             problem.edges),
      terms(terms_of(problem, buffers)),
      loops(source_loops(problem, machine.instructions)),
      block_loops(for_instruction_set(
          machine.instructions, [&](auto set) { return jgather::block_loops<decltype(set)>(problem); })),
      narrow_loops(for_instruction_set(
          machine.instructions, [&](auto set) { return jgather::narrow_loops<decltype(set)>(problem); })),
      output(static_cast<char*>(buffers.output)) {}

std::vector<int64_t> EdgeFamily::buffer_bytes(const EdgeProblem& problem) {
  const auto index_bytes = [&](Indexing indexing, int64_t rows) {
    return 4 * (indexing == Indexing::kIds ? problem.edges : indexing == Indexing::kOffsets ? rows : 0);
  };
  const int64_t target = problem.target_rows * problem.width() * bytes_of(problem.target_dtype);
  return {problem.source_rows * problem.source_row_bytes(),
          index_bytes(problem.source_indexing, problem.source_rows),
          index_bytes(problem.target_indexing, problem.target_rows),
          problem.has_weights * problem.edges * problem.heads * bytes_of(problem.weights_dtype),
          problem.has_mask * problem.edges * problem.mask_bytes(),
          problem.reduces() && problem.start == Start::kEmpty ? 0 : target,
          problem.reduces() ? target : problem.edges * result_bytes_per_edge(problem)};
}

void EdgeFamily::run(const EdgeProblem& problem, const Buffers& buffers, const Machine& machine,
                     Scratch& scratch) {
  const EdgeJob job(problem, buffers, machine, scratch);
  problem.reduces() ? reduce_to_targets(job, scratch) : pair_ends(job, scratch);
}

}  // namespace jgather
