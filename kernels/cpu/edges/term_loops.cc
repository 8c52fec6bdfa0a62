// The loops that read an edge's term, for sums, extremes and winners, compiled once for each instruction set.
#include "common/integer_extremes.h"
#include "short_heads.h"
#include "terms.h"

namespace jgather {
namespace {

template <typename T, typename Weighting>
void read(const Terms& given, Links links, Range columns, void* block) {
  const Terms terms = given;
  const int64_t ahead = lookahead(columns.size() * sizeof(Wide<T>));
  for (int64_t i = 0; i < links.count; ++i) {
    const T* coming = static_cast<const T*>(terms.source) + links.data[i + ahead].source * terms.width;
    Wide<T>* row = static_cast<Wide<T>*>(block) + i * columns.size();
    for_each_term<T, Weighting>(terms, links.data[i], columns,
                                [&](auto lanes, int64_t at, auto term) JGATHER_INLINE {
                                  if (lanes.kStartsLine) prefetch(coming + at);
                                  store<lanes()>(row + (at - columns.begin), term);
                                });
  }
}

// Takes whole narrow rows a piece at a time: a head, or with `kByColumn` all the heads of one repeat.
template <typename T, int kPiece, bool kByColumn>
void read_narrow(const Terms& terms, Links links, Range, void* block) {
  using W = Wide<T>;
  const int64_t width = terms.width, step = terms.weights_step;
  for (int64_t column = 0, head = 0; column < width;
       column += kPiece, head = head + 1 < terms.heads ? head + 1 : 0) {
    const T* source = static_cast<const T*>(terms.source) + column;
    const W* weights = static_cast<const W*>(terms.weights) + (kByColumn ? 0 : head);
    W* piece = static_cast<W*>(block) + column;
    for (int64_t i = 0; i < links.count; ++i, piece += width) {
      const Link link = links.data[i];
      if (column == 0) prefetch(source + links.data[i + kMaxLookahead].source * width);
      for_each_vector<T>(kPiece, [&](auto lanes, int64_t at) JGATHER_INLINE {
        const auto values = load<lanes()>(source + link.source * width + at);
        const W* own = weights + link.edge * step;
        store<lanes()>(piece + at, kByColumn ? values * load<lanes()>(own + at) : values * *own);
      });
    }
  }
}

template <typename T>
void read_short_heads(const Terms& given, Links links, Range, void* block) {
  const Terms terms = given;
  for_each_short_term<T>(terms, links,
                         [&](auto lanes, int64_t at, int64_t i, int64_t, int64_t, auto term) JGATHER_INLINE {
                           store<lanes()>(static_cast<float*>(block) + i * terms.width + at, term);
                         });
}

template <typename Op, typename T>
void add_short_heads(const Terms& given, Links links, Range, void* tile) {
  const Terms terms = given;
  for_each_short_term<T>(terms, links,
                         [&](auto lanes, int64_t at, int64_t, int64_t row, int64_t coming, auto term)
                             JGATHER_INLINE {
                               float* const column = static_cast<float*>(tile) + at;
                               prefetch(column + coming * terms.width);
                               combine_into<Op, lanes()>(column + row * terms.width, term);
                             });
}

// A `kWidth` of 0 stands for any columns. Any other is a whole row.
template <typename Op, typename T, typename Weighting, bool kMasked = false, int kWidth = 0>
void add(const Terms& given, Links links, Range any_columns, void* any_tile) {
  using W = Wide<T>;
  Terms terms = given;
  if (kWidth) terms.width = kWidth;
  const Range columns = kWidth ? Range{0, kWidth} : any_columns;
  const int64_t width = columns.size(), ahead = lookahead(width * sizeof(W));
  W* tile = static_cast<W*>(any_tile);
  const auto add_link = [&](Link link, Link coming) JGATHER_INLINE {
    const T* coming_source = static_cast<const T*>(terms.source) + coming.source * terms.width;
    W *row = tile + link.target * width, *coming_row = tile + coming.target * width;
    const uint8_t* mask = kMasked ? terms.mask + link.edge * terms.mask_bytes : nullptr;
    if (kMasked) prefetch(terms.mask + coming.edge * terms.mask_bytes);
    for_each_term<T, Weighting>(terms, link, columns, [&](auto lanes, int64_t at, auto term) JGATHER_INLINE {
      if (lanes.kStartsLine) prefetch(coming_source + at), prefetch(coming_row + (at - columns.begin));
      combine_into<Op, lanes()>(row + (at - columns.begin),
                                kMasked ? under_mask<lanes()>(mask, at, term) : term);
    });
  };
  int64_t i = 0;
  if constexpr (kWidth > 0 && kWidth <= 4) {
    // Reading links ahead of the stores lets their additions overlap.
    for (; i + 4 <= links.count; i += 4) {
      const Link four[] = {links.data[i], links.data[i + 1], links.data[i + 2], links.data[i + 3]};
      for (int k = 0; k < 4; ++k) add_link(four[k], links.data[i + k + ahead]);
    }
  }
  for (; i < links.count; ++i) add_link(links.data[i], links.data[i + ahead]);
}

template <typename Op, typename T, int kWidth, bool kInRuns, bool kMasked>
bool add_narrow(const Terms& terms, const Ids& sources, Entries entries, void* any_tile) {
  using W = Wide<T>;
  static constexpr int kStep = 4;
  const T* const source = static_cast<const T*>(terms.source);
  const W* const weights = static_cast<const W*>(terms.weights);
  W* const tile = static_cast<W*>(any_tile);
  const int32_t* const ids = sources.data;
  const uint32_t bound = sources.bound, wrap = sources.wrap, edge_mask = terms.weights_step ? UINT32_MAX : 0;
  const Divider by_run(sources.lookups);
  bool misses_a_source = false;
  const auto add_some = [&](auto count, const Entry* own) JGATHER_INLINE {
    uint32_t targets[kStep], rows[kStep];
    bool keeps_all = true;
    for (int k = 0; k < count(); ++k) {
      targets[k] = own[k].row;
      rows[k] = kInRuns ? by_run.divide(own[k].lookup) : ids[own[k].lookup];
      keeps_all &= kInRuns || rows[k] < bound;
    }
    const auto add_term = [&](int k, int64_t row, int32_t is_kept) JGATHER_INLINE {
      const W weight = weights[own[k].lookup & edge_mask];
      const uint8_t* const mask = kMasked ? terms.mask + own[k].lookup : nullptr;
      combine_row<Op, kWidth>(tile + int64_t{targets[k]} * kWidth, source + row * kWidth,
                              [=](auto lanes, int64_t at, auto values) JGATHER_INLINE {
                                const auto term = values * weight;
                                return or_identity<Op>(kMasked ? under_mask<lanes()>(mask, at, term) : term,
                                                       is_kept);
                              });
    };
    if (keeps_all) {
      for (int k = 0; k < count(); ++k) add_term(k, rows[k], -1);
      return;
    }
    // No branch, since padding comes at random.
    for (int k = 0; k < count(); ++k) {
      const uint32_t row = count_from_start(rows[k], wrap);
      const int32_t is_kept = -(row < bound);
      misses_a_source |= !is_kept;
      add_term(k, row & is_kept, is_kept);
    }
  };
  int64_t i = 0;
  for (; terms.are_far && i + kMaxLookahead + kStep <= entries.count; i += kStep) {
    for (int k = 0; k < kStep; ++k) {
      const Entry coming = entries.data[i + kMaxLookahead + k];
      if (!kInRuns) prefetch_row(source, static_cast<uint32_t>(ids[coming.lookup]), kWidth * sizeof(T), 1);
      prefetch(tile + int64_t{coming.row} * kWidth);
    }
    add_some(std::integral_constant<int, kStep>{}, entries.data + i);
  }
  for (; i + kStep <= entries.count; i += kStep)
    add_some(std::integral_constant<int, kStep>{}, entries.data + i);
  for (; i < entries.count; ++i) add_some(std::integral_constant<int, 1>{}, entries.data + i);
  return misses_a_source;
}

// Short lists would otherwise wait for the lines that they write.
constexpr int64_t kResultLookaheadBytes = 2048;

// What a list's loop reads at once: a vector of N elements.
template <typename T, int N>
struct Single {
  static constexpr int kElements = N, kVectors = 1;
  using V = Vector<Wide<T>, N>;

