// Interior points on up to three axes. Compiled once for each instruction set.
//
// A point's taps on the last axis are neighbours in memory, so with their channels they make one short run.
// The runs are summed by their shares on the other axes, as whole vectors. The last axis is summed apart.
#include "interior_vectors.h"

namespace jgather {
namespace {

using Quad = Vector<float, 4>;

template <int kDepth>
__attribute__((noinline)) void zip(const float (&axes)[kDepth][kPoints], float* __restrict tuples) {
  for (int i = 0; i < kPoints; ++i) {
    for (int axis = 0; axis < kDepth; ++axis) tuples[i * kDepth + axis] = axes[axis][i];
  }
}

// A bit for each point that adds to the slab.
JGATHER_INLINE inline uint64_t reaching_the_slab(const Interior& grid, int taps, const int32_t* offsets) {
  const uint32_t reach = (taps - 1) * grid.strides[0], begin = grid.slab_begin - reach,
                 size = grid.slab_size + reach;
  uint64_t wanted = 0;
  for (int i = 0; i < kPoints; i += N) wanted |= sign_bits((Words)load<N>(offsets + i) - begin < size) << i;
  return wanted;
}

// Lists the wanted points, and returns how many they are. Consecutive points are kept apart, since their runs
// often overlap, and such a load must wait for the store to retire.
__attribute__((noinline)) int list_apart(uint64_t wanted, uint8_t* __restrict chosen) {
  constexpr int kApart = 8;
  int count = 0;
  JGATHER_ROLLED
  for (int first = 0; first < kApart; ++first, wanted >>= 1) {
    for (int i = 0; i < kPoints; i += kApart) chosen[count] = first + i, count += wanted >> i & 1;
  }
  return count;
}

template <int kTaps, int kDepth, int kWidth>
class Patches {
 public:
  static uint64_t read(const Interior& grid, const float* coords, const float*, float* result,
                       int32_t* offsets) {
    Shares shares[1];
    const uint64_t skipped = locate(grid, coords, offsets, shares);
    if (are_too_many<kTaps>(skipped)) return kAllPoints;
    Runs sums[1];
    sum_runs(grid, offsets, skipped, shares, sums);
    JGATHER_ROLLED
    for (int i = 0; i < kPoints; i += kStep)
      store<kStep * kWidth>(result + i * kWidth, sum_taps(shares[0], sums[0], i));
    return skipped | not_finite<kWidth>(result);
  }

  static uint64_t slopes(const Interior& grid, const float* coords, const float* values, float* result,
                         int32_t* offsets) {
    Shares shares[2];
    const uint64_t skipped = locate(grid, coords, offsets, shares);
    if (are_too_many<kTaps>(skipped)) return kAllPoints;
    Runs sums[kDepth];
    sum_runs(grid, offsets, skipped, shares, sums);
    alignas(kCacheLine) float slopes[kDepth][kPoints];
    JGATHER_ROLLED
    for (int i = 0; i < kPoints; i += kStep) {
      const Lanes value = value_of(values, i);
      JGATHER_UNROLLED
      for (int axis = 0; axis < kDepth; ++axis) {
        const Lanes products = sum_taps(shares[axis == kLast], sums[kLast - axis], i) * value;
        if constexpr (kSpansPoints) {
          store<N>(slopes[axis] + i, products);
        } else {
          float slope = products[0];
          for (int k = 1; k < kWidth; ++k) slope += products[k];
          slopes[axis][i] = slope;
        }
      }
    }
    zip(slopes, result);
    return skipped | not_finite<kDepth>(result);
  }

