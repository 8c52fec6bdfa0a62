// The loops of partition.h, compiled once for each instruction set.
#include "common/memory.h"
#include "common/set_bits.h"
#include "common/simd.h"
#include "partition.h"

namespace jgather {
namespace {

constexpr int kIdLanes = kVectorBytes / sizeof(int32_t), kVectors = 4;
using Rows = Vector<int32_t, kIdLanes>;
using Unsigned = Vector<uint32_t, kIdLanes>;
using Bytes = Vector<uint8_t, kVectorBytes>;

// Each step of a cursor waits for the one before, so this many blocks are placed at once, each with its own.
constexpr int kInterleaved = 4;

// `count_from_start`, for a vector of ids.
JGATHER_INLINE inline Unsigned rows_named(const int32_t* ids, uint32_t wrap) {
  const Rows given = load_bits<int32_t, kIdLanes>(ids);
  return (Unsigned)given + (wrap & (Unsigned)(given >> 31));
}

// A whole block's. A bad id lies at the last cut.
void find_parts(const Segment& segment, const int32_t* ids, uint8_t* __restrict parts) {
  const Unsigned bound = Unsigned{} + static_cast<uint32_t>(segment.cuts[segment.parts]);
  for (int64_t at = 0; at < kBlock; at += kVectors * kIdLanes) {
    Rows rows[kVectors], found[kVectors];
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) {
      if (i * kVectorBytes % kCacheLine == 0) prefetch(ids + at + i * kIdLanes, kBlock * sizeof(int32_t));
      const Unsigned row = rows_named(ids + at + i * kIdLanes, segment.wrap);
      rows[i] = (Rows)(row < bound ? row : bound);
      found[i] = Rows{} + static_cast<int32_t>(segment.parts);
    }
    for (int64_t part = 1; part <= segment.parts; ++part) {
      for (int i = 0; i < kVectors; ++i) found[i] += rows[i] < segment.cuts[part];
    }
    int32_t numbers[kVectors * kIdLanes];
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) store<kIdLanes>(numbers + i * kIdLanes, found[i]);
    for (int i = 0; i < kVectors * kIdLanes; ++i) parts[at + i] = numbers[i];
  }
}

// In a whole block.
int count_of(uint8_t part, const uint8_t* parts) {
  Bytes counts{};
  for (int64_t at = 0; at < kBlock; at += kVectorBytes) {
    counts -= (Bytes)(load_bits<uint8_t, kVectorBytes>(parts + at) == part);
  }
  constexpr uint64_t kLowBytes = 0x00ff00ff00ff00ff;
  uint64_t sum = 0;
  for (int i = 0; i < kVectorBytes / 8; ++i) sum += ((Vector<uint64_t, kVectorBytes / 8>)counts)[i];
  return ((sum & kLowBytes) + (sum >> 8 & kLowBytes)) * 0x0001000100010001 >> 48;
}

void make_entries(const Segment segment, Range lookups, Entry* __restrict entries) {
  const int32_t* const ids = segment.ids + lookups.begin;
  const uint32_t count = lookups.end - lookups.begin;
  if (!segment.carried) {
    const uint32_t first = segment.first_lookup + lookups.begin;
    for (uint32_t i = 0; i < count; ++i) entries[i] = {count_from_start(ids[i], segment.wrap), first + i};
    return;
  }
  for (uint32_t i = 0; i < count; ++i) {
    uint32_t value;
    std::memcpy(&value, segment.carried + (lookups.begin + i) * sizeof(value), sizeof(value));
    entries[i] = {count_from_start(ids[i], segment.wrap), value};
  }
}

// For a cache line of ids. A thread mostly takes the next segment next.
JGATHER_INLINE inline void fetch_ahead(const Segment& segment, const Entry* entries, int64_t at) {
  prefetch(segment.ids, (kSegment + at) * sizeof(int32_t));
  if (segment.carried) prefetch(segment.carried, (kInterleaved * kBlock + at) * sizeof(uint32_t));
  prefetch(entries, (kSegment + at) * sizeof(Entry));
  prefetch(entries, (kSegment + at) * sizeof(Entry) + kCacheLine);
}

// For `kBlocks` blocks of `count` lookups each.
template <int kBlocks>
void place_blocks(const Segment segment, int64_t first, int64_t count, const uint8_t* parts,
                  const Places& places, Entry* entries) {
  Entry made[kBlocks * kBlock];
  make_entries(segment, {first * kBlock, (first + kBlocks - 1) * kBlock + count}, made);
  uint32_t cursors[kBlocks][kMaxParts + 1];
  for (int block = 0; block < kBlocks; ++block) {
    for (int64_t part = 0; part <= segment.parts; ++part) cursors[block][part] = places[first + block][part];
  }
  parts += first * kBlock;
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) {
    if (kBlocks == kInterleaved && i % 4 == 0) fetch_ahead(segment, entries, first * kBlock + i * kBlocks);
    uint64_t own[kBlocks], place[kBlocks];
#pragma GCC unroll 8
    for (int block = 0; block < kBlocks; ++block) {
      own[block] = parts[block * kBlock + i];
      place[block] = cursors[block][own[block]];
    }
#pragma GCC unroll 8
    for (int block = 0; block < kBlocks; ++block) cursors[block][own[block]] = place[block] + 1;
#pragma GCC unroll 8
    for (int block = 0; block < kBlocks; ++block) entries[place[block]] = made[block * kBlock + i];
  }
}

