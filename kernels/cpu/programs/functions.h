// Rounding and transcendental functions of vectors of floats. They use no fused or approximate instruction,
// so every instruction set gives the same bits, and they expect subnormal numbers to be flushed.
#pragma once

#include <cmath>

#include "lanes.h"

namespace jgather::programs {
namespace {

template <typename V>
constexpr bool kIsSingle = sizeof(Element<V>) == 4;

template <typename V>
constexpr int kMantissaBits = kIsSingle<V> ? 23 : 52;

template <typename V>
constexpr int kExponentBias = kIsSingle<V> ? 127 : 1023;

template <typename V>
constexpr Element<V> kInfinity = std::numeric_limits<Element<V>>::infinity();

// From here on, all floats are integers.
template <typename V>
constexpr Element<V> kAllIntegers = uint64_t{1} << kMantissaBits<V>;

template <typename V>
JGATHER_INLINE inline V magnitude(V x) {
  return (V)((Bits<V>)x & ~(Bits<V>)(-V{}));
}

template <typename V>
JGATHER_INLINE inline V with_sign_of(V sign, V positive) {
  return (V)((Bits<V>)positive | ((Bits<V>)sign & (Bits<V>)(-V{})));
}

// Replaces the lanes of `usual` that `is_rare` marks with a function from the C library.
template <typename V, typename Mask, typename Function, typename... Operands>
JGATHER_INLINE inline V except_where(Mask is_rare, V usual, Function function, Operands... operands) {
  for (uint32_t lanes = lane_bits(is_rare); __builtin_expect(lanes != 0, 0); lanes &= lanes - 1) {
    const int lane = __builtin_ctz(lanes);
    usual[lane] = function(static_cast<double>(operands[lane])...);
  }
  return usual;
}

enum Direction { kToEven, kDown, kUp };  // As x86 numbers them.

template <Direction kDirection, typename V>
JGATHER_INLINE inline V rounded(V x) {
#if defined(__AVX512F__)
  if constexpr (kIsSingle<V>) {
    return _mm512_maskz_roundscale_ps(0xffff, x, kDirection | _MM_FROUND_NO_EXC);
  } else {
    return _mm512_maskz_roundscale_pd(0xff, x, kDirection | _MM_FROUND_NO_EXC);
  }
#elif defined(__AVX2__)
  if constexpr (kIsSingle<V>) {
    return _mm256_round_ps(x, kDirection | _MM_FROUND_NO_EXC);
  } else {
    return _mm256_round_pd(x, kDirection | _MM_FROUND_NO_EXC);
  }
#else
  V nearest = with_sign_of(x, magnitude(x) + kAllIntegers<V> - kAllIntegers<V>);
  if constexpr (kDirection == kDown) nearest = nearest > x ? nearest - 1 : nearest;
  if constexpr (kDirection == kUp) nearest = nearest < x ? nearest + 1 : nearest;
  return magnitude(x) < kAllIntegers<V> ? with_sign_of(x, nearest) : x;
#endif
}

template <typename V>
JGATHER_INLINE inline V square_root(V x) {
#if defined(__AVX512F__)
  if constexpr (kIsSingle<V>) {
    return _mm512_maskz_sqrt_ps(0xffff, x);
  } else {
    return _mm512_maskz_sqrt_pd(0xff, x);
  }
#elif defined(__AVX2__)
  if constexpr (kIsSingle<V>) {
    return _mm256_sqrt_ps(x);
  } else {
    return _mm256_sqrt_pd(x);
  }
#elif defined(__aarch64__)
  if constexpr (kIsSingle<V>) {
    return vsqrtq_f32(x);
  } else {
    return vsqrtq_f64(x);
  }
#else
  for (int lane = 0; lane < kCount<V>; ++lane) x[lane] = std::sqrt(x[lane]);
  return x;
#endif
}

// Exact, as `fmod` is.
template <typename V>
JGATHER_INLINE inline V float_remainder(V a, V b) {
  const V divisor = magnitude(b);
  V rest = magnitude(a);
  // Periodic boundaries seldom need more than one subtraction. Each is exact, being within a factor of two.
  if (__builtin_expect(lane_bits(rest >= divisor + divisor) != 0, 0)) {
    for (Element<V> multiple = 256; multiple > 1; multiple /= 2) {
      const V part = divisor * multiple;
      rest = ((rest >= part) & (rest < part + part)) ? rest - part : rest;
    }
  }
  const V usual = with_sign_of(a, rest >= divisor ? rest - divisor : rest);
  return except_where(
      ~(rest < divisor + divisor), usual, [](double x, double y) { return std::fmod(x, y); }, a, b);
}

// By the bits, since a comparison would take a subnormal number for 0.
template <typename V>
JGATHER_INLINE inline V next_after(V from, V towards) {
  const auto rank = [](V x) JGATHER_INLINE {
    const SignedBits<V> size = (SignedBits<V>)magnitude(x);
    return (SignedBits<V>)x < 0 ? -size : size;
  };
  const SignedBits<V> start = rank(from), goal = rank(towards);
  const V moved = (V)((start < goal) == (start > 0) ? (Bits<V>)from + 1 : (Bits<V>)from - 1);
  const V next = start == goal ? towards : start == 0 ? with_sign_of(towards, (V)(Bits<V>{} + 1)) : moved;
  return ((from == from) & (towards == towards)) ? next : from + towards;
}

constexpr double inverse_factorial(int n) { return n < 2 ? 1 : inverse_factorial(n - 1) / n; }

// The coefficients of power series.
struct Exponential {  // (exp(x) - 1 - x) / x^2
  static constexpr double at(int n) { return inverse_factorial(n + 2); }
};
struct Sine {  // (x - sin(x)) / x^3, in -x^2
  static constexpr double at(int n) { return inverse_factorial(2 * n + 3); }
};
struct Cosine {  // (1 - cos(x)) / x^2, in -x^2
  static constexpr double at(int n) { return inverse_factorial(2 * n + 2); }
};
struct InverseTanh {  // 2 (atanh(x) - x) / x^3, in x^2
  static constexpr double at(int n) { return 2.0 / (2 * n + 3); }
};

template <typename Series, int kTerms, int kFirst = 0, typename V>
JGATHER_INLINE inline V sum_series(V x) {
  constexpr Element<V> kCoefficient = Series::at(kFirst);
  if constexpr (kFirst + 1 == kTerms) {
    return splat<V>(kCoefficient);
  } else {
    return sum_series<Series, kTerms, kFirst + 1>(x) * x + kCoefficient;
  }
}

// Log 2 in two parts. The first is so short that its product with an exponent is exact.
template <typename V>
constexpr Element<V> kLog2High = kIsSingle<V> ? 0x1.62e4p-1 : 0x1.62e42feep-1;
template <typename V>
constexpr Element<V> kLog2Low = kIsSingle<V> ? 0x1.7f7d1cf79abcap-20 : 0x1.a39ef35793c76p-33;

// The nearest integer to a small number, both as a float and in two's complement.
template <typename V>
struct Nearest {
  JGATHER_INLINE explicit Nearest(V x) {
    const V shift = splat<V>(kAllIntegers<V> * 3 / 2), shifted = x + shift;
    value = shifted - shift;
    bits = (Bits<V>)shifted - (Bits<V>)shift;
  }

