// Points with one tap, whose share is 1. Compiled once for each instruction set.
//
// With a single cell a boundary costs little, so these loops skip only points that are far away or not
// finite. Memory is asked for each vector of cells as soon as it is known, and answers while the next is
// worked out.
#include "interior_vectors.h"

namespace jgather {
namespace {

// A sum with a whole half could round up to the next cell. With this, only the ties do.
constexpr float kAlmostHalf = 0x1.fffffep-2f;
// Between these, a half can be added to a negative coordinate exactly, and a cell fits an int32.
constexpr float kLowest = -0x1p22f, kHighest = 0x1.fffffep30f;
// Cells that a core's own cache holds beside the points need not be asked for.
constexpr uint64_t kCachedBytes = 256 << 10;

// The nearest cells on one axis. Only under kClip are all of them in the grid.
template <Boundary kBoundary>
JGATHER_INLINE inline Ints nearest_cells(Floats x, int32_t last) {
  if constexpr (kBoundary == Boundary::kWrap) {
    const Floats moved = x + (x < 0 ? Floats{} + 0.5f : Floats{} + kAlmostHalf);
    const Ints whole = __builtin_convertvector(moved, Ints);
    const Ints cell = whole + (__builtin_convertvector(whole, Floats) > moved);
    return cell + ((cell < 0) & (last + 1)) - ((cell > last) & (last + 1));
  } else {
    const Ints cell = __builtin_convertvector(x + kAlmostHalf, Ints);
    if constexpr (kBoundary == Boundary::kFill) return cell | (x < -0.5f);
    const Ints capped = cell < last ? cell : Ints{} + last;
    return capped > 0 ? capped : Ints{};
  }
}

// A bit for each point.
struct Missing {
  uint64_t skipped;
  uint64_t unwanted;  // Those, and the points with no cell in the slab. Their offsets are -1.
};

template <int kDepth, Boundary kBoundary>
Missing find_cells(const Interior& __restrict grid, const float* coords, int32_t* __restrict offsets) {
  const float* const cells = grid.cells;
  const bool is_cached = grid.slab_size * sizeof(float) <= kCachedBytes;
  Missing missing{};
  JGATHER_ROLLED
  for (int i = 0; i < kPoints; i += N) {
    Floats axes[kDepth];
    load_unzipped(coords + i * kDepth, axes);
    Words offset{};
    Ints is_near = ~Ints{}, margins{};  // Negative if any is.
    if constexpr (kBoundary != Boundary::kWrap) {
      // One test for all axes. A sum is no less than any of its terms, and keeps a NaN.
      Floats distance = (Floats)((Ints)axes[0] & INT32_MAX);
      JGATHER_UNROLLED
      for (int axis = 1; axis < kDepth; ++axis) distance += (Floats)((Ints)axes[axis] & INT32_MAX);
      is_near = distance <= kHighest;
    }
    JGATHER_UNROLLED
    for (int axis = 0; axis < kDepth; ++axis) {
      if (kBoundary == Boundary::kWrap) is_near &= (axes[axis] >= kLowest) & (axes[axis] <= kHighest);
      const Ints cell = nearest_cells<kBoundary>((Floats)((Ints)axes[axis] & is_near), grid.last[axis]);
      if (kBoundary != Boundary::kClip) margins |= cell | (Ints)(grid.last[axis] - (Words)cell);
      offset += (Words)cell * uint32_t(grid.strides[axis]);
    }
    const Ints is_unwanted = ~is_near | (margins >> 31) | (offset - grid.slab_begin >= grid.slab_size);
    missing.skipped |= sign_bits(kBoundary == Boundary::kWrap ? ~is_near | margins : ~is_near) << i;
    missing.unwanted |= sign_bits(is_unwanted) << i;
    store<N>(offsets + i, (Ints)offset | is_unwanted);
    asm(""
        : "+m"(*reinterpret_cast<int32_t (*)[N]>(offsets + i)));  // Taking them from lanes would be slower.
    if (is_cached) continue;
    JGATHER_UNROLLED
    for (int k = 0; k < N; ++k) prefetch(cells, offsets[i + k] * int64_t{sizeof(float)});
  }
  return missing;
}

template <int kDepth>
__attribute__((noinline)) Missing find_cells(const Interior& grid, const float* coords, int32_t* offsets) {
  if (grid.boundary == Boundary::kClip) return find_cells<kDepth, Boundary::kClip>(grid, coords, offsets);
  if (grid.boundary == Boundary::kWrap) return find_cells<kDepth, Boundary::kWrap>(grid, coords, offsets);
  return find_cells<kDepth, Boundary::kFill>(grid, coords, offsets);
}

template <typename Visit>
JGATHER_INLINE inline void for_each_point(uint64_t points, Visit visit) {
  if (points == kAllPoints) {
    for (int i = 0; i < kPoints; i += 4) visit(i), visit(i + 1), visit(i + 2), visit(i + 3);
  } else {
    for (; points; points &= points - 1) visit(__builtin_ctzll(points));
  }
}

// A `kWidth` of 0 stands for any width.
template <int kWidth>
__attribute__((noinline)) void read_cells(const float* cells, const int32_t* offsets, uint64_t unwanted,
                                          int64_t any_width, float* __restrict result) {
  const int64_t width = kWidth ? kWidth : any_width;
  if (unwanted) std::memset(result, 0, kPoints * width * sizeof(float));
  for_each_point(~unwanted, [&](int i) JGATHER_INLINE {
    const float* cell = cells + offsets[i];
    for_each_vector<float>(width, [&](auto lanes, int64_t at) JGATHER_INLINE {
      store<lanes()>(result + i * width + at, load<lanes()>(cell + at));
    });
  });
}

template <int kWidth>
__attribute__((noinline)) void add_to_cells(float* cells, const int32_t* offsets, uint64_t unwanted,
                                            int64_t any_width, const float* values) {
  const int64_t width = kWidth ? kWidth : any_width;
  for_each_point(~unwanted, [&](int i) JGATHER_INLINE {
    float* cell = cells + offsets[i];
    for_each_vector<float>(width, [&](auto lanes, int64_t at) JGATHER_INLINE {
      store<lanes()>(cell + at, load<lanes()>(cell + at) + load<lanes()>(values + i * width + at));
    });
  });
}

template <int kDepth, bool kAdds>
uint64_t visit(const Interior& grid, const float* coords, const float* values, float* result,
               int32_t* offsets) {
  const Missing missing = find_cells<kDepth>(grid, coords, offsets);
  const int64_t width = grid.strides[kDepth - 1];
  // The pass has room to set aside only narrow rows.
  const bool is_narrow = width <= kMaxInteriorWidth;
  if (is_narrow ? are_too_many<1>(missing.skipped) : missing.skipped != 0) return kAllPoints;
  if (width * int64_t{sizeof(float)} > kCacheLine) {
    for (int i = 0; i < kPoints; ++i) prefetch(grid.cells, (offsets[i] + width - 1) * int64_t{sizeof(float)});
  }
  with_constant<0, 2 * kMaxInteriorWidth>(width <= 2 * kMaxInteriorWidth ? width : 0, [&](auto known) {
    if constexpr (kAdds) {
      add_to_cells<known()>(grid.cells, offsets, missing.unwanted, width, values);
    } else {
      read_cells<known()>(grid.cells, offsets, missing.unwanted, width, result);
    }
  });
  return missing.skipped;
}

}  // namespace

template <>
InteriorLoop cell_loop<ThisInstructionSet>(const GridProblem& problem) {
  // The general loops fetch the whole of a longer row ahead.
  if (problem.wide_row_bytes() > 2 * kCacheLine) return nullptr;
  if (problem.boundary == Boundary::kMirror || problem.boundary == Boundary::kReflect) return nullptr;
  return with_constant<1, kMaxDepth>(problem.depth, [&](auto depth) {
    return problem.operation == GridOperation::kDeposit ? visit<depth(), true> : visit<depth(), false>;
  });
}

}  // namespace jgather
