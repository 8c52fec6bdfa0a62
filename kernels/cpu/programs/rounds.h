// Runs a program on more threads than it has parts, with the bits that one thread for each part gives.
//
// The blocks are taken in rounds. Any thread may run a block, which lists its terms in place of reducing
// them. In the next round, each of a part's rows has one owner, which takes that row's terms in their order.
// Who owns a row changes no bit, so each round's rows are divided afresh, by a sample of its terms.
#pragma once

#include <vector>

#include "parts.h"

namespace jgather::programs {

class Rounds {
 public:
  // Whether the extra threads repay the lists.
  static bool suit(const Program& program, int64_t threads);

  // More threads never take less scratch.
  Rounds(const Program& program, Parts& parts, int64_t threads, Scratch& scratch);

  void run(const Threads& threads);

 private:
  Range blocks_of(int64_t part, int64_t round) const;
  int64_t slot_of(int64_t part, int64_t round) const { return 2 * part + round % 2; }

  void list_terms(int64_t part, int64_t round, int64_t task, int64_t thread);
  void sample(const char* terms, int64_t blocks, uint64_t seed, int64_t* rows) const;
  Range rows_of(int64_t part, int64_t round, int64_t owner) const;
  void reduce_terms(int64_t part, int64_t round, Range rows) const;

  const Program& program_;
  Parts& parts_;
  int64_t owners_;        // Of each part.
  int64_t round_blocks_;  // Of each part.
  int64_t rounds_;
  int64_t tasks_per_owner_;  // That list terms.
  int64_t samples_per_task_;
  Slots terms_;                                // For each part, of two rounds.
  std::vector<std::vector<int64_t>> samples_;  // Likewise: rows, or -1.
};

}  // namespace jgather::programs
