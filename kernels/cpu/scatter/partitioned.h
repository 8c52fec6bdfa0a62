// Runs a few long streams of lookups on many threads, with the bits that one thread for each stream gives.
//
// A stream is taken in rounds. Any thread may partition one of a round's segments by ranges of rows. In the
// next round each range has one owner, which reads only its own lookups, in their order. Who owns a row
// changes no bit, so each round's rows are divided afresh.
#pragma once

#include <vector>

#include "accumulator.h"
#include "job.h"

namespace jgather {

struct Stream {
  Range lookups;  // Of one slice.
  Range rows;     // All those of the slice.
  char* tile;
  bool is_first;  // Its tile starts from the table, and not from the identity.
};

class Partitioned {
 public:
  // Whether so many threads for each of the streams repay the partition.
  static bool suits(const Job& job, int64_t longest, int64_t threads);

  // For `streams` streams of at most `longest` lookups. Takes no scratch unless `most_threads` for each suit
  // them.
  Partitioned(const Job& job, const Accumulator& accumulator, Scratch& scratch, int64_t streams,
              int64_t longest, int64_t most_threads);

  // Opens the tiles and combines the lookups into them, with so many threads for each stream.
  void run(const std::vector<Stream>& streams, int64_t threads) const;

 private:
  class Run;

  const Job& job_;
  const Accumulator& accumulator_;
  int64_t round_segments_ = 0;  // The most in one stream's round.
  Slots entries_;               // For each stream, of two rounds.
  Slots lists_;                 // Likewise: where each part of each segment starts.
  Slots picks_;                 // For each stream.
};

}  // namespace jgather
