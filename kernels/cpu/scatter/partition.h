// A stable partition of a segment of lookups by ranges of rows, for partitioned.h.
#pragma once

#include "common/ids.h"
#include "common/instructions.h"

namespace jgather {

// A segment's entries are written while its ids and their ranks are still in the cache.
constexpr int64_t kSegment = 16 * kBlock;
constexpr int64_t kMaxParts = 32;

struct Segment {
  const int32_t* ids;
  const char*
      carried;  // If not null, four bytes for each lookup, which its entry holds in place of its number.
  uint32_t first_lookup;
  int64_t count;
  uint32_t wrap;
  int64_t parts;
  const int32_t* cuts;  // Each part's first row, and then the number of rows.
};

// For each block of a segment and each part: the place of the part's first entry from that block on. Lookups
// with bad ids make one more part.
using Places = uint16_t[kSegment / kBlock + 1][kMaxParts + 1];

// Writes `segment.count` entries, and the places up to the block after the last.
using Partition = void (*)(const Segment& segment, Entry* entries, Places& places);

template <typename Instructions>
Partition partition_loop();

}  // namespace jgather
