// Loops::decode, for the instruction set of the including file.
#pragma once

#include "loops.h"

namespace jgather {
namespace {

constexpr uint32_t kDropped = UINT32_MAX;

// Decodes lookups that lie in one slice, whose row 0 is at `origin` from the first wanted row, modulo
// 2^32. Returns whether it marked any as dropped. There is no branch, so that the loop is vectorised.
template <typename Locate>
inline bool decode_run(const Ids& ids, const int32_t* __restrict run, uint32_t count, uint32_t first_lookup,
                       uint32_t origin, uint32_t wanted_rows, Entry* __restrict entries, Locate locate) {
  const uint32_t bound = ids.bound, wrap = ids.wrap;
  uint32_t any_dropped = 0;
  for (uint32_t i = 0; i < count; ++i) {
    const uint32_t id = run[i] + (wrap & run[i] >> 31), row = origin + locate(id, i);
    const uint32_t dropped = -uint32_t{id >= bound} | -uint32_t{row >= wanted_rows};
    entries[i].row = row | dropped;
    entries[i].lookup = first_lookup + i;
    any_dropped |= dropped;
  }
  return any_dropped;
}

Entries decode(const Ids& ids, Range lookups, Range rows, Entry* entries) {
  const int64_t total = lookups.end - lookups.begin;
  const uint32_t wanted_rows = rows.end - rows.begin, columns = ids.columns;
  int64_t slice = lookups.begin / ids.lookups, within = lookups.begin % ids.lookups;
  int64_t batch = slice / ids.outer, outer = slice % ids.outer;
  bool any_dropped = false;
  for (int64_t done = 0; done < total;) {
    const uint32_t count = ids.lookups - within < total - done ? ids.lookups - within : total - done;
    const auto run = [&](auto locate) {
      any_dropped |= decode_run(ids, ids.data + batch * ids.lookups + within, count, lookups.begin + done,
                                slice * ids.rows - rows.begin, wanted_rows, entries + done, locate);
    };
    if (columns == 1) {
      run([](uint32_t id, uint32_t) { return id; });
    } else if (const uint32_t first = within % columns; columns >= kBlock) {
      run([=](uint32_t id, uint32_t i) { return id * columns + first + i - (first + i >= columns ? columns : 0); });
    } else {
      // Divides exactly, since the dividend times the divisor is below 2^20.
      static_assert(2 * kBlock * kBlock <= 1 << 20);
      const uint32_t inverse = (1 << 20) / columns + 1;
      run([=](uint32_t id, uint32_t i) { return (id - ((first + i) * inverse >> 20)) * columns + first + i; });
    }
    done += count;
    within = 0;
    ++slice;
    if (++outer == ids.outer) outer = 0, ++batch;
  }
  if (!any_dropped) return {entries, total};
  int64_t kept = 0;
  for (int64_t i = 0; i < total; ++i) {
    const Entry entry = entries[i];
    entries[kept] = entry;
    kept += entry.row != kDropped;
  }
  return {entries, kept};
}

}  // namespace
}  // namespace jgather
