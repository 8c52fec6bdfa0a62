// CUDA's float16 conversions, through the compiler's own type.
#pragma once

#include <cstdint>

inline float __half2float(_Float16 x) { return x; }
inline _Float16 __float2half_rn(float x) { return _Float16(x); }
inline _Float16 __ushort_as_half(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }
inline uint16_t __half_as_ushort(_Float16 x) { return __builtin_bit_cast(uint16_t, x); }
