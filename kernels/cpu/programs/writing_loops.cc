// The instructions that store registers as rows, or reduce them into rows.
#include "common/memory.h"
#include "runs.h"
#include "tiles.h"

namespace jgather::programs {
namespace {

template <Reduction kReduction, int N, typename T>
JGATHER_INLINE inline void combine_at(T* to, Vector<T, N> term) {
  store<N>(to, combine<kReduction>(load<N>(to), term));
}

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

template <Reduction kReduction, typename T>
constexpr T identity() {
  using Limits = std::numeric_limits<T>;
  if (kReduction == Reduction::kSum) return 0;
  if (kReduction == Reduction::kMin) return Limits::has_infinity ? Limits::infinity() : Limits::max();
  return Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
}

template <Reduction kReduction, typename V>
JGATHER_INLINE inline V negated_if(bool negates, V terms) {
  if constexpr (kReduction == Reduction::kSum && std::is_same_v<Element<V>, float>) {
    return (V)((Bits<V>)terms ^ uint32_t{negates} << 31);
  }
  return terms;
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

  T* const table;
  const uint32_t rows;
  const int64_t width;
  const bool negates;
  const T* from[kColumns];
};

// Each lane in turn goes to the row that `id_of(lane)` names.
template <Reduction kReduction, typename T, int kColumns, typename IdOf>
JGATHER_INLINE inline void write_lanes(const Columns<T, kColumns>& columns, IdOf id_of) {
  T dropped[kColumns] = {};
  const auto row_of = [&](int lane) JGATHER_INLINE {
    const uint32_t id = id_of(lane);
    return id < columns.rows ? columns.table + id * columns.width : dropped;
  };
  if constexpr (kColumns < 4 || !std::is_same_v<T, float>) {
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

// Of a whole register. The halves are independent, where a run's partial results would wait for each other.
template <Reduction kReduction, int kBytes, typename V>
JGATHER_INLINE inline V reduce_halves(const char* from) {
  if constexpr (kBytes == 32) {
    return read<V>(from);
  } else {
    return combine<kReduction>(reduce_halves<kReduction, kBytes / 2, V>(from),
                               reduce_halves<kReduction, kBytes / 2, V>(from + kBytes / 2));
  }
}

// Reduces lanes [begin, end) of a few registers into `row`. Every instruction set keeps 32 bytes of partial
// results for each, and folds them in the same order.
template <Reduction kReduction, int kColumns, typename T>
JGATHER_INLINE inline void reduce_run(const T* const* from, int begin, int end, bool negates, T* row) {
  constexpr int kStride = 32 / sizeof(T), kPieces = kVectorBytes < 32 ? 2 : 1, kHalf = kStride / 2;
  using V = Lanes<T, kStride / kPieces>;
  using Half = Lanes<T, kHalf>;
  V partial[kColumns][kPieces] = {};
  if (kColumns == 1 && end - begin == kBlockEdges) {
    for (int piece = 0; piece < kPieces; ++piece) {
      partial[0][piece] = reduce_halves<kReduction, kBlockEdges * sizeof(T), V>(
          reinterpret_cast<const char*>(from[0] + piece * kHalf));
    }
  } else {
    const int last = begin + (end - begin - 1) / kStride * kStride;
    for (int piece = 0; piece < kPieces; ++piece) {
      const auto is_inside = lane_numbers<SignedBits<V>>() < end - last - piece * kHalf;
      for (int i = 0; i < kColumns; ++i) {
        partial[i][piece] =
            is_inside ? read<V>(from[i] + last + piece * kHalf) : splat<V>(identity<kReduction, T>());
      }
    }
    for (int lane = begin; lane < last; lane += kStride) {
      for (int i = 0; i < kColumns; ++i) {
        for (int piece = 0; piece < kPieces; ++piece) {
          partial[i][piece] = combine<kReduction>(partial[i][piece], read<V>(from[i] + lane + piece * kHalf));
        }
      }
    }
  }
  const auto fold = [&](int i) JGATHER_INLINE {
    Half halves[2];
    std::memcpy(halves, partial[i], sizeof(halves));
    return negated_if<kReduction>(negates, combine<kReduction>(halves[0], halves[1]));
  };
  if constexpr (kColumns % 4 == 0 && kHalf == 4) {
    const auto fold_pairs = [](Half a, Half b) JGATHER_INLINE {
      return combine<kReduction>(Half{a[0], a[1], b[0], b[1]}, Half{a[2], a[3], b[2], b[3]});
    };
    for (int i = 0; i < kColumns; i += 4) {
      const Half a = fold_pairs(fold(i), fold(i + 1)), b = fold_pairs(fold(i + 2), fold(i + 3));
      combine_at<kReduction, 4>(
          row + i, combine<kReduction>(Half{a[0], a[2], b[0], b[2]}, Half{a[1], a[3], b[1], b[3]}));
    }
  } else {
    for (int i = 0; i < kColumns; ++i) {
      Half half = fold(i);
      if constexpr (kHalf == 4) half = combine<kReduction>(half, Half{half[2], half[3], half[2], half[3]});
      combine_at<kReduction, 1>(row + i, combine<kReduction>(half, Half{half[1]}));
    }
  }
}

template <Reduction kReduction, typename T, int kColumns>
void scatter(const Step& step, const Block& block) {
  const Runs runs(step, block);
  // A run is best reduced before it meets its row, where each lane would wait for the one before.
  const bool are_long = runs.count() <= kBlockEdges / 6;
  for (int first = 0; step.access->rows > 0 && first < step.access->columns; first += kColumns) {
    const Columns<T, kColumns> columns(*step.access, block, first);
    if (!are_long) {
      write_lanes<kReduction>(columns, [ids = runs.ids](int lane) JGATHER_INLINE { return ids[lane]; });
      continue;
    }
    runs.for_each([&](uint32_t id, int begin, int end) JGATHER_INLINE {
      constexpr int kAtOnce = kColumns < kTileEdges ? kColumns : kTileEdges;
      if (id >= columns.rows) return;
      for (int i = 0; i < kColumns; i += kAtOnce) {
        reduce_run<kReduction, kAtOnce>(columns.from + i, begin, end, columns.negates,
                                        columns.table + id * columns.width + i);
      }
    });
  }
  if (step.access->record >= 0 && block.picked >= 0) set_aside(*step.access, block, runs.id_at(block.picked));
}

template <typename T>
void store_elements(const Step& step, const Block& block) {
  using InRegister = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  const Access access = *step.access;
  const int count = block.count;
  for (int column = 0; column < access.columns; ++column) {
    const InRegister* __restrict const from = register_at<InRegister>(block, access.column_registers[column]);
    T* __restrict const to = reinterpret_cast<T*>(block.outputs[access.array]) + block.first * access.width +
                             access.column + column;
    if (access.width == 1) {
      for (int lane = 0; lane < count; ++lane) to[lane] = from[lane];
    } else {
      for (int lane = 0; lane < count; ++lane) to[lane * access.width] = from[lane];
    }
  }
}

template <int kColumns>
void store_tiles(const Step& step, const Block& block) {
  write_lanes<Reduction::kNone>(Columns<float, kColumns>(*step.access, block, 0),
                                [first = uint32_t(block.first)](int lane)
                                    JGATHER_INLINE { return first + lane; });
}

template <Reduction kReduction, typename T>
void merge(char* into, const char* from, int64_t count) {
  for_each_vector<T>(count, [=](auto lanes, int64_t at) JGATHER_INLINE {
    constexpr int N = decltype(lanes)::value;
    combine_at<kReduction, N>(reinterpret_cast<T*>(into) + at,
                              load<N>(reinterpret_cast<const T*>(from) + at));
  });
}

// Gives `find(reduction, Tag<T>{})` with both as constants. Integers are summed without a sign, to wrap.
template <typename Result, typename Find>
Result for_reduction(Reduction reduction, Type type, Find find) {
  const auto with = [&](auto constant) { return [=](auto tag) -> Result { return find(constant, tag); }; };
  if (reduction == Reduction::kMax) {
    return for_type<kNumbers, Result>(type, with(std::integral_constant<Reduction, Reduction::kMax>{}));
  }
  if (reduction == Reduction::kMin) {
    return for_type<kNumbers, Result>(type, with(std::integral_constant<Reduction, Reduction::kMin>{}));
  }
  type = type == Type::kInt32 ? Type::kUint32 : type == Type::kInt64 ? Type::kUint64 : type;
  return for_type<kWrapping, Result>(type, with(std::integral_constant<Reduction, Reduction::kSum>{}));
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
      return for_columns(access.columns, scatter<kReduction, T, 1>, [](auto columns) -> Loop {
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
Merge find_merge<ThisInstructionSet>(Reduction reduction, Type type) {
  return for_reduction<Merge>(reduction, type, [](auto constant, auto tag) {
    return merge<decltype(constant)::value, typename decltype(tag)::Type>;
  });
}

}  // namespace jgather::programs