  JGATHER_INLINE static void read(const T* from, V* vectors) { vectors[0] = load<N>(from); }
  JGATHER_INLINE static void write(Wide<T>* to, const V* vectors) { store<N>(to, vectors[0]); }
};

// Or a register full of bfloat16. Parting its even and odd elements takes half the work of widening them.
struct EvenAndOdd {
  static constexpr int kElements = 2 * kLanes<float>, kVectors = 2;
  using V = Vector<float, kLanes<float>>;

  JGATHER_INLINE static void read(const Bfloat16* from, V* vectors) {
    const auto pairs = load_bits<uint32_t, kLanes<float>>(from);
    vectors[0] = (V)(pairs << 16);
    vectors[1] = (V)(pairs & 0xffff0000);
  }
  JGATHER_INLINE static void write(float* to, const V* vectors) {
    store_interleaved(to, vectors[0], vectors[1]);
  }
};

struct Unweighted {};

// A list's row is reduced a strip of K units at a time. Where the width is no multiple of these, the last
// unit and the last strip overlap the ones before them.
template <typename Op, typename T, typename Weighting, typename Unit, int K>
void reduce(const Terms& terms, Lists lists, void* tile) {
  using W = Wide<T>;
  using V = typename Unit::V;
  constexpr int N = Unit::kElements, kVectors = Unit::kVectors;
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
      V totals[K][kVectors];
      const W* weights[K];
      [[maybe_unused]] std::conditional_t<std::is_same_v<Weighting, ByShortHead>, SpreadWeights<N>, char>
          spread[K];
#pragma GCC unroll 8
      for (int k = 0; k < K; ++k) {
        for (V& total : totals[k]) total = V{} + static_cast<W>(Op::kIdentity);  // For a sum, that makes +0.
        weights[k] = static_cast<const W*>(terms.weights);
        if (std::is_same_v<Weighting, ByWholeHead>)
          weights[k] += terms.by_head_width.divide(column + offset(k));
        if constexpr (std::is_same_v<Weighting, ByShortHead>) spread[k] = {terms, column + offset(k)};
        prefetch(results + offset(k), kResultLookaheadBytes);
      }
      for (entry = first; entry->lookup < end; ++entry) {
        prefetch_row(source, entry[ahead].row, width * sizeof(T), K * N * sizeof(T));
        const T* row = source + entry->row * width;
#pragma GCC unroll 8
        for (int k = 0; k < K; ++k) {
          V vectors[kVectors];
          Unit::read(row + offset(k), vectors);
          for (int v = 0; v < kVectors; ++v) {
            if constexpr (std::is_same_v<Weighting, ByShortHead>) {
              vectors[v] *= spread[k].at(entry->lookup * step);
            } else if constexpr (!std::is_same_v<Weighting, Unweighted>) {
              vectors[v] *= weights[k][entry->lookup * step];
            }
            totals[k][v] = accumulate<Op>(totals[k][v], vectors[v]);
          }
        }
      }
#pragma GCC unroll 8
      for (int k = 0; k < K; ++k) {
        // Admitting keeps the order of terms, so it can wait for their extreme.
        for (V& total : totals[k]) total = Op::admit(total);
        Unit::write(results + offset(k), totals[k]);
      }
      if (column + strip == width) break;
    }
  }
}

