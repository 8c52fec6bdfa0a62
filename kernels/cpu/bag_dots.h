// The weights' gradient: for each lookup, the dot product of its row and its bag.
//
// The products are summed in one cache line's worth of lanes, which are then folded in halves. The order is
// therefore the same for every instruction set.
#pragma once

#include "bag_reductions.h"

namespace jgather {
namespace {

// Sums `kCount` lanes, held in vectors of N, and the products from `at` to `width`, fewer than `kCount`.
template <typename W, int N, int kCount, typename Products>
JGATHER_INLINE inline W fold(const Vector<W, N>* lanes, int64_t at, int64_t width, Products products) {
  if constexpr (kCount * sizeof(W) == 16) {
    W total = kCount == 2 ? (*lanes)[0] + (*lanes)[1]
                          : ((*lanes)[0] + (*lanes)[1]) + ((*lanes)[kCount - 2] + (*lanes)[kCount - 1]);
    for (; at < width; ++at) total += products(std::integral_constant<int, 1>{}, at)[0];
    return total;
  } else {
    constexpr int kHalf = kCount / 2, M = N < kHalf ? N : kHalf;
    Vector<W, M> halves[kCount / M];
    std::memcpy(halves, lanes, sizeof(halves));
    const bool has_more = width - at >= kHalf;
    for (int k = 0; k < kHalf / M; ++k) {
      halves[k] += halves[k + kHalf / M];
      if (has_more) halves[k] += products(std::integral_constant<int, M>{}, at + k * M);
    }
    return fold<W, M, kHalf>(halves, at + (has_more ? kHalf : 0), width, products);
  }
}

template <typename W, typename Products>
JGATHER_INLINE inline W sum_of(int64_t width, Products products) {
  constexpr int N = kLanes<W>, kCount = kCacheLine / sizeof(W);
  Vector<W, N> lanes[kCount / N] = {};
  int64_t at = 0;
  for (; at + kCount <= width; at += kCount) {
    for (int k = 0; k < kCount / N; ++k) lanes[k] += products(std::integral_constant<int, N>{}, at + k * N);
  }
  return fold<W, N, kCount>(lanes, at, width, products);
}

// `MaxTable` is void unless only the terms that reach a maximum count.
template <typename Table, typename Bags, typename MaxTable>
void dots(const BagProblem& problem, const BagOperands& in, const uint32_t* counts, const Member* members,
          int64_t count) {
  using W = Wide<Table>;
  const int64_t width = problem.width, ahead = lookahead(width * sizeof(Table));
  const bool bags_come_in_order = problem.grouping != Grouping::kSegmentIds;
  for (int64_t i = -ahead; i < count; ++i) {
    if (i + ahead < count) {
      const Member coming = members[i + ahead];
      prefetch_row(in.table, coming.row, width * sizeof(Table), width * sizeof(Table));
      if (!bags_come_in_order) prefetch_row(in.bags, coming.bag, width * sizeof(Bags), width * sizeof(Bags));
    }
    if (i < 0) continue;
    const Member member = members[i];
    const Table* row = static_cast<const Table*>(in.table) + member.row * width;
    const Bags* bag = static_cast<const Bags*>(in.bags) + member.bag * width;
    const auto products = [=](auto lanes, int64_t at)
                              JGATHER_INLINE { return load<lanes()>(row + at) * load<lanes()>(bag + at); };
    W total;
    if constexpr (std::is_void_v<MaxTable>) {
      total = sum_of<W>(width, products);
    } else {
      const Reach<MaxTable> reach(problem, in, member);
      total = sum_of<W>(width, [&](auto lanes, int64_t at) JGATHER_INLINE {
        return reach.template keep<lanes()>(at, products(lanes, at));
      });
    }
    static_cast<W*>(in.output)[member.lookup] = counts ? total / counts[member.bag] : total;
  }
}

}  // namespace
}  // namespace jgather
