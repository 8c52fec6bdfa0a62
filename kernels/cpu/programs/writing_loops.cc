// The instructions that store registers as rows, or reduce them into rows.
#include "common/memory.h"
#include "reductions.h"
#include "runs.h"
#include "tiles.h"

namespace jgather::programs {
namespace {

template <Reduction kReduction, typename T>
JGATHER_INLINE inline void combine_one(T* to, T term) {
  if constexpr (kReduction == Reduction::kSum) {
    *to += term;
  } else if constexpr (kReduction == Reduction::kNone) {
    write(to, term);
  } else {
    combine_at<kReduction, 1>(to, Vector<T, 1>{term});
  }
}

// Where some columns of a block come from, and the table that they go to.
template <typename T, int kColumns>
struct Columns {
  JGATHER_INLINE Columns(const Access& access, const Block& block, int first)
      : table(reinterpret_cast<T*>(block.outputs[access.array]) + access.column + first),
        rows(access.rows),
        width(access.width),
        negates(access.negates) {
    for (int i = 0; i < kColumns; ++i) from[i] = register_at<T>(block, access.column_registers[first + i]);
  }

  JGATHER_INLINE T* row_or(T* dropped, uint32_t id) const { return id < rows ? table + id * width : dropped; }

  // Where the lanes' rows start, perhaps in `room`. Null unless every id is valid and 32 bits can number the
  // table.
  JGATHER_INLINE const uint32_t* find_starts(const uint32_t* ids, uint32_t* room) const {
    using V = Lanes<uint32_t, kLanes<uint32_t>>;
    if (!are_below(ids, rows) || rows * width > UINT32_MAX) return nullptr;
    if (width == 1) return ids;
    for (int lane = 0; lane < kBlockEdges; lane += kCount<V>)
      write(room + lane, read<V>(ids + lane) * uint32_t(width));
    return room;
  }

