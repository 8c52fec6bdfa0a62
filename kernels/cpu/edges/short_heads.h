// Terms whose heads are so short that one vector spans several, each with its own weight.
#pragma once

#include <algorithm>

#include "terms.h"

namespace jgather {
namespace {

constexpr int64_t kLongestShortHead = 32;

struct ByShortHead {};

inline bool has_short_heads(const EdgeProblem& problem) {
  return problem.heads > 1 && problem.repeats == 1 && problem.head_width > 1 &&
         problem.head_width <= kLongestShortHead;
}

// Finds the weight of each of N columns. They span at most eight heads, if pairs are not cut in two.
template <int N>
class SpreadWeights {
 public:
  SpreadWeights() = default;

  JGATHER_INLINE SpreadWeights(const Terms& terms, int64_t column) {
    // Eight weights are read at once. A lane that is masked off would still wait for its cache line.
    const int32_t first =
        std::min<int64_t>(terms.by_head_width.divide(column), std::max<int64_t>(terms.heads - 8, 0));
    const int32_t within = column - first * terms.head_width;
    first_ = static_cast<const float*>(terms.weights) + first;
    for (int lane = 0; lane < kCount; ++lane) heads_[lane] = lane < N ? within + lane : within;
    // Exact, since the dividends are small.
    heads_ = heads_ * static_cast<int32_t>(terms.by_head_width.divide(1 << 16) + 1) >> 16;
#ifdef __AVX2__
    is_head_ = (__m256i)(Vector<int32_t, 8>{0, 1, 2, 3, 4, 5, 6, 7} < static_cast<int32_t>(terms.heads));
#endif
  }

  // For the edge whose weights begin at `place`.
  JGATHER_INLINE Vector<float, N> at(int64_t place) const {
    const float* const own = first_ + place;
#ifdef __AVX2__
    const __m256 weights = _mm256_maskload_ps(own, is_head_);
    if constexpr (N == 16) {
      return _mm512_maskz_permutexvar_ps(0xffff, (__m512i)heads_, _mm512_castps256_ps512(weights));
    } else if constexpr (N == 8) {
      return _mm256_permutevar8x32_ps(weights, (__m256i)heads_);
    } else {
      return _mm256_castps256_ps128(
          _mm256_permutevar8x32_ps(weights, _mm256_castsi128_si256((__m128i)heads_)));
    }
#else
    return Vector<float, N>{own[heads_[0]], own[heads_[1]], own[heads_[2]], own[heads_[3]]};
#endif
  }

 private:
  static constexpr int kCount = N < 4 ? 4 : N;

  const float* first_;
  Vector<int32_t, N> heads_{};  // Of each lane, counted from `first_`.
#ifdef __AVX2__
  __m256i is_head_;
#endif
};

// Calls `visit(lanes, column, index, target, coming_target, term)` for vectors that cover the links' rows.
// All the links take a strip of columns in turn, whose lanes' heads are found once.
template <typename T, typename Visit>
JGATHER_INLINE inline void for_each_short_term(const Terms& terms, Links links, Visit visit) {
  constexpr int64_t kStrip = 32;  // Vectors.
  const T* const source = static_cast<const T*>(terms.source);
  const int64_t width = terms.width, ahead = lookahead(width * sizeof(float));
  const auto take_strip = [&](auto lanes, int64_t begin, int64_t vectors) JGATHER_INLINE {
    SpreadWeights<lanes()> weights[kStrip];
    for (int64_t k = 0; k < vectors; ++k) weights[k] = {terms, begin + k * lanes()};
    for (const Link* own = links.data; own < links.data + links.count; ++own) {
      const Link link = *own, coming = own[ahead];
      for (int64_t k = 0, at = begin; k < vectors; ++k, at += lanes()) {
        prefetch(source + coming.source * width + at);
        const auto values = load<lanes()>(source + link.source * width + at);
        visit(lanes, at, own - links.data, link.target, coming.target,
              values * weights[k].at(link.edge * terms.weights_step));
      }
    }
  };
  const int64_t vectors = width / kLanes<T>;
  for (int64_t k = 0; k < vectors; k += kStrip)
    take_strip(std::integral_constant<int, kLanes<T>>{}, k * kLanes<T>, std::min(kStrip, vectors - k));
  for_each_leftover<kLanes<T> / 2>(vectors * kLanes<T>, width,
                                   [&](auto lanes, int64_t at) JGATHER_INLINE { take_strip(lanes, at, 1); });
}

}  // namespace
}  // namespace jgather
