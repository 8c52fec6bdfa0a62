#include "loops_generic.h"

jgather::Loops jgather::avx512_loops(const Problem& problem) { return generic_loops(problem); }
