// The instructions that bring rows into registers.
#include "common/memory.h"
#include "runs.h"
#include "tiles.h"

namespace jgather::programs {
namespace {

// The row of each lane, which is always inside the array.
struct Rows {
  JGATHER_INLINE Rows(const Step& step, const Block& block, bool has_ids) {
    using V = Lanes<int32_t, kLanes<int32_t>>;
    if (has_ids) {
      const int32_t* const ids = register_at<int32_t>(block, step.operands[0]);
      const V last = splat<V>(step.access->rows - 1);
      for (int lane = 0; lane < kBlockEdges; lane += kCount<V>) {
        write(numbers + lane,
              combine<Reduction::kMin>(combine<Reduction::kMax>(read<V>(ids + lane), V{}), last));
      }
    } else {
      const V first = splat<V>(block.first), last = splat<V>(block.count - 1);
      for (int lane = 0; lane < kBlockEdges; lane += kCount<V>) {
        write(numbers + lane, first + combine<Reduction::kMin>(lane_numbers<V>() + lane, last));
      }
    }
  }

  // Only for an array that 32 bits can number.
  JGATHER_INLINE void turn_into_offsets(uint32_t width) {
    using V = Lanes<uint32_t, kLanes<uint32_t>>;
    for (int lane = 0; width > 1 && lane < kBlockEdges; lane += kCount<V>) {
      write(numbers + lane, read<V>(numbers + lane) * width);
    }
  }

  JGATHER_INLINE bool include(uint32_t row) const {
    using V = Lanes<uint32_t, kLanes<uint32_t>>;
    SignedBits<V> found{};
    for (int lane = 0; lane < kBlockEdges; lane += kCount<V>) found |= read<V>(numbers + lane) == row;
    return lane_bits(found) != 0;
  }

