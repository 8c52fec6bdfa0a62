// The loops of loops.h, for the instruction set of the including file.
#pragma once

#include "decode.h"
#include "loops.h"
#include "simd.h"

namespace jgather {
namespace {

struct Sum {
  static constexpr float kIdentity = -0.0f;
  template <typename V>
  JGATHER_INLINE static V combine(V a, V b) {
    return a + b;
  }
};

struct Prod {
  static constexpr float kIdentity = 1;
  template <typename V>
  JGATHER_INLINE static V combine(V a, V b) {
    return a * b;
  }
};

// As in XLA, a NaN wins, and -0 is below +0.
struct Max {
  static constexpr float kIdentity = -__builtin_inff();
  template <typename V>
  JGATHER_INLINE static V combine(V a, V b) {
    using Bits = decltype(a == b);
    return b == b ? (V)((Bits)(b > a ? b : a) & ((Bits)b | (a != b))) : b;
  }
};

struct Min {
  static constexpr float kIdentity = __builtin_inff();
  template <typename V>
  JGATHER_INLINE static V combine(V a, V b) {
    using Bits = decltype(a == b);
    return b == b ? (V)((Bits)(b < a ? b : a) | ((Bits)b & (a == b))) : b;
  }
};

struct Overwrite {
  template <typename V>
  JGATHER_INLINE static V combine(V, V b) {
    return b;
  }
};

// How far ahead rows are prefetched. The hardware cannot guess where the next ones lie.
constexpr int64_t kPrefetchBytes = 4096;
constexpr int64_t kPrefetchRows = 32;

// A `kWidth` of 0 stands for any width.
template <typename Op, typename T, int kWidth>
void scatter_rows(Wide<T>* tile, const T* values, Entries entries, int64_t any_width, int64_t stride) {
  const int64_t width = kWidth ? kWidth : any_width;
  const int64_t rows_in_window = kPrefetchBytes / (width * sizeof(T)) + 1;
  const int64_t ahead = rows_in_window < kPrefetchRows ? rows_in_window : kPrefetchRows;
  for (int64_t i = 0; i < entries.count; ++i) {
    const Entry entry = entries.data[i], next = entries.data[i + ahead < entries.count ? i + ahead : i];
    Wide<T>* to = tile + entry.row * width;
    const T* from = values + entry.lookup * stride;
    for_each_vector<T>(width, [&](auto lanes, int64_t at) JGATHER_INLINE {
      if constexpr (kWidth == 0 || kWidth * sizeof(T) >= 32) {
        __builtin_prefetch(values + next.lookup * stride + at);
        __builtin_prefetch(tile + next.row * width + at);
      }
      store<lanes()>(to + at, Op::combine(load<lanes()>(to + at), load<lanes()>(from + at)));
    });
  }
}

template <typename Op, typename T>
void scatter(void* tile, const void* values, Entries entries, int64_t width, int64_t stride) {
  const auto loop = width == 1    ? scatter_rows<Op, T, 1>
                    : width == 2  ? scatter_rows<Op, T, 2>
                    : width == 3  ? scatter_rows<Op, T, 3>
                    : width == 4  ? scatter_rows<Op, T, 4>
                    : width == 8  ? scatter_rows<Op, T, 8>
                    : width == 16 ? scatter_rows<Op, T, 16>
                                  : scatter_rows<Op, T, 0>;
  loop(static_cast<Wide<T>*>(tile), static_cast<const T*>(values), entries, width, stride);
}

template <typename Op, typename T>
void fill_identity(void* tile, int64_t count) {
  for (int64_t i = 0; i < count; ++i) static_cast<T*>(tile)[i] = static_cast<T>(Op::kIdentity);
}

template <typename To, typename From>
void convert(void* to, const void* from, int64_t count) {
  if constexpr (std::is_same_v<To, From>) {
    std::memcpy(to, from, count * sizeof(To));
  } else {
    for_each_vector<To>(count, [=](auto lanes, int64_t at) JGATHER_INLINE {
      store<lanes()>(static_cast<To*>(to) + at, load<lanes()>(static_cast<const From*>(from) + at));
    });
  }
}

template <typename Op, typename Table, typename Value = Table>
Loops typed_loops() {
  using Tile = Wide<Value>;
  Loops loops{decode,
              scatter<Op, Value>,
              nullptr,
              nullptr,
              convert<Tile, Table>,
              convert<Table, Tile>,
              sizeof(Table),
              sizeof(Value),
              sizeof(Tile)};
  if constexpr (!std::is_same_v<Op, Overwrite>) {
    loops.merge = scatter<Op, Tile>;
    loops.fill_identity = fill_identity<Op, Tile>;
  }
  return loops;
}

template <typename Op>
Loops float_loops(const Problem& problem) {
  const auto types_are = [&](Dtype table, Dtype values) {
    return problem.table_dtype == table && problem.values_dtype == values;
  };
  if (types_are(Dtype::kFloat32, Dtype::kFloat32)) return typed_loops<Op, float>();
  if (types_are(Dtype::kFloat64, Dtype::kFloat64)) return typed_loops<Op, double>();
  if (types_are(Dtype::kBfloat16, Dtype::kBfloat16)) return typed_loops<Op, Bfloat16>();
  if (types_are(Dtype::kFloat16, Dtype::kFloat16)) return typed_loops<Op, Float16>();
  if (types_are(Dtype::kFloat32, Dtype::kBfloat16)) return typed_loops<Op, float, Bfloat16>();
  if (types_are(Dtype::kFloat32, Dtype::kFloat16)) return typed_loops<Op, float, Float16>();
  return {};
}

Loops generic_loops(const Problem& problem) {
  switch (problem.operation) {
    case Operation::kGather:
    case Operation::kSet:
      return typed_loops<Overwrite, uint8_t>();
    case Operation::kSum:
      // Unsigned, so that overflow wraps as it does in XLA.
      if (problem.table_dtype == Dtype::kInt32 && problem.values_dtype == Dtype::kInt32) {
        return typed_loops<Sum, uint32_t>();
      }
      return float_loops<Sum>(problem);
    case Operation::kProd:
      return float_loops<Prod>(problem);
    case Operation::kMax:
      return float_loops<Max>(problem);
    case Operation::kMin:
      return float_loops<Min>(problem);
  }
  return {};
}

}  // namespace
}  // namespace jgather
