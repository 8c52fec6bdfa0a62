// Reduces lists of rows, for the instruction set of the including file.
#pragma once

#include <climits>

#include "bag_loops.h"
#include "simd.h"

namespace jgather {
namespace {

struct BagSum {
  static constexpr float kIdentity = 0;
  static constexpr int kMaxVectors = 8;  // In a strip. Each number up to this costs a compiled loop.
  template <typename V>
  JGATHER_INLINE static V combine(V a, V b) {
    return a + b;
  }
};

struct BagMax {
  static constexpr float kIdentity = -__builtin_inff();
  static constexpr int kMaxVectors = 4;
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

// The row need not exist: a prefetch never faults.
JGATHER_INLINE inline void prefetch_row(const void* rows, uint64_t row, int64_t row_bytes, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kCacheLine) prefetch(rows, row * row_bytes + at);
  if (row_bytes % kCacheLine) prefetch(rows, row * row_bytes + bytes - 1);
}

// The positions of some lists, copied to where the compiler can see that no store changes them.
class Walk {
 public:
  JGATHER_INLINE explicit Walk(const Lists& lists)
      : words_(lists.sorted ? &lists.sorted->row : reinterpret_cast<const uint32_t*>(lists.operands.ids)),
        shift_(lists.sorted != nullptr),
        last_(lists.positions - 1),
        limit_(lists.problem.result == BagResult::kTable ? lists.problem.bags : lists.problem.rows),
        problem_(lists.problem) {}

  // May be any number.
  JGATHER_INLINE uint32_t source_near(int64_t at) const { return words_[(at < last_ ? at : last_) << shift_]; }
  JGATHER_INLINE int64_t lookup(int64_t at) const { return shift_ ? words_[2 * at + 1] : at; }

  // Calls `visit(position, source)` wherever the source is in range.
  template <typename Visit>
  JGATHER_INLINE Tally for_each_source(const uint32_t* bounds, Visit visit) const {
    Tally tally{bounds[1] - bounds[0], false};
    for (int64_t at = bounds[0], end = bounds[1]; at < end; ++at) {
      const uint32_t id = words_[at << shift_];
      uint32_t source = id;
      if (__builtin_expect(id >= limit_, false)) {
        source += limit_;
        if (!problem_.wrap_negative || source >= limit_) {
          --tally.kept;
          tally.has_bad_id |= !problem_.marks_padding || static_cast<int32_t>(id) != INT32_MIN;
          continue;
        }
      }
      visit(at, source);
    }
    return tally;
  }

 private:
  const uint32_t* const words_;
  const int shift_;
  const int64_t last_;
  const uint32_t limit_;
  const BagProblem& problem_;
};

// A list's row is reduced in registers, a strip of K vectors of N elements at a time. Where the width is no
// multiple of these, the last vector and the last strip overlap the ones before them.
template <typename Op, typename T, int N, int K>
void reduce_in_strips(const Lists& lists, ListBlock block, void* rows, Tally* tallies) {
  using W = Wide<T>;
  const BagOperands& in = lists.operands;
  constexpr bool kIsMax = std::is_same_v<Op, BagMax>;
  const T* sources = static_cast<const T*>(kIsMax ? in.max_table : in.table ? in.table : in.bags);
  const W* weights = static_cast<const W*>(kIsMax ? in.max_weights : in.weights);
  const uint32_t* counts = lists.counts;
  const Walk walk(lists);
  const int64_t width = lists.problem.width, strip = width < K * N ? width : K * N;
  const int64_t ahead = lookahead(width * sizeof(T));
  const auto offset = [strip](int k) JGATHER_INLINE { return k + 1 < K ? k * N : strip - N; };

  const auto reduce_all = [&](auto is_scaled) JGATHER_INLINE {
    for (int64_t list = 0; list < block.count; ++list) {
      for (int64_t next = 0; next < width; next += strip) {
        const int64_t column = next + strip < width ? next : width - strip;
        const T* columns = sources + column;
        Vector<W, N> totals[K];
#pragma GCC unroll 8
        for (int k = 0; k < K; ++k) totals[k] = Vector<W, N>{} + static_cast<W>(Op::kIdentity);
        tallies[list] = walk.for_each_source(block.bounds + list, [&](int64_t at, uint32_t source) JGATHER_INLINE {
          prefetch_row(columns, walk.source_near(at + ahead), width * sizeof(T), K * N * sizeof(T));
          [[maybe_unused]] W factor = is_scaled && weights ? weights[walk.lookup(at)] : 1;
          if (is_scaled && counts) factor /= counts[source];
#pragma GCC unroll 8
          for (int k = 0; k < K; ++k) {
            const auto terms = load<N>(columns + source * width + offset(k));
            totals[k] = Op::combine(totals[k], is_scaled ? terms * factor : terms);
          }
        });
#pragma GCC unroll 8
        for (int k = 0; k < K; ++k) store<N>(static_cast<W*>(rows) + list * width + column + offset(k), totals[k]);
      }
    }
  };
  kIsMax || weights || counts ? reduce_all(std::true_type{}) : reduce_all(std::false_type{});
}

using Reduce = decltype(BagLoops::reduce);

template <typename Op, typename T, int K>
Reduce strips_of(int64_t vectors) {
  if constexpr (K > 1) {
    if (vectors < K) return strips_of<Op, T, K - 1>(vectors);
  }
  return reduce_in_strips<Op, T, kLanes<T>, K>;
}

template <typename Op, typename T, int N = kLanes<T>>
Reduce reduction_for(int64_t width) {
  if constexpr (N > 1) {
    if (width < N) return reduction_for<Op, T, N / 2>(width);
  }
  if constexpr (N < kLanes<T>) {
    return reduce_in_strips<Op, T, N, N == 1 ? 1 : 2>;
  } else {
    const int64_t vectors = ceil_div(width, N);
    return strips_of<Op, T, Op::kMaxVectors>(ceil_div(vectors, ceil_div(vectors, Op::kMaxVectors)));
  }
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
  const Walk walk(lists);
  const int64_t width = problem.width, ahead = lookahead(width * sizeof(W));
  const int64_t compared_bytes = width * (sources_are_bags ? sizeof(W) : sizeof(T));
  std::memset(rows, 0, block.count * width * sizeof(W));
  for (int64_t list = 0; list < block.count; ++list) {
    W* totals = static_cast<W*>(rows) + list * width;
    const uint32_t target = block.first + list;
    tallies[list] = walk.for_each_source(block.bounds + list, [&](int64_t at, uint32_t source) JGATHER_INLINE {
      const uint32_t coming = walk.source_near(at + ahead), lookup = walk.lookup(at);
      prefetch_row(sources_are_bags ? in.maxima : in.max_table, coming, compared_bytes, compared_bytes);
      if (!kCounts) prefetch_row(sources, coming, width * sizeof(Source), width * sizeof(Source));
      const Reach<T> reach(problem, in, sources_are_bags ? Member{target, source, lookup} : Member{source, target, lookup});
      const W weight = in.weights ? static_cast<const W*>(in.weights)[lookup] : 1;
      for_each_vector<T>(width, [&](auto lanes, int64_t column) JGATHER_INLINE {
        constexpr int N = lanes();
        const auto terms = kCounts ? Vector<W, N>{} + 1 : load<N>(sources + source * width + column) * weight;
        store<N>(totals + column, load<N>(totals + column) + reach.template keep<N>(column, terms));
      });
    });
  }
}

}  // namespace
}  // namespace jgather