  alignas(64) uint32_t numbers[kBlockEdges];
};

template <typename T>
JGATHER_INLINE inline const T* first_column(const Access& access, const Block& block) {
  return static_cast<const T*>(block.inputs[access.array]) + access.column;
}

template <typename T, bool kHasIds>
void read_elements(const Step& step, const Block& block) {
  const Access access = *step.access;
  const Rows rows(step, block, kHasIds);
  for (int column = 0; column < access.columns; ++column) {
    const T* const table = first_column<T>(access, block) + column;
    auto* const to = register_at<InRegister<T>>(block, access.column_registers[column]);
#pragma GCC unroll 4
    for (int lane = 0; lane < kBlockEdges; ++lane) to[lane] = table[rows.numbers[lane] * access.width];
  }
}

// Of an array with one number for each edge.
template <typename T>
void read_in_order(const Step& step, const Block& block) {
  if (block.count < kBlockEdges) return read_elements<T, false>(step, block);
  const T* __restrict const from = first_column<T>(*step.access, block) + block.first;
  auto* __restrict const to = register_at<InRegister<T>>(block, step.access->column_registers[0]);
  if constexpr (sizeof(T) < 4) {
    for (int lane = 0; lane < kBlockEdges; ++lane) to[lane] = from[lane];
  } else {
    for (int lane = 0; lane < kBlockEdges; lane += kLanes<T>)
      write(to + lane, read<Lanes<T, kLanes<T>>>(from + lane));
  }
  fetch_after<1>(from);
}

// Reads a whole block of rows that have no other columns. Two columns have no `third`.
template <int kColumns>
JGATHER_INLINE inline void deinterleave(const float* __restrict from, float* __restrict first,
                                        float* __restrict second, float* __restrict third) {
  for (int lane = 0; lane < kBlockEdges; ++lane) {
    first[lane] = from[lane * kColumns];
    second[lane] = from[lane * kColumns + 1];
    if constexpr (kColumns == 3) third[lane] = from[lane * kColumns + 2];
  }
  fetch_after<kColumns>(from);
}

// Spreads one row over the lanes of each run, if the runs are long enough for that to be quicker.
template <int kColumns>
JGATHER_INLINE inline bool spread_rows(const Step& step, const Block& block) {
  const Access& access = *step.access;
  const Runs runs(step.access->id_registers[0], block);
  if (block.count < kBlockEdges || runs.count() > kColumns / 2 + 3) return false;
  // A result may take the ids' register.
  const float* rows[kColumns / 2 + 3];
  int run = 0;
  runs.for_each([&](int32_t id, int, int) JGATHER_INLINE {
    const int64_t row = id < 0 ? 0 : id < access.rows ? id : access.rows - 1;
    rows[run++] = first_column<float>(access, block) + row * access.width;
  });
  constexpr int kAtOnce = kColumns < 8 ? kColumns : 8;
  for (int column = 0; column < kColumns; column += kAtOnce) {
    float* to[kAtOnce];
    for (int i = 0; i < kAtOnce; ++i) to[i] = register_at<float>(block, access.column_registers[column + i]);
    run = 0;
    runs.for_each([&](uint32_t, int begin, int end) JGATHER_INLINE {
      using V = Lanes<uint32_t, kTileEdges>;
      V values[kAtOnce];
      for (int i = 0; i < kAtOnce; ++i) values[i] = splat<V>(read<uint32_t>(rows[run] + column + i));
      ++run;
      // What spills past the run's end is overwritten by the next.
      for (int lane = begin; lane < end; lane = (lane + kTileEdges) & -kTileEdges) {
        for (int i = 0; i < kAtOnce; ++i) write(to[i] + lane, values[i]);
      }
    });
  }
  return true;
}

#ifdef __AVX2__
// Two rows of one or two numbers, repeated in turn across a strip. One load brings both their starts.
template <int kColumns, int kStride>
JGATHER_INLINE inline Strip alternate_rows(const float* table, const uint32_t* starts) {
  const uint64_t both = read<uint64_t>(starts);
  const auto repeated = [table](uint32_t start) JGATHER_INLINE {
    using Row = std::conditional_t<kColumns == 1, uint32_t, uint64_t>;
    return (Strip)splat<Lanes<Row, kTileEdges / kColumns>>(read<Row>(table + size_t{start} * kStride));
  };
  return _mm256_blend_ps(repeated(both), repeated(both >> 32), kColumns == 1 ? 0xaa : 0xcc);
}

// A load repeats its row for free, and more of the processor's ports can blend than can shuffle.
template <int kColumns, int kStride>
JGATHER_INLINE inline void blend_rows(const float* table, const uint32_t* starts, float* first,
                                      [[maybe_unused]] float* second) {
  for (int lane = 0; lane < kBlockEdges; lane += kTileEdges) {
    const auto two = [&](int i) JGATHER_INLINE {
      return alternate_rows<kColumns, kStride>(table, starts + lane + i);
    };
    const Strip a = _mm256_blend_ps(two(0), two(4), 0xf0), b = _mm256_blend_ps(two(2), two(6), 0xf0);
    if constexpr (kColumns == 1) {
      write(first + lane, _mm256_blend_ps(a, b, 0xcc));
    } else {
      write(first + lane, _mm256_shuffle_ps(a, b, 0x88));
      write(second + lane, _mm256_shuffle_ps(a, b, 0xdd));
    }
  }
}
#endif

// Reads `kRead` elements at a time.
template <int kColumns, int kRead, bool kHasIds>
JGATHER_INLINE inline void transpose_rows(const Access& access, const Block& block, Rows& starts) {
  constexpr int kAtOnce = kColumns < 4 ? kColumns : 4;
  const float* const table = first_column<float>(access, block);
  starts.turn_into_offsets(access.width);
  const int64_t width = access.width;
  char* const registers = block.registers;
  uint32_t offsets[kColumns];
  std::memcpy(offsets, access.column_registers, sizeof(offsets));
  for (int lane = 0; kHasIds && access.is_far && lane < kBlockEdges; ++lane)
    prefetch(table + starts.numbers[lane]);
#ifdef __AVX2__
  if constexpr (kHasIds && kColumns <= 2) {
    return blend_rows<kColumns, 1>(table, starts.numbers, register_at<float>(block, offsets[0]),
                                   register_at<float>(block, offsets[kColumns - 1]));
  }
#endif
  // The row's next columns will be wanted soon, or else the next block's rows.
  const int64_t ahead = kHasIds ? access.next_offset : sizeof(float) * kBlockEdges * width;
  for (int lane = 0; lane < kBlockEdges; lane += kTileEdges) {
    const float* rows[kTileEdges];
    for (int i = 0; i < kTileEdges; ++i) rows[i] = table + starts.numbers[lane + i];
    if constexpr (kColumns == kMaxColumns || !kHasIds) {
      for (int i = 0; i < kTileEdges; i += kColumns < 8 ? 4 : 1) prefetch(rows[i], ahead);
    }
#pragma GCC unroll 4
    for (int column = 0; column < kColumns; column += 4) {
      Strip strips[4];
      for (int i = 0; i < 4; ++i) strips[i] = read_strip<kRead>(rows, i, column);
      transpose(strips);
      for (int i = 0; i < kAtOnce; ++i)
        write(registers + lane * sizeof(float) + offsets[column + i], strips[i]);
    }
  }
}

template <int kColumns, bool kHasIds>
void read_tiles(const Step& step, const Block& block) {
  if (kHasIds && kColumns > 2 && spread_rows<kColumns>(step, block)) return;
  const Access& access = *step.access;
  if constexpr (!kHasIds && (kColumns == 2 || kColumns == 3)) {
    if (access.width == kColumns && block.count == kBlockEdges) {
      const auto to = [&](int i)
                          JGATHER_INLINE { return register_at<float>(block, access.column_registers[i]); };
      return deinterleave<kColumns>(first_column<float>(access, block) + int64_t{block.first} * kColumns,
                                    to(0), to(1), to(kColumns - 1));
    }
  }
#ifdef __AVX2__
  if constexpr (kHasIds && kColumns <= 2) {
    // Good ids of whole rows are used as they are. A result may take their register, lane by lane.
    const uint32_t* const ids = register_at<uint32_t>(block, step.operands[0]);
    if (access.width == kColumns && !access.is_far && are_below(ids, access.rows)) {
      return blend_rows<kColumns, kColumns>(first_column<float>(access, block), ids,
                                            register_at<float>(block, access.column_registers[0]),
                                            register_at<float>(block, access.column_registers[kColumns - 1]));
    }
  }
#endif
  Rows rows(step, block, kHasIds);
  if constexpr (kColumns == 3) {
    // Four elements are quicker to read than three, and only the last row may lack a fourth.
    if (!rows.include(access.rows - 1)) return transpose_rows<3, 4, kHasIds>(access, block, rows);
  }
  transpose_rows<kColumns, (kColumns < 4 ? kColumns : 4), kHasIds>(access, block, rows);
}

template <bool kHasIds>
Loop find(Type type, const Access& access) {
  return for_type<kStored>(type, [&](auto tag) -> Loop {
    using T = typename decltype(tag)::Type;
    if (!kHasIds && access.width == 1 && access.columns == 1) return read_in_order<T>;
    if (sizeof(T) != 4 || access.rows * access.width > UINT32_MAX) return read_elements<T, kHasIds>;
    return for_columns(access.columns, Loop{read_elements<T, kHasIds>},
                       [](auto columns) -> Loop { return read_tiles<decltype(columns)::value, kHasIds>; });
  });
}

}  // namespace

template <>
Loop find_reading<ThisInstructionSet>(Opcode opcode, Type type, const Access& access) {
  return opcode == Opcode::gather ? find<true>(type, access) : find<false>(type, access);
}

}  // namespace jgather::programs
