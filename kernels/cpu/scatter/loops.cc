// The loops of loops.h, compiled once for each instruction set.
#include "loops.h"

#include "common/decode.h"
#include "common/integer_extremes.h"
#include "common/memory.h"

namespace jgather {
namespace {

// How far ahead values are prefetched. The hardware cannot guess where the next rows lie, and it stops at
// the end of each page even when they are in order.
constexpr int64_t kPrefetchBytes = 4096;
constexpr int64_t kPrefetchRows = 64;

constexpr int64_t kRowsPerRareLookup = 2;

// For rows of at least half a cache line, in any order. A `kWidth` of 0 stands for any width.
template <typename Op, typename T, int kWidth, bool kPrefetches, typename Tile = Wide<T>>
void scatter_wide(Tile* tile, const T* values, Entries entries, const Strides& strides) {
  const int64_t width = kWidth ? kWidth : strides.width,
                values_width = kWidth ? kWidth : strides.values_width;
  const int64_t rows_in_window = kPrefetchBytes / (width * sizeof(T)) + 1;
  const int64_t ahead = rows_in_window < kPrefetchRows ? rows_in_window : kPrefetchRows;
  if (entries.count == 0) return;
  const Entry *entry = entries.data, *const last = entry + entries.count - 1;
  Tile* to = tile + entry->row * width;
  for (; entry <= last; ++entry) {
    // Many processors keep loads behind stores of unknown address, so each row is located a step early.
    Tile* const next = tile + entry[entry < last].row * width;
    const Entry coming = last - entry > ahead ? entry[ahead] : *last;
    const T *from = values + entry->lookup * values_width,
            *coming_from = values + coming.lookup * values_width;
    const Tile* coming_to = tile + coming.row * width;
    const auto combine = [=](auto lanes, int64_t at) JGATHER_INLINE {
      if (kPrefetches && lanes.kStartsLine) prefetch(coming_from + at), prefetch(coming_to + at);
      combine_into<Op, lanes()>(to + at, load<lanes()>(from + at));
    };
    if (std::is_same_v<Op, Overwrite> && width >= kLanes<T>) {
      // A copy may end with a vector that overlaps the one before it.
      constexpr StepOf<kLanes<T>> kWhole;
      for (int64_t at = 0; at < width - kWhole; at += kWhole) combine(kWhole, at);
      combine(kWhole, width - kWhole);
    } else {
      for_each_vector_by_line<T>(width, combine);
    }
    to = next;
  }
}

// For rows that share cache lines, and are nearly in order.
template <typename Op, typename T, int kWidth, int kSlices = 1, typename Tile = Wide<T>>
void scatter_narrow(Tile* tile, const T* values, Entries entries, const Strides& strides) {
  constexpr int64_t kStep = kWidth * sizeof(T) > 8 ? 2 : kSlices > kInterleavedSlices ? 4 : 8;
  const int64_t tile_step = strides.rows * kWidth, values_step = strides.lookups * kWidth;
  const bool far_tile = strides.far_tile;
  const auto add = [=](Entry entry) JGATHER_INLINE {
    for (int slice = 0; slice < kSlices; ++slice) {
      Tile* to = tile + slice * tile_step + int64_t{entry.row} * kWidth;
      const T* from = values + slice * values_step + int64_t{entry.lookup} * kWidth;
      combine_row<Op, kWidth>(to, from);
    }
  };
  int64_t i = 0;
  for (; i + kStep <= entries.count; i += kStep) {
    for (int slice = 0; slice < kSlices; ++slice) {
      prefetch(values + slice * values_step + int64_t{entries.data[i].lookup} * kWidth, kPrefetchBytes);
    }
    if (kSlices == 1 && far_tile && i + kPrefetchRows + kStep <= entries.count) {
      for (int64_t k = 0; k < kStep; ++k)
        prefetch(tile + int64_t{entries.data[i + kPrefetchRows + k].row} * kWidth);
    }
    // Read ahead of the stores, for the reason above.
    uint32_t rows[kStep];
    for (int64_t k = 0; k < kStep; ++k) rows[k] = entries.data[i + k].row;
    for (int64_t k = 0; k < kStep; ++k) add({rows[k], entries.data[i + k].lookup});
  }
#pragma GCC unroll 1
  for (; i < entries.count; ++i) add(entries.data[i]);
}

template <typename Op, typename T, int kWidth>
bool scatter_straight(void* any_tile, const void* any_values, const int32_t* signed_ids, int64_t count,
                      uint32_t bound, bool far_tile) {
  constexpr int64_t kStep = kWidth > 8 ? 2 : 4;
  const uint32_t* const ids = reinterpret_cast<const uint32_t*>(signed_ids);
  uint32_t greatest = 0;
  for (int64_t i = 0; i < count; ++i) greatest = ids[i] > greatest ? ids[i] : greatest;
  if (greatest >= bound) return false;
  for (int64_t i = 0; i < count; i += kCacheLine / sizeof(*ids)) prefetch(ids + i, kBlock * sizeof(*ids));
  Wide<T>* const tile = static_cast<Wide<T>*>(any_tile);
  const T* const values = static_cast<const T*>(any_values);
  const auto add = [=](int64_t row, int64_t lookup) JGATHER_INLINE {
    combine_row<Op, kWidth>(tile + row * kWidth, values + lookup * kWidth);
  };
  const auto add_step = [=](int64_t i) JGATHER_INLINE {
    for (size_t at = 0; at < kStep * kWidth * sizeof(T); at += kCacheLine)
      prefetch(values + i * kWidth, kPrefetchBytes + at);
    uint32_t rows[kStep];
    for (int64_t k = 0; k < kStep; ++k) rows[k] = ids[i + k];
    for (int64_t k = 0; k < kStep; ++k) add(rows[k], i + k);
  };
  int64_t i = 0;
  for (; far_tile && i + kPrefetchRows + kStep <= count; i += kStep) {
    for (int64_t k = 0; k < kStep; ++k) prefetch(tile + int64_t{ids[i + kPrefetchRows + k]} * kWidth);
    add_step(i);
  }
  for (; i + kStep <= count; i += kStep) add_step(i);
#pragma GCC unroll 1
  for (; i < count; ++i) add(ids[i], i);
  return true;
}

template <typename Op, typename T>
ScatterStraight straight_loop(int64_t width) {
  if (width == 1) return scatter_straight<Op, T, 1>;
  if (width == 2) return scatter_straight<Op, T, 2>;
  if (width == 3) return scatter_straight<Op, T, 3>;
  if (width == 4) return scatter_straight<Op, T, 4>;
  if (width == 8) return scatter_straight<Op, T, 8>;
  return width == 16 ? scatter_straight<Op, T, 16> : nullptr;
}

template <typename Op, typename T>
void scatter_carried(void* any_tile, const void*, Entries entries, const Strides& strides) {
  constexpr int64_t kStep = kCacheLine / sizeof(Entry);
  T* const tile = static_cast<T*>(any_tile);
  const auto add = [=](uint32_t row, const Entry& entry)
                       JGATHER_INLINE { combine_into<Op, 1>(tile + row, load_bits<T, 1>(&entry.lookup)); };
  const int64_t fetched = strides.far_tile ? entries.count - kPrefetchRows - kStep : -1;
  int64_t i = 0;
  for (; i + kStep <= entries.count; i += kStep) {
    for (int64_t k = 0; i <= fetched && k < kStep; ++k)
      prefetch(tile + entries.data[i + kPrefetchRows + k].row);
    uint32_t rows[kStep];
    for (int64_t k = 0; k < kStep; ++k) rows[k] = entries.data[i + k].row;
    for (int64_t k = 0; k < kStep; ++k) add(rows[k], entries.data[i + k]);
  }
#pragma GCC unroll 1
  for (; i < entries.count; ++i) add(entries.data[i].row, entries.data[i]);
}

// Common small widths get loops of their own. Copies count bytes, so for them these are larger numbers.
template <typename Op, typename T, bool kPrefetches>
auto loop_for_width(int64_t width) {
  if constexpr (std::is_same_v<Op, Overwrite>) {
    if (width == 8) return scatter_narrow<Op, T, 8>;
    if (width == 12) return scatter_narrow<Op, T, 12>;
    if (width == 16) return scatter_narrow<Op, T, 16>;
  } else {
    if (width == 3) return scatter_narrow<Op, T, 3>;
    if (width == 8) return scatter_wide<Op, T, 8, kPrefetches>;
    if (width == 16) return scatter_wide<Op, T, 16, kPrefetches>;
  }
  if constexpr (std::is_same_v<T, float>) {
    if (width == 5) return scatter_narrow<Op, T, 5>;
    if (width == 6) return scatter_narrow<Op, T, 6>;
    if (width == 7) return scatter_narrow<Op, T, 7>;
  }
  if (width == 1) return scatter_narrow<Op, T, 1>;
  if (width == 2) return scatter_narrow<Op, T, 2>;
  if (width == 4) return scatter_narrow<Op, T, 4>;
  return scatter_wide<Op, T, 0, kPrefetches>;
}

template <typename T, int kSlices = 2 * kInterleavedSlices - 1>
auto interleaved_loop(int64_t slices) {
  if constexpr (kSlices > 2) {
    if (slices < kSlices) return interleaved_loop<T, kSlices - 1>(slices);
  }
  return scatter_narrow<Sum, T, 1, kSlices>;
}

template <typename Op, typename T, bool kPrefetches = true>
void scatter(void* any_tile, const void* any_values, Entries entries, const Strides& strides) {
  const auto apply = [&](auto loop, int64_t slice) {
    loop(static_cast<Wide<T>*>(any_tile) + slice * strides.rows * strides.width,
         static_cast<const T*>(any_values) + slice * strides.lookups * strides.values_width, entries,
         strides);
  };
  int64_t slice = 0;
  if constexpr (std::is_same_v<Op, Sum>) {
    while (strides.values_width == 1 && slice + 1 < strides.slices) {
      const int64_t left = strides.slices - slice,
                    count = left < 2 * kInterleavedSlices ? left : kInterleavedSlices;
      apply(interleaved_loop<T>(count), slice);
      slice += count;
    }
  } else if constexpr (!std::is_same_v<Op, Overwrite>) {
    // These are rarer, so they get no loops for the slices that are left over.
    for (; strides.values_width == 1 && slice + kInterleavedSlices <= strides.slices;
         slice += kInterleavedSlices) {
      apply(scatter_narrow<Op, T, 1, kInterleavedSlices>, slice);
    }
  }
  const auto loop =
      loop_for_width<Op, T, kPrefetches>(strides.width == strides.values_width ? strides.width : 0);
  for (; slice < strides.slices; ++slice) apply(loop, slice);
}

template <typename Op, typename T>
void scatter_rounding(void* table, const void* values, Entries entries, const Strides& strides) {
  const auto loop =
      strides.values_width == 1 ? scatter_narrow<Op, T, 1, 1, T> : scatter_wide<Op, T, 0, true, T>;
  for (int64_t slice = 0; slice < strides.slices; ++slice) {
    loop(static_cast<T*>(table) + slice * strides.rows * strides.width,
         static_cast<const T*>(values) + slice * strides.lookups * strides.values_width, entries, strides);
  }
}

template <typename Op, typename T>
void fill_identity(void* tile, int64_t count) {
  for (int64_t i = 0; i < count; ++i) static_cast<T*>(tile)[i] = static_cast<T>(Op::kIdentity);
}

template <typename To, typename From>
JGATHER_INLINE inline void convert(void* to, const void* from, int64_t count) {
  if constexpr (std::is_same_v<To, From>) {
    std::memcpy(to, from, count * sizeof(To));
  } else {
    for_each_vector<To>(count, [=](auto lanes, int64_t at) JGATHER_INLINE {
      store<lanes()>(static_cast<To*>(to) + at, load<lanes()>(static_cast<const From*>(from) + at));
    });
  }
}

template <typename To, typename From>
void convert_rows(void* to, const void* from, Entries entries, int64_t any_width) {
  const auto loop = [=](int64_t width) JGATHER_INLINE {
    for (int64_t i = 0; i < entries.count; ++i) {
      const int64_t in_table = entries.data[i].row * width, in_tile = entries.data[i].lookup * width;
      convert<To, From>(static_cast<To*>(to) + (kIsHalf<To> ? in_table : in_tile),
                        static_cast<const From*>(from) + (kIsHalf<To> ? in_tile : in_table), width);
    }
  };
  any_width == 1 ? loop(1) : loop(any_width);
}

template <typename Op, typename Table, typename Value = Table>
Loops typed_loops(const Problem& problem) {
  using Tile = Wide<Value>;
  Loops loops{decode,        scatter<Op, Value>,   nullptr,
              nullptr,       convert<Tile, Table>, convert<Table, Tile>,
              sizeof(Table), sizeof(Value),        sizeof(Tile)};
  if constexpr (!std::is_same_v<Op, Overwrite>) {
    loops.merge = scatter<Op, Tile>;
    loops.fill_identity = fill_identity<Op, Tile>;
    if (!problem.per_column) loops.scatter_straight = straight_loop<Op, Value>(problem.width);
  }
  loops.scatter_cached = scatter<Op, Value, false>;
  if constexpr (sizeof(Value) == sizeof(Entry::lookup)) loops.scatter_carried = scatter_carried<Op, Value>;
  if constexpr (kIsHalf<Table>) {
    loops.scatter_rounding = scatter_rounding<Op, Table>;
    loops.widen_rows = convert_rows<Tile, Table>, loops.narrow_rows = convert_rows<Table, Tile>;
  }
  return loops;
}

// An extreme is exact in half precision, so a few lookups had better leave the table as it is.
template <typename Op, typename T>
Loops half_loops(const Problem& problem) {
  if constexpr (std::is_base_of_v<Extreme, Op>) {
    if (problem.start != Start::kEmpty && kRowsPerRareLookup * problem.lookups <= problem.rows) {
      Loops loops{decode,        scatter_rounding<Op, T>, nullptr,   nullptr,
                  convert<T, T>, convert<T, T>,           sizeof(T), sizeof(T),
                  sizeof(T)};
      loops.scatter_cached = loops.scatter;
      return loops;
    }
  }
  return typed_loops<Op, T>(problem);
}

template <typename Op>
Loops float_loops(const Problem& problem) {
  const auto types_are = [&](Dtype table, Dtype values) {
    return problem.table_dtype == table && problem.values_dtype == values;
  };
  if (types_are(Dtype::kFloat32, Dtype::kFloat32)) return typed_loops<Op, float>(problem);
  if (types_are(Dtype::kFloat64, Dtype::kFloat64)) return typed_loops<Op, double>(problem);
  if (types_are(Dtype::kBfloat16, Dtype::kBfloat16)) return half_loops<Op, Bfloat16>(problem);
  if (types_are(Dtype::kFloat16, Dtype::kFloat16)) return half_loops<Op, Float16>(problem);
  if (types_are(Dtype::kFloat32, Dtype::kBfloat16)) return typed_loops<Op, float, Bfloat16>(problem);
  if (types_are(Dtype::kFloat32, Dtype::kFloat16)) return typed_loops<Op, float, Float16>(problem);
  return {};
}

}  // namespace

template <>
Loops scatter_loops<ThisInstructionSet>(const Problem& problem) {
  // They are held unsigned, so that overflow wraps as it does in XLA.
  const bool has_integers = problem.table_dtype == Dtype::kInt32 && problem.values_dtype == Dtype::kInt32;
  switch (problem.operation) {
    case Operation::kGather:
    case Operation::kSet:
      return typed_loops<Overwrite, uint8_t>(problem);
    case Operation::kSum:
      return has_integers ? typed_loops<Sum, uint32_t>(problem) : float_loops<Sum>(problem);
    case Operation::kProd:
      return float_loops<Prod>(problem);
    case Operation::kMax:
      return has_integers ? typed_loops<IntegerMax, uint32_t>(problem) : float_loops<Max>(problem);
    case Operation::kMin:
      return has_integers ? typed_loops<IntegerMin, uint32_t>(problem) : float_loops<Min>(problem);
    default:
      return {};
  }
}

}  // namespace jgather