using Reduce = decltype(SourceLoops::reduce);

// In equal strips of at most K units. Each number up to that costs a compiled loop.
template <typename Op, typename T, typename Weighting, typename Unit, int K>
Reduce reduce_wide(int64_t width) {
  if constexpr (K > 1) {
    const int64_t units = ceil_div(width, Unit::kElements);
    if (ceil_div(units, ceil_div(units, K)) < K) return reduce_wide<Op, T, Weighting, Unit, K - 1>(width);
  }
  return reduce<Op, T, Weighting, Unit, K>;
}

template <typename Op, typename T, int N>
Reduce reduce_narrow(int64_t width) {
  // Narrower rows of single precision have the loops of narrow_loops.cc.
  if constexpr (N > (sizeof(Wide<T>) == 4 ? 4 : 1)) {
    if (width < N) return reduce_narrow<Op, T, N / 2>(width);
  }
  if (width < N) return nullptr;
  return reduce_wide<Op, T, ByEdge, Single<T, N>, (N > 1 ? 2 : 1)>(width);
}

template <typename Op, typename T>
Reduce find_reduce(const EdgeProblem& problem) {
  using Full = Single<T, kLanes<T>>;
  constexpr bool kSums = std::is_same_v<Op, Sum>;
  const int64_t width = problem.width();
  if (problem.has_mask) return nullptr;
  if (problem.heads > 1) {
    if constexpr (kSums && !kIsAsFloat<T>) {
      if (has_whole_heads<T>(problem)) return reduce_wide<Op, T, ByWholeHead, Full, 4>(width);
    }
    if constexpr (std::is_same_v<T, float> || kIsHalf<T>) {
      constexpr int kShorter = kLanes<T> < 8 ? kLanes<T> : 8;
      if (!has_short_heads(problem) || width < kShorter) return nullptr;
      if (width < kLanes<T>) return reduce<Op, T, ByShortHead, Single<T, kShorter>, 2>;
      return reduce_wide<Op, T, ByShortHead, Full, 2>(width);
    }
    return nullptr;
  }
  if constexpr (std::is_same_v<T, Bfloat16>) {
    if (width < EvenAndOdd::kElements) return reduce_narrow<Op, T, kLanes<T>>(width);
    if constexpr (kSums) {
      if (!problem.has_weights) return reduce_wide<Op, T, Unweighted, EvenAndOdd, 4>(width);
    }
    return reduce_wide<Op, T, ByEdge, EvenAndOdd, (kSums ? 4 : 2)>(width);
  } else {
    constexpr int kHalf = sizeof(Wide<T>) == 4 && kLanes<T> == 4 ? 4 : kLanes<T> / 2;
    if (width < kLanes<T>) return reduce_narrow<Op, T, kHalf>(width);
    return reduce_wide<Op, T, ByEdge, Full, (kSums && std::is_same_v<T, float> ? 8 : 4)>(width);
  }
}

