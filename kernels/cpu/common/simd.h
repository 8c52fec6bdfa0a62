// Vectors of the widest kind that the including file is compiled for, with half-precision conversions.
//
// Everything here has internal linkage, so that the linker cannot swap in a copy that was compiled for
// instructions which the machine lacks.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "types.h"

#ifdef __AVX2__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define JGATHER_INLINE __attribute__((always_inline))

namespace jgather {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

struct Bfloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <typename T>
constexpr bool kIsHalf = std::is_same_v<T, Bfloat16> || std::is_same_v<T, Float16>;

// An integer that is read as a float.
template <typename Integer>
struct AsFloat {
  using Stored = Integer;
  Integer value;
};

template <typename T>
constexpr bool kIsAsFloat = std::is_class_v<T> && !kIsHalf<T>;

// The type in which arithmetic on T is done.
template <typename T>
using Wide = std::conditional_t<std::is_class_v<T>, float, T>;

template <typename T, int kBytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kBytes)));
};

// Room for N elements. A few elements still get a whole register, so that comparisons need no branch.
template <typename T, int N>
using Vector = typename VectorOf<T, (N * sizeof(T) < 16 ? 16 : N * sizeof(T))>::Type;

template <typename T, int N>
JGATHER_INLINE inline Vector<T, N> load_bits(const void* from) {
  constexpr int kBytes = N * sizeof(T);
  if constexpr (kBytes >= 16) {
    Vector<T, N> vector;
    std::memcpy(&vector, from, kBytes);
    return vector;
  } else {
    using Word = std::conditional_t<kBytes == 8, uint64_t, uint32_t>;
    Word word = 0;
    std::memcpy(&word, from, kBytes);
    return (Vector<T, N>)Vector<Word, 1>{word};
  }
}

template <int N>
JGATHER_INLINE inline Vector<uint32_t, N> zero_extend(Vector<uint16_t, N> halves) {
  using Words = Vector<uint32_t, N>;
#ifdef __AVX2__
  if constexpr (N <= 4) return (Words)_mm_cvtepu16_epi32((__m128i)halves);
  if constexpr (N == 8) return (Words)_mm256_cvtepu16_epi32((__m128i)halves);
  if constexpr (N == 16) return (Words)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)halves);
#elif defined(__aarch64__)
  return (Words)vmovl_u16(vget_low_u16(halves));
#else
  return __builtin_convertvector((VectorOf<uint16_t, 8>::Type)((Vector<uint64_t, 2>)halves)[0], Words);
#endif
}

template <int N>
JGATHER_INLINE inline Vector<float, N> widen_float16(Vector<uint16_t, N> halves) {
#ifdef __AVX2__
  if constexpr (N <= 4) return _mm_cvtph_ps((__m128i)halves);
  if constexpr (N == 8) return _mm256_cvtph_ps((__m128i)halves);
  if constexpr (N == 16) return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves);
#elif defined(__aarch64__)
  return vcvt_f32_f16(vreinterpret_f16_u16(vget_low_u16(halves)));
#else
  using Words = Vector<uint32_t, N>;
  using Floats = Vector<float, N>;
  const Words bits = zero_extend<N>(halves), magnitude = (bits & 0x7fff) << 13;
  // The product moves the exponent's bias from 15 to 127, and normalises subnormals.
  const Words finite = (Words)((Floats)magnitude * 0x1p112f);
  return (Floats)((magnitude >= 0x7c00 << 13 ? magnitude | 0x7f800000 : finite) | (bits & 0x8000) << 16);
#endif
}

template <int N>
JGATHER_INLINE inline auto truncate(Vector<uint32_t, N> words) {
  return __builtin_convertvector(words, typename VectorOf<uint16_t, sizeof(words) / 2>::Type);
}

template <int N>
JGATHER_INLINE inline auto round_to_bfloat16(Vector<float, N> floats) {
  const auto bits = (Vector<uint32_t, N>)floats;
  return truncate<N>((floats == floats ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) >> 16);
}

