// One call, in the terms that all methods share, and the methods themselves.
#pragma once

#include <atomic>

#include "end.h"
#include "loops.h"
#include "scatter/job.h"

namespace jgather {

struct EdgeJob {
  EdgeJob(const EdgeProblem& problem, const Buffers& buffers, const Machine& machine, Scratch& scratch);

  // Of a row in the type of the arithmetic.
  int64_t row_bytes() const { return problem.width() * bytes_of(problem.wide_dtype()); }

  // Methods call this when a source id turns out to name no row.
  void note_missing_source() const {
    if (!misses_a_source.load(std::memory_order_relaxed)) misses_a_source = true;
  }

  const EdgeProblem& problem;
  const Machine& machine;
  const End source;  // Never has offsets.
  const End target;
  const Terms terms;
  const SourceLoops loops;
  const BlockLoops block_loops;
  char* const output;
  mutable std::atomic<bool> misses_a_source = false;
};

// Room for a block of links, and for what loops may read beyond them.
class LinkBlock {
 public:
  // Has no branch, since padding may come at random.
  void add_if(bool is_kept, Link link) {
    links_[count_] = link;
    count_ += is_kept;
  }

  Links finish() {
    std::fill_n(links_ + count_, kMaxLookahead, count_ ? links_[count_ - 1] : Link{});
    return {links_, count_};
  }

 private:
  Link links_[kBlock + kMaxLookahead];
  int64_t count_ = 0;
};

// Writes the links' parts of a dot, or of winners.
void pair_rows(const EdgeJob& job, Links links);

// Combines the links' terms into their rows of a tile that has only these columns.
void combine_terms(const EdgeJob& job, const Job& scatter, Links links, Range columns, char* tile);

// A sum or an extreme is a scatter whose values are computed, so `scatter` lends its types and its methods.
void reduce_in_order(const EdgeJob& job, const Job& scatter, Scratch& scratch);

}  // namespace jgather
