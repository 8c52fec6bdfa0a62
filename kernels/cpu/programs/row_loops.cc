// The instructions of a loop along the rows, where a register holds a piece of a few edges' rows.
#include "common/memory.h"
#include "reductions.h"

namespace jgather::programs {
namespace {

// Runs a `Move` on the block's piece. A full piece of a common shape gets loops of known lengths.
template <typename Move, int kColumns>
void on_piece(const Step& step, const Block& block) {
  if constexpr (kColumns > 0) {
    if (!block.piece.is_full) return on_piece<Move, 0>(step, block);
  }
  Piece piece = block.piece;
  if constexpr (kColumns > 0) {
    piece.columns = piece.stride = kColumns;
    piece.edges = kBlockEdges / kColumns;
  }
  Move::template run<kColumns>(step, block, piece);
}

template <typename Move, bool kIsCommon>
Loop for_stride([[maybe_unused]] int stride) {
  if constexpr (kIsCommon) {
    if (stride == 128) return on_piece<Move, 128>;
    if (stride == 64) return on_piece<Move, 64>;
    if (stride == 32) return on_piece<Move, 32>;
  }
  return on_piece<Move, 0>;
}

// As `for_each_vector`, and unrolled if `kColumns` gives the count.
template <typename T, int kColumns, typename Visit>
JGATHER_INLINE inline void for_each_column(int count, Visit visit) {
  if constexpr (kColumns == 0) {
    for_each_vector<T>(count, visit);
  } else {
#pragma GCC unroll 32
    for (int at = 0; at < kColumns; at += kLanes<T>) visit(std::integral_constant<int, kLanes<T>>{}, at);
  }
}

template <int kColumns, typename To, typename From>
JGATHER_INLINE inline void copy_numbers(To* to, const From* from, int count) {
  if constexpr (sizeof(To) == sizeof(From)) {
    for_each_column<To, kColumns>(count, [=](auto lanes, int64_t at) JGATHER_INLINE {
      constexpr int N = decltype(lanes)::value;
      store<N>(to + at, load<N>(from + at));
    });
  } else {
    for (int i = 0; i < count; ++i) to[i] = from[i];
  }
}

// The hardware cannot guess where the next edges' rows lie.
template <typename T>
JGATHER_INLINE inline void fetch_piece(const T* row, Piece piece) {
  for (size_t at = 0; at < piece.columns * sizeof(T); at += kCacheLine) prefetch<Cache::kFirst>(row, at);
}

template <typename T>
struct Spread {
  template <int kColumns>
  JGATHER_INLINE static void run(const Step& step, const Block& block, Piece piece) {
    const T* const from = register_at<T>(block, step.operands[0]) + piece.first_edge;
    T* to = register_at<T>(block, step.result);
    for (int edge = 0; edge < piece.edges; ++edge, to += piece.stride) {
      for_each_column<T, kColumns>(piece.columns,
                                   [to, value = from[edge]](auto lanes, int64_t at) JGATHER_INLINE {
                                     constexpr int N = decltype(lanes)::value;
                                     store<N>(to + at, splat<Vector<T, N>>(value));
                                   });
    }
  }
};

template <Reduction kReduction, typename T>
struct Fold {
  template <int kColumns>
  JGATHER_INLINE static void run(const Step& step, const Block& block, Piece piece) {
    const T* from = register_at<T>(block, step.operands[0]);
    T* const to = register_at<T>(block, step.result) + piece.first_edge;
    for (int edge = 0; edge < piece.edges; ++edge, from += piece.stride) {
      T result = piece.first_column == 0 ? identity<kReduction, T>() : to[edge];
      reduce_run<kReduction, 1>(&from, 0, piece.columns, false, &result);
      to[edge] = result;
    }
  }
};

template <typename T, bool kHasIds>
struct Read {
  template <int kColumns>
  JGATHER_INLINE static void run(const Step& step, const Block& block, Piece piece) {
    const Access& access = *step.access;
    const T* const table =
        static_cast<const T*>(block.inputs[access.array]) + access.column + piece.first_column;
    const int64_t width = access.width;
    const int32_t last = access.rows - 1, first = block.first;
    const IdRegister ids = kHasIds ? access.id_registers[0] : IdRegister{};
    const auto row_of = [&](int edge) JGATHER_INLINE {
      const int32_t id = kHasIds ? ids.at(block, edge) : first + edge;
      return table + (id < 0 ? 0 : id < last ? id : last) * width;
    };
    const int ahead = access.edges_ahead;
    auto* to = register_at<InRegister<T>>(block, access.column_registers[0]);
    for (int i = 0, edge = piece.first_edge; i < piece.edges; ++i, ++edge, to += piece.stride) {
      if (edge + ahead < block.count) fetch_piece(row_of(edge + ahead), piece);
      copy_numbers<kColumns>(to, row_of(edge), piece.columns);
    }
  }
};

template <typename T>
struct Store {
  template <int kColumns>
  JGATHER_INLINE static void run(const Step& step, const Block& block, Piece piece) {
    const Access& access = *step.access;
    const int64_t width = access.width;
    const auto* from = register_at<InRegister<T>>(block, access.column_registers[0]);
    T* to = reinterpret_cast<T*>(block.outputs[access.array]) + (block.first + piece.first_edge) * width +
            access.column + piece.first_column;
    for (int edge = 0; edge < piece.edges; ++edge, from += piece.stride, to += width) {
      copy_numbers<kColumns>(to, from, piece.columns);
    }
  }
};

// Each number of the output takes its terms by edge, and then by target.
template <Reduction kReduction, typename T>
struct Scatter {
  template <int kColumns>
  JGATHER_INLINE static void run(const Step& step, const Block& block, Piece piece) {
    if (block.terms) {
      list<kColumns>(*step.access, block, piece);
    } else {
      reduce<kColumns>(*step.access, block, piece);
    }
    if (piece.is_last && block.picked >= 0) pick_rows(*step.access, block);
  }

