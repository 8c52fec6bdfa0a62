#include "turns.h"

#include <mutex>
#include <thread>

namespace jgather::programs {

void run_in_turns(Parts& parts, const Machine& machine) {
  struct Chain {
    int64_t merged, started, end;  // Parts.
  };
  std::vector<Chain> chains;
  for (int64_t number = 0; number < parts.chains(); ++number) {
    const auto [begin, end] = parts.chain(number);
    chains.push_back({begin, begin, end});
  }
  std::mutex mutex;
  int64_t unstarted = parts.count(), copies_used = 0;
  std::vector<int64_t> cleared;  // Copies. The last is in the cache of the thread that is likely to ask next.
  std::vector<bool> is_waiting(parts.count());  // To be merged.
  // A thread stays with its own chain until that has started all its parts.
  const auto chain_for = [&](int64_t thread) -> Chain& {
    size_t number = thread * chains.size() / machine.threads.count();
    while (chains[number].started == chains[number].end) number = (number + 1) % chains.size();
    return chains[number];
  };
  machine.threads.for_each(parts.count(), [&](int64_t, int64_t thread) {
    std::unique_lock lock(mutex);
    const auto unlocked = [&](auto work) {
      lock.unlock();
      work();
      lock.lock();
    };
    // The parts that hold the copies have started, so the wait ends whatever the pool does.
    while (parts.needs_copy(chain_for(thread).started) && cleared.empty() && copies_used == parts.copies())
      unlocked([] { std::this_thread::yield(); });
    Chain& chain = chain_for(thread);
    const int64_t part = chain.started++;
    --unstarted;
    const bool is_clear = parts.needs_copy(part) && !cleared.empty();
    if (parts.needs_copy(part)) parts.lend(part, is_clear ? cleared.back() : copies_used++);
    if (is_clear) cleared.pop_back();
    unlocked([&] {
      if (!is_clear) parts.clear(part, 0, 1);
      parts.run_whole(part, thread);
    });
    is_waiting[part] = true;
    for (; chain.merged < chain.end && is_waiting[chain.merged]; ++chain.merged) {
      const int64_t next = chain.merged;
      is_waiting[next] = false;
      if (!parts.needs_copy(next)) continue;
      const bool is_wanted = int64_t(cleared.size()) < unstarted;
      unlocked([&] { parts.merge_one(next, is_wanted, machine.instructions); });
      if (is_wanted) cleared.push_back(parts.copy_of(next));
    }
  });
}

}  // namespace jgather::programs
