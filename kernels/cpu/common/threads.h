// Parallel loops on a borrowed thread pool.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>

namespace jgather {

// Less work than this is not worth waking a thread for.
constexpr int64_t kTaskBytes = 128 << 10;

class Threads {
 public:
  using Schedule = std::function<void(std::function<void()>)>;
  using Body = std::function<void(int64_t task, int64_t thread)>;

  // `count` includes the calling thread, so one thread needs no `schedule`.
  explicit Threads(int64_t count = 1, Schedule schedule = {})
      : count_(count), schedule_(std::move(schedule)) {}

  int64_t count() const { return count_; }

  // As many of these threads as it pays to wake for a pass over `bytes`.
  Threads for_bytes(int64_t bytes) const;

  // Runs every task, and returns when all are done; `thread` is below both `count()` and `tasks`. The
  // caller takes tasks too, so this finishes even if the pool never runs what it is given. Subnormal
  // numbers are not flushed to zero inside `body`.
  void for_each(int64_t tasks, const Body& body) const;

 private:
  int64_t count_;
  Schedule schedule_;
};

}  // namespace jgather
