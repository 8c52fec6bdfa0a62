// Steps that the loops for interior points share. As in common/simd.h, linkage is internal.
#pragma once

#include <initializer_list>
#include <utility>

#include "point_vectors.h"

namespace jgather {
namespace {

using Floats = Exactly<float, N>;

JGATHER_INLINE inline uint64_t sign_bits(Ints x) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)x);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)x);
#else
  const Ints bits = (x >> 31) & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

template <int... kLane>
JGATHER_INLINE inline Floats shuffled(Floats low, Floats high) {
#ifdef __clang__
  return __builtin_shufflevector(low, high, kLane...);
#else
  return __builtin_shuffle(low, high, Ints{kLane...});
#endif
}

template <int kFirst, size_t... kLane>
JGATHER_INLINE inline Floats every_other(Floats low, Floats high, std::index_sequence<kLane...>) {
  return shuffled<(2 * kLane + kFirst)...>(low, high);
}

// Of N tuples with an odd length, the place `kFirst`. Each lane holds it in exactly one of their vectors.
template <int kCount, int kFirst, int kVector = kCount - 1, size_t... kLane>
JGATHER_INLINE inline Floats blended(const float* tuples, std::index_sequence<kLane...> lanes) {
  const Floats own = load<N>(tuples + kVector * N);
  if constexpr (kVector == 0) {
    return own;
  } else {
    const Floats earlier = blended<kCount, kFirst, kVector - 1>(tuples, lanes);
    return shuffled<((kVector * N + kLane) % kCount == kFirst ? N + kLane : kLane)...>(earlier, own);
  }
}

template <int kCount, int kFirst = 0, size_t... kLane>
JGATHER_INLINE inline void load_odd(const float* tuples, Floats* places,
                                    std::index_sequence<kLane...> lanes) {
  const Floats all = blended<kCount, kFirst>(tuples, lanes);
  places[kFirst] = shuffled<(kCount * kLane + kFirst) % N...>(all, all);
  if constexpr (kFirst + 1 < kCount) load_odd<kCount, kFirst + 1>(tuples, places, lanes);
}

// From N tuples of floats, a vector for each place in them.
template <int kCount>
JGATHER_INLINE inline void load_unzipped(const float* __restrict tuples, Floats (&places)[kCount]) {
  if constexpr (kCount % 2) {
    load_odd<kCount>(tuples, places, std::make_index_sequence<N>{});
  } else {
    Floats first[kCount / 2], second[kCount / 2];
    load_unzipped(tuples, first), load_unzipped(tuples + kCount / 2 * N, second);
    for (int k = 0; k < kCount / 2; ++k) {
      places[k] = every_other<0>(first[k], second[k], std::make_index_sequence<N>{});
      places[k + kCount / 2] = every_other<1>(first[k], second[k], std::make_index_sequence<N>{});
    }
  }
}

template <int kCount>
JGATHER_INLINE inline void store_zipped(float* tuples, const Floats (&places)[kCount]) {
  if constexpr (kCount == 1) {
    store<N>(tuples, places[0]);
  } else if constexpr (kCount == 2) {
    store_interleaved(tuples, places[0], places[1]);
  } else {
    float even[2 * N], odd[2 * N];
    store_interleaved(even, places[0], places[2]), store_interleaved(odd, places[1], places[3]);
    for (int at : {0, N}) store_interleaved(tuples + 2 * at, load<N>(even + at), load<N>(odd + at));
  }
}

// Finds the fractions and the lowest corners. Returns the points that are not interior, whose offsets are 0.
// On the last axis, `kSpan` cells must lie in the grid.
template <int kTaps, int kSpan = kTaps, int kDepth>
__attribute__((noinline)) uint64_t place(const Interior& __restrict grid, const float* coords,
                                         int32_t* __restrict offsets, float (&fractions)[kDepth][kPoints]) {
  uint64_t skipped = 0;
  JGATHER_ROLLED
  for (int i = 0; i < kPoints; i += N) {
    Words offset{};
    Ints margins{};  // Negative if any is.
    Floats axes[kDepth];
    load_unzipped(coords + i * kDepth, axes);
    JGATHER_UNROLLED
    for (int axis = 0; axis < kDepth; ++axis) {
      const Floats given = axes[axis], capped = given < 0x1p31f ? given : Floats{} - 1;
      const Floats x = capped >= 0 ? capped : Floats{} - 1;
      Ints cell = __builtin_convertvector(x, Ints);
      Floats floor = __builtin_convertvector(cell, Floats), fraction = x - floor;
      if constexpr (kTaps % 2) move_to_nearest(floor, fraction), cell = __builtin_convertvector(floor, Ints);
      const Ints lowest = cell - taps_below(kTaps);
      margins |=
          lowest | (grid.last[axis] - (axis + 1 < kDepth ? kTaps : kSpan) + taps_below(kTaps) + 1 - cell);
      offset += (Words)lowest * uint32_t(grid.strides[axis]);
      store<N>(fractions[axis] + i, fraction);
    }
    store<N>(offsets + i, (Ints)offset & ~(margins >> 31));
    skipped |= sign_bits(margins) << i;
  }
  return skipped;
}

// A bit for each of a block's rows that holds a NaN or an infinity.
template <int kWidth>
__attribute__((noinline)) uint64_t not_finite(const float* rows) {
  Ints any{};
  for (int i = 0; i < kPoints * kWidth; i += N) any |= (Ints)(load<N>(rows + i) - load<N>(rows + i));
  if (!any_bit(any)) return 0;
  uint64_t points = 0;
  JGATHER_ROLLED
  for (int i = 0; i < kPoints * kWidth; ++i) points |= uint64_t{!__builtin_isfinite(rows[i])} << i / kWidth;
  return points;
}

template <int kTaps>
JGATHER_INLINE inline bool are_too_many(uint64_t skipped) {
  return __builtin_popcountll(skipped) > max_skipped(kTaps);
}

}  // namespace
}  // namespace jgather
