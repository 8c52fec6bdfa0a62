// Masks with a bit for each element of a row, lowest bit first.
#pragma once

#include "simd.h"

namespace jgather {
namespace {

// `term`, with zeros in the lanes whose bit is clear.
template <int N, typename V>
JGATHER_INLINE inline V under_mask(const uint8_t* mask, int64_t column, V term) {
  // Only bytes that hold one of the N bits are read. If one is read twice, its second copy goes unused.
  uint32_t bits = mask[column >> 3];
  if (N > 1) bits |= mask[(column + (N > 8 ? 8 : N - 1)) >> 3] << 8;
  if (N > 8) bits |= mask[(column + N - 1) >> 3] << 16;
  using Bits = decltype(term == term);
  Bits own_bit;
  for (size_t lane = 0; lane < sizeof(V) / sizeof(term[0]); ++lane) own_bit[lane] = 1 << lane;
  return (own_bit & static_cast<int32_t>(bits >> (column & 7))) != 0 ? term : V{};
}

}  // namespace
}  // namespace jgather
