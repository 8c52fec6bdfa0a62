// Ids often repeat, since edges tend to come in the order of one of their ends.
#pragma once

#include "lanes.h"

namespace jgather::programs {
namespace {

// A block's ids, and its runs: the stretches of lanes with one id.
class Runs {
 public:
  JGATHER_INLINE Runs(const Step& step, const Block& block)
      : ids(register_at<uint32_t>(block, step.operands[0])) {
    if (step.advances[0] == 0) {
      ends_[(block.count - 1) / 64] = uint64_t{1} << (block.count - 1) % 64;
      return;
    }
    if (block.count < kBlockEdges) {
      for (int lane = 0; lane <= kBlockEdges; ++lane)
        padded_[lane] = lane < block.count ? ids[lane] : UINT32_MAX;
      ids = padded_;
    }
    using V = Lanes<uint32_t, kLanes<uint32_t>>;
    for (int word = 0; word < kWords; ++word) {
      uint64_t same = 0;
      for (int bit = 0; bit < 64; bit += kCount<V>) {
        const uint32_t* const at = ids + 64 * word + bit;
        same |= uint64_t{lane_bits(read<V>(at) == read<V>(at + 1))} << bit;
      }
      ends_[word] = ~same;
    }
    ends_[kWords - 1] |= uint64_t{1} << 63;
  }

  int count() const {
    int count = 0;
    for (const uint64_t word : ends_) count += __builtin_popcountll(word);
    return count;
  }

  // A long run is best reduced before it meets its row, where each lane would wait for the one before.
  bool are_long() const { return count() <= kBlockEdges / 6; }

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

  uint64_t ends_[kWords] = {};
  uint32_t padded_[kBlockEdges + 1];
};

}  // namespace
}  // namespace jgather::programs