  T* const table;
  const uint32_t rows;
  const int64_t width;
  const bool negates;
  const T* from[kColumns];
};

// Each lane in turn goes to `row_of(lane)`.
template <Reduction kReduction, typename T, int kColumns, typename RowOf>
JGATHER_INLINE inline void write_lanes(const Columns<T, kColumns>& columns, RowOf row_of) {
  if constexpr (kColumns == 2 && std::is_same_v<T, float>) {
    float pairs[2 * kBlockEdges];
    for (int lane = 0; lane < kBlockEdges; lane += kLanes<float>) {
      const auto column = [&](int i) JGATHER_INLINE {
        return negated_if<kReduction>(columns.negates, load<kLanes<float>>(columns.from[i] + lane));
      };
      store_interleaved(pairs + 2 * lane, column(0), column(1));
    }
#pragma GCC unroll 4
    for (int lane = 0; lane < kBlockEdges; ++lane)
      combine_at<kReduction, 2>(row_of(lane), load<2>(pairs + 2 * lane));
  } else if constexpr (kColumns < 4 || !std::is_same_v<T, float>) {
    const auto write_all = [&](auto negates) JGATHER_INLINE {
#pragma GCC unroll 4
      for (int lane = 0; lane < kBlockEdges; ++lane) {
        T* const row = row_of(lane);
        T terms[kColumns];
        for (int i = 0; i < kColumns; ++i) terms[i] = read<T>(columns.from[i] + lane);
        for (int i = 0; i < kColumns; ++i) combine_one<kReduction>(row + i, negates ? -terms[i] : terms[i]);
      }
    };
    if constexpr (kReduction == Reduction::kSum && std::is_same_v<T, float>) {
      if (columns.negates) return write_all(std::true_type{});
    }
    write_all(std::false_type{});
  } else {
    for (int lane = 0; lane < kBlockEdges; lane += kTileEdges) {
      float* rows[kTileEdges];
      for (int i = 0; i < kTileEdges; ++i) rows[i] = row_of(lane + i);
      if constexpr (kColumns == kMaxColumns) {
        for (int i = 0; i < kTileEdges; ++i) prefetch(rows[i], kCacheLine);
      }
      const auto read_tile = [&](int column, Strip(&strips)[4]) JGATHER_INLINE {
        for (int i = 0; i < 4; ++i)
          strips[i] = negated_if<kReduction>(columns.negates, read<Strip>(columns.from[column + i] + lane));
        transpose(strips);
      };
#ifdef __AVX2__
      if constexpr (kColumns >= 8) {
#pragma GCC unroll 2
        for (int column = 0; column < kColumns; column += 8) {
          Strip left[4], right[4];
          read_tile(column, left);
          read_tile(column + 4, right);
          for (int i = 0; i < 4; ++i) {
            combine_at<kReduction, 8>(rows[i] + column, _mm256_permute2f128_ps(left[i], right[i], 0x20));
          }
          for (int i = 0; i < 4; ++i) {
            combine_at<kReduction, 8>(rows[i + 4] + column, _mm256_permute2f128_ps(left[i], right[i], 0x31));
          }
        }
        continue;
      }
#endif
      for (int column = 0; column < kColumns; column += 4) {
        Strip strips[4];
        read_tile(column, strips);
        for (int i = 0; i < kTileEdges; ++i) combine_at<kReduction, 4>(rows[i] + column, quad_of(strips, i));
      }
    }
  }
}

// One load brings two starts, since the loads are what such a loop waits for.
JGATHER_INLINE inline void add_numbers(float* table, const uint32_t* starts, const float* terms) {
#pragma GCC unroll 4
  for (int lane = 0; lane < kBlockEdges; lane += 2) {
    const uint64_t both = read<uint64_t>(starts + lane);
    table[uint32_t(both)] += terms[lane];
    table[both >> 32] += terms[lane + 1];
  }
}

template <Reduction kReduction, typename T, int kColumns>
JGATHER_INLINE inline void scatter_lanes(const Columns<T, kColumns>& columns, const uint32_t* ids) {
  if constexpr (kColumns <= 2 && std::is_same_v<T, float>) {
    // Beside so few columns, it takes long to test and scale each id by itself.
    alignas(64) uint32_t room[kBlockEdges];
    if (const uint32_t* const starts = columns.find_starts(ids, room)) {
      if constexpr (kColumns == 1 && kReduction == Reduction::kSum) {
        if (!columns.negates) return add_numbers(columns.table, starts, columns.from[0]);
      }
      return write_lanes<kReduction>(columns,
                                     [&](int lane) JGATHER_INLINE { return columns.table + starts[lane]; });
    }
  }
  T dropped[kColumns] = {};
  write_lanes<kReduction>(columns,
                          [&](int lane) JGATHER_INLINE { return columns.row_or(dropped, ids[lane]); });
}

template <Reduction kReduction, typename T, int kColumns>
void scatter(const Step& step, const Block& block) {
  if (block.terms) return step.access->list_terms(step, block);
  const Runs runs(step.access->id_registers[0], block);
  const bool are_long = runs.are_long(), has_row_per_run = step.access->has_row_per_run;
  for (int first = 0; step.access->rows > 0 && first < step.access->columns; first += kColumns) {
    const Columns<T, kColumns> columns(*step.access, block, first);
    if (!are_long) {
      for (int lane = 0; step.access->is_far && lane < kBlockEdges; ++lane) {
        prefetch(columns.table,
                 uint64_t{runs.ids[lane] < columns.rows ? runs.ids[lane] : 0} * columns.width * sizeof(T));
      }
      scatter_lanes<kReduction>(columns, runs.ids);
      continue;
    }
    uint32_t run = 0;
    runs.for_each([&](uint32_t id, int begin, int end) JGATHER_INLINE {
      constexpr int kAtOnce = kColumns < kTileEdges ? kColumns : kTileEdges;
      if (has_row_per_run) id = run++;
      if (id >= columns.rows) return;
      for (int i = 0; i < kColumns; i += kAtOnce) {
        reduce_run<kReduction, kAtOnce>(columns.from + i, begin, end, columns.negates,
                                        columns.table + id * columns.width + i);
      }
    });
  }
  if (block.picked >= 0) pick_rows(*step.access, block);
}

// The rows of a block's lanes, each times its factor for one target.
template <int kColumns>
struct Scaled {
  static constexpr int N = kColumns < kLanes<float> ? kColumns : kLanes<float>;

