// The static facts of one call, as jgather/_backends/cpu.py sends them.
#pragma once

#include <cstdint>

namespace jgather {

enum class Operation : int64_t { kGather, kSet, kSum, kProd, kMax, kMin };

// kBytes is an element that is only copied.
enum class Dtype : int64_t { kBytes, kFloat32, kFloat64, kBfloat16, kFloat16, kInt32 };

// What a scatter's output starts from.
enum class Start : int64_t { kZeros, kTable, kInPlace };

// The table is [batch, outer, rows, width] and the values are [batch, outer, lookups, width]. The ids are
// [batch, lookups], or with `per_column` [batch, lookups, width], and then `outer` is 1.
struct Problem {
  Operation operation;
  Dtype table_dtype;
  Dtype values_dtype;
  int64_t element_bytes;  // Of the table.
  int64_t batch;
  int64_t outer;
  int64_t rows;
  int64_t lookups;
  int64_t width;
  int64_t per_column;
  int64_t wrap_negative;
  Start start;
  int64_t max_threads;  // The scratch is sized for this many.
};

constexpr int64_t kCacheLine = 64;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Of a positive number.
constexpr int floor_log2(int64_t n) { return 63 - __builtin_clzll(n); }

}  // namespace jgather
