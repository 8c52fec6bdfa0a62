// The one `Decode`, for the instruction set of the including file.
#pragma once

#include "ids.h"
#include "memory.h"
#include "simd.h"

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
    const uint32_t id = count_from_start(run[i], wrap), row = origin + locate(id, i);
    const uint32_t dropped = -uint32_t{id >= bound} | -uint32_t{row >= wanted_rows};
    entries[i].row = row | dropped;
    entries[i].lookup = first_lookup + i;
    any_dropped |= dropped;
  }
  return any_dropped;
}

#ifdef __AVX2__
// For each set of four entries to keep, the 32-bit lanes that bring them to the front.
struct Compactions {
  constexpr Compactions() {
    for (int keep = 0; keep < 16; ++keep) {
      for (int lane = 0, to = 0; lane < 8; ++lane) {
        if (keep >> lane / 2 & 1) lanes[keep][to++] = lane;
      }
    }
  }
  alignas(32) int32_t lanes[16][8] = {};
};
constexpr Compactions kCompactions;
#endif

// Closes the gaps that dropped entries leave, and returns how many entries remain.
inline int64_t compact(Entry* entries, int64_t count) {
  int64_t kept = 0, i = 0;
#ifdef __AVX2__
  for (; i + 4 <= count; i += 4) {
    const auto four = (__m256i)load_bits<uint64_t, 4>(entries + i);
    const __m256i dropped = _mm256_slli_epi64(_mm256_cmpeq_epi32(four, _mm256_set1_epi32(kDropped)), 32);
    const int keep = _mm256_movemask_pd((__m256d)dropped) ^ 15;
    const auto lanes = (__m256i)load_bits<int32_t, 8>(kCompactions.lanes[keep]);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(entries + kept), _mm256_permutevar8x32_epi32(four, lanes));
    kept += __builtin_popcount(keep);
  }
#endif
  for (; i < count; ++i) {
    const Entry entry = entries[i];
    entries[kept] = entry;
    kept += entry.row != kDropped;
  }
  return kept;
}

Entries decode(const Ids& ids, Range lookups, Range rows, Entry* entries) {
  const int64_t total = lookups.end - lookups.begin;
  const uint32_t wanted_rows = rows.end - rows.begin, columns = ids.columns;
  int64_t slice = lookups.begin / ids.lookups, within = lookups.begin % ids.lookups;
  int64_t batch = slice / ids.outer, outer = slice % ids.outer;
  bool any_dropped = false;
  for (int64_t done = 0; done < total;) {
    const uint32_t count = ids.lookups - within < total - done ? ids.lookups - within : total - done;
    const int32_t* first_id = ids.data + batch * ids.lookups + within;
    // The next block's ids arrive while this block's values are added.
    for (uint32_t i = 0; i < count; i += kCacheLine / sizeof(int32_t)) {
      prefetch(first_id + i, kBlock * sizeof(int32_t));
    }
    const auto run = [&](auto locate) {
      any_dropped |= decode_run(ids, first_id, count, lookups.begin + done, slice * ids.rows - rows.begin,
                                wanted_rows, entries + done, locate);
    };
    if (columns == 1) {
      run([](uint32_t id, uint32_t) { return id; });
    } else if (const uint32_t first = within % columns; columns >= kBlock) {
      run([=](uint32_t id, uint32_t i) {
        return id * columns + first + i - (first + i >= columns ? columns : 0);
      });
    } else {
      // Divides exactly, since the dividend times the divisor is below 2^20.
      static_assert(2 * kBlock * kBlock <= 1 << 20);
      const uint32_t inverse = (1 << 20) / columns + 1;
      run([=](uint32_t id, uint32_t i) {
        return (id - ((first + i) * inverse >> 20)) * columns + first + i;
      });
    }
    done += count;
    within = 0;
    ++slice;
    if (++outer == ids.outer) outer = 0, ++batch;
  }
  return {entries, any_dropped ? compact(entries, total) : total};
}

}  // namespace
}  // namespace jgather
