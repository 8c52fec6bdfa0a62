// Ids, which may hold any value, and what is left of them once they have been checked.
#pragma once

#include <cstdint>

#include "types.h"

namespace jgather {

// A lookup whose id is in range: the row that it names, and its own number.
struct Entry {
  uint32_t row;
  uint32_t lookup;
};

struct Entries {
  const Entry* data;
  int64_t count;
};

// The ids of a stack of slices, each with its own rows and lookups. Both are numbered through the whole
// stack. With one id for each column, every element counts as a row or a lookup of its own.
struct Ids {
  const int32_t* data;
  int64_t bound;    // An id is in range if it is below this,
  int64_t wrap;     // after this is added to a negative one.
  int64_t columns;  // The width if each column has its own ids, or else 1.
  int64_t lookups;  // Of a slice.
  int64_t rows;     // From one slice to the next.
  int64_t outer;    // This many slices in turn have the same ids.
};

// The most lookups that are decoded at once, where each column has its own ids.
constexpr int64_t kBlock = 512;

// An id that is out of range comes out at least as large as the number of rows.
static inline uint32_t count_from_start(int32_t id, uint32_t wrap) { return id + (wrap & id >> 31); }

// Writes an entry for each of `lookups` that falls in `rows`, counting from `rows.begin`.
using Decode = Entries (*)(const Ids& ids, Range lookups, Range rows, Entry* entries);

}  // namespace jgather
