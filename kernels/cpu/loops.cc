#include "loops_generic.h"

namespace jgather {

Loops baseline_loops(const Problem& problem) { return generic_loops(problem); }

InstructionSet best_instruction_set() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return InstructionSet::kAvx512;
  }
  // F16C came a generation before AVX2, and older compilers cannot ask for it.
  if (__builtin_cpu_supports("avx2")) return InstructionSet::kAvx2;
#endif
  return InstructionSet::kBaseline;
}

Loops find_loops(const Problem& problem, [[maybe_unused]] InstructionSet instructions) {
#ifdef __x86_64__
  if (instructions == InstructionSet::kAvx512) return avx512_loops(problem);
  if (instructions == InstructionSet::kAvx2) return avx2_loops(problem);
#endif
  return baseline_loops(problem);
}

}  // namespace jgather
