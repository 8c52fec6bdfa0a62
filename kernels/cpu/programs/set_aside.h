// Keeps float32 sums from drifting, by setting rows aside as common/drift.h describes.
//
// For each stretch of edges, each id of such a scatter has a record: the id, and the columns that it covers.
#pragma once

#include "program.h"

namespace jgather::programs {

// Moves the rows that the block's records name into them, if their ids are among `ids`.
void set_aside(const Access& access, const Block& block, Range ids);

// Of `stretches` sets of records in turn, and only within the program's `rows`.
void add_back(const Program& program, const float* records, int64_t stretches, Range rows,
              char* const* outputs);

}  // namespace jgather::programs
