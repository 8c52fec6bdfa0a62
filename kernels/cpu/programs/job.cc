// Runs a program: shares its parts among threads, and merges their outputs.
#include <algorithm>

#include "rounds.h"
#include "turns.h"

namespace jgather::programs {
namespace {

constexpr int64_t kManyThreads = 8;

void run_at_once(Parts& parts, const Threads& threads) {
  if (threads.count() >= kManyThreads) map_pages(parts.copies_in_memory(), threads);
  threads.for_each(parts.count(), [&](int64_t part, int64_t thread) {
    parts.clear(part, 0, 1);
    parts.run_whole(part, thread);
  });
}

}  // namespace

int64_t scratch_bytes(const Program& program) {
  Scratch scratch;
  run(program, nullptr, nullptr, {Threads(program.max_threads)}, scratch);
  return std::max<int64_t>(scratch.bytes(), 1);
}

void run(const Program& program, const void* const* inputs, char* const* outputs, const Machine& machine,
         Scratch& scratch) {
  const int64_t threads = machine.threads.count();
  const bool has_rounds = Rounds::suit(program, threads);
  Parts parts(program, inputs, outputs, has_rounds ? threads : std::min(threads, Parts::count_for(program)),
              scratch);
  if (has_rounds) {
    Rounds rounds(program, parts, threads, scratch);
    if (scratch.measuring()) return;
    rounds.run(machine.threads);
  } else {
    if (scratch.measuring()) return;
    parts.share_copies() ? run_in_turns(parts, machine) : run_at_once(parts, machine.threads);
  }
  parts.finish(machine);
}

}  // namespace jgather::programs
