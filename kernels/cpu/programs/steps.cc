#include "steps.h"

namespace jgather::programs {

// Unrolled, so that each call has one target. Some systems predict no others, and a call that is mispredicted
// costs as much as its work. Compilers take minutes to unroll so far by themselves.
void run_steps(const Step* step, int64_t count, const Block& block) {
#define JGATHER_FOUR_TIMES(code) code code code code
#define JGATHER_SIXTEEN_TIMES(code) JGATHER_FOUR_TIMES(JGATHER_FOUR_TIMES(code))
#define JGATHER_CALL                            \
  if (__builtin_expect(step == end, 0)) return; \
  step->loop(*step, block);                     \
  ++step;
  const Step* const end = step + count;
  for (;;) {
    JGATHER_FOUR_TIMES(JGATHER_SIXTEEN_TIMES(JGATHER_SIXTEEN_TIMES(JGATHER_CALL)))
  }
}

}  // namespace jgather::programs