  static uint64_t add(const Interior& grid, const float* coords, const float* values, float*,
                      int32_t* offsets) {
    Shares shares[1];
    const uint64_t skipped = locate(grid, coords, offsets, shares) | not_finite<kWidth>(values);
    if (are_too_many<kTaps>(skipped)) return kAllPoints;
    uint8_t chosen[kPoints];
    const int count = list_apart(reaching_the_slab(grid, kTaps, offsets) & ~skipped, chosen);
    Runs terms;
    JGATHER_ROLLED
    for (int i = 0; i < kPoints; i += kStep) {
      const Lanes value = value_of(values, i);
      Lanes own[kSpan];
      // Adding -0 changes no number.
      JGATHER_UNROLLED
      for (int tap = 0; tap < kSpan; ++tap)
        own[tap] = tap < kTaps ? share_of(shares[0], tap, i) * value : -Lanes{};
      if constexpr (kSpansPoints) {
        store_zipped(terms + i * kStride, own);
      } else {
        for (int tap = 0; tap < kSpan; ++tap) store<kChannels>(terms + i * kStride + tap * kWidth, own[tap]);
      }
    }
    const uint32_t begin = grid.slab_begin, size = grid.slab_size;
    float* const cells = grid.cells;
    const int64_t outer_stride = grid.strides[0], inner_stride = grid.strides[kLast - 1];
    for (int k = 0; k < count; ++k) {
      const int i = chosen[k];
      const int64_t lowest = offsets[i];
      for_each_vector<float>(kRun, [&](auto lanes, int64_t at) JGATHER_INLINE {
        constexpr int M = lanes();
        Vector<float, M> plane[kInnerTaps];
        const auto term = load<M>(terms + i * kStride + at);
        JGATHER_UNROLLED
        for (int tap = 0; tap < kInnerTaps; ++tap)
          plane[tap] = kDepth == 2 ? term : shares[0][1][tap][i] * term;
        JGATHER_UNROLLED
        for (int outer = 0; outer < kTaps; ++outer) {
          const int64_t offset = lowest + outer * outer_stride;
          if (uint32_t(offset) - begin >= size) continue;
          const float share = shares[0][0][outer][i];
          JGATHER_UNROLLED
          for (int tap = 0; tap < kInnerTaps; ++tap) {
            float* run = cells + offset + tap * inner_stride + at;
            store<M>(run, load<M>(run) + share * plane[tap]);
          }
        }
      });
    }
    return skipped;
  }

 private:
  static constexpr int kLast = kDepth - 1;
  static constexpr int kInnerTaps = kDepth == 2 ? 1 : kTaps;  // On the axis between the first and the last.
  // The cells of a run. One more than the taps, where that makes it a single vector.
  static constexpr int kSpan = kTaps == 3 && kWidth <= 2 ? 4 : kTaps;
  static constexpr int kChannels = kWidth == 3 ? 4 : kWidth;  // The lanes that hold a cell.
  static constexpr int kRun = kSpan * kWidth, kStride = kRun + kChannels - kWidth;
  // On the last axis, a vector holds the channels of a point, or if there is only one, many points.
  static constexpr bool kSpansPoints = kWidth == 1 && kSpan <= 4;
  static constexpr int kStep = kSpansPoints ? N : 1;

  using Lanes = std::conditional_t<kSpansPoints, Floats, Quad>;
  using Shares = float[kDepth][kTaps][kPoints];
  using Runs = float[kPoints * kStride];

  // `shares` is by the order of the derivative.
  template <int kOrders>
  JGATHER_INLINE static uint64_t locate(const Interior& grid, const float* coords, int32_t* offsets,
                                        Shares (&shares)[kOrders]) {
    alignas(kCacheLine) float fractions[kDepth][kPoints];
    const uint64_t skipped = place<kTaps, kSpan>(grid, coords, offsets, fractions);
    for (int order = 0; order < kOrders; ++order) {
      for (int axis = 0; axis < kDepth; ++axis)
        store_shares<kTaps>(grid.method, order, fractions[axis],
                            reinterpret_cast<float*>(shares[order][axis]));
    }
    return skipped;
  }

