// Reduces lists of rows, for the instruction set of the including file.
#pragma once

#include <climits>

#include "bag_loops.h"
#include "simd.h"

namespace jgather {
namespace {

struct BagSum {
  static constexpr float kIdentity = 0;
  template <typename V>
  JGATHER_INLINE static V combine(V a, V b) {
    return a + b;
  }
};

struct BagMax {
  static constexpr float kIdentity = -__builtin_inff();
  template <typename V>
  JGATHER_INLINE static V combine(V a, V b) {
    return b == b ? (b > a ? b : a) : b;
  }
};

// How many lookups ahead rows are prefetched. The hardware cannot guess where they lie.
JGATHER_INLINE inline int64_t lookahead(int64_t row_bytes) {
  const int64_t rows = 8192 / row_bytes + 2;
  return rows < 32 ? rows : 32;
}

// Short lists would otherwise wait for the lines that they write.
constexpr int64_t kResultLookaheadBytes = 2048;

// The row need not exist: a prefetch never faults.
JGATHER_INLINE inline void prefetch_row(const void* rows, uint64_t row, int64_t row_bytes, int64_t bytes) {
  const void* start = reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(rows) + row * row_bytes);
  for (int64_t at = 0; at < bytes; at += kCacheLine) prefetch(start, at);
  if (row_bytes % kCacheLine) prefetch(start, bytes - 1);
}

// Steps through the positions of a block. With `kInOrder`, they are known not to have been sorted.
template <bool kInOrder>
class Walk {
 public:
  JGATHER_INLINE Walk(const Lists& lists, ListBlock block, int64_t row_bytes)
      : step_(!kInOrder && lists.sorted ? 2 : 1),
        words_(step_ == 2 ? &lists.sorted->row : reinterpret_cast<const uint32_t*>(lists.operands.ids)),
        ahead_(lookahead(row_bytes)),
        prefetch_end_(lists.positions - ahead_),
        bounds_(block.bounds),
        limit_(lists.problem.result == BagResult::kTable ? lists.problem.bags : lists.problem.rows),
        problem_(lists.problem) {}

  // Calls `visit(source, lookup, coming)` wherever the source is in range. `coming` is a source to prefetch,
  // and may be any number.
  template <typename Visit>
  JGATHER_INLINE void for_each_source(int64_t list, Tally& tally, Visit visit) const {
    const int64_t step = kInOrder ? 1 : step_, begin = bounds_[list], end = bounds_[list + 1];
    const uint32_t* coming = words_ + (end <= prefetch_end_ ? ahead_ * step : 0);
    tally = {static_cast<uint32_t>(end - begin), false};
    for (int64_t at = begin * step; at < end * step; at += step) {
      uint32_t source = words_[at];
      if (__builtin_expect(source >= limit_, false) && !wrap(source, tally)) continue;
      visit(source, step == 2 ? words_[at + 1] : at, coming[at]);
    }
  }

 private:
  // Brings a negative id into range, or else tallies that it is left out.
  JGATHER_INLINE bool wrap(uint32_t& id, Tally& tally) const {
    const bool is_padding = problem_.marks_padding && static_cast<int32_t>(id) == INT32_MIN;
    id += limit_;
    if (problem_.wrap_negative && id < limit_) return true;
    tally = {tally.kept - 1, tally.has_bad_id || !is_padding};
    return false;
  }

