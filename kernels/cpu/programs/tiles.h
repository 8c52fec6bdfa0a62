// Turns rows into registers and back, four columns of 32 bits at a time.
#pragma once

#include "common/memory.h"
#include "lanes.h"

namespace jgather::programs {
namespace {

using Quad = Lanes<float, 4>;

#ifdef __AVX2__
constexpr int kTileEdges = 8;
#else
constexpr int kTileEdges = 4;
#endif

// Four columns of kTileEdges rows. Before a transposition each strip is a column, and after it strip `i`
// has the quads of rows `i` and `i + 4`; or the other way round.
using Strip = Lanes<float, kTileEdges>;

JGATHER_INLINE inline void transpose(Strip (&strips)[4]) {
  auto& [a, b, c, d] = strips;
#ifdef __AVX2__
  const Strip ab_low = _mm256_unpacklo_ps(a, b), ab_high = _mm256_unpackhi_ps(a, b);
  const Strip cd_low = _mm256_unpacklo_ps(c, d), cd_high = _mm256_unpackhi_ps(c, d);
  a = _mm256_shuffle_ps(ab_low, cd_low, 0x44);
  b = _mm256_shuffle_ps(ab_low, cd_low, 0xee);
  c = _mm256_shuffle_ps(ab_high, cd_high, 0x44);
  d = _mm256_shuffle_ps(ab_high, cd_high, 0xee);
#else
  const Strip ab_low{a[0], b[0], a[1], b[1]}, ab_high{a[2], b[2], a[3], b[3]};
  const Strip cd_low{c[0], d[0], c[1], d[1]}, cd_high{c[2], d[2], c[3], d[3]};
  a = Strip{ab_low[0], ab_low[1], cd_low[0], cd_low[1]};
  b = Strip{ab_low[2], ab_low[3], cd_low[2], cd_low[3]};
  c = Strip{ab_high[0], ab_high[1], cd_high[0], cd_high[1]};
  d = Strip{ab_high[2], ab_high[3], cd_high[2], cd_high[3]};
#endif
}

// Reads no further than the first N elements.
template <int N>
JGATHER_INLINE inline Quad read_quad(const float* from) {
  if constexpr (N == 3) {
    Quad quad = load_bits<float, 2>(from);
    quad[2] = read<float>(from + 2);
    return quad;
  } else {
    return load_bits<float, N>(from);
  }
}

// N columns of rows `i` and `i + 4`.
template <int N>
JGATHER_INLINE inline Strip read_strip(const float* const* rows, int i, int column) {
#ifdef __AVX2__
  return _mm256_set_m128(read_quad<N>(rows[i + 4] + column), read_quad<N>(rows[i] + column));
#else
  return read_quad<N>(rows[i] + column);
#endif
}

// The quad of one row, from a transposed tile.
JGATHER_INLINE inline Quad quad_of(const Strip (&strips)[4], int row) {
#ifdef __AVX2__
  return row < 4 ? _mm256_castps256_ps128(strips[row]) : _mm256_extractf128_ps(strips[row - 4], 1);
#else
  return strips[row];
#endif
}

// Of an array that is taken in order. The processor sees no stream there, with so much work between blocks.
template <int kColumns, typename T>
JGATHER_INLINE inline void fetch_after(const T* block) {
  constexpr size_t kBytes = kBlockEdges * kColumns * sizeof(T), kBlocksAhead = 4;
  for (size_t at = 0; at < kBytes; at += kCacheLine) prefetch(block, kBlocksAhead * kBytes + at);
}

// Gives the function for the number of columns, if the tiles have one. The compiler asks for no others.
template <typename Function, typename Find>
Function for_columns(int columns, Function otherwise, Find find) {
  switch (columns) {
    case 1:
      return find(std::integral_constant<int, 1>{});
    case 2:
      return find(std::integral_constant<int, 2>{});
    case 3:
      return find(std::integral_constant<int, 3>{});
    case 4:
      return find(std::integral_constant<int, 4>{});
    case 8:
      return find(std::integral_constant<int, 8>{});
    case 16:
      return find(std::integral_constant<int, 16>{});
    default:
      return otherwise;
  }
}

// Likewise for a scaled scatter, which has 4, 8 or 16.
template <typename Find>
auto for_scaled_columns(int columns, Find find) {
  if (columns == 4) return find(std::integral_constant<int, 4>{});
  return columns == 8 ? find(std::integral_constant<int, 8>{}) : find(std::integral_constant<int, 16>{});
}

}  // namespace
}  // namespace jgather::programs
