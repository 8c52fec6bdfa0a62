// The methods of interpolation, as in jgather/_base/splines.py and in its order.
//
// Along one axis, a point touches `taps` neighbouring cells. Each takes a share, which is a polynomial of
// degree `taps - 1` in the point's fraction: how far it has come, from 0 to 1, since its taps last changed.
#pragma once

#include <cstdint>
#include <type_traits>

namespace jgather {

enum class Method : int64_t {
  kLinear,
  kNearest,
  kCubic,
  kBspline2,
  kBspline3,
  kSharpCubic,
  kBspline4,
  kBspline5
};

constexpr int kMethods = 8;
constexpr int kMaxTaps = 6;

struct Spline {
  int taps;
  double divisor;
  // From the middle tap up, with the constant first. The lower taps mirror these, in 1 - fraction.
  double upper[kMaxTaps / 2][kMaxTaps];
};

constexpr Spline kSplines[kMethods] = {
    {2, 1, {{0, 1}}},
    {1, 1, {{1}}},
    {4, 2, {{0, 1, 4, -3}, {0, 0, -1, 1}}},
    {3, 2, {{1, 2, -2}, {0, 0, 1}}},
    {4, 6, {{1, 3, 3, -3}, {0, 0, 0, 1}}},
    {4, 4, {{0, 3, 6, -5}, {0, 0, -3, 3}}},
    {5, 24, {{11, 12, -6, -12, 6}, {1, 4, 6, 4, -4}, {0, 0, 0, 0, 1}}},
    {6, 120, {{26, 50, 20, -20, -20, 10}, {1, 5, 10, 10, 5, -5}, {0, 0, 0, 0, 0, 1}}},
};

// The taps lie around the floor of the coordinate, or if their number is odd, around its nearest cell.
constexpr int taps_below(int taps) { return (taps - 1) / 2; }
constexpr int taps_above(int taps) { return taps / 2; }

// The coefficients of every tap's share and of its derivatives.
template <typename W>
struct Polynomials {
  constexpr Polynomials() {
    for (int method = 0; method < kMethods; ++method) {
      const Spline& spline = kSplines[method];
      for (int tap = 0; tap < spline.taps; ++tap) {
        const bool is_mirrored = tap < spline.taps / 2;
        const int upper = (is_mirrored ? spline.taps - 1 - tap : tap) - spline.taps / 2;
        for (int power = 0; power < spline.taps; ++power) {
          double coefficient = spline.upper[upper][power];
          for (int order = 0; order <= power; ++order) {
            of[method][order][tap][power - order] = coefficient / spline.divisor;
            coefficient *= is_mirrored ? order - power : power - order;
          }
        }
      }
    }
  }
  W of[kMethods][kMaxTaps][kMaxTaps][kMaxTaps] = {};  // By method, order of the derivative, tap and power.
};

template <typename W>
inline constexpr Polynomials<W> kPolynomials;

// Calls `visit` with a constant that equals `n`, which lies between kFirst and kLast.
template <int kFirst, int kLast, typename Visit>
auto with_constant(int64_t n, Visit visit) {
  if constexpr (kFirst < kLast) {
    if (n != kFirst) return with_constant<kFirst + 1, kLast>(n, visit);
  }
  return visit(std::integral_constant<int, kFirst>{});
}

}  // namespace jgather
