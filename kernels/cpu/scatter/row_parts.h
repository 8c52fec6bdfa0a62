// Threads that share one stream of lookups by its rows. Where the rows are cut changes no bit of the result.
#pragma once

#include "job.h"

namespace jgather {

// One of `parts` ranges that cover `rows`, and that a sample of `stream` shows to be about equal work.
Range part_of_rows(const Job& job, Range stream, Range rows, int64_t part, int64_t parts);

}  // namespace jgather
