// The loops of sums and extremes, compiled once for each instruction set.
#include "common/reducers.h"
#include "terms.h"

namespace jgather {
namespace {

// A `kWidth` of 0 stands for any columns. Any other is a whole row.
template <typename Op, typename T, typename Weighting, bool kMasked = false, int kWidth = 0>
void combine(const Terms& given, Links links, Range any_columns, void* any_tile) {
  using W = Wide<T>;
  Terms terms = given;
  if (kWidth) terms.width = kWidth;
  const Range columns = kWidth ? Range{0, kWidth} : any_columns;
  const int64_t width = columns.size(), ahead = lookahead(width * sizeof(W));
  const T* source = static_cast<const T*>(terms.source) + columns.begin;
  W* tile = static_cast<W*>(any_tile);
  const int64_t fetched = width < 256 ? width : 256;
  const auto fetch = [&](Link link) JGATHER_INLINE {
    prefetch_row(source, link.source, terms.width * sizeof(T), fetched * sizeof(T));
    prefetch_row(tile, link.target, width * sizeof(W), fetched * sizeof(W));
    if (kMasked) prefetch_row(terms.mask, link.edge, terms.mask_bytes, 1);
  };
  for (int64_t i = 0; i < ahead && i < links.count; ++i) fetch(links.data[i]);
  for (int64_t i = 0; i < links.count; ++i) {
    const Link link = links.data[i];
    fetch(links.data[i + ahead]);
    W* row = tile + link.target * width;
    const uint8_t* mask = kMasked ? terms.mask + link.edge * terms.mask_bytes : nullptr;
    for_each_term<T, Weighting>(terms, link, columns, [&](auto lanes, int64_t at, auto term) JGATHER_INLINE {
      combine_into<Op, lanes()>(row + (at - columns.begin),
                                kMasked ? under_mask<lanes()>(mask, at, term) : term);
    });
  }
}

// Short lists would otherwise wait for the lines that they write.
constexpr int64_t kResultLookaheadBytes = 2048;

// A list's row is reduced a strip of K vectors of N elements at a time. Where the width is no multiple of
// these, the last vector and the last strip overlap the ones before them. With heads, it is a multiple of N.
template <typename Op, typename T, bool kHasHeads, int N, int K>
void reduce(const Terms& terms, Lists lists, void* tile) {
  using W = Wide<T>;
  const int64_t width = terms.width, strip = width < K * N ? width : K * N, step = terms.weights_step;
  const int64_t ahead = lookahead(width * sizeof(T));
  const auto offset = [strip](int k) JGATHER_INLINE { return k + 1 < K ? k * N : strip - N; };
  const Entry* entry = lists.entries;
  for (int64_t list = 0; list < lists.count; ++list) {
    const Entry* const first = entry;
    const uint32_t end = lists.ends[list];
    for (int64_t column = 0;; column = column + 2 * strip < width ? column + strip : width - strip) {
      const T* source = static_cast<const T*>(terms.source) + column;
      W* results = static_cast<W*>(tile) + list * width + column;
      Vector<W, N> totals[K];
      const W* weights[K];
#pragma GCC unroll 8
      for (int k = 0; k < K; ++k) {
        totals[k] = Vector<W, N>{} + static_cast<W>(Op::kIdentity);  // For a sum, that makes +0.
        weights[k] = static_cast<const W*>(terms.weights);
        if (kHasHeads) weights[k] += terms.by_head_width.divide(column + offset(k));
        prefetch(results + offset(k), kResultLookaheadBytes);
      }
      for (entry = first; entry->lookup < end; ++entry) {
        prefetch_row(source, entry[ahead].row, width * sizeof(T), K * N * sizeof(T));
        const T* row = source + entry->row * width;
#pragma GCC unroll 8
        for (int k = 0; k < K; ++k) {
          const W weight = weights[k][entry->lookup * step];
          totals[k] = Op::combine(totals[k], Op::admit(load<N>(row + offset(k)) * weight));
        }
      }
#pragma GCC unroll 8
      for (int k = 0; k < K; ++k) store<N>(results + offset(k), totals[k]);
      if (column + strip == width) break;
    }
  }
}

using Reduce = decltype(ReducingLoops::reduce);

template <typename Op, typename T, bool kHasHeads, int K>
Reduce reduce_by_vectors(int64_t vectors) {
  if constexpr (K > 1) {
    if (vectors < K) return reduce_by_vectors<Op, T, kHasHeads, K - 1>(vectors);
  }
  return reduce<Op, T, kHasHeads, kLanes<T>, K>;
}

// In equal strips of at most `kMost` vectors. Each number up to that costs a compiled loop.
template <typename Op, typename T, bool kHasHeads, int kMost>
Reduce reduce_wide(int64_t width) {
  const int64_t vectors = ceil_div(width, kLanes<T>);
  return reduce_by_vectors<Op, T, kHasHeads, kMost>(ceil_div(vectors, ceil_div(vectors, kMost)));
}

template <typename Op, typename T, int N = kLanes<T> / 2>
Reduce reduce_narrow(int64_t width) {
  if constexpr (N > 1) {
    if (width < N) return reduce_narrow<Op, T, N / 2>(width);
  }
  return reduce<Op, T, false, N, (N > 1 ? 2 : 1)>;
}

template <typename Op, typename T>
Reduce find_reduce(const EdgeProblem& problem) {
  constexpr bool kSums = std::is_same_v<Op, Sum>;
  const int64_t width = problem.width();
  if (problem.has_mask) return nullptr;
  if (problem.heads == 1) {
    return width < kLanes<T> ? reduce_narrow<Op, T>(width)
                             : reduce_wide<Op, T, false, (kSums ? 8 : 2)>(width);
  }
  if constexpr (kSums && !kIsAsFloat<T>) {
    if (problem.repeats == 1 && problem.head_width % kLanes<T> == 0)
      return reduce_wide<Op, T, true, 4>(width);
  }
  return nullptr;
}

template <typename Op, typename T>
auto find_combine(const EdgeProblem& problem) {
  if constexpr (std::is_same_v<Op, Sum> && !kIsAsFloat<T>) {
    if (problem.heads == 1 && !problem.has_mask) {
      if (problem.width() == 1) return combine<Op, T, ByEdge, false, 1>;
      if (problem.width() == 2) return combine<Op, T, ByEdge, false, 2>;
      if (problem.width() == 3) return combine<Op, T, ByEdge, false, 3>;
      if (problem.width() == 4) return combine<Op, T, ByEdge, false, 4>;
      if (problem.width() == 8) return combine<Op, T, ByEdge, false, 8>;
      if (problem.width() == 16) return combine<Op, T, ByEdge, false, 16>;
    }
  }
  return for_weighting<T>(problem, [&](auto weighting) {
    if constexpr (std::is_same_v<Op, Sum>) {
      if (problem.has_mask) return combine<Op, T, decltype(weighting), true>;
    }
    return combine<Op, T, decltype(weighting)>;
  });
}

template <typename Op>
ReducingLoops find_loops(const EdgeProblem& problem) {
  return for_source_type(problem.source_dtype, [&](auto type) {
    using T = typename decltype(type)::Is;
    if constexpr (kIsAsFloat<T> && !std::is_same_v<Op, Sum>) {
      return ReducingLoops{find_combine<Op, T>(problem), nullptr};
    } else {
      return ReducingLoops{find_combine<Op, T>(problem), find_reduce<Op, T>(problem)};
    }
  });
}

}  // namespace

template <>
ReducingLoops reducing_loops<ThisInstructionSet>(const EdgeProblem& problem) {
  if (problem.operation == Operation::kMax) return find_loops<Max>(problem);
  if (problem.operation == Operation::kMin) return find_loops<Min>(problem);
  return find_loops<Sum>(problem);
}

}  // namespace jgather
