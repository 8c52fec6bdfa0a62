// The loops with which threads divide a stream of lookups by ranges of rows.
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

// Writes the places, up to the block after the last, and `segment.count` entries. If all the lookups lie in
// one part it may write no entries, and then gives false.
using Partition = bool (*)(const Segment& segment, Entry* entries, Places& places);

// The lookups of one block that fall in a range of rows, which their ids count from.
struct Selected {
  static constexpr int64_t kRoom = kBlock + 16;  // Whole vectors are written.
  int32_t ids[kRoom];
  uint32_t values[kRoom];
};

// For at most kBlock lookups, with four bytes of values each. Gives the number selected.
using Select = int64_t (*)(const int32_t* ids, const char* values, int64_t count, uint32_t wrap, Range rows,
                           Selected& selected);

struct PartLoops {
  Partition partition;
  Select select;
  int32_t (*count_below)(const int32_t* rows, int64_t count, int32_t bound);
};

template <typename Instructions>
PartLoops part_loops();

}  // namespace jgather
