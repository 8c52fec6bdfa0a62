// The loops that compare an edge's two rows, for dots and winners, compiled once for each instruction set.
#include "common/reducers.h"
#include "terms.h"

namespace jgather {
namespace {

// Calls `visit(link)` for each link, with both of its rows on their way.
template <typename T, typename Target, typename Visit>
JGATHER_INLINE inline void for_each_link(const Terms& terms, Links links, Visit visit) {
  const int64_t width = terms.width, ahead = lookahead(width * sizeof(T)),
                fetched = width < 256 ? width : 256;
  for (int64_t i = -ahead; i < links.count; ++i) {
    const Link coming = links.data[i + ahead];
    // An end whose edges come in runs has its row at hand already.
    const Link before = i + ahead > 0 ? links.data[i + ahead - 1] : Link{~coming.source, ~coming.target, 0};
    if (coming.source != before.source) {
      prefetch_row(terms.source, coming.source, width * sizeof(T), fetched * sizeof(T));
    }
    if (coming.target != before.target) {
      prefetch_row(terms.target, coming.target, width * sizeof(Target), fetched * sizeof(Target));
    }
    if (i >= 0) visit(links.data[i]);
  }
}

// Sums `kCount` lanes, held in vectors of N, and the products from `at` to `end`, fewer than `kCount`.
template <typename W, int N, int kCount, typename Products>
JGATHER_INLINE inline W fold(const Vector<W, N>* lanes, int64_t at, int64_t end, Products products) {
  if constexpr (kCount * sizeof(W) == 16) {
    W total = kCount == 2 ? (*lanes)[0] + (*lanes)[1]
                          : ((*lanes)[0] + (*lanes)[2 % kCount]) + ((*lanes)[1] + (*lanes)[3 % kCount]);
    for (; at < end; ++at) total += products(std::integral_constant<int, 1>{}, at)[0];
    return total;
  } else {
    constexpr int kHalf = kCount / 2, M = N < kHalf ? N : kHalf;
    Vector<W, M> halves[kCount / M];
    std::memcpy(halves, lanes, sizeof(halves));
    const bool has_more = end - at >= kHalf;
    for (int k = 0; k < kHalf / M; ++k) {
      halves[k] += halves[k + kHalf / M];
      if (has_more) halves[k] += products(std::integral_constant<int, M>{}, at + k * M);
    }
    return fold<W, M, kHalf>(halves, at + (has_more ? kHalf : 0), end, products);
  }
}

// The products are summed in one cache line's worth of lanes, which are then folded in halves. The order is
// therefore the same for every instruction set.
template <typename W, bool kHasWholeLines = false, typename Products>
JGATHER_INLINE inline W sum_of(int64_t at, int64_t end, Products products) {
  constexpr int N = kLanes<W>, kCount = kCacheLine / sizeof(W);
  Vector<W, N> lanes[kCount / N] = {};
  for (; at + kCount <= end; at += kCount) {
    for (int k = 0; k < kCount / N; ++k) lanes[k] += products(std::integral_constant<int, N>{}, at + k * N);
  }
  return fold<W, N, kCount>(lanes, at, kHasWholeLines ? at : end, products);
}

template <typename T, typename Target, typename Weighting, bool kMasked>
void dots(const Terms& given, Links links, void* result) {
  using W = Wide<T>;
  const Terms terms = given;
  const int64_t width = terms.width, heads = terms.heads, repeat = heads * terms.head_width;
  for_each_link<T, Target>(terms, links, [&](Link link) JGATHER_INLINE {
    const T* source = static_cast<const T*>(terms.source) + link.source * width;
    const Target* target = static_cast<const Target*>(terms.target) + link.target * width;
    const auto products = [&](auto lanes, int64_t at) JGATHER_INLINE {
      const auto product = load<lanes()>(source + at) * load<lanes()>(target + at);
      return kMasked ? under_mask<lanes()>(terms.mask + link.edge * terms.mask_bytes, at, product) : product;
    };
    if constexpr (std::is_same_v<Weighting, ByEdge>) {
      static_cast<W*>(result)[link.edge] = sum_of<W>(0, width, products);
    } else if constexpr (std::is_same_v<Weighting, ByWholeHead>) {
      W* totals = static_cast<W*>(result) + link.edge * heads;
      for (int64_t at = 0; at < width; at += terms.head_width) {
        *totals++ = sum_of<W, true>(at, at + terms.head_width, products);
      }
    } else if constexpr (std::is_same_v<Weighting, ByHead>) {
      for (int64_t head = 0; head < heads; ++head) {
        W total = 0;
        for (int64_t at = head * terms.head_width; at < width; at += repeat) {
          total += sum_of<W>(at, at + terms.head_width, products);
        }
        static_cast<W*>(result)[link.edge * heads + head] = total;
      }
    } else {
      for_each_vector<T>(heads, [&](auto lanes, int64_t head) JGATHER_INLINE {
        Vector<W, lanes()> total{};
        for (int64_t at = head; at < width; at += repeat) total += products(lanes, at);
        store<lanes()>(static_cast<typename Weighting::Stored*>(result) + link.edge * heads + head, total);
      });
    }
  });
}

// A bit for each of the first N lanes that a comparison has set.
template <int N, typename Lanes>
JGATHER_INLINE inline uint32_t bits_of(Lanes lanes) {
  uint32_t bits = 0;
#ifdef __AVX2__
  if constexpr (sizeof(lanes[0]) == 4 && N > 1) {
    if constexpr (N <= 4) bits = _mm_movemask_ps((__m128)lanes) & ((1 << N) - 1);
    if constexpr (N == 8) bits = _mm256_movemask_ps((__m256)lanes);
    if constexpr (N == 16) bits = _mm512_movepi32_mask((__m512i)lanes);
    return bits;
  }
#endif
  for (int lane = 0; lane < N; ++lane) bits |= lanes[lane] & 1 << lane;
  return bits;
}

// Sets the bits of the terms that equal their target's extreme. A NaN always does.
template <typename T, typename Weighting>
void winners(const Terms& given, Links links, void* result) {
  using W = Wide<T>;
  const Terms terms = given;
  for_each_link<T, W>(terms, links, [&](Link link) JGATHER_INLINE {
    const W* extremes = static_cast<const W*>(terms.target) + link.target * terms.width;
    uint8_t* mask = static_cast<uint8_t*>(result) + link.edge * terms.mask_bytes;
    uint32_t pending = 0;
    int filled = 0;
    for_each_term<T, Weighting>(
        terms, link, {0, terms.width}, [&](auto lanes, int64_t at, auto term) JGATHER_INLINE {
          const auto wins = (Extreme::admit(term) == load<lanes()>(extremes + at)) | (term != term);
          pending |= bits_of<lanes()>(wins) << filled;
          for (filled += lanes(); filled >= 8; filled -= 8, pending >>= 8) *mask++ = pending;
        });
    if (filled) *mask = pending;
  });
}

template <typename T, typename Target>
PairingLoop find_dots(const EdgeProblem& problem) {
  if (has_whole_heads<T>(problem)) return dots<T, Target, ByWholeHead, false>;
  return for_weighting<T>(problem, [&](auto weighting) {
    using Weighting = decltype(weighting);
    return problem.has_mask ? dots<T, Target, Weighting, true> : dots<T, Target, Weighting, false>;
  });
}

}  // namespace

template <>
PairingLoop pairing_loop<ThisInstructionSet>(const EdgeProblem& problem) {
  return for_source_type(problem.source_dtype, [&](auto type) {
    using T = typename decltype(type)::Is;
    if (problem.operation == Operation::kWinners) {
      return for_weighting<T>(problem, [](auto weighting) { return &winners<T, decltype(weighting)>; });
    }
    if constexpr (kIsHalf<T>) {
      if (problem.target_dtype == problem.source_dtype) return find_dots<T, T>(problem);
    }
    return find_dots<T, Wide<T>>(problem);
  });
}

}  // namespace jgather
