#include "threads.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cmath>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "recording.h"

namespace jgather {
namespace {

// XLA's threads flush subnormals and other threads do not, so the bits would depend on who ran a task.
class DefaultFloatingPoint {
 public:
#ifdef __x86_64__
  // <cfenv> also saves and loads the x87 unit, which no loop uses. That takes longer than a small call's
  // work.
  DefaultFloatingPoint() { _mm_setcsr(_MM_MASK_MASK); }
  ~DefaultFloatingPoint() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#else
  DefaultFloatingPoint() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatingPoint() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
#endif
};

// One thread's tasks. It takes them from the front and idle threads take them from the back, so that
// threads write far apart and seldom wait for the same page fault.
class alignas(64) Share {
 public:
  void assign(uint64_t begin, uint64_t end) { range_ = end << 32 | begin; }

  // Taking a task orders no memory. If it did, it would hide races between tasks from ThreadSanitizer.
  std::optional<int64_t> take(bool from_front) {
    uint64_t range = range_.load(std::memory_order_relaxed);
    for (;;) {
      const uint64_t begin = range & UINT32_MAX, end = range >> 32;
      if (begin == end) return std::nullopt;
      const uint64_t rest = from_front ? range + 1 : range - (uint64_t{1} << 32);
      if (range_.compare_exchange_weak(range, rest, std::memory_order_relaxed))
        return from_front ? begin : end - 1;
    }
  }

 private:
  std::atomic<uint64_t> range_;
};

// Owned jointly, since the pool may start a thread after the loop is over. It then finds no task, and so
// never touches `body`.
struct Loop {
  Loop(int64_t tasks, int64_t threads, const Threads::Body& body) : body(body), shares(threads), left(tasks) {
    for (int64_t t = 0; t < threads; ++t) shares[t].assign(tasks * t / threads, tasks * (t + 1) / threads);
  }

  void work(int64_t thread) {
    const DefaultFloatingPoint environment;
    int64_t done = 0;
    for (size_t step = 0; step < shares.size(); ++step) {
      Share& share = shares[(thread + step) % shares.size()];
      for (; const auto task = share.take(step == 0); ++done) body(*task, thread);
    }
    left.fetch_sub(done, std::memory_order_release);
  }

  const Threads::Body& body;
  std::vector<Share> shares;
  std::atomic<int64_t> left;
};

}  // namespace

Threads Threads::for_bytes(int64_t bytes) const {
  if (bytes < 2 * kTaskBytes) return Threads();
  // The caller wakes the threads one by one, so the time for that grows as each thread's share shrinks.
  const int64_t tasks = bytes / kTaskBytes, balanced = 2 * std::sqrt(tasks);
  return Threads(std::clamp<int64_t>(std::min(tasks, balanced), 1, count_), schedule_);
}

void Threads::for_each(int64_t tasks, const Body& body) const {
  const int64_t threads = std::min(count_, tasks);
  Recording* const recording = Recording::current();
  if (threads <= 1 || recording) {
    const DefaultFloatingPoint environment;
    if (recording) return recording->for_each(tasks, threads, body);
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  const auto loop = std::make_shared<Loop>(tasks, threads, body);
  for (int64_t thread = 1; thread < threads; ++thread) schedule_([loop, thread] { loop->work(thread); });
  loop->work(0);
  // Only tasks that are already running remain.
  while (loop->left > 0) std::this_thread::yield();
}

}  // namespace jgather