template <int N>
JGATHER_INLINE inline auto round_to_float16(Vector<float, N> floats) {
#ifdef __AVX2__
  if constexpr (N <= 4) return _mm_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT);
  if constexpr (N == 8) return _mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT);
  if constexpr (N == 16) return _mm512_maskz_cvtps_ph(0xffff, floats, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  return vreinterpret_u16_f16(vcvt_f16_f32(floats));
#else
  using Words = Vector<uint32_t, N>;
  const Words bits = (Words)floats, magnitude = bits & 0x7fffffff;
  // Floats near 0.5 are spaced like float16's subnormals, so the addition does the rounding.
  const Words subnormal = (Words)((Vector<float, N>)magnitude + 0.5f) - 0x3f000000;
  const Words normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words nan = (magnitude >> 13 & 0x3ff) | 0x7e00, infinity = Words{} + 0x7c00;
  const Words small = magnitude < 0x38800000 ? subnormal : normal, large = floats == floats ? infinity : nan;
  return truncate<N>((magnitude < 0x47800000 ? small : large) | (bits >> 16 & 0x8000));
#endif
}

template <int N, typename Integer>
JGATHER_INLINE inline Vector<int32_t, N> extend_integers(Vector<Integer, N> integers) {
  using Words = Vector<int32_t, N>;
  Words words;
  if constexpr (sizeof(Integer) == 4) {
    words = integers;
  } else {
#ifdef __AVX2__
    const auto bytes = (__m128i)integers;
    constexpr bool kSigned = std::is_signed_v<Integer>;
    if constexpr (N <= 4) words = (Words)(kSigned ? _mm_cvtepi8_epi32(bytes) : _mm_cvtepu8_epi32(bytes));
    if constexpr (N == 8)
      words = (Words)(kSigned ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
    if constexpr (N == 16) {
      words = (Words)(kSigned ? _mm512_maskz_cvtepi8_epi32(0xffff, bytes)
                              : _mm512_maskz_cvtepu8_epi32(0xffff, bytes));
    }
#elif defined(__aarch64__)
    if constexpr (std::is_signed_v<Integer>) {
      words = vmovl_s16(vget_low_s16(vmovl_s8(vget_low_s8(integers))));
    } else {
      words = (Words)vmovl_u16(vget_low_u16(vmovl_u8(vget_low_u8(integers))));
    }
#else
    words = Words{integers[0], integers[1], integers[2], integers[3]};
#endif
  }
  return words;
}

template <int N, typename Integer>
JGATHER_INLINE inline Vector<float, N> widen_integers(Vector<Integer, N> integers) {
  return __builtin_convertvector((extend_integers<N, Integer>(integers)), Vector<float, N>);
}

// N elements, widened. N is a power of two that fits a register.
template <int N, typename T>
JGATHER_INLINE inline Vector<Wide<T>, N> load(const T* from) {
  if constexpr (std::is_same_v<T, Bfloat16>) {
    return (Vector<float, N>)(zero_extend<N>(load_bits<uint16_t, N>(from)) << 16);
  } else if constexpr (std::is_same_v<T, Float16>) {
    return widen_float16<N>(load_bits<uint16_t, N>(from));
  } else if constexpr (kIsAsFloat<T>) {
    return widen_integers<N, typename T::Stored>(load_bits<typename T::Stored, N>(from));
  } else {
    return load_bits<T, N>(from);
  }
}

// The first N elements, rounded to nearest even.
template <int N, typename T>
JGATHER_INLINE inline void store(T* to, Vector<Wide<T>, N> vector) {
  const auto write = [to](auto bits) JGATHER_INLINE { std::memcpy(to, &bits, N * sizeof(T)); };
  if constexpr (std::is_same_v<T, Bfloat16>) {
    write(round_to_bfloat16<N>(vector));
  } else if constexpr (std::is_same_v<T, Float16>) {
    write(round_to_float16<N>(vector));
  } else {
    write(vector);
  }
}

// Three elements in one vector, with no access to a fourth.
template <typename T>
JGATHER_INLINE inline auto load_three(const T* from) {
  auto three = load<2>(from);
  three[2] = load<1>(from + 2)[0];
  return three;
}

template <typename W>
JGATHER_INLINE inline void store_three(W* to, Vector<W, 4> three) {
  store<2>(to, three);
  to[2] = three[2];
}

template <typename T>
constexpr int kLanes = kVectorBytes / sizeof(Wide<T>);

// Writes a lane of each vector in turn.
JGATHER_INLINE inline void store_interleaved(float* to, Vector<float, kLanes<float>> even,
                                             Vector<float, kLanes<float>> odd) {
  constexpr int N = kLanes<float>;
#if defined(__AVX512F__)
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  store<N>(to, _mm512_permutex2var_ps(even, low, odd));
  store<N>(to + N, _mm512_permutex2var_ps(even, _mm512_add_epi32(low, _mm512_set1_epi32(8)), odd));
#elif defined(__AVX2__)
  const __m256 low = _mm256_unpacklo_ps(even, odd), high = _mm256_unpackhi_ps(even, odd);
  store<N>(to, _mm256_permute2f128_ps(low, high, 0x20));
  store<N>(to + N, _mm256_permute2f128_ps(low, high, 0x31));
#else
  store<N>(to, Vector<float, N>{even[0], odd[0], even[1], odd[1]});
  store<N>(to + N, Vector<float, N>{even[2], odd[2], even[3], odd[3]});
#endif
}

// How many elements a step takes, and whether they may begin a cache line, which is then worth a prefetch.
template <int N, bool kStarts = true>
struct StepOf : std::integral_constant<int, N> {
  static constexpr bool kStartsLine = kStarts;
};

template <int N, typename Step>
JGATHER_INLINE inline void for_each_leftover(int64_t at, int64_t count, Step step) {
  if constexpr (N > 0) {
    if (count & N) step(StepOf<N>{}, at);
    for_each_leftover<N / 2>(at + (count & N), count, step);
  }
}

// Covers [0, count) with calls `step(lanes, at)`, where `lanes` is a compile-time constant: whole vectors
// of Wide<T>, and then ever smaller parts of one.
template <typename T, typename Step>
JGATHER_INLINE inline void for_each_vector(int64_t count, Step step) {
  int64_t at = 0;
  for (; at + kLanes<T> <= count; at += kLanes<T>) step(StepOf<kLanes<T>>{}, at);
  if (at < count) for_each_leftover<kLanes<T> / 2>(at, count, step);
}

template <typename T>
constexpr int kLanesInLine = kCacheLine / sizeof(Wide<T>);

template <typename T, typename Step>
JGATHER_INLINE inline void for_each_in_line(int64_t at, Step step) {
  step(StepOf<kLanes<T>>{}, at);
#pragma GCC unroll 4
  for (int next = kLanes<T>; next < kLanesInLine<T>; next += kLanes<T>)
    step(StepOf<kLanes<T>, false>{}, at + next);
}

// As `for_each_vector`, for steps that prefetch. Asking for a line more than once is slow.
template <typename T, typename Step>
JGATHER_INLINE inline void for_each_vector_by_line(int64_t count, Step step) {
  int64_t at = 0;
  for (; at + kLanesInLine<T> <= count; at += kLanesInLine<T>) for_each_in_line<T>(at, step);
  if (at == count) return;
  for (; kVectorBytes < kCacheLine && at + kLanes<T> <= count; at += kLanes<T>) step(StepOf<kLanes<T>>{}, at);
  for_each_leftover<kLanes<T> / 2>(at, count, step);
}

}  // namespace
}  // namespace jgather
