// Keeps a long float32 sum from drifting.
//
// The error of adding n numbers one by one grows in step with n. So after each stretch of about
// sqrt(n) lookups, the row that one of them hit is moved aside and restarts from zero, and the
// moved rows are added back at the end. A row is picked as often as it is hit, so a popular one becomes
// about sqrt(n) sums of about sqrt(n) terms, with no counter to update for each lookup. The pick is a hash
// of the position in the stream: the same on every run, and in step with no pattern of ids.
#pragma once

#include <cmath>

#include "ids.h"

namespace jgather {

inline bool can_drift(int64_t hits) { return hits > 2 * kBlock; }

// For rows that are hit at most so often.
inline int64_t stretch_for(int64_t hits) {
  return can_drift(hits) ? ceil_div(std::sqrt(hits) / 2, kBlock) * kBlock : INT64_MAX;
}

inline uint64_t hash_of_position(uint64_t position) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  const uint64_t x = position * kGoldenRatio;
  return (x ^ x >> 32) * kGoldenRatio >> 32;
}

inline int64_t pick_in(Range stretch, Range stream) {
  return stretch.begin + hash_of_position(stretch.begin - stream.begin) % stretch.size();
}

}  // namespace jgather
