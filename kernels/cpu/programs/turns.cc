#include "turns.h"

#include <mutex>
#include <thread>

namespace jgather::programs {

void run_in_turns(Parts& parts, const Machine& machine) {
  std::mutex mutex;
  int64_t started = 0, merged = 0, copies_used = 0;
  std::vector<int64_t> cleared;  // Copies. The last is in the cache of the thread that is likely to ask next.
  std::vector<bool> is_waiting(parts.count() + 1);  // To be merged.
  machine.threads.for_each(parts.count(), [&](int64_t, int64_t thread) {
    std::unique_lock lock(mutex);
    const auto unlocked = [&](auto work) {
      lock.unlock();
      work();
      lock.lock();
    };
    // The parts that hold the copies have started, so the wait ends whatever the pool does.
    while (parts.needs_copy(started) && cleared.empty() && copies_used == parts.copies())
      unlocked([] { std::this_thread::yield(); });
    const int64_t part = started++;
    const bool is_clear = parts.needs_copy(part) && !cleared.empty();
    if (parts.needs_copy(part)) parts.lend(part, is_clear ? cleared.back() : copies_used++);
    if (is_clear) cleared.pop_back();
    unlocked([&] {
      if (!is_clear) parts.clear(part, 0, 1);
      parts.run_whole(part, thread);
    });
    is_waiting[part] = true;
    for (; is_waiting[merged]; ++merged) {
      const int64_t next = merged;
      is_waiting[next] = false;
      if (!parts.needs_copy(next)) continue;
      const bool is_wanted = int64_t(cleared.size()) < parts.count() - started;
      unlocked([&] { parts.merge_one(next, is_wanted, machine.instructions); });
      if (is_wanted) cleared.push_back(parts.copy_of(next));
    }
  });
}

}  // namespace jgather::programs
