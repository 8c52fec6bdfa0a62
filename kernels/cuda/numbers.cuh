// The floating-point formats, and vectors of them that move in one load or store.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

namespace jgather::gpu {

constexpr int kVectorBytes = 16;
constexpr int kLongestVector = kVectorBytes / 2;

enum class Dtype { kFloat32, kBfloat16, kFloat16 };

constexpr int BytesOf(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

struct Float32 {
  static constexpr int kBytes = 4;
  __device__ static float Widen(uint32_t bits) { return __uint_as_float(bits); }
  __device__ static uint32_t Round(float x) { return __float_as_uint(x); }
};

// `Widen` reads only the low half of `bits` in both half formats.
struct Bfloat16 {
  static constexpr int kBytes = 2;
  __device__ static float Widen(uint32_t bits) { return __uint_as_float(bits << 16); }
  __device__ static uint32_t Round(float x) { return __bfloat16_as_ushort(__float2bfloat16_rn(x)); }
};

struct Float16 {
  static constexpr int kBytes = 2;
  __device__ static float Widen(uint32_t bits) { return __half2float(__ushort_as_half(uint16_t(bits))); }
  __device__ static uint32_t Round(float x) { return __half_as_ushort(__float2half_rn(x)); }
};

// N adjacent numbers. They stay in whole words until used: an array of halves would be unpacked right after
// its load, and the thread would wait there instead of issuing its next load.
template <class Format, int N>
class Vector {
  static constexpr int kBytes = N * Format::kBytes;
  using Word = std::conditional_t<kBytes == 2, uint16_t, uint32_t>;
  static constexpr int kPerWord = sizeof(Word) / Format::kBytes;

 public:
  __device__ static Vector Rounded(const float (&numbers)[N]) {
    Vector vector{};
#pragma unroll
    for (int i = 0; i < N; ++i) vector.words_[i / kPerWord] |= Format::Round(numbers[i]) << i % kPerWord * 16;
    return vector;
  }

  __device__ void AddTo(float (&sums)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] += (*this)[i];
  }

  __device__ float operator[](int i) const {
    return Format::Widen(words_[i / kPerWord] >> i % kPerWord * 16);
  }

 private:
  alignas(kBytes < kVectorBytes ? kBytes : kVectorBytes) Word words_[N / kPerWord];
};

template <int N>
__device__ void Fill(float (&sums)[N], float value) {
#pragma unroll
  for (int i = 0; i < N; ++i) sums[i] = value;
}

// Calls `visit(Format{})`.
template <class Visit>
void WithFormat(Dtype dtype, Visit visit) {
  switch (dtype) {
    case Dtype::kFloat32:
      return visit(Float32{});
    case Dtype::kBfloat16:
      return visit(Bfloat16{});
    case Dtype::kFloat16:
      return visit(Float16{});
  }
}

// Calls `visit(std::integral_constant<int, length>{})` for a power of two `length` up to kMost.
template <int kMost, class Visit>
void WithLength(int length, Visit visit) {
  if constexpr (kMost > 1) {
    if (length < kMost) return WithLength<kMost / 2>(length, visit);
  }
  visit(std::integral_constant<int, kMost>{});
}

// The longest vector, up to the power of two `most`, that cuts rows of `width` into aligned slices.
constexpr int VectorLength(int64_t width, int most) {
  while (width % most != 0) most /= 2;
  return most;
}

}  // namespace jgather::gpu
