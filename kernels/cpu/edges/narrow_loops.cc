// The loops for lists of narrow rows, compiled once for each instruction set.
//
// Such a row takes a cycle or two, so a decoded entry or a mispredicted branch would cost more than the work.
#include <algorithm>

#include "common/integer_extremes.h"
#include "terms.h"

namespace jgather {
namespace {

// The rows of a larger source are asked for ahead, for which kMaxLookahead more must follow the last.
constexpr int64_t kCachedBytes = 512 << 10;

constexpr int64_t kSideBySide = 16;  // Edges. The processor overlaps shorter lists by itself.

// A piece of `kWidth` columns, in a block where pieces lie end to end or, if of three, a register apart.
template <int kWidth>
struct Piece {
  static constexpr int kStride = kWidth == 3 ? 4 : kWidth;

  template <typename T>
  JGATHER_INLINE static auto read(const T* from) {
    if constexpr (kWidth == 3) {
      return load_three(from);
    } else {
      return load<kWidth>(from);
    }
  }

  // The piece has `kHeads` weights: one, one for each column, or one for each pair of four columns.
  template <int kHeads, typename W>
  JGATHER_INLINE static auto weighed(Vector<W, 4> values, const W* weights) {
    if constexpr (kHeads == 1) {
      return values * *weights;
    } else if constexpr (kHeads == kWidth) {
      return values * read(weights);
    } else {
      const auto two = load<2>(weights);
      return values * Vector<W, 4>{two[0], two[0], two[1], two[1]};
    }
  }

