// Keeps float32 sums from drifting, by setting rows aside as common/drift.h describes.
//
// For each stretch of edges, each such scatter has a record: a row's number, and the columns that it covers.
#pragma once

#include "program.h"

namespace jgather::programs {

// Of `stretches` sets of records in turn.
void add_back(const Program& program, const float* records, int64_t stretches, char* const* outputs);

}  // namespace jgather::programs
