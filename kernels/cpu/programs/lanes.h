// What the loops of edge programs do with vectors, beyond the language's operators.
#pragma once

#include <limits>

#include "common/reducers.h"
#include "common/simd.h"
#include "steps.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace jgather::programs {
namespace {

// Exactly N elements.
template <typename T, int N>
using Lanes = typename VectorOf<T, N * sizeof(T)>::Type;

template <typename V>
using Element = std::decay_t<decltype(V{}[0])>;

template <typename V>
constexpr int kCount = sizeof(V) / sizeof(Element<V>);

template <typename V>
constexpr bool kIsFloat = std::is_floating_point_v<Element<V>>;

template <typename V>
using Bits = Lanes<std::conditional_t<sizeof(Element<V>) == 4, uint32_t, uint64_t>, kCount<V>>;

template <typename V>
using SignedBits = Lanes<std::conditional_t<sizeof(Element<V>) == 4, int32_t, int64_t>, kCount<V>>;

template <typename V>
JGATHER_INLINE inline V read(const void* from) {
  V vector;
  std::memcpy(&vector, from, sizeof(vector));
  return vector;
}

template <typename V>
JGATHER_INLINE inline void write(void* to, V vector) {
  std::memcpy(to, &vector, sizeof(vector));
}

template <typename V>
JGATHER_INLINE inline V splat(Element<V> value) {
  return value - V{};  // Unlike a sum, this keeps a negative zero.
}

template <typename V>
JGATHER_INLINE inline V lane_numbers() {
  constexpr Element<V> kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<V>(kNumbers);
}

template <typename To, typename V>
JGATHER_INLINE inline Lanes<To, kCount<V>> convert(V vector) {
#ifdef __AVX2__
  // GCC would widen these in two halves.
  if constexpr (sizeof(V) == 16 && std::is_same_v<To, double>) {
    if constexpr (std::is_same_v<Element<V>, float>) return _mm256_cvtps_pd(vector);
    if constexpr (std::is_same_v<Element<V>, int32_t>) return _mm256_cvtepi32_pd((__m128i)vector);
  }
#endif
  return __builtin_convertvector(vector, Lanes<To, kCount<V>>);
}

// A bit for each lane of a comparison's result.
template <typename V>
JGATHER_INLINE inline uint32_t lane_bits(V mask) {
  [[maybe_unused]] constexpr bool kIsNarrow = sizeof(Element<V>) == 4;
#ifdef __AVX512F__
  if constexpr (sizeof(V) == 64) {
    return kIsNarrow ? _mm512_movepi32_mask((__m512i)mask) : _mm512_movepi64_mask((__m512i)mask);
  }
#endif
#ifdef __AVX2__
  if constexpr (sizeof(V) == 32) {
    return kIsNarrow ? _mm256_movemask_ps((__m256)mask) : _mm256_movemask_pd((__m256d)mask);
  }
#endif
#ifdef __SSE2__
  if constexpr (sizeof(V) == 16)
    return kIsNarrow ? _mm_movemask_ps((__m128)mask) : _mm_movemask_pd((__m128d)mask);
#endif
  uint32_t bits = 0;
  for (int lane = 0; lane < kCount<V>; ++lane) bits |= (mask[lane] & 1) << lane;
  return bits;
}

// The reducers of common/reducers.h, for integers too. Subnormal numbers need no care, as they are flushed.
template <Reduction kReduction, typename V>
JGATHER_INLINE inline V combine(V a, V b) {
  if constexpr (kReduction == Reduction::kNone) {
    return b;
  } else if constexpr (kReduction == Reduction::kSum) {
    return a + b;
  } else if constexpr (kIsFloat<V>) {
#ifdef __aarch64__
    // These flush subnormal numbers, where a selection would pass them on.
    constexpr bool kIsMax = kReduction == Reduction::kMax;
    if constexpr (std::is_same_v<V, Lanes<float, 4>>) return kIsMax ? vmaxq_f32(a, b) : vminq_f32(a, b);
    if constexpr (std::is_same_v<V, Lanes<double, 2>>) return kIsMax ? vmaxq_f64(a, b) : vminq_f64(a, b);
#endif
    return std::conditional_t<kReduction == Reduction::kMax, Max, Min>::combine(a, b);
  } else if constexpr (kReduction == Reduction::kMax) {
    return a > b ? a : b;
  } else {
    return a < b ? a : b;
  }
}

template <typename T>
using InRegister = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

template <typename T>
JGATHER_INLINE inline T* register_at(const Block& block, uint32_t offset) {
  return reinterpret_cast<T*>(block.registers + offset);
}

template <typename T>
struct Tag {
  using Type = T;
};

// Gives `find(Tag<T>{})`, compiled only for the types in `kTypes`.
template <int kTypes, typename Result = Loop, typename Find>
Result for_type(Type type, Find find) {
  Result found = nullptr;
  const auto offer = [&](auto bit, auto tag) {
    if constexpr (kTypes >> decltype(bit)::value & 1) {
      if (static_cast<int>(type) == bit) found = find(tag);
    }
  };
  offer(std::integral_constant<int, 0>{}, Tag<float>{});
  offer(std::integral_constant<int, 1>{}, Tag<double>{});
  offer(std::integral_constant<int, 2>{}, Tag<int32_t>{});
  offer(std::integral_constant<int, 3>{}, Tag<uint32_t>{});
  offer(std::integral_constant<int, 4>{}, Tag<int64_t>{});
  offer(std::integral_constant<int, 5>{}, Tag<uint64_t>{});
  offer(std::integral_constant<int, 6>{}, Tag<uint8_t>{});
  offer(std::integral_constant<int, 7>{}, Tag<uint16_t>{});
  return found;
}

}  // namespace
}  // namespace jgather::programs
