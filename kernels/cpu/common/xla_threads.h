// Threads on XLA's intra-op pool.
#pragma once

#include <algorithm>
#include <utility>

#include "recording.h"
#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace jgather {

// The result must not outlive `pool`.
inline Threads borrow_threads(xla::ffi::ThreadPool& pool, int64_t max_threads) {
  const Recording* const recording = Recording::current();
  return Threads(std::clamp<int64_t>(recording ? recording->threads() : pool.num_threads(), 1, max_threads),
                 [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); });
}

}  // namespace jgather
