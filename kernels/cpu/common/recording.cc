#include "recording.h"

#include <time.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>
#include <utility>

namespace jgather {
namespace {

std::atomic<int64_t> planned_threads = 0;
thread_local Recording* running = nullptr;

std::mutex finished_mutex;
std::deque<std::vector<int64_t>> finished;

// Other processes do not add to this time.
int64_t thread_nanoseconds() {
  timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec * int64_t{1000000000} + time.tv_nsec;
}

}  // namespace

void Recording::plan_for(int64_t threads) { planned_threads = std::max<int64_t>(threads, 0); }

int64_t Recording::take(int64_t* words, int64_t capacity) {
  const std::lock_guard lock(finished_mutex);
  if (finished.empty()) return 0;
  const int64_t length = finished.front().size();
  if (length > capacity) return length;
  std::copy_n(finished.front().begin(), length, words);
  finished.pop_front();
  return length;
}

Recording* Recording::current() { return planned_threads ? running : nullptr; }

Recording::Recording() : threads_(planned_threads) {
  if (!threads_) return;
  running = this;
  words_.reserve(4096);
  // Reading the clock is a system call, which is not short beside the shortest tasks.
  clock_cost_ = INT64_MAX;
  for (int reading = 0; reading < 8; ++reading) {
    const int64_t before = std::exchange(last_time_, thread_nanoseconds());
    clock_cost_ = std::min(clock_cost_, last_time_ - before);
  }
}

Recording::~Recording() {
  if (!threads_) return;
  note_time();
  running = nullptr;
  const std::lock_guard lock(finished_mutex);
  finished.push_back(std::move(words_));
}

void Recording::for_each(int64_t tasks, int64_t threads, const Threads::Body& body) {
  note_time();
  words_.insert(words_.end(), {threads, tasks});
  for (int64_t task = 0; task < tasks; ++task) {
    body(task, task * threads / tasks);
    note_time();
  }
}

void Recording::note_time() {
  const int64_t before = std::exchange(last_time_, thread_nanoseconds());
  words_.push_back(std::max<int64_t>(last_time_ - before - clock_cost_, 0));
}

}  // namespace jgather