  V value;
  Bits<V> bits;
};

// exp(x) = (1 + fraction) * 2^exponent, with x first clipped to where the result is neither 0 nor infinite.
template <typename V>
struct SplitExponential {
  JGATHER_INLINE SplitExponential(V x, Element<V> least) {
    constexpr Element<V> kMost = kIsSingle<V> ? 89 : 710, kLog2OfE = 1.4426950408889634;
    x = x < least ? splat<V>(least) : x;
    x = x > kMost ? splat<V>(kMost) : x;
    const Nearest<V> n(x * kLog2OfE);
    const V rest = x - n.value * kLog2High<V> - n.value * kLog2Low<V>;
    fraction = rest + rest * rest * sum_series<Exponential, kIsSingle<V> ? 6 : 12>(rest);
    exponent = n.bits;
  }

  V fraction;
  Bits<V> exponent;
};

template <typename V>
JGATHER_INLINE inline V exponential(V x) {
  const SplitExponential<V> split(x, kIsSingle<V> ? -88 : -709);
  // Two factors, since the power of two itself may be out of range.
  const Bits<V> both = split.exponent + 2 * kExponentBias<V>, first = both >> 1;
  return (split.fraction + 1) * (V)(first << kMantissaBits<V>)*(V)((both - first) << kMantissaBits<V>);
}

template <typename V>
JGATHER_INLINE inline V exponential_minus_one(V x) {
  constexpr Element<V> kHalf = 0.5, kTiny = 1e-20;
  const SplitExponential<V> split(x, -50);
  const V half_power = (V)((split.exponent + (kExponentBias<V> - 1)) << kMantissaBits<V>);
  return magnitude(x) < kTiny ? x : (half_power * split.fraction + (half_power - kHalf)) * 2;
}

template <typename V>
JGATHER_INLINE inline V hyperbolic_tangent(V x) {
  const V size = magnitude(x), grown = exponential_minus_one(size > 20 ? splat<V>(40) : size + size);
  return with_sign_of(x, grown / (grown + 2));
}

template <typename V>
JGATHER_INLINE inline V logarithm(V x) {
  // x = (1 + f) * 2^exponent, with 1 + f within a factor of sqrt(2) of 1.
  const Bits<V> one = (Bits<V>)splat<V>(1), least = (Bits<V>)splat<V>(0.7071067811865476);
  const Bits<V> biased = ((Bits<V>)x + (one - least)) >> kMantissaBits<V>;
  const V f = (V)((Bits<V>)x - (biased << kMantissaBits<V>)+one) - 1;
  const V exponent = (V)(biased | (Bits<V>)splat<V>(kAllIntegers<V>)) - (kAllIntegers<V> + kExponentBias<V>);
  // log(1 + f) = 2 atanh(s), and 2 s = f - s f.
  const V s = f / (f + 2), square = s * s;
  const V tail = square * sum_series<InverseTanh, kIsSingle<V> ? 4 : 10>(square);
  const V usual = exponent * kLog2High<V> + (f - (s * (f - tail) - exponent * kLog2Low<V>));
  const V not_positive = x == 0 ? splat<V>(-kInfinity<V>) : splat<V>(NAN);
  return x > 0 ? (x < kInfinity<V> ? usual : x) : not_positive;
}

template <typename V>
JGATHER_INLINE inline V logarithm_of_one_plus(V x) {
  const V sum = x + 1, lost = (x - (sum - 1)) / sum;
  return sum == 1 ? x : logarithm(sum) + (lost == lost ? lost : V{});
}

// sin(x + kQuarterTurns * pi / 2), computed in float64 to the precision of the operand.
template <int kQuarterTurns, typename V>
JGATHER_INLINE inline V sine(V operand) {
  using Doubles = Lanes<double, kCount<V>>;
  // Pi / 2 in three parts, of which the first two have exact products with integers below 2^20.
  constexpr double kParts[] = {0x1.921fb544p+0, 0x1.0b4611a6p-34, 0x1.3198a2e037073p-69};
  constexpr int kTerms = kIsSingle<V> ? 4 : 8;
  const Doubles x = convert<double>(operand);
  const Nearest<Doubles> n(x * 0.6366197723675814);
  const Doubles rest = x - n.value * kParts[0] - n.value * kParts[1] - n.value * kParts[2];
  const Doubles square = -(rest * rest);
  const Doubles odd = rest * (1 + square * sum_series<Sine, kTerms>(square));
  const Doubles even = 1 + square * sum_series<Cosine, kTerms>(square);
  const Bits<Doubles> quadrant = n.bits + kQuarterTurns;
  const Doubles usual = (Doubles)((Bits<Doubles>)((quadrant & 1) == 0 ? odd : even) ^ (quadrant >> 1 << 63));
  const auto exact = [](double angle) { return kQuarterTurns ? std::cos(angle) : std::sin(angle); };
  return convert<Element<V>>(except_where(magnitude(x) > 1e6, usual, exact, x));
}

// The rest are for float32, and are computed in float64.

struct ScaledErfc {  // erfc(x) exp(x^2) / t, in t = 3 / (3 + x). It interpolates at Chebyshev's points.
  static constexpr double kCoefficients[] = {
      0.188032051154, 0.188758175583,  0.170823788727, 0.194970990546,  -0.0101758271031,
      0.419043382478, -0.460040470729, 0.550012529078, -0.298282279108, 0.0568576610051};
  static constexpr double at(int n) { return kCoefficients[n]; }
};
struct Erf {  // erf(x) / x, in -x^2
  static constexpr double at(int n) { return 1.1283791670955126 * inverse_factorial(n) / (2 * n + 1); }
};

template <bool kIsComplement, typename V>
JGATHER_INLINE inline V error_function(V operand) {
  const auto x = convert<double>(operand), size = magnitude(x), t = 3 / (3 + size);
  const auto tail = exponential(-(x * x)) * t * sum_series<ScaledErfc, 10>(t);
  if constexpr (kIsComplement) return convert<float>(x < 0 ? 2 - tail : tail);
  return convert<float>(size < 0.5 ? x * sum_series<Erf, 7>(-(x * x)) : with_sign_of(x, 1 - tail));
}

template <typename V>
JGATHER_INLINE inline V power(V base, V exponent) {
  const auto x = convert<double>(base), y = convert<double>(exponent), product = y * logarithm(x);
  const auto exact = [](double a, double b) { return std::pow(a, b); };
  return convert<float>(except_where((product != product) | (x <= 0), exponential(product), exact, x, y));
}

inline double inverse_erf(double y) {
  const double size = std::fabs(y);
  if (!(size < 1)) return size == 1 ? y * HUGE_VAL : NAN;
  // Winitzki's approximation is good to 0.2%, and each of Halley's steps triples the digits.
  const double log = std::log1p(-size * size), middle = 4.33 + log / 2;
  double x = size < 0.01 ? size * 0.886 : std::sqrt(std::sqrt(middle * middle - log / 0.147) - middle);
  for (int step = 0; step < 3; ++step) {
    const double excess = size < 0.5 ? std::erf(x) - size : (1 - size) - std::erfc(x);
    x -= excess / (1.1283791670955126 * std::exp(-x * x) + x * excess);
  }
  return std::copysign(x, y);
}

}  // namespace
}  // namespace jgather::programs
