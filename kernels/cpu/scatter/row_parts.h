// Threads that share one stream of lookups by its rows. Where the rows are cut changes no bit of the result.
#pragma once

#include "job.h"

namespace jgather {

// One of `parts` ranges that cover `rows`, and that a sample of `stream` shows to be about equal work.
Range part_of_rows(const Job& job, Range stream, Range rows, int64_t part, int64_t parts);

// The first rows of such ranges and then the number of rows, for tiles that are open already. They count from
// `rows.begin`.
void cut_rows(const Job& job, Range round, Range rows, int64_t parts, int32_t* cuts);

}  // namespace jgather