  template <typename W>
  JGATHER_INLINE static void write(W* to, Vector<W, 4> piece) {
    if constexpr (kWidth == 3) {
      store_three(to, piece);
    } else {
      store<kWidth>(to, piece);
    }
  }
};

template <typename T, int kWidth, int kHeads, bool kFetches>
void read(const Terms& terms, Range edges, const uint32_t* rows, int64_t column, void* any_block) {
  using W = Wide<T>;
  using P = Piece<kWidth>;
  const int64_t width = terms.width, step = terms.weights_step, count = edges.size();
  const T* const source = static_cast<const T*>(terms.source) + column;
  const W* weights =
      static_cast<const W*>(terms.weights) + edges.begin * step + terms.by_head_width.divide(column);
  W* const block = static_cast<W*>(any_block);
#pragma GCC unroll 2
  for (int64_t i = 0; i < count; ++i, weights += step) {
    if (kFetches) prefetch(source + rows[i + kMaxLookahead] * width);
    const auto values = P::read(source + rows[i] * width);
    store<P::kStride>(block + i * P::kStride, P::template weighed<kHeads>(values, weights));
  }
}

template <typename W, int kWidth>
void mask(const Terms& terms, Range edges, int64_t column, void* any_block) {
  constexpr int N = Piece<kWidth>::kStride;
  const uint8_t* const bytes = terms.mask + edges.begin;
  const auto own_bit = Vector<int32_t, 4>{1, 2, 4, 8} << column;
  W* const block = static_cast<W*>(any_block);
  for (int64_t i = 0; i < edges.size(); ++i)
    store<N>(block + i * N, (own_bit & bytes[i]) == own_bit ? load<N>(block + i * N) : Vector<W, N>{});
}

template <typename Op, typename W>
constexpr W kNothing = static_cast<W>(Op::kIdentity + 0);  // For a sum, +0.

template <typename Op, typename W, int kWidth>
void leave_out(const int32_t* __restrict is_kept, int64_t count, void* any_block) {
  constexpr int N = Piece<kWidth>::kStride;
  W* __restrict const block = static_cast<W*>(any_block);
  // Whole vectors, which the block has room for.
  for (int64_t i = 0; i < count; i += 4 / N) {
    const Vector<int32_t, 4> keeps{is_kept[i], is_kept[i + 1 / N], is_kept[i + 2 / N], is_kept[i + 3 / N]};
    store<4>(block + i * N, keeps != 0 ? load<4>(block + i * N) : Vector<W, 4>{} + kNothing<Op, W>);
  }
}

template <typename Op, typename W, int kWidth>
void fold_each(void* any_block, const NarrowLists& lists, int64_t width, void* tile) {
  using P = Piece<kWidth>;
  const W* const block = static_cast<const W*>(any_block);
  const uint32_t* const ends = lists.ends;
  W* to = static_cast<W*>(tile);
  for (int64_t list = 0, count = lists.count, begin = lists.begin, i = 0; list < count; ++list, to += width) {
    auto total = Vector<W, 4>{} + kNothing<Op, W>;
    for (const int64_t end = ends[list] - begin; i < end; ++i)
      total = accumulate<Op>(total, load<P::kStride>(block + i * P::kStride));
    P::write(to, Op::admit(total));
  }
}

// `read`, `leave_out` and `fold_each` in one.
template <typename Op, typename T, int kWidth, int kHeads>
void reduce_each(const Terms& terms, const NarrowLists& lists, const uint32_t* rows, const int32_t* is_kept,
                 int64_t column, void* tile) {
  using W = Wide<T>;
  using P = Piece<kWidth>;
  using V = Vector<W, 4>;
  using Bits = Vector<int32_t, 4>;
  const int64_t width = terms.width, step = terms.weights_step, count = lists.count, begin = lists.begin;
  const T* const source = static_cast<const T*>(terms.source) + column;
  const W* const weights =
      static_cast<const W*>(terms.weights) + begin * step + terms.by_head_width.divide(column);
  const uint32_t* const ends = lists.ends;
  const auto reduce = [&](auto keep) JGATHER_INLINE {
    const auto add = [&](V& total, int64_t i) JGATHER_INLINE {
      const V values = P::read(source + rows[i] * width);
      total = accumulate<Op>(total, keep(i, P::template weighed<kHeads>(values, weights + i * step)));
    };
    W* const to = static_cast<W*>(tile);
    for (int64_t list = 0, i = 0; list < count; ++list) {
      const int64_t end = ends[list] - begin, length = end - i;
      V total = V{} + kNothing<Op, W>, next = total;
      // Each term waits for the one before it, so two long lists of one length go side by side.
      if (length >= kSideBySide && list + 1 < count && ends[list + 1] - ends[list] == length) {
        for (; i < end; ++i) add(total, i), add(next, i + length);
        P::write(to + list * width, Op::admit(total));
        total = next, i += length, ++list;
      }
      for (; i < end; ++i) add(total, i);
      P::write(to + list * width, Op::admit(total));
    }
  };
  if (!is_kept) return reduce([](int64_t, V term) JGATHER_INLINE { return term; });
  reduce([=](int64_t i, V term) JGATHER_INLINE {
    const Bits nothing = (Bits)(V{} + kNothing<Op, W>);
    return (V)((((Bits)term ^ nothing) & is_kept[i]) ^ nothing);
  });
}

// The same bits as `fold_each`, with no branch for each list: every term is replaced by its list's total so
// far.
template <typename Op, typename W, int kWidth>
void fold_running(void* any_block, const NarrowLists& lists, int64_t width, void* tile) {
  using P = Piece<kWidth>;
  constexpr int N = P::kStride;
  W* const block = static_cast<W*>(any_block);
  const uint32_t* const ends = lists.ends;
  const int64_t count = lists.count, begin = lists.begin, length = ends[count - 1] - begin;
  int32_t goes_on[kBlock + 1];
  std::fill_n(goes_on, length + 1, -1);
  for (int64_t list = 0; list < count; ++list) goes_on[ends[list] - begin] = 0;
  using Bits = Vector<int32_t, 4>;
  const auto nothing = Vector<W, 4>{} + kNothing<Op, W>;
  const auto advance = [&](Vector<W, 4>& total, int64_t i) JGATHER_INLINE {
    const auto so_far = (((Bits)total ^ (Bits)nothing) & goes_on[i]) ^ (Bits)nothing;
    total = accumulate<Op>((Vector<W, 4>)so_far, load<N>(block + i * N));
    store<N>(block + i * N, total);
  };
  // Each total waits for the one before it, so two halves go side by side.
  const int64_t middle = ends[(count - 1) / 2] - begin, shared = std::min(middle, length - middle);
  auto first = nothing, second = nothing;
  for (int64_t i = 0; i < shared; ++i) advance(first, i), advance(second, middle + i);
  for (int64_t i = shared; i < middle; ++i) advance(first, i);
  for (int64_t i = middle + shared; i < length; ++i) advance(second, i);
  store<N>(block + length * N, nothing);
  W* to = static_cast<W*>(tile);
  for (int64_t list = 0, start = 0; list < count; ++list, to += width) {
    const int64_t end = ends[list] - begin, is_empty = -int64_t{end == start};
    P::write(to, Op::admit(load<N>(block + (((end - 1) & ~is_empty) | (length & is_empty)) * N)));
    start = end;
  }
}

template <typename Op, typename T, int kWidth, int kHeads>
NarrowLoops piece_loops(const EdgeProblem& problem) {
  using W = Wide<T>;
  const bool is_cached = problem.source_rows * problem.source_row_bytes() <= kCachedBytes;
  NarrowLoops loops{kWidth,
                    is_cached ? read<T, kWidth, kHeads, false> : read<T, kWidth, kHeads, true>,
                    mask<W, kWidth>,
                    leave_out<Op, W, kWidth>,
                    fold_each<Op, W, kWidth>,
                    fold_running<Op, W, kWidth>,
                    nullptr};
  if constexpr (std::is_same_v<T, W> || (kIsHalf<T> && kHeads == 1)) {
    if (is_cached && !problem.has_mask) loops.reduce_each = reduce_each<Op, T, kWidth, kHeads>;
  }
  return loops;
}

template <typename Op, typename T>
NarrowLoops typed_loops(const EdgeProblem& problem) {
  if (problem.heads > 1 && problem.head_width == 2) return piece_loops<Op, T, 4, 2>(problem);
  const bool by_column = problem.heads > 1 && problem.head_width == 1;
  const int64_t whole = by_column ? problem.heads : problem.head_width;
  return for_fixed_width(std::min<int64_t>(whole, 4), [&](auto piece) -> NarrowLoops {
    constexpr int N = piece();
    if constexpr (N < 1 || N > 4) {
      return {};
    } else {
      return by_column ? piece_loops<Op, T, N, N>(problem) : piece_loops<Op, T, N, 1>(problem);
    }
  });
}

}  // namespace

template <>
NarrowLoops narrow_loops<ThisInstructionSet>(const EdgeProblem& problem) {
  // Past a register of four, only rows with heads or a mask lack a quicker loop.
  const int64_t widest = problem.heads > 1 || problem.has_mask ? 8 : 4;
  if (problem.width() > widest || problem.repeats > 1 || problem.code_bits ||
      bytes_of(problem.weights_dtype) != 4) {
    return {};
  }
  if (problem.wide_dtype() == Dtype::kInt32) {
    if (problem.operation == Operation::kMax) return typed_loops<IntegerMax, uint32_t>(problem);
    if (problem.operation == Operation::kMin) return typed_loops<IntegerMin, uint32_t>(problem);
    return typed_loops<Sum, uint32_t>(problem);
  }
  return for_source_type(problem.source_dtype, [&](auto type) -> NarrowLoops {
    using T = typename decltype(type)::Is;
    if constexpr (std::is_same_v<T, double>) {
      return {};
    } else {
      if (problem.operation == Operation::kMax) return typed_loops<Max, T>(problem);
      if (problem.operation == Operation::kMin) return typed_loops<Min, T>(problem);
      return typed_loops<Sum, T>(problem);
    }
  });
}

}  // namespace jgather
