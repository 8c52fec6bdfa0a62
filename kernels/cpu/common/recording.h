// Measures how a kernel would share its work among more threads than this machine has, for benchmarks/cores.
//
// While recording is on, a call plans for the given number of threads, but runs every task itself and times
// it.
#pragma once

#include <cstdint>
#include <vector>

#include "threads.h"

namespace jgather {

// Lasts for one call of a handler, on the thread that runs it. Does nothing unless recording is on.
class Recording {
 public:
  // 0 turns recording off.
  static void plan_for(int64_t threads);

  // Moves the oldest finished call's record into `words` if it fits, and returns its length, or 0 if none is
  // left. The record is nanoseconds of the thread's own CPU time: the serial part before each loop, followed
  // by that loop's numbers of threads and tasks and its tasks' times, and at last the final serial part.
  static int64_t take(int64_t* words, int64_t capacity);

  // That of the call which this thread is running, or null.
  static Recording* current();

  Recording();
  ~Recording();
  Recording(const Recording&) = delete;

  // 0 unless recording is on.
  int64_t threads() const { return threads_; }

  void for_each(int64_t tasks, int64_t threads, const Threads::Body& body);

 private:
  void note_time();

  const int64_t threads_;
  int64_t clock_cost_ = 0;
  int64_t last_time_ = 0;
  std::vector<int64_t> words_;
};

}  // namespace jgather
