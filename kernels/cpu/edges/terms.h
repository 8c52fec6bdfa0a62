// How the loops read an edge's term: its source row, times its weights, under its mask.
#pragma once

#include "common/masks.h"
#include "common/memory.h"
#include "common/reducers.h"
#include "loops.h"

namespace jgather {
namespace {

template <typename T>
struct Type {
  using Is = T;
};

// Calls `visit(Type<T>{})` for the type that a source of `dtype` is read as.
template <typename Visit>
auto for_source_type(Dtype dtype, Visit visit) {
  if (dtype == Dtype::kFloat64) return visit(Type<double>{});
  if (dtype == Dtype::kBfloat16) return visit(Type<Bfloat16>{});
  if (dtype == Dtype::kFloat16) return visit(Type<Float16>{});
  if (dtype == Dtype::kInt32) return visit(Type<AsFloat<int32_t>>{});
  if (dtype == Dtype::kInt8) return visit(Type<AsFloat<int8_t>>{});
  if (dtype == Dtype::kUint8) return visit(Type<AsFloat<uint8_t>>{});
  return visit(Type<float>{});
}

// A weight for each edge, for each head, or for each column, and then of the type `Weight`.
struct ByEdge {};
struct ByHead {};
struct ByWholeHead {};  // Heads of whole cache lines need no care at their ends. It is for whole rows.
template <typename Weight>
struct ByColumn {
  using Stored = Weight;
};

template <typename T>
bool has_whole_heads(const EdgeProblem& problem) {
  return problem.repeats == 1 && problem.head_width * sizeof(Wide<T>) % kCacheLine == 0 && !problem.has_mask;
}

template <typename T, typename Visit>
auto for_weighting(const EdgeProblem& problem, Visit visit) {
  if (problem.heads == 1) return visit(ByEdge{});
  if (problem.head_width > 1) return visit(ByHead{});
  if constexpr (kIsHalf<T>) {
    if (problem.weights_dtype == problem.source_dtype) return visit(ByColumn<T>{});
  }
  if constexpr (std::is_same_v<T, float>) {
    if (problem.weights_dtype == Dtype::kBfloat16) return visit(ByColumn<Bfloat16>{});
    if (problem.weights_dtype == Dtype::kFloat16) return visit(ByColumn<Float16>{});
  }
  return visit(ByColumn<Wide<T>>{});
}

// Calls `visit(width)` with a compile-time constant: `width` if it is a small and common one, or else 0.
template <typename Visit>
auto for_fixed_width(int64_t width, Visit visit) {
  if (width == 1) return visit(std::integral_constant<int, 1>{});
  if (width == 2) return visit(std::integral_constant<int, 2>{});
  if (width == 3) return visit(std::integral_constant<int, 3>{});
  if (width == 4) return visit(std::integral_constant<int, 4>{});
  if (width == 8) return visit(std::integral_constant<int, 8>{});
  return visit(std::integral_constant<int, 0>{});
}

// `Op::combine`, in fewer steps that wait for `total`. A NaN stays one, but may change its bits.
template <typename Op, typename V>
JGATHER_INLINE inline V accumulate(V total, V term) {
  using Bits = decltype(total == term);
  if constexpr (std::is_same_v<Op, Min>) {
    return (V)((Bits)(total < term ? total : term) | (Bits)(term < total ? term : total));
  } else if constexpr (std::is_same_v<Op, Max>) {
    const Bits one = (Bits)(total > term ? total : term), other = (Bits)(term > total ? term : total);
    return (V)((one & other) | (total != total) | (term != term));
  } else {
    return Op::combine(total, term);
  }
}

// How many edges ahead rows are prefetched. The hardware cannot guess where they lie.
JGATHER_INLINE inline int64_t lookahead(int64_t row_bytes) {
  const int64_t rows = 12288 / row_bytes + 2;
  return rows < kMaxLookahead ? rows : kMaxLookahead;
}

// The first `bytes` of a row, which need not exist: a prefetch never faults.
JGATHER_INLINE inline void prefetch_row(const void* rows, uint64_t row, int64_t row_bytes, int64_t bytes) {
  const void* start = reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(rows) + row * row_bytes);
  for (int64_t at = 0; at < bytes; at += kCacheLine) prefetch(start, at);
  if (row_bytes & (row_bytes - 1) && row_bytes % kCacheLine) prefetch(start, bytes - 1);
}

// Calls `visit(lanes, column, term)` for vectors that cover `columns` of a link's weighted source row.
template <typename T, typename Weighting, typename Visit>
JGATHER_INLINE inline void for_each_term(const Terms& terms, Link link, Range columns, Visit visit) {
  const T* row = static_cast<const T*>(terms.source) + link.source * terms.width;
  const int64_t first_weight = link.edge * terms.weights_step;
  const auto scale = [&](int64_t begin, int64_t end, Wide<T> weight) JGATHER_INLINE {
    for_each_vector_by_line<T>(end - begin, [&](auto lanes, int64_t at) JGATHER_INLINE {
      visit(lanes, begin + at, load<lanes()>(row + begin + at) * weight);
    });
  };
  if constexpr (std::is_same_v<Weighting, ByEdge>) {
    scale(columns.begin, columns.end, static_cast<const Wide<T>*>(terms.weights)[first_weight]);
  } else if constexpr (std::is_same_v<Weighting, ByWholeHead>) {
    const Wide<T>* weights = static_cast<const Wide<T>*>(terms.weights) + first_weight;
    for (int64_t line = 0; line < terms.width; line += kLanesInLine<T>) {
      const Wide<T> weight = weights[terms.by_head_width.divide(line)];
      for_each_in_line<T>(line, [&](auto lanes, int64_t at)
                                    JGATHER_INLINE { visit(lanes, at, load<lanes()>(row + at) * weight); });
    }
  } else if constexpr (std::is_same_v<Weighting, ByHead>) {
    const int64_t first = terms.by_head_width.divide(columns.begin);
    int64_t head = first < terms.heads ? first : first % terms.heads, end = (first + 1) * terms.head_width;
    for (int64_t begin = columns.begin; begin < columns.end; begin = end, end += terms.head_width) {
      scale(begin, end < columns.end ? end : columns.end,
            static_cast<const Wide<T>*>(terms.weights)[first_weight + head]);
      head = head + 1 < terms.heads ? head + 1 : 0;
    }
  } else {
    const auto* weights = static_cast<const typename Weighting::Stored*>(terms.weights) + first_weight;
    int64_t head = columns.begin < terms.heads ? columns.begin : columns.begin % terms.heads;
    for (int64_t begin = columns.begin; begin < columns.end; begin += terms.heads - head, head = 0) {
      const int64_t count =
          terms.heads - head < columns.end - begin ? terms.heads - head : columns.end - begin;
      for_each_vector_by_line<T>(count, [&](auto lanes, int64_t at) JGATHER_INLINE {
        visit(lanes, begin + at, load<lanes()>(row + begin + at) * load<lanes()>(weights + head + at));
      });
    }
  }
}

}  // namespace
}  // namespace jgather
