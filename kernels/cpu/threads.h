// Parallel loops on a borrowed thread pool.
#pragma once

#include <cstdint>
#include <functional>

namespace jgather {

class Threads {
 public:
  using Schedule = std::function<void(std::function<void()>)>;
  using Body = std::function<void(int64_t task, int64_t thread)>;

  // `count` includes the calling thread, so one thread needs no `schedule`.
  explicit Threads(int64_t count = 1, Schedule schedule = {}) : count_(count), schedule_(std::move(schedule)) {}

  int64_t count() const { return count_; }

  // Runs every task, and returns when all are done; `thread` is below both `count()` and `tasks`. The
  // caller takes tasks too, so this finishes even if the pool never runs what it is given. Subnormal
  // numbers are not flushed to zero inside `body`.
  void for_each(int64_t tasks, const Body& body) const;

 private:
  int64_t count_;
  Schedule schedule_;
};

}  // namespace jgather