  // With derivatives among the shares, `sums[k]` is differentiated along the kth axis before the last.
  template <int kOrders, int kSums>
  JGATHER_INLINE static void sum_runs(const Interior& grid, const int32_t* offsets, uint64_t skipped,
                                      const Shares (&shares)[kOrders], Runs (&sums)[kSums]) {
    const float* const cells = grid.cells;
    const int64_t outer_stride = grid.strides[0], inner_stride = grid.strides[kLast - 1];
    for (uint64_t rest = ~skipped; rest; rest &= rest - 1) {
      const int i = __builtin_ctzll(rest);
      for_each_vector<float>(kRun, [&](auto lanes, int64_t at) JGATHER_INLINE {
        constexpr int M = lanes();
        using V = Vector<float, M>;
        const auto add = [](V& total, int tap, V term) JGATHER_INLINE { total = tap ? total + term : term; };
        V totals[3] = {};
        JGATHER_UNROLLED
        for (int outer = 0; outer < kTaps; ++outer) {
          const float* first = cells + offsets[i] + outer * outer_stride + at;
          V plane[kOrders] = {load<M>(first)};
          if constexpr (kDepth == 3) {
            JGATHER_UNROLLED
            for (int tap = 0; tap < kTaps; ++tap) {
              const V run = load<M>(first + tap * inner_stride);
              for (int order = 0; order < kOrders; ++order)
                add(plane[order], tap, shares[order][1][tap][i] * run);
            }
          }
          add(totals[0], outer, shares[0][0][outer][i] * plane[0]);
          if constexpr (kSums > 1) add(totals[kLast], outer, shares[1][0][outer][i] * plane[0]);
          if constexpr (kSums > 2) add(totals[1], outer, shares[0][0][outer][i] * plane[1]);
        }
        for (int k = 0; k < kSums; ++k) store<M>(sums[k] + i * kStride + at, totals[k]);
      });
      if constexpr (kChannels > kWidth) {
        for (Runs& runs : sums) runs[i * kStride + kRun] = 0;
      }
    }
    for (uint64_t rest = skipped; rest; rest &= rest - 1) {
      for (Runs& runs : sums) std::memset(runs + __builtin_ctzll(rest) * kStride, 0, kStride * sizeof(float));
    }
  }

  JGATHER_INLINE static auto share_of(const Shares& shares, int tap, int i) {
    if constexpr (kSpansPoints) {
      return load<N>(shares[kLast][tap] + i);
    } else {
      return shares[kLast][tap][i];
    }
  }

  JGATHER_INLINE static Lanes sum_taps(const Shares& shares, const Runs& runs, int i) {
    Lanes cells[kSpan];
    if constexpr (kSpansPoints) {
      load_unzipped(runs + i * kStride, cells);
    } else {
      for (int tap = 0; tap < kTaps; ++tap) cells[tap] = load<kChannels>(runs + i * kStride + tap * kWidth);
    }
    Lanes total = share_of(shares, 0, i) * cells[0];
    JGATHER_UNROLLED
    for (int tap = 1; tap < kTaps; ++tap) total += share_of(shares, tap, i) * cells[tap];
    return total;
  }

  JGATHER_INLINE static Lanes value_of(const float* values, int i) {
    const float* own = values + i * kWidth;
    if constexpr (kWidth == 3) {
      return Quad{own[0], own[1], own[2], 0};
    } else {
      return load<kStep * kWidth>(own);
    }
  }
};

// The splines of SciPy's highest orders seldom have channels.
constexpr int max_width(int taps) { return taps <= 4 ? kMaxInteriorWidth : 1; }

}  // namespace

template <>
InteriorLoop patch_loop<ThisInstructionSet>(const GridProblem& problem) {
  if (problem.taps() == 1 || problem.depth == 1 || problem.depth > 3) return nullptr;
  if (problem.width > max_width(problem.taps())) return nullptr;
  return with_constant<2, kMaxTaps>(problem.taps(), [&](auto taps) {
    constexpr int kTaps = taps();
    return with_constant<1, max_width(kTaps)>(problem.width, [&](auto width) {
      constexpr int kWidth = width();
      return with_constant<2, 3>(problem.depth, [&](auto depth) -> InteriorLoop {
        using Loops = Patches<kTaps, depth(), kWidth>;
        if constexpr (kTaps > 2) {
          if (problem.operation == GridOperation::kInterpolate) return Loops::read;
          if (problem.operation == GridOperation::kDeposit) return Loops::add;
        }
        return problem.operation == GridOperation::kSlopes ? Loops::slopes : nullptr;
      });
    });
  });
}

}  // namespace jgather
