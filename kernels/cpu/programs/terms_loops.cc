// Lists the terms of a block's reductions, and reduces them later. See rounds.h.
#include "common/memory.h"
#include "common/set_bits.h"
#include "reductions.h"
#include "runs.h"
#include "tiles.h"

namespace jgather::programs {
namespace {

using IdVector = Lanes<uint32_t, kLanes<uint32_t>>;

// Runs `loop` with the list's values as its output, which has a row for each term.
JGATHER_INLINE inline void write_values(Loop loop, Step step, Block block, const Terms& terms) {
  Access access = *step.access;
  access.array = access.column = 0;
  access.rows = access.most_terms;
  access.width = access.columns;
  access.negates = access.is_far = false;
  access.has_row_per_run = true;
  step.access = &access;
  block.outputs = &terms.values;
  block.terms = nullptr;
  block.first = 0;
  block.picked = -1;
  loop(step, block);
}

// Unlike a positive zero, a negative one changes no sum.
template <Reduction kReduction, typename T>
JGATHER_INLINE inline void fill_with_neutral(const Terms& terms, int64_t count) {
  constexpr bool kIsFloatSum = kReduction == Reduction::kSum && std::is_floating_point_v<T>;
  T* const values = reinterpret_cast<T*>(terms.values);
  for (int64_t i = 0; i < count; ++i) values[i] = kIsFloatSum ? -T{} : identity<kReduction, T>();
}

template <Reduction kReduction, typename T>
void list_scatter(const Step& step, const Block& block) {
  const Access& access = *step.access;
  const Terms terms(access, block.terms);
  const Runs runs(step.access->id_registers[0], block);
  int count = 0;
  if (runs.are_long()) {
    runs.for_each([&](uint32_t id, int, int) JGATHER_INLINE { terms.ids[count++] = id; });
    fill_with_neutral<kReduction, T>(terms, count * access.columns);
    write_values(step.loop, step, block, terms);
  } else {
    for (; count < kBlockEdges; count += kCount<IdVector>)
      write(terms.ids + count, read<IdVector>(runs.ids + count));
    write_values(access.store, step, block, terms);
  }
  close(access, terms, count);
  if (block.picked >= 0) pick_rows(access, block);
}

void list_contraction(const Step& step, const Block& block) {
  const Access& access = *step.access;
  const Terms terms(access, block.terms);
  for (int row = 0; row < access.factors; ++row) terms.ids[row] = row;
  fill_with_neutral<Reduction::kSum, double>(terms, access.factors * access.columns);
  write_values(step.loop, step, block, terms);
  close(access, terms, access.factors);
}

// With `kColumns` of 0, any number of them.
template <Reduction kReduction, typename T, int kColumns, bool kIsScaled = false>
void reduce_terms(const Access& access, const Terms& terms, Range owned, char* output) {
  constexpr int kBatch = 256;
  const int64_t count = terms.head->count, columns = kColumns ? kColumns : access.columns,
                width = access.width;
  const uint32_t first = owned.begin, size = owned.size();
  const uint32_t* const ids = terms.ids;
  const T* const values = reinterpret_cast<const T*>(terms.values);
  T* const table = reinterpret_cast<T*>(output) + access.column;
  const bool negates = access.negates;
  const float* const factors = terms.factors;
  const uint32_t* const sources = terms.sources;
  const auto values_of = [&](int64_t term)
                             JGATHER_INLINE { return values + (kIsScaled ? sources[term] : term) * columns; };
  const auto reduce = [&](int64_t term) JGATHER_INLINE {
    T* const row = table + ids[term] * width;
    const T* const from = values_of(term);
    [[maybe_unused]] const float factor = kIsScaled ? factors[term] : 1;
    for_each_vector<T>(columns, [&](auto lanes, int64_t at) JGATHER_INLINE {
      constexpr int N = decltype(lanes)::value;
      if constexpr (kIsScaled) {
        combine_at<kReduction, N>(row + at, load<N>(from + at) * factor);
      } else {
        combine_at<kReduction, N>(row + at, negated_if<kReduction>(negates, load<N>(from + at)));
      }
    });
  };
  // Another thread wrote the list, and the rows have had time to leave the cache.
  const auto fetch = [&](int64_t term) JGATHER_INLINE {
    prefetch(table + ids[term] * width);
    if (kColumns >= 8 || kColumns == 0) prefetch(values_of(term));
  };
  const auto reduce_all = [&](int64_t total, auto term_of) JGATHER_INLINE {
    constexpr int64_t kAhead = 56;  // Fetching a whole list first is slower.
    int64_t i = 0;
    for (; i < total && i < kAhead; ++i) fetch(term_of(i));
    for (i = 0; i + kAhead < total; ++i) fetch(term_of(i + kAhead)), reduce(term_of(i));
    for (; i < total; ++i) reduce(term_of(i));
  };
  if (terms.head->are_valid && terms.head->least >= first && terms.head->greatest < owned.end) {
    return reduce_all(count, [](int64_t term) JGATHER_INLINE { return term; });
  }
  // The owner's terms are found without a branch, which could not be predicted.
  for (int64_t begin = 0; begin < count; begin += kBatch) {
    uint8_t chosen[kBatch + 8];
    int found = 0;
    for (int at = 0; at < kBatch && begin + at < count; at += kTermPadding) {
      uint32_t bits = 0;
      for (int lane = 0; lane < kTermPadding; lane += kCount<IdVector>) {
        bits |= lane_bits(read<IdVector>(ids + begin + at + lane) - first < size) << lane;
      }
      for (int lane = at; lane < at + kTermPadding; lane += 8, bits >>= 8) {
        write(chosen + found, kSetBits.places[bits & 255] + 0x0101010101010101u * lane);
        found += kSetBits.counts[bits & 255];
      }
    }
    reduce_all(found, [&](int64_t i) JGATHER_INLINE { return begin + chosen[i]; });
  }
}

}  // namespace

template <>
Loop find_listing<ThisInstructionSet>(Opcode opcode, Reduction reduction, Type type) {
  if (opcode == Opcode::contract) return list_contraction;
  return for_reduction<Loop>(reduction, type, [](auto constant, auto tag) {
    return list_scatter<decltype(constant)::value, typename decltype(tag)::Type>;
  });
}

template <>
ReduceTerms find_term_reduction<ThisInstructionSet>(Opcode opcode, Reduction reduction, Type type,
                                                    int columns) {
  if (opcode == Opcode::scatter_scaled) {
    return for_scaled_columns(columns, [](auto known) -> ReduceTerms {
      return reduce_terms<Reduction::kSum, float, decltype(known)::value, true>;
    });
  }
  return for_reduction<ReduceTerms>(reduction, type, [=](auto constant, auto tag) -> ReduceTerms {
    using T = typename decltype(tag)::Type;
    constexpr Reduction kReduction = decltype(constant)::value;
    if constexpr (std::is_same_v<T, float> && kReduction == Reduction::kSum) {
      return for_columns(columns, ReduceTerms{reduce_terms<kReduction, T, 0>}, [](auto known) -> ReduceTerms {
        return reduce_terms<Reduction::kSum, float, decltype(known)::value>;
      });
    }
    return reduce_terms<kReduction, T, 0>;
  });
}

}  // namespace jgather::programs
