// One call of a grid primitive, as jgather/_backends/cpu/grids.py sends it.
// jgather/_base/grids.py says what each operation means.
#pragma once

#include <array>

#include "common/family.h"
#include "splines.h"

namespace jgather {

enum class GridOperation : int64_t { kInterpolate, kDeposit, kSlopes };
enum class Boundary : int64_t { kClip, kWrap, kFill, kHash, kMirror, kReflect };

constexpr int kMaxDepth = 6;
constexpr int kMaxDirections = 4;

// A point's corners are visited in groups, each of which spans the last few axes.
constexpr int kMaxGroup = 16;
constexpr int max_group_axes(int taps) { return taps == 2 ? 4 : taps == 3 || taps == 4 ? 2 : 1; }

__attribute__((always_inline)) constexpr int power_of(int base, int exponent) {
  int power = 1;
  for (; exponent > 0; --exponent) power *= base;
  return power;
}

// The grid is [batch, *held, width], the coordinates and each direction [batch, points, depth], and the
// values [batch, points, width]. No length is 0, and an example's grid has fewer than 2^31 elements.
struct GridProblem {
  // clang-format off
  JGATHER_FIELDS(
    GridOperation operation;
    Boundary boundary;
    Dtype grid_dtype;    // Wide for a deposit. Otherwise also half precision or uint8.
    Dtype values_dtype;  // Wide or half precision.
    Dtype coords_dtype;  // float32 or float64, and at least wide.
    int64_t batch;
    int64_t points;
    int64_t depth;
    int64_t width;
    int64_t size0;       // The lengths of the whole grid. With kHash, the first is its only one.
    int64_t size1;
    int64_t size2;
    int64_t size3;
    int64_t held0;       // And of the part that this call holds, from its origin on.
    int64_t held1;
    int64_t held2;
    int64_t held3;
    int64_t has_origin;
    int64_t directions;
    int64_t poison;
    Start start;         // kEmpty, or kInPlace for a deposit.
    int64_t max_threads;  // The scratch is sized for this many.
    Method method;       // Older saved programs lack the fields from here on, which are then 0.
    int64_t size4;
    int64_t size5;
    int64_t held4;
    int64_t held5;
  )
  // clang-format on

  int64_t axes() const { return boundary == Boundary::kHash ? 1 : depth; }
  int64_t size(int axis) const { return std::array{size0, size1, size2, size3, size4, size5}[axis]; }
  int64_t held(int axis) const { return std::array{held0, held1, held2, held3, held4, held5}[axis]; }
  // After how many cells an axis repeats, if its boundary makes it. Otherwise 0.
  __attribute__((always_inline)) int64_t period(int axis) const {
    if (boundary == Boundary::kMirror) return std::max<int64_t>(2 * size(axis) - 2, 1);
    return boundary == Boundary::kReflect ? 2 * size(axis) : boundary == Boundary::kWrap ? size(axis) : 0;
  }
  // In elements. Axis -1 is the batch.
  int64_t stride(int axis) const { return axis + 1 == axes() ? width : held(axis + 1) * stride(axis + 1); }
  int64_t example_bytes() const { return stride(-1) * bytes_of(grid_dtype); }
  int taps() const { return kSplines[static_cast<int>(method)].taps; }
  int64_t corners() const { return power_of(taps(), depth); }
  int group_axes() const { return std::min<int>(depth, max_group_axes(taps())); }
  int group_corners() const { return power_of(taps(), group_axes()); }
  int groups() const { return power_of(taps(), depth - group_axes()); }
  // The type of the weights and of the arithmetic.
  Dtype wide_dtype() const { return grid_dtype == Dtype::kFloat64 ? grid_dtype : Dtype::kFloat32; }
  int64_t wide_row_bytes() const { return width * bytes_of(wide_dtype()); }
};

// The inputs, in order. One that the call lacks is empty. Coordinates and origins may hold any values.
enum GridInput { kCoords, kOrigin, kDirections, kPointValues = kDirections + kMaxDirections, kGrid };

struct GridFamily {
  using Problem = GridProblem;
  static std::vector<int64_t> buffer_bytes(const Problem& problem);
  static void run(const Problem& problem, const Buffers& buffers, const Machine& machine, Scratch& scratch);
};

}  // namespace jgather
