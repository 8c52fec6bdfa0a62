// Steps on a block of points that the files of loops share. As in common/simd.h, linkage is internal.
#pragma once

#include "common/simd.h"
#include "loops.h"

namespace jgather {
namespace {

constexpr int N = kLanes<int32_t>;

template <typename T, int kCount>
using Exactly = typename VectorOf<T, kCount * sizeof(T)>::Type;
using Ints = Exactly<int32_t, N>;
using Words = Exactly<uint32_t, N>;

// Each axis of a block's tuples, apart. Zeros pad a short block.
template <int kDepth, typename T>
JGATHER_INLINE inline void unzip(const void* array, Range points, T (&__restrict axes)[kDepth][kPoints]) {
  const T* __restrict tuples = static_cast<const T*>(array) + points.begin * kDepth;
  T padded[kPoints * kDepth];
  if (points.size() < kPoints) {
    std::memset(padded, 0, sizeof(padded));
    tuples = static_cast<T*>(std::memcpy(padded, tuples, points.size() * kDepth * sizeof(T)));
  }
  for (int i = 0; i < kPoints; ++i) {
    for (int axis = 0; axis < kDepth; ++axis) axes[axis][i] = tuples[i * kDepth + axis];
  }
}

template <typename V>
JGATHER_INLINE inline bool any_bit(V vector) {
  uint64_t words[sizeof(vector) / 8], any = 0;
  std::memcpy(words, &vector, sizeof(vector));
  for (const uint64_t word : words) any |= word;
  return any != 0;
}

// For an odd number of taps, which change halfway between the cells. Adding a half first could round.
template <typename V>
JGATHER_INLINE inline void move_to_nearest(V& cell, V& fraction) {
  const auto is_above = fraction >= 0.5f;
  cell = is_above ? cell + 1 : cell;
  fraction = is_above ? fraction - 0.5f : fraction + 0.5f;
}

// Each tap's share, differentiated `order` times.
template <typename W, int kTaps, typename V>
JGATHER_INLINE inline void find_shares(Method method, int order, V fraction, V (&shares)[kTaps]) {
  const auto& coefficients = kPolynomials<W>.of[static_cast<int>(method)][order];
  JGATHER_UNROLLED
  for (int tap = 0; tap < kTaps; ++tap) {
    const V x = tap < kTaps / 2 ? 1 - fraction : fraction;
    shares[tap] = coefficients[tap][kTaps - 1] - V{};
    JGATHER_UNROLLED
    for (int power = kTaps - 2; power >= 0; --power) shares[tap] = shares[tap] * x + coefficients[tap][power];
  }
}

// For a block. The result is [kTaps][kPoints].
template <int kTaps, typename W>
__attribute__((noinline)) void store_shares(Method method, int order, const W* fractions,
                                            W* __restrict result) {
  constexpr int M = kLanes<W>;
  JGATHER_ROLLED
  for (int i = 0; i < kPoints; i += M) {
    Vector<W, M> shares[kTaps];
    find_shares<W>(method, order, load<M>(fractions + i), shares);
    JGATHER_UNROLLED
    for (int tap = 0; tap < kTaps; ++tap) store<M>(result + tap * kPoints + i, shares[tap]);
  }
}

struct Product {
  template <typename V>
  JGATHER_INLINE V operator()(V a, V b) const {
    return a * b;
  }
};

// Each corner's product of its shares, which `share(axis, tap)` gives.
template <int kTaps, int kAxes, typename V, typename Share, typename Times = Product>
JGATHER_INLINE inline void multiply_out(Share share, V* products, Times times = {}) {
  constexpr int kCount = power_of(kTaps, kAxes - 1);
  if constexpr (kAxes > 1) multiply_out<kTaps, kAxes - 1>(share, products, times);
  JGATHER_UNROLLED
  for (int tap = kTaps - 1; tap >= 0; --tap) {
    const V own = share(kAxes - 1, tap);
    JGATHER_UNROLLED
    for (int c = 0; c < kCount; ++c) products[tap * kCount + c] = kAxes > 1 ? times(products[c], own) : own;
  }
}

}  // namespace
}  // namespace jgather