  JGATHER_INLINE auto sum_of(int begin, int end, int column) const {
    auto sum = load<N>(rows + begin * kColumns + column) * factors[begin];
    for (int lane = begin + 1; lane < end; ++lane)
      sum += load<N>(rows + lane * kColumns + column) * factors[lane];
    return sum;
  }

  const float* rows;
  const float* factors;
};

template <int kColumns>
JGATHER_INLINE inline void add_scaled(const Access& access, const Block& block,
                                      const Columns<float, kColumns>& columns, const float* rows) {
  constexpr int N = Scaled<kColumns>::N;
  alignas(kCacheLine) float dropped[kColumns] = {};
  for (int target = 0; target < access.targets; ++target) {
    for (int lane = 0; access.is_far && lane < block.count; ++lane)
      prefetch(columns.row_or(dropped, access.id_registers[target].at(block, lane)));
    const Scaled<kColumns> scaled{rows, register_at<float>(block, access.factor_registers[target])};
    const auto add = [&](uint32_t id, int begin, int end) JGATHER_INLINE {
      float* const to = columns.row_or(dropped, id);
      for (int column = 0; column < kColumns; column += N)
        combine_at<Reduction::kSum, N>(to + column, scaled.sum_of(begin, end, column));
    };
    const Runs runs(access.id_registers[target], block);
    if (runs.are_long()) {
      runs.for_each(add);
      continue;
    }
    const uint32_t* const ids = runs.ids;
#pragma GCC unroll 4
    for (int lane = 0; lane < kBlockEdges; ++lane) add(ids[lane], lane, lane + 1);
  }
}

// The lanes' rows are the list's first. The sum of a long run is one more, with a factor of 1.
template <int kColumns>
JGATHER_INLINE inline void list_scaled(const Access& access, const Block& block) {
  constexpr int N = Scaled<kColumns>::N;
  const Terms terms(access, block.terms);
  float* const rows = reinterpret_cast<float*>(terms.values);
  int count = 0, row_count = kBlockEdges;
  for (int target = 0; target < access.targets; ++target) {
    const Scaled<kColumns> scaled{rows, register_at<float>(block, access.factor_registers[target])};
    const Runs runs(access.id_registers[target], block);
    if (!runs.are_long()) {
      std::memcpy(terms.ids + count, runs.ids, kBlockEdges * sizeof(uint32_t));
      std::memcpy(terms.factors + count, scaled.factors, kBlockEdges * sizeof(float));
      for (int lane = 0; lane < kBlockEdges; ++lane) terms.sources[count++] = lane;
      continue;
    }
    runs.for_each([&](uint32_t id, int begin, int end) JGATHER_INLINE {
      for (int column = 0; column < kColumns; column += N)
        store<N>(rows + row_count * kColumns + column, scaled.sum_of(begin, end, column));
      terms.ids[count] = id;
      terms.factors[count] = 1;
      terms.sources[count++] = row_count++;
    });
  }
  close(access, terms, count);
}

// The columns are turned into rows once, for all the targets.
template <int kColumns>
void scatter_scaled(const Step& step, const Block& block) {
  const Access& access = *step.access;
  const Columns<float, kColumns> columns(access, block, 0);
  alignas(kCacheLine) float room[kBlockEdges * kColumns];
  float* const rows = block.terms ? reinterpret_cast<float*>(Terms(access, block.terms).values) : room;
  write_lanes<Reduction::kNone>(columns, [&](int lane) JGATHER_INLINE { return rows + lane * kColumns; });
  block.terms ? list_scaled<kColumns>(access, block) : add_scaled(access, block, columns, room);
  if (block.picked >= 0) pick_rows(access, block);
}

template <typename T>
void store_elements(const Step& step, const Block& block) {
  const Access access = *step.access;
  const int count = block.count;
  for (int column = 0; column < access.columns; ++column) {
    const auto* __restrict const from = register_at<InRegister<T>>(block, access.column_registers[column]);
    T* __restrict const to = reinterpret_cast<T*>(block.outputs[access.array]) + block.first * access.width +
                             access.column + column;
    if (access.width == 1) {
      for (int lane = 0; lane < count; ++lane) to[lane] = from[lane];
    } else {
      for (int lane = 0; lane < count; ++lane) to[lane * access.width] = from[lane];
    }
  }
}

// Writes a whole block of rows that have no other columns. Two columns have no `third`.
template <int kColumns>
JGATHER_INLINE inline void interleave(float* __restrict to, const float* __restrict first,
                                      const float* __restrict second, const float* __restrict third) {
  for (int lane = 0; lane < kBlockEdges; ++lane) {
    to[lane * kColumns] = first[lane];
    to[lane * kColumns + 1] = second[lane];
    if constexpr (kColumns == 3) to[lane * kColumns + 2] = third[lane];
  }
  fetch_after<kColumns>(to);
}

template <int kColumns>
void store_tiles(const Step& step, const Block& block) {
  if constexpr (kColumns == 2 || kColumns == 3) {
    if (step.access->width == kColumns && block.count == kBlockEdges) {
      const Columns<float, kColumns> columns(*step.access, block, 0);
      return interleave<kColumns>(columns.table + int64_t{block.first} * kColumns, columns.from[0],
                                  columns.from[1], columns.from[kColumns - 1]);
    }
  }
  const Columns<float, kColumns> columns(*step.access, block, 0);
  float dropped[kColumns] = {};
  write_lanes<Reduction::kNone>(
      columns, [&, first = block.first, count = block.count](int lane) JGATHER_INLINE {
        return lane < count ? columns.table + (first + lane) * columns.width : dropped;
      });
}

template <Reduction kReduction, typename T>
void merge(char* into, const char* from, int64_t count) {
  for_each_vector<T>(count, [=](auto lanes, int64_t at) JGATHER_INLINE {
    constexpr int N = decltype(lanes)::value;
    combine_at<kReduction, N>(reinterpret_cast<T*>(into) + at,
                              load<N>(reinterpret_cast<const T*>(from) + at));
  });
}

}  // namespace

template <>
Loop find_writing<ThisInstructionSet>(Reduction reduction, Type type, const Access& access) {
  if (reduction == Reduction::kNone) {
    const Loop elements =
        for_type<kStored>(type, [](auto tag) { return store_elements<typename decltype(tag)::Type>; });
    if (type != Type::kUint32 || access.width == 1) return elements;
    return for_columns(access.columns, elements,
                       [](auto columns) -> Loop { return store_tiles<decltype(columns)::value>; });
  }
  return for_reduction<Loop>(reduction, type, [&](auto constant, auto tag) -> Loop {
    using T = typename decltype(tag)::Type;
    constexpr Reduction kReduction = decltype(constant)::value;
    if constexpr (std::is_same_v<T, float> && kReduction == Reduction::kSum) {
      return for_columns(access.columns, Loop{scatter<kReduction, T, 1>}, [](auto columns) -> Loop {
        return scatter<Reduction::kSum, float, decltype(columns)::value>;
      });
    } else if constexpr (std::is_same_v<T, float> ||
                         (std::is_same_v<T, double> && kReduction == Reduction::kSum)) {
      if (access.columns % 4 == 0) return scatter<kReduction, T, 4>;
    }
    return scatter<kReduction, T, 1>;
  });
}

template <>
Loop find_scaled_scatter<ThisInstructionSet>(int columns) {
  return for_scaled_columns(columns,
                            [](auto known) -> Loop { return scatter_scaled<decltype(known)::value>; });
}

template <>
Merge find_merge<ThisInstructionSet>(Reduction reduction, Type type) {
  return for_reduction<Merge>(reduction, type, [](auto constant, auto tag) {
    return merge<decltype(constant)::value, typename decltype(tag)::Type>;
  });
}

}  // namespace jgather::programs
