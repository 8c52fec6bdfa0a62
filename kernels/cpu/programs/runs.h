// Ids often repeat, since edges tend to come in the order of one of their ends.
#pragma once

#include "lanes.h"

namespace jgather::programs {
namespace {

// Whether all of a block's ids are.
JGATHER_INLINE inline bool are_below(const uint32_t* ids, uint32_t rows) {
  using V = Lanes<uint32_t, kLanes<uint32_t>>;
  V greatest{};
  for (int lane = 0; lane < kBlockEdges; lane += kCount<V>)
    greatest = combine<Reduction::kMax>(greatest, read<V>(ids + lane));
  return lane_bits(greatest >= rows) == 0;
}

// A block's ids, and its runs: the stretches of lanes with one id.
class Runs {
 public:
  JGATHER_INLINE Runs(IdRegister from, const Block& block) : ids(register_at<uint32_t>(block, from.offset)) {
    if (from.lane_mask == 0) {
      ends_[(block.count - 1) / 64] = uint64_t{1} << (block.count - 1) % 64;
      return;
    }
    if (block.count < kBlockEdges) {
      for (int lane = 0; lane <= kBlockEdges; ++lane)
        padded_[lane] = lane < block.count ? ids[lane] : UINT32_MAX;
      ids = padded_;
    }
    // Most blocks show at once that their runs are short, and then each lane may count as one.
    const uint32_t first = changes_from(0);
    if (__builtin_popcount(first) > kMostLongRuns) {
      for (uint64_t& word : ends_) word = UINT64_MAX;
      return;
    }
    for (int word = 0; word < kWords; ++word) {
      ends_[word] = uint64_t{changes_from(64 * word + 32)} << 32 | (word ? changes_from(64 * word) : first);
    }
    ends_[kWords - 1] |= uint64_t{1} << 63;
  }

  int count() const {
    int count = 0;
    for (const uint64_t word : ends_) count += __builtin_popcountll(word);
    return count;
  }

  // A long run is best reduced before it meets its row, where each lane would wait for the one before.
  bool are_long() const { return count() <= kMostLongRuns; }

  template <typename Visit>
  JGATHER_INLINE void for_each(Visit visit) const {
    int begin = 0;
    for (int word = 0; word < kWords; ++word) {
      for (uint64_t ends = ends_[word]; ends; ends &= ends - 1) {
        const int end = 64 * word + __builtin_ctzll(ends) + 1;
        visit(ids[begin], begin, end);
        begin = end;
      }
    }
  }

  const uint32_t* ids;  // Of each lane, if there is more than one run.

 private:
  static constexpr int kWords = kBlockEdges / 64;

  // A bit for each of 32 lanes whose id is not the next one's.
  JGATHER_INLINE uint32_t changes_from(int lane) const {
    using V = Lanes<uint32_t, kLanes<uint32_t>>;
    uint32_t same = 0;
    for (int bit = 0; bit < 32; bit += kCount<V>) {
      const uint32_t* const own = ids + lane + bit;
#ifdef __AVX512F__
      // The ids were just written, and a load across two of those stores would wait for both to finish.
      const auto these = (__m512i)read<V>(own);
      const auto next = _mm512_maskz_alignr_epi32(0xffff, _mm512_set1_epi32(own[kCount<V>]), these, 1);
      same |= uint32_t{_mm512_cmpeq_epi32_mask(these, next)} << bit;
#else
      same |= lane_bits(read<V>(own) == read<V>(own + 1)) << bit;
#endif
    }
    return ~same;
  }

  uint64_t ends_[kWords] = {};
  uint32_t padded_[kBlockEdges + 1];
};

}  // namespace
}  // namespace jgather::programs