  const int64_t step_;
  const uint32_t* const words_;
  const int64_t ahead_;
  const int64_t prefetch_end_;
  const uint32_t* const bounds_;
  const uint32_t limit_;
  const BagProblem& problem_;
};

// Sums of rows that are in the cache are bound by their instructions, so the common ones get lean loops.
enum class Terms { kInOrder, kWeightedInOrder, kAny };

// A list's row is reduced in registers, a strip of K vectors of N elements at a time. Where the width is no
// multiple of these, the last vector and the last strip overlap the ones before them.
template <typename Op, Terms kTerms, typename T, int N, int K>
void reduce_in_strips(const Lists& lists, ListBlock block, void* rows, Tally* tallies) {
  using W = Wide<T>;
  const BagOperands& in = lists.operands;
  constexpr bool kIsMax = std::is_same_v<Op, BagMax>;
  const T* sources = static_cast<const T*>(kIsMax ? in.max_table : in.table ? in.table : in.bags);
  const W* weights = static_cast<const W*>(kIsMax ? in.max_weights : in.weights);
  const uint32_t* counts = lists.counts;
  const int64_t width = lists.problem.width, strip = width < K * N ? width : K * N;
  const Walk<kTerms != Terms::kAny> walk(lists, block, width * sizeof(T));
  const auto offset = [strip](int k) JGATHER_INLINE { return k + 1 < K ? k * N : strip - N; };

  for (int64_t list = 0; list < block.count; ++list) {
    for (int64_t column = 0;; column = column + 2 * strip < width ? column + strip : width - strip) {
      const T* columns = sources + column;
      W* results = static_cast<W*>(rows) + list * width + column;
      Vector<W, N> totals[K];
#pragma GCC unroll 8
      for (int k = 0; k < K; ++k) {
        totals[k] = Vector<W, N>{} + static_cast<W>(Op::kIdentity);
        prefetch(results + offset(k), kResultLookaheadBytes);
      }
      const auto add = [&](uint32_t source, int64_t lookup, uint32_t coming) JGATHER_INLINE {
        prefetch_row(columns, coming, width * sizeof(T), K * N * sizeof(T));
        W factor =
            kTerms == Terms::kWeightedInOrder || (kTerms == Terms::kAny && weights) ? weights[lookup] : 1;
        if (kTerms == Terms::kAny && counts) factor /= counts[source];
#pragma GCC unroll 8
        for (int k = 0; k < K; ++k) {
          totals[k] = Op::combine(totals[k], load<N>(columns + source * width + offset(k)) * factor);
        }
      };
      walk.for_each_source(list, tallies[list], add);
#pragma GCC unroll 8
      for (int k = 0; k < K; ++k) store<N>(results + offset(k), totals[k]);
      if (column + strip == width) break;
    }
  }
}

using Reduce = decltype(BagLoops::reduce);

template <typename Op, Terms kTerms, typename T, int K>
Reduce strips_of(int64_t vectors) {
  if constexpr (K > 1) {
    if (vectors < K) return strips_of<Op, kTerms, T, K - 1>(vectors);
  }
  return reduce_in_strips<Op, kTerms, T, kLanes<T>, K>;
}

template <typename Op, Terms kTerms, typename T, int N = kLanes<T>>
Reduce reduction_for(int64_t width) {
  if constexpr (N > 1) {
    if (width < N) return reduction_for<Op, Terms::kAny, T, N / 2>(width);
  }
  if constexpr (N < kLanes<T>) {
    return reduce_in_strips < Op, kTerms, T, N, N == 1 ? 1 : 2 > ;
  } else {
    constexpr int kMost = kTerms == Terms::kAny ? 4 : 8;  // Each number up to this costs a compiled loop.
    const int64_t vectors = ceil_div(width, N);
    return strips_of<Op, kTerms, T, kMost>(ceil_div(vectors, ceil_div(vectors, kMost)));
  }
}

template <typename T>
void sum_lists(const Lists& lists, ListBlock block, void* rows, Tally* tallies) {
  const auto find = lists.sorted             ? reduction_for<BagSum, Terms::kAny, T>
                    : lists.operands.weights ? reduction_for<BagSum, Terms::kWeightedInOrder, T>
                                             : reduction_for<BagSum, Terms::kInOrder, T>;
  find(lists.problem.width)(lists, block, rows, tallies);
}

// Which elements of one lookup reach its bag's maximum. A NaN always does.
template <typename T>
class Reach {
 public:
  JGATHER_INLINE Reach(const BagProblem& problem, const BagOperands& in, Member member)
      : own_(static_cast<const T*>(in.max_table) + own_row(problem, member.row) * problem.width),
        best_(static_cast<const Wide<T>*>(in.maxima) + member.bag * problem.width),
        weight_(in.max_weights ? static_cast<const Wide<T>*>(in.max_weights)[member.lookup] : 1) {}

  template <int N, typename V>
  JGATHER_INLINE V keep(int64_t at, V terms) const {
    const V own = load<N>(own_ + at) * weight_;
    return own == own ? (own == load<N>(best_ + at) ? terms : V{}) : terms;
  }

 private:
  JGATHER_INLINE static int64_t own_row(const BagProblem& problem, uint32_t row) {
    return row < problem.max_table_rows ? row : row % problem.max_table_rows;
  }

  const T* own_;
  const Wide<T>* best_;
  Wide<T> weight_;
};

// Sums the terms that reach a maximum, or with `kCounts` counts them.
template <typename T, typename Source, bool kCounts>
void reduce_ties(const Lists& lists, ListBlock block, void* rows, Tally* tallies) {
  using W = Wide<T>;
  const BagProblem problem = lists.problem;
  const BagOperands in = lists.operands;
  const bool sources_are_bags = problem.result == BagResult::kTable;
  const Source* sources = static_cast<const Source*>(sources_are_bags ? in.bags : in.table);
  const int64_t width = problem.width;
  const Walk<false> walk(lists, block, width * sizeof(W));
  const int64_t compared_bytes = width * (sources_are_bags ? sizeof(W) : sizeof(T));
  std::memset(rows, 0, block.count * width * sizeof(W));
  for (int64_t list = 0; list < block.count; ++list) {
    W* totals = static_cast<W*>(rows) + list * width;
    const uint32_t target = block.first + list;
    walk.for_each_source(
        list, tallies[list], [&](uint32_t source, uint32_t lookup, uint32_t coming) JGATHER_INLINE {
          prefetch_row(sources_are_bags ? in.maxima : in.max_table, coming, compared_bytes, compared_bytes);
          if (!kCounts) prefetch_row(sources, coming, width * sizeof(Source), width * sizeof(Source));
          const Reach<T> reach(
              problem, in,
              sources_are_bags ? Member{target, source, lookup} : Member{source, target, lookup});
          const W weight = in.weights ? static_cast<const W*>(in.weights)[lookup] : 1;
          for_each_vector<T>(width, [&](auto lanes, int64_t column) JGATHER_INLINE {
            constexpr int N = lanes();
            const auto terms =
                kCounts ? Vector<W, N>{} + 1 : load<N>(sources + source * width + column) * weight;
            store<N>(totals + column, load<N>(totals + column) + reach.template keep<N>(column, terms));
          });
        });
  }
}

}  // namespace
}  // namespace jgather