// As most blocks of sorted ids do, a whole block may lie in one part. Gives that part, or -1.
int sole_part(const Segment& segment, const int32_t* ids) {
  const uint32_t row = count_from_start(ids[0], segment.wrap);
  int part = 0;
  for (int64_t cut = 1; cut <= segment.parts; ++cut) part += uint32_t(segment.cuts[cut]) <= row;
  if (part == segment.parts) return -1;
  const uint32_t first = segment.cuts[part], size = segment.cuts[part + 1] - first;
  const auto distance = [=](int64_t at) { return count_from_start(ids[at], segment.wrap) - first; };
  if ((distance(kBlock / 2) >= size) | (distance(kBlock - 1) >= size)) return -1;
  for (int64_t at = 0; at < kBlock; at += kCacheLine / sizeof(*ids))
    prefetch(ids + at, 2 * kBlock * sizeof(*ids));
  uint32_t greatest = 0;
  for (int64_t at = 0; at < kBlock; ++at) greatest = distance(at) > greatest ? distance(at) : greatest;
  return greatest < size ? part : -1;
}

void copy_block(const Segment& segment, int64_t block, const Entry* entries, Entry* to) {
  constexpr int64_t kStep = 64;
  for (int64_t at = block * kBlock; at < (block + 1) * kBlock; at += kStep, to += kStep) {
    for (int64_t line = 0; line < kStep; line += kCacheLine / sizeof(int32_t))
      fetch_ahead(segment, entries, at + line);
    make_entries(segment, {at, at + kStep}, to);
  }
}

bool partition(const Segment& segment, Entry* entries, Places& places) {
  alignas(kCacheLine) uint8_t parts[kSegment];
  int sole_parts[kSegment / kBlock] = {};
  const int64_t whole_blocks = segment.count / kBlock, rest = segment.count % kBlock,
                blocks = whole_blocks + (rest > 0);
  for (int64_t part = 0; part <= segment.parts; ++part) places[0][part] = 0;
  for (int64_t block = 0; block < blocks; ++block) {
    int32_t padded[kBlock];
    const int32_t* ids = segment.ids + block * kBlock;
    if (block == whole_blocks) {
      for (int64_t i = 0; i < kBlock; ++i) padded[i] = i < rest ? ids[i] : segment.cuts[segment.parts];
      ids = padded;
    }
    uint8_t* const own = parts + block * kBlock;
    const int sole = sole_parts[block] = sole_part(segment, ids);
    sole < 0 ? find_parts(segment, ids, own) : void(std::memset(own, sole, kBlock));
    for (int64_t part = 0; part <= segment.parts; ++part) {
      places[block + 1][part] =
          places[block][part] + (sole < 0 ? count_of(part, own) : (part == sole) * kBlock);
    }
  }
  for (int64_t part = 0, first = 0; part <= segment.parts; ++part) {
    for (int64_t block = 0; block <= blocks; ++block) places[block][part] += first;
    first = places[blocks][part];
  }
  const int first = sole_parts[0];
  if (first >= 0 && places[blocks][first] - places[0][first] == segment.count) return false;
  for (int64_t block = 0; block < blocks;) {
    if (sole_parts[block] >= 0) {
      copy_block(segment, block, entries, entries + places[block][sole_parts[block]]);
      ++block;
    } else if (block + kInterleaved <= whole_blocks && sole_parts[block + 1] < 0) {
      place_blocks<kInterleaved>(segment, block, kBlock, parts, places, entries);
      block += kInterleaved;
    } else {
      place_blocks<1>(segment, block, block < whole_blocks ? kBlock : rest, parts, places, entries);
      ++block;
    }
  }
  return true;
}

int64_t select(const int32_t* ids, const char* values, int64_t count, uint32_t wrap, Range rows,
               Selected& selected) {
  const uint32_t first = rows.begin, size = rows.end - rows.begin;
  int64_t kept = 0, at = 0;
#ifdef __AVX2__
  for (; at + kIdLanes <= count; at += kIdLanes) {
    const char* const own_values = values + at * sizeof(uint32_t);
    prefetch(ids + at, 2 * kBlock * sizeof(int32_t));
    prefetch(own_values, 2 * kBlock * sizeof(uint32_t));
    const Unsigned row = rows_named(ids + at, wrap) - first;
#ifdef __AVX512F__
    const __mmask16 keep = _mm512_cmplt_epu32_mask((__m512i)row, _mm512_set1_epi32(size));
    const auto compress = [=](__m512i all) { return _mm512_mask_compress_epi32(all, keep, all); };
#else
    const int keep = _mm256_movemask_ps((__m256)(row < size));
    const __m256i lanes = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kSetBits.places[keep]));
    const auto compress = [=](__m256i all) { return _mm256_permutevar8x32_epi32(all, lanes); };
#endif
    using Native = Vector<long long, kIdLanes / 2>;
    store<kIdLanes>(selected.ids + kept, (Rows)compress((Native)row));
    store<kIdLanes>(selected.values + kept,
                    (Unsigned)compress(load_bits<long long, kIdLanes / 2>(own_values)));
    kept += __builtin_popcount(keep);
  }
#endif
  for (; at < count; ++at) {
    const uint32_t row = count_from_start(ids[at], wrap) - first;
    selected.ids[kept] = row;
    std::memcpy(selected.values + kept, values + at * sizeof(uint32_t), sizeof(uint32_t));
    kept += row < size;
  }
  return kept;
}

int32_t count_below(const int32_t* rows, int64_t count, int32_t bound) {
  int32_t below = 0;
  for (int64_t i = 0; i < count; ++i) below += rows[i] < bound;
  return below;
}

}  // namespace

template <>
PartLoops part_loops<ThisInstructionSet>() {
  return {partition, select, count_below};
}

}  // namespace jgather