template <typename T>
Step find_read(const EdgeProblem& problem) {
  if constexpr (std::is_same_v<Wide<T>, float>) {
    const bool fits_a_block = problem.width() * int64_t{sizeof(float)} <= kBlockOfTermsBytes;
    if (has_short_heads(problem) && fits_a_block) return read_short_heads<T>;
  }
  const bool by_column = problem.heads > 1 && problem.head_width == 1;
  Step narrow = nullptr;
  if (problem.width() <= kNarrowWidth && bytes_of(problem.weights_dtype) == sizeof(Wide<T>)) {
    narrow = for_fixed_width(by_column ? problem.heads : problem.head_width, [&](auto piece) -> Step {
      if constexpr (piece() == 0)
        return nullptr;
      else
        return by_column ? read_narrow<T, piece(), true> : read_narrow<T, piece(), false>;
    });
  }
  return narrow ? narrow
                : for_weighting<T>(problem, [](auto weighting) { return &read<T, decltype(weighting)>; });
}

template <typename Op, typename T>
Step find_add(const EdgeProblem& problem) {
  const int64_t width = problem.width();
  // Wider rows than a tile come in strips.
  const bool has_whole_rows = width * sizeof(Wide<T>) <= kTileBytes;
  if constexpr (std::is_same_v<T, float> || kIsHalf<T>) {
    const bool is_simpler = std::is_same_v<Op, Sum> && has_whole_heads<T>(problem);
    if (has_whole_rows && has_short_heads(problem) && !is_simpler && !problem.has_mask)
      return add_short_heads<Op, T>;
  }
  if constexpr (!std::is_same_v<Op, Sum>) {
    return problem.heads == 1 && !problem.has_mask ? add<Op, T, ByEdge> : nullptr;
  } else {
    if (problem.heads == 1 && !problem.has_mask) {
      if (width == 16) return add<Op, T, ByEdge, false, 16>;
      return for_fixed_width(width, [](auto fixed) { return &add<Op, T, ByEdge, false, fixed()>; });
    }
    if constexpr (std::is_same_v<T, float> || std::is_same_v<T, Bfloat16>) {
      if (problem.heads == 1) return width > 8 ? add<Op, T, ByEdge, true> : nullptr;
      if (has_whole_rows && has_whole_heads<T>(problem)) return add<Op, T, ByWholeHead>;
      const bool has_own_weights = problem.head_width == 1 && problem.weights_dtype == problem.source_dtype;
      if (has_own_weights && !problem.has_mask && width > kNarrowWidth) return add<Op, T, ByColumn<T>>;
    }
    return nullptr;
  }
}