  template <int kColumns>
  JGATHER_INLINE static void list(const Access& access, const Block& block, Piece piece) {
    const Terms terms(access, block.terms);
    for (int edge = 0; edge < piece.edges; ++edge) {
      for (int target = 0; target < access.targets; ++target) {
        const int64_t term = int64_t{piece.first_edge + edge} * access.targets + target;
        terms.ids[term] = access.id_registers[target].at(block, piece.first_edge + edge);
        copy_numbers<kColumns>(
            reinterpret_cast<T*>(terms.values) + term * access.columns + piece.first_column,
            register_at<T>(block, access.column_registers[target]) + edge * piece.stride, piece.columns);
      }
    }
    if (piece.is_last) close(access, terms, block.count * access.targets);
  }

  template <int kColumns>
  JGATHER_INLINE static void reduce(const Access& access, const Block& block, Piece piece) {
    T* const table = reinterpret_cast<T*>(block.outputs[access.array]) + access.column + piece.first_column;
    const int64_t width = access.width;
    const uint32_t rows = access.rows;
    const int targets = access.targets;
    const int ahead = access.edges_ahead;
    for (int i = 0, edge = piece.first_edge; i < piece.edges; ++i, ++edge) {
      for (int target = 0; target < targets; ++target) {
        const uint32_t id = access.id_registers[target].at(block, edge);
        if (edge + ahead < block.count) {
          const uint32_t coming = access.id_registers[target].at(block, edge + ahead);
          if (coming < rows) fetch_piece(table + coming * width, piece);
        }
        if (id >= rows) continue;
        T* const row = table + id * width;
        const T* const from = register_at<T>(block, access.column_registers[target]) + i * piece.stride;
        for_each_column<T, kColumns>(piece.columns, [=](auto lanes, int64_t at) JGATHER_INLINE {
          constexpr int N = decltype(lanes)::value;
          combine_at<kReduction, N>(row + at, load<N>(from + at));
        });
      }
    }
  }
};

void along_rows(const Step& step, const Block& outer) {
  const RowLoop loop = *step.row_loop;
  const int most_edges = kBlockEdges / loop.stride;
  Block block = outer;
  Piece& piece = block.piece;
  piece.stride = loop.stride;
  for (int edge = 0; edge < block.count; edge += most_edges) {
    piece.first_edge = edge;
    piece.edges = block.count - edge < most_edges ? block.count - edge : most_edges;
    for (int column = 0; column < loop.length; column += loop.stride) {
      piece.first_column = column;
      piece.columns = loop.length - column < loop.stride ? loop.length - column : loop.stride;
      piece.is_full = piece.edges == most_edges && piece.columns == loop.stride;
      piece.is_last = edge + piece.edges == block.count && column + piece.columns == loop.length;
      for (const Step* inner = loop.begin; inner < loop.end; ++inner) inner->loop(*inner, block);
    }
  }
}

}  // namespace

template <>
Loop find_along_rows<ThisInstructionSet>(Opcode opcode, Reduction reduction, Type type, int stride) {
  if (opcode == Opcode::along_rows) return along_rows;
  if (reduction != Reduction::kNone) {
    return for_reduction<Loop>(reduction, type, [=](auto constant, auto tag) {
      using T = typename decltype(tag)::Type;
      constexpr Reduction kReduction = decltype(constant)::value;
      constexpr bool kIsCommon = std::is_same_v<T, float> && kReduction != Reduction::kMin;
      return opcode == Opcode::scatter_row ? for_stride<Scatter<kReduction, T>, kIsCommon>(stride)
                                           : for_stride<Fold<kReduction, T>, kIsCommon>(stride);
    });
  }
  return for_type<kStored>(type, [=](auto tag) {
    using T = typename decltype(tag)::Type;
    constexpr bool kIsCommon = sizeof(T) == 4;
    if (opcode == Opcode::spread) return for_stride<Spread<InRegister<T>>, kIsCommon>(stride);
    if (opcode == Opcode::store_row) return for_stride<Store<T>, kIsCommon>(stride);
    return opcode == Opcode::gather_row ? for_stride<Read<T, true>, kIsCommon>(stride)
                                        : for_stride<Read<T, false>, kIsCommon>(stride);
  });
}

}  // namespace jgather::programs
