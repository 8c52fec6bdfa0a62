#include "loops_generic.h"

jgather::Loops jgather::avx2_loops(const Problem& problem) { return generic_loops(problem); }
