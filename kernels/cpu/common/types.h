// The vocabulary of every family of kernels. jgather/_backends/cpu/calling.py follows the enums' order.
#pragma once

#include <cstdint>

// Declares a problem's fields, all of 64 bits, and keeps their text so that Python can send them by name.
#define JGATHER_FIELDS(...) \
  __VA_ARGS__               \
  static constexpr const char* kFields = #__VA_ARGS__;

namespace jgather {

enum class Operation : int64_t { kGather, kSet, kSum, kProd, kMax, kMin, kDot, kWinners };

// kBytes is an element that is only copied.
enum class Dtype : int64_t { kBytes, kFloat32, kFloat64, kBfloat16, kFloat16, kInt32, kInt8, kUint8 };

// What an output starts from. kEmpty is zeros for a sum, and otherwise the reduction's identity.
enum class Start : int64_t { kEmpty, kTable, kInPlace };

constexpr int64_t bytes_of(Dtype dtype) {
  constexpr int64_t kBytes[] = {1, 4, 8, 2, 2, 4, 1, 1};
  return kBytes[static_cast<int64_t>(dtype)];
}

struct Range {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
  Range operator*(int64_t factor) const { return {begin * factor, end * factor}; }
  // One of `count` nearly equal parts.
  Range part(int64_t index, int64_t count) const {
    return {begin + size() * index / count, begin + size() * (index + 1) / count};
  }
};

constexpr int64_t kCacheLine = 64;

// A tile of this size stays in a core's own cache while values stream past it.
constexpr int64_t kTileBytes = 64 << 10;

// About what a core's own cache holds. Rows of anything larger are worth prefetching.
constexpr int64_t kCoreCacheBytes = 1 << 20;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Of a positive number.
constexpr int floor_log2(int64_t n) { return 63 - __builtin_clzll(n); }

// Divides 32-bit numbers exactly, by one multiplication.
class Divider {
 public:
  explicit Divider(uint64_t divisor) : inverse_((uint64_t{1} << 63) / divisor + 1) {}

  // For a dividend and a divisor below 2^31.
  uint32_t divide(uint32_t n) const { return static_cast<__uint128_t>(uint64_t{n} * 2) * inverse_ >> 64; }

 private:
  uint64_t inverse_;
};

}  // namespace jgather
