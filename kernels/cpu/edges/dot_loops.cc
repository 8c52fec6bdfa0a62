// The loops that multiply an edge's two rows, compiled once for each instruction set.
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

template <typename T, typename Target, typename Weighting>
void dots(const Terms& given, Links links, void* result) {
  using W = Wide<T>;
  const Terms terms = given;
  const int64_t width = terms.width, heads = terms.heads, repeat = heads * terms.head_width;
  for_each_link<T, Target>(terms, links, [&](Link link) JGATHER_INLINE {
    const T* source = static_cast<const T*>(terms.source) + link.source * width;
    const Target* target = static_cast<const Target*>(terms.target) + link.target * width;
    const auto products = [&](auto lanes, int64_t at) JGATHER_INLINE {
      const auto product = load<lanes()>(source + at) * load<lanes()>(target + at);
      const bool is_masked = !std::is_same_v<Weighting, ByWholeHead> && terms.mask;
      return is_masked ? under_mask<lanes()>(terms.mask + link.edge * terms.mask_bytes, at, product)
                       : product;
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

// The first step of a narrow dot. A `kWidth` of 0 stands for any width.
template <typename T, typename Target, int kWidth>
void read_products(const Terms& terms, Links links, Range, void* block) {
  const int64_t width = kWidth ? kWidth : terms.width;
  const T* source = static_cast<const T*>(terms.source);
  const Target* target = static_cast<const Target*>(terms.target);
  for (int64_t i = 0; i < links.count; ++i) {
    const Link link = links.data[i], coming = links.data[i + kMaxLookahead];
    prefetch(source + coming.source * width);
    prefetch(target + coming.target * width);
    for_each_vector<T>(width, [&](auto lanes, int64_t at) JGATHER_INLINE {
      store<lanes()>(static_cast<Wide<T>*>(block) + i * width + at,
                     load<lanes()>(source + link.source * width + at) *
                         load<lanes()>(target + link.target * width + at));
    });
  }
}

template <typename T, typename Target>
SourceLoops typed_loops(const EdgeProblem& problem) {
  SourceLoops loops{};
  const bool has_wide_result = bytes_of(problem.weights_dtype) == sizeof(Wide<T>);
  if (problem.width() <= kNarrowWidth && problem.head_width <= 8 && has_wide_result) {
    loops.read =
        for_fixed_width(problem.width(), [](auto width) { return &read_products<T, Target, width()>; });
  } else if (has_whole_heads<T>(problem)) {
    loops.dot = dots<T, Target, ByWholeHead>;
  } else {
    loops.dot =
        for_weighting<T>(problem, [](auto weighting) { return &dots<T, Target, decltype(weighting)>; });
  }
  return loops;
}

}  // namespace

template <>
SourceLoops dot_loops<ThisInstructionSet>(const EdgeProblem& problem) {
  return for_source_type(problem.source_dtype, [&](auto type) {
    using T = typename decltype(type)::Is;
    if constexpr (kIsHalf<T>) {
      if (problem.target_dtype == problem.source_dtype) return typed_loops<T, T>(problem);
    }
    return typed_loops<T, Wide<T>>(problem);
  });
}

}  // namespace jgather
