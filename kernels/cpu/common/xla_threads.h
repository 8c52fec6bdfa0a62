// Threads on XLA's intra-op pool.
#pragma once

#include <sched.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace jgather {

#ifdef __linux__
inline int current_core() { return sched_getcpu(); }

// Linux often wakes a thread on the core of its waker, and leaves the two there for milliseconds while
// other cores idle. This moves the calling thread off `core`, and leaves its affinity as it was.
inline void leave_core(int core) {
  cpu_set_t allowed;
  if (core < 0 || current_core() != core || sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof(others), &others) == 0) sched_setaffinity(0, sizeof(allowed), &allowed);
}
#else
inline int current_core() { return -1; }
inline void leave_core(int) {}
#endif

// The result must not outlive `pool`.
inline Threads borrow_threads(xla::ffi::ThreadPool& pool, int64_t max_threads) {
  const auto schedule = [&pool, yielded = false](std::function<void()> task) mutable {
    pool.Schedule([task = std::move(task), core = current_core()] {
      leave_core(core);
      task();
    });
    // A thread that woke here must run before it can leave. On a busy machine each yield costs a time slice.
    if (!std::exchange(yielded, true)) std::this_thread::yield();
  };
  return Threads(std::clamp<int64_t>(pool.num_threads(), 1, max_threads), schedule);
}

}  // namespace jgather
