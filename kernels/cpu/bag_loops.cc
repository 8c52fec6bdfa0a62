#include "bag_loops_generic.h"

jgather::BagLoops jgather::baseline_bag_loops(const BagProblem& problem) {
  return generic_bag_loops(problem);
}
