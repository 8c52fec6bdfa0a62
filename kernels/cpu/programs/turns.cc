#include "turns.h"

#include <atomic>
#include <mutex>
#include <thread>

namespace jgather::programs {

void run_in_turns(Parts& parts, const Machine& machine) {
  std::atomic<int64_t> started = 0, merged = 0;
  std::mutex mutex;
  std::vector<bool> is_waiting(parts.count() + 1);  // To be merged.
  machine.threads.for_each(parts.count(), [&](int64_t, int64_t thread) {
    const int64_t part = started++;
    // The part that has this one's copy has started, so the wait ends whatever the pool does.
    while (merged <= parts.last_with_copy_of(part)) std::this_thread::yield();
    parts.run_whole(part, thread);
    std::unique_lock lock(mutex);
    is_waiting[part] = true;
    for (int64_t next = merged; is_waiting[next]; merged = ++next) {
      is_waiting[next] = false;
      lock.unlock();
      parts.merge_one(next, machine.instructions);
      lock.lock();
    }
  });
}

}  // namespace jgather::programs
