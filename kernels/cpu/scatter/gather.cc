// A gather of long rows is an overwriting scatter with each entry read the other way round.
#include <algorithm>
#include <cstring>
#include <type_traits>
#include <utility>

#include "job.h"

namespace jgather {
namespace {

void fill_rows(const Job& job, Range lookups) {
  char* to = job.output + lookups.begin * job.width;
  const int64_t bytes = lookups.size() * job.width;
  std::memcpy(to, job.values, job.problem.element_bytes);
  for (int64_t filled = job.problem.element_bytes; filled < bytes; filled *= 2) {
    std::memcpy(to + filled, to, std::min(filled, bytes - filled));
  }
}

// A row of up to twice `kPiece` bytes is two moves that may overlap, so that its length needs no branch.
template <int kPiece>
void copy_short_rows(const Job& job, Entries entries) {
  const int64_t width = job.width, rest = width - kPiece;
  if constexpr (kPiece > 1) {
    if (rest < 0) return copy_short_rows<kPiece / 2>(job, entries);
  }
  const char* const table = job.table;
  char* const output = job.output;
  const auto copy_all = [=](auto has_rest) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < entries.count; ++i) {
      const char* const from = table + entries.data[i].row * width;
      char* const to = output + entries.data[i].lookup * width;
      std::memcpy(to, from, kPiece);
      if (has_rest) std::memcpy(to + rest, from + rest, kPiece);
    }
  };
  rest ? copy_all(std::true_type{}) : copy_all(std::false_type{});
}

void gather_block(const Job& job, Range lookups) {
  Entry block[kBlock];
  const Entries entries = job.loops.decode(job.ids, lookups, {0, job.slices * job.rows}, block);
  if (entries.count < lookups.size()) fill_rows(job, lookups);
  if (job.width < kCacheLine) return copy_short_rows<kCacheLine / 2>(job, entries);
  for (int64_t i = 0; i < entries.count; ++i) std::swap(block[i].row, block[i].lookup);
  job.loops.scatter(job.output, job.table, entries, {job.width, job.width});
}

}  // namespace

void gather(const Job& job) {
  const int64_t lookups = job.slices * job.lookups, per_task = ceil_div(kTaskBytes, job.row_bytes());
  // Only the rows that are read count, and a copy is so quick that it takes more of them to repay a thread.
  const Threads threads = job.threads.for_bytes(lookups * std::max(job.row_bytes(), kCacheLine) / 4);
  threads.for_each(ceil_div(lookups, per_task), [&](int64_t task, int64_t) {
    const int64_t end = std::min((task + 1) * per_task, lookups);
    for (int64_t at = task * per_task; at < end; at += kBlock)
      gather_block(job, {at, std::min(at + kBlock, end)});
  });
}

}  // namespace jgather