template <typename Op, typename T, bool kInRuns>
decltype(SourceLoops::add_narrow) find_add_narrow(const EdgeProblem& problem) {
  using Loop = decltype(SourceLoops::add_narrow);
  return for_fixed_width(problem.heads > 1 ? 0 : problem.width(), [&](auto width) -> Loop {
    if constexpr (width() > 0) {
      if (!problem.has_mask) return add_narrow<Op, T, width(), kInRuns, false>;
      if constexpr (std::is_same_v<Op, Sum> && std::is_same_v<T, float>)
        return add_narrow<Op, T, width(), kInRuns, true>;
    }
    return nullptr;
  });
}

template <typename Op, typename T>
SourceLoops reducing_loops(const EdgeProblem& problem) {
  SourceLoops loops{find_read<T>(problem), find_add<Op, T>(problem), find_reduce<Op, T>(problem), nullptr};
  if (problem.source_indexing != Indexing::kRuns) {
    if constexpr (!kIsAsFloat<T>) loops.add_narrow = find_add_narrow<Op, T, false>(problem);
  } else if constexpr (std::is_same_v<Op, Sum> && std::is_same_v<T, float>) {
    loops.add_narrow = find_add_narrow<Op, T, true>(problem);
  }
  return loops;
}

template <typename T>
SourceLoops typed_loops(const EdgeProblem& problem) {
  if (problem.operation == Operation::kSum) return reducing_loops<Sum, T>(problem);
  if constexpr (std::is_same_v<T, float> || kIsHalf<T>) {
    if (problem.operation == Operation::kMax) return reducing_loops<Max, T>(problem);
    if (problem.operation == Operation::kMin) return reducing_loops<Min, T>(problem);
  } else if constexpr (std::is_same_v<T, uint32_t>) {
    if (problem.operation == Operation::kMax) return reducing_loops<IntegerMax, T>(problem);
    if (problem.operation == Operation::kMin) return reducing_loops<IntegerMin, T>(problem);
  }
  return {find_read<T>(problem), nullptr, nullptr, nullptr};
}

}  // namespace

template <>
SourceLoops term_loops<ThisInstructionSet>(const EdgeProblem& problem) {
  // Unsigned, so that overflow wraps as it does in XLA.
  if (problem.wide_dtype() == Dtype::kInt32) return typed_loops<uint32_t>(problem);
  return for_source_type(problem.source_dtype,
                         [&](auto type) { return typed_loops<typename decltype(type)::Is>(problem); });
}

}  // namespace jgather
