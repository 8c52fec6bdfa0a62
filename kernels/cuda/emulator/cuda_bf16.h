// CUDA's rounding to bfloat16: to nearest, ties to even.
#pragma once

#include "cuda_runtime.h"

inline uint16_t __float2bfloat16_rn(float x) {
  const uint32_t bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline uint16_t __bfloat16_as_ushort(uint16_t bits) { return bits; }
