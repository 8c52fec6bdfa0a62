// Runs a program on far fewer threads than it has parts, so that a few copies of the outputs serve them all.
//
// A chain's parts start in order, and each is merged as soon as those before it are. That frees its copy.
#pragma once

#include "parts.h"

namespace jgather::programs {

void run_in_turns(Parts& parts, const Machine& machine);

}  // namespace jgather::programs
