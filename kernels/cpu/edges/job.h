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
  const NarrowLoops narrow_loops;
  char* const output;
  mutable std::atomic<bool> misses_a_source = false;
};

// Tells quickly, of most rows of an extreme, that they have a term: they do not begin as the identity does.
class MayBeEmpty {
 public:
  explicit MayBeEmpty(const Job& scatter) : bytes_before_(scatter.loops.tile_bytes - sizeof(uint32_t)) {
    alignas(double) char identity[sizeof(double)];
    scatter.clear(identity, 1);
    std::memcpy(&word_, identity + bytes_before_, sizeof(word_));
  }

  bool operator()(const char* row) const {
    return std::memcmp(row + bytes_before_, &word_, sizeof(word_)) == 0;
  }

 private:
  int64_t bytes_before_;
  uint32_t word_;
};

// Room for a block of links, and for what loops may read beyond them.
class LinkBlock {
 public:
  // The first `count` of `link_of(i)`, less those that lack a row below the given numbers.
  //
  // No store's address depends on an id. On processors that keep loads behind stores of unknown address,
  // as many in the cloud do, that would make each link wait for the one before it.
  template <typename LinkOf>
  Links fill(int64_t count, uint32_t sources, uint32_t targets, LinkOf link_of) {
    const auto is_kept = [=](Link link) { return (link.source < sources) & (link.target < targets); };
    bool keeps_all = true;
    for (int64_t i = 0; i < count; ++i) keeps_all &= is_kept(links_[i] = link_of(i));
    int64_t kept = keeps_all ? count : 0;
    for (int64_t first = 0; !keeps_all && first < count; first += 64) {
      uint64_t bits = 0;
      for (int64_t i = std::min<int64_t>(count - first, 64); i--;)
        bits = 2 * bits + is_kept(links_[first + i]);
      for (; bits; bits &= bits - 1) links_[kept++] = links_[first + __builtin_ctzll(bits)];
    }
    std::fill_n(links_ + kept, kMaxLookahead, kept ? links_[kept - 1] : Link{});
    return {links_, kept};
  }

 private:
  Link links_[kBlock + kMaxLookahead];
};

// Writes the links' parts of a dot, or of winners. `decoded` has room for `decoded_rows(job)` rows.
void pair_rows(const EdgeJob& job, Links links, char* decoded);
int64_t decoded_rows(const EdgeJob& job);

// Combines the links' terms into their rows of a tile that has only these columns.
void combine_terms(const EdgeJob& job, const Job& scatter, Links links, Range columns, char* tile);

// A sum or an extreme is a scatter whose values are computed, so `scatter` lends its types and its methods.
void reduce_in_order(const EdgeJob& job, const Job& scatter, Scratch& scratch);

// The first depends on the problem's shape and types alone.
bool repays_sorting(const EdgeJob& job);
void reduce_sorted(const EdgeJob& job, Scratch& scratch);

}  // namespace jgather
