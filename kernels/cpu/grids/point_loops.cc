// From coordinates to the rows and weights of corners, a vector of points at a time. Compiled once for each
// instruction set.
#include "point_vectors.h"

namespace jgather {
namespace {

constexpr uint32_t kPrimes[kMaxDepth] = {1, 2654435761, 805459861, 3674653429, 2097192037, 1434869437};

using Addresses = Exactly<uint64_t, N / 2>;
using Distances = Exactly<int64_t, N / 2>;

// Of numbers whose floors fit an int32.
template <typename Coord, typename Coords>
JGATHER_INLINE inline Coords floor_of(Coords x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (std::is_same_v<Coord, float>) return _mm256_floor_ps(x);
#endif
  const Coords whole =
      __builtin_convertvector(__builtin_convertvector(x, Exactly<int32_t, kLanes<Coord>>), Coords);
  return whole > x ? whole - 1 : whole;
}

// Splits coordinates into cells and fractions. Returns false if any has no int32 cell; those count as 0.
template <bool kIsOdd, typename Coord, typename W>
JGATHER_INLINE inline bool split(const Coord* coords, int count, int32_t* cells, W* fractions) {
  constexpr int M = kLanes<Coord>;
  using Coords = Exactly<Coord, M>;
  constexpr Coord kLimit = 0x1p31 - 1;
  using Bits = decltype(Coords{} < 0);
  Bits all_near = ~Bits{};
  for (int i = 0; i < count; i += M) {
    const Bits given = (Bits)load<M>(coords + i), is_near = (Coords)(given & ~(Bits)-Coords{}) < kLimit;
    const Coords x = (Coords)(given & is_near);
    all_near &= is_near;
    Coords floor = floor_of<Coord>(x), rest = x - floor;
    if constexpr (kIsOdd) move_to_nearest(floor, rest);
    const auto cell = __builtin_convertvector(floor, Exactly<int32_t, M>);
    const auto fraction = __builtin_convertvector(rest, Exactly<W, M>);
    std::memcpy(cells + i, &cell, sizeof(cell));
    std::memcpy(fractions + i, &fraction, sizeof(fraction));
  }
  return !any_bit(~all_near);
}

// Mends what `split` gave up on, and returns a bit for each point that is not finite.
template <typename Coord, typename W>
__attribute__((noinline)) uint64_t split_far(const GridProblem& problem, const Coord* coords, int32_t* cells,
                                             W* fractions) {
  uint64_t left_out = 0;
  for (int at = 0; at < problem.depth * kPoints; ++at) {
    const double x = coords[at];
    if (__builtin_fabs(x) < 0x1p31 - 1) continue;
    if (!__builtin_isfinite(x)) {
      left_out |= uint64_t{1} << at % kPoints;
      continue;
    }
    double cell = __builtin_floor(x), fraction = x - cell;
    if (problem.taps() % 2) move_to_nearest(cell, fraction);
    const int64_t period = problem.period(at / kPoints);
    fractions[at] = fraction;
    cells[at] =
        period ? __builtin_fmod(cell, period) : __builtin_fmin(__builtin_fmax(cell, INT32_MIN), INT32_MAX);
  }
  return left_out;
}

// Remainders by a length below 2^31.
class Modulus {
 public:
  explicit Modulus(uint32_t length)
      : length_(length), inverse_(length & (length - 1) ? UINT32_MAX / length : 0) {}

  JGATHER_INLINE Words of(Words x) const {
    if (inverse_ == 0) return x & (length_ - 1);
    // The quotient is at most 1 short.
    using Pairs = Exactly<uint64_t, N / 2>;
    const Pairs even = ((Pairs)x & UINT32_MAX) * inverse_ >> 32, odd = ((Pairs)x >> 32) * inverse_ >> 32;
    const Words rest = x - (Words)(even | odd << 32) * length_;
    return rest >= length_ ? rest - length_ : rest;
  }

 private:
  uint32_t length_;
  uint32_t inverse_;  // 0 for a power of two.
};

// The offsets of one axis's taps.
template <int kTaps>
__attribute__((noinline)) void find_offsets(const GridProblem& problem, const Window& window, int axis,
                                            uint32_t stride, const int32_t* cells,
                                            uint32_t (*__restrict offsets)[kPoints]) {
  constexpr int kBelow = taps_below(kTaps);
  // `cell_of(cell, step)` is called for each tap in turn, and may keep what it likes in `cell`.
  const auto for_each_tap = [&](auto cell_of, auto to_offset) JGATHER_INLINE {
    JGATHER_ROLLED
    for (int i = 0; i < kPoints; i += N) {
      Words cell = (Words)load<N>(cells + i);
      JGATHER_UNROLLED
      for (int tap = 0; tap < kTaps; ++tap)
        store<N>(offsets[tap] + i, to_offset(cell_of(cell, tap - kBelow)));
    }
  };
  const auto unbounded = [](Words cell, int step) JGATHER_INLINE { return cell + step; };
  if (problem.boundary == Boundary::kHash) {
    return for_each_tap(unbounded,
                        [prime = kPrimes[axis]](Words cell) JGATHER_INLINE { return cell * prime; });
  }
  const uint32_t first = window.first[axis], length = window.lengths[axis];
  const auto in_window = [=, may_miss = window.may_miss](Words cell) JGATHER_INLINE {
    return may_miss ? (cell - first) * stride | (Words)(cell - first >= length) : cell * stride;
  };
  if (problem.boundary == Boundary::kFill) return for_each_tap(unbounded, in_window);
  const int32_t last = problem.size(axis) - 1;
  if (problem.boundary == Boundary::kClip) {
    const auto clipped = [=](Words cell, int step) JGATHER_INLINE {
      const Ints low = Ints{} - step, high = low + last, capped = (Ints)cell < high ? (Ints)cell : high;
      return (Words)(capped > low ? capped : low) + step;
    };
    return for_each_tap(clipped, in_window);
  }
  const uint32_t period = problem.period(axis), turn = period - (problem.boundary == Boundary::kReflect);
  const bool folds = problem.boundary != Boundary::kWrap;
  const auto repeated = [=, modulus = Modulus(period)](Words& cell, int step) JGATHER_INLINE {
    if (step == -kBelow) {
      const Words sign = (Words)((Ints)cell >> 31);
      cell = (modulus.of(cell ^ sign) ^ sign) + (sign & period);
      for (int k = 0; k < kBelow; ++k) cell = (cell == 0 ? Words{} + period : cell) - 1;
    } else {
      cell = cell + 1 == period ? Words{} : cell + 1;
    }
    return folds ? ((Ints)cell > last ? turn - cell : cell) : cell;
  };
  for_each_tap(repeated, in_window);
}

// Where clipping makes all taps one cell, the shares' derivatives are 0, though their sum would be rounded.
template <int kTaps, typename W>
JGATHER_INLINE inline void flatten_clipped(int32_t last, const int32_t* cells, W* __restrict derivatives) {
  const int32_t low = last ? -taps_above(kTaps) : INT32_MAX, high = last + taps_below(kTaps);
  Ints any{};
  for (int i = 0; i < kPoints; i += N) any |= (load<N>(cells + i) <= low) | (load<N>(cells + i) >= high);
  if (!any_bit(any)) return;
  JGATHER_ROLLED
  for (int tap = 0; tap < kTaps; ++tap, derivatives += kPoints) {
    for (int i = 0; i < kPoints; ++i) {
      const W derivative = derivatives[i];
      derivatives[i] = (cells[i] <= low) | (cells[i] >= high) ? 0 : derivative;
    }
  }
}

// The address of the window in each point's example.
inline void find_examples(const GridProblem& problem, const Window& window, Range points,
                          uint64_t* examples) {
  const uint64_t bytes = window.example_bytes,
                 example = problem.batch == 1 ? 0 : points.begin / problem.points;
  uint64_t address = window.address + example * bytes;
  for (int i = 0; i < kPoints; ++i) examples[i] = address;
  for (int64_t next = (example + 1) * problem.points - points.begin, i = next; i < points.size(); ++i) {
    if (i == next) address += bytes, next += problem.points;
    examples[i] = address;
  }
}

template <typename Coord>
__attribute__((noinline)) void unzip_any(int64_t depth, const void* array, Range points, Coord* axes) {
  with_constant<1, kMaxDepth>(
      depth, [&](auto k) { unzip(array, points, *reinterpret_cast<Coord(*)[k()][kPoints]>(axes)); });
}

template <int kTaps, typename Coord, typename W>
void locate(const GridProblem& problem, const Buffers& buffers, const Window& window, Range points,
            Stencil& stencil) {
  const int depth = problem.depth, count = depth * kPoints;
  alignas(kCacheLine) Coord coords[kMaxDepth * kPoints];
  alignas(kCacheLine) int32_t cells[kMaxDepth * kPoints];
  alignas(kCacheLine) W fractions[kMaxDepth * kPoints];
  unzip_any(depth, buffers.inputs[kCoords], points, coords);
  const bool is_near = split<kTaps % 2>(coords, count, cells, fractions);
  stencil.left_out = is_near ? 0 : split_far(problem, coords, cells, fractions);
  stencil.count = points.size(), stencil.depth = depth, stencil.taps = kTaps;
  find_examples(problem, window, points, stencil.examples);
  const int derivatives = problem.directions + (problem.operation == GridOperation::kSlopes);
  uint32_t stride = problem.width;
  for (int axis = depth - 1; axis >= 0; stride *= problem.held(axis--)) {
    const int32_t* own = cells + axis * kPoints;
    find_offsets<kTaps>(problem, window, axis, stride, own, stencil.offsets + axis * kTaps);
    for (int order = 0; order <= derivatives && order < kTaps; ++order) {
      W* shares = const_cast<W*>(stencil.shares_of<W>(order, axis));
      store_shares<kTaps>(problem.method, order, fractions + axis * kPoints, shares);
      if (order && problem.boundary == Boundary::kClip)
        flatten_clipped<kTaps>(problem.size(axis) - 1, own, shares);
    }
  }
  for (int k = 0; k < problem.directions; ++k) {
    W* steps = const_cast<W*>(stencil.steps_of<W>(k, 0));
    if constexpr (std::is_same_v<Coord, W>) {
      unzip_any(depth, buffers.inputs[kDirections + k], points, steps);
    } else {
      unzip_any(depth, buffers.inputs[kDirections + k], points, coords);
      for (int i = 0; i < count; ++i) steps[i] = coords[i];
    }
  }
}

// Half a vector of offsets, sign-extended.
JGATHER_INLINE inline Distances widen(const uint32_t* offsets) {
#if defined(__AVX512F__)
  return (Distances)_mm512_maskz_cvtepi32_epi64(0xff, (__m256i)load<N / 2>(offsets));
#elif defined(__AVX2__)
  return (Distances)_mm256_cvtepi32_epi64((__m128i)load<N / 2>(offsets));
#else
  return Distances{int32_t(offsets[0]), int32_t(offsets[1])};
#endif
}

// A group's taps on the axes that it does not span.
template <int kTaps, int kAxes>
struct Outer {
  explicit Outer(const Corners& corners)
      : axes(kAxes < max_group_axes(kTaps) ? 0 : corners.stencil->depth - kAxes) {
    for (int axis = 0, rest = corners.group; axis < axes; ++axis, rest /= kTaps) taps[axis] = rest % kTaps;
  }
  const int axes;
  int taps[kMaxDepth] = {};
};

// Turns offsets into addresses, half a vector of points at a time.
template <bool kMayMiss>
class Addressing {
 public:
  Addressing(const GridProblem& problem, const Window& window)
      : shift_(floor_log2(bytes_of(problem.grid_dtype))),
        spare_(window.spare),
        spare_stride_(window.spare_stride) {}

  // In bytes. That of kOutside is so far below 0 that any sum with it is negative.
  JGATHER_INLINE Distances distance(const uint32_t* offsets) const {
    const Distances elements = widen(offsets), bytes = (Distances)((Addresses)elements << shift_);
    return kMayMiss ? (elements < 0 ? Distances{} + INT64_MIN / 8 : bytes) : bytes;
  }

  JGATHER_INLINE Addresses address(Addresses example, Distances distance, int corner) const {
    const Addresses own = example + (Addresses)distance;
    return kMayMiss ? (distance < 0 ? Addresses{} + (spare_ + corner * spare_stride_) : own) : own;
  }

 private:
  const int shift_;
  const uint64_t spare_;
  const uint64_t spare_stride_;
};

template <int kTaps, int kAxes, bool kMayMiss>
void find_cells(const GridProblem& problem, const Window& window, Corners& __restrict corners) {
  constexpr int kCorners = power_of(kTaps, kAxes);
  const Stencil& stencil = *corners.stencil;
  const Outer<kTaps, kAxes> outer(corners);
  const Addressing<kMayMiss> to(problem, window);
  const auto* inner = stencil.offsets + outer.axes * kTaps;
  const auto outer_offsets = [&](int axis) { return stencil.offsets[axis * kTaps + outer.taps[axis]]; };
  JGATHER_ROLLED
  for (int i = 0; i < kPoints; i += N / 2) {
    Distances start{}, distances[kCorners];
    for (int axis = 0; axis < outer.axes; ++axis) start += to.distance(outer_offsets(axis) + i);
    const auto part = [&](int axis, int tap) JGATHER_INLINE {
      return to.distance(inner[axis * kTaps + tap] + i) + (axis ? Distances{} : start);
    };
    multiply_out<kTaps, kAxes>(part, distances,
                               [](Distances a, Distances b) JGATHER_INLINE { return a + b; });
    const Addresses examples = load<N / 2>(stencil.examples + i);
    JGATHER_UNROLLED
    for (int c = 0; c < kCorners; ++c)
      store<N / 2>(corners.rows[c] + i, to.address(examples, distances[c], c));
  }
  if (!kMayMiss) return;
  JGATHER_ROLLED
  for (int i = 0; i < kPoints; i += N) {
    Words misses{};
    for (int axis = 0; axis < outer.axes; ++axis) misses |= load<N>(outer_offsets(axis) + i);
    for (int axis = 0; axis < kAxes; ++axis) {
      Words all = ~Words{};
      for (int tap = 0; tap < kTaps; ++tap) all &= load<N>(inner[axis * kTaps + tap] + i);
      misses |= all;
    }
    store<N>(corners.is_inside + i, (Ints)misses >= 0);
  }
}

template <int kTaps, int kAxes, bool kMayMiss>
void find_hashed(const GridProblem& problem, const Window& window, Corners& __restrict corners) {
  constexpr int kCorners = power_of(kTaps, kAxes);
  const Stencil& stencil = *corners.stencil;
  const Outer<kTaps, kAxes> outer(corners);
  const Addressing<kMayMiss> to(problem, window);
  const uint32_t width = problem.width, first = window.first[0], length = window.lengths[0];
  const Modulus modulus(problem.size0);
  alignas(kCacheLine) uint32_t offsets[kCorners][kPoints];
  JGATHER_ROLLED
  for (int i = 0; i < kPoints; i += N) {
    Words start{}, all_miss = ~Words{}, keys[kCorners];
    for (int axis = 0; axis < outer.axes; ++axis)
      start ^= load<N>(stencil.offsets[axis * kTaps + outer.taps[axis]] + i);
    const auto part = [&](int axis, int tap) JGATHER_INLINE {
      return load<N>(stencil.offsets[(outer.axes + axis) * kTaps + tap] + i) ^ (axis ? Words{} : start);
    };
    multiply_out<kTaps, kAxes>(part, keys, [](Words a, Words b) JGATHER_INLINE { return a ^ b; });
    JGATHER_UNROLLED
    for (int c = 0; c < kCorners; ++c) {
      const Words row = modulus.of(keys[c]) - (kMayMiss ? first : 0),
                  miss = kMayMiss ? (Words)(row >= length) : Words{};
      store<N>(offsets[c] + i, row * width | miss);
      all_miss &= miss;
    }
    if (kMayMiss) store<N>(corners.is_inside + i, (Ints)~all_miss);
  }
  JGATHER_ROLLED
  for (int i = 0; i < kPoints; i += N / 2) {
    const Addresses examples = load<N / 2>(stencil.examples + i);
    JGATHER_UNROLLED
    for (int c = 0; c < kCorners; ++c)
      store<N / 2>(corners.rows[c] + i, to.address(examples, to.distance(offsets[c] + i), c));
  }
}

template <int kTaps, int kAxes>
void find_rows(const GridProblem& problem, const Window& window, Corners& corners) {
  if (problem.boundary == Boundary::kHash)
    return (window.may_miss ? find_hashed<kTaps, kAxes, true>
                            : find_hashed<kTaps, kAxes, false>)(problem, window, corners);
  (window.may_miss ? find_cells<kTaps, kAxes, true> : find_cells<kTaps, kAxes, false>)(problem, window,
                                                                                       corners);
}

// A weight of 0 hides even a number that is not finite.
template <typename V>
JGATHER_INLINE inline V weighted(V weight, V x) {
  return weight == 0 ? V{} : weight * x;
}

template <typename W>
alignas(kCacheLine) constexpr W kZeros[kMaxTaps * kPoints] = {};

// One term of a derivative of the weights: the product of some derivative of each axis's shares, and factors.
template <typename W>
struct Term {
  const W* shares[kMaxDepth];  // From the group's tap on, for an axis that the group does not span.
  const W* slopes[kMaxDepth];  // The same, differentiated once more.
  const W* factors;            // Null for ones.
};

// The derivative along the first `directions` has a term for each way to give every direction an axis.
template <typename W, int kTaps, int kAxes, typename Visit>
JGATHER_INLINE inline void for_each_term(const Stencil& stencil, const Outer<kTaps, kAxes>& outer,
                                         int directions, Visit visit) {
  constexpr int M = kLanes<W>;
  const int depth = outer.axes + kAxes;
  for (int number = 0, count = power_of(depth, directions); number < count; ++number) {
    int orders[kMaxDepth] = {};
    alignas(kCacheLine) W factors[kPoints];
    Term<W> term{};
    bool is_zero = false;
    for (int k = 0, rest = number; k < directions; ++k, rest /= depth) {
      const W* steps = stencil.steps_of<W>(k, rest % depth);
      for (int i = 0; k && i < kPoints; i += M)
        store<M>(factors + i, load<M>(term.factors + i) * load<M>(steps + i));
      term.factors = k ? factors : steps;
      is_zero |= ++orders[rest % depth] == kTaps;
    }
    if (is_zero) continue;
    for (int axis = 0; axis < depth; ++axis) {
      const int next = orders[axis] + 1, at = outer.taps[axis] * kPoints;
      term.shares[axis] = stencil.shares_of<W>(orders[axis], axis) + at;
      term.slopes[axis] = next < kTaps ? stencil.shares_of<W>(next, axis) + at : kZeros<W>;
    }
    visit(term);
  }
}

template <typename W>
__attribute__((noinline)) void set_apart(const GridProblem& problem, const Window& window, Corners& corners) {
  for (int corner = 0; corner < corners.size; ++corner) {
    W* __restrict weights = corners.weights_of<W>(corner);
    uintptr_t* __restrict rows = corners.rows[corner];
    const uintptr_t spare = window.spare + corner * window.spare_stride;
    for (int i = 0; i < kPoints; ++i) rows[i] ^= (rows[i] ^ spare) & -uintptr_t{weights[i] == 0};
    for (uint64_t rest = corners.stencil->left_out; rest; rest &= rest - 1) {
      rows[__builtin_ctzll(rest)] = spare;
      weights[__builtin_ctzll(rest)] = problem.poison ? __builtin_nanf("") : 0;
    }
  }
}

// A number and its derivative along the last direction.
template <typename V>
struct Dual {
  V value;
  V tangent;

  JGATHER_INLINE Dual operator*(Dual other) const {
    return {value * other.value, weighted(other.value, tangent) + weighted(value, other.tangent)};
  }
};

// Each corner's product over all axes, for a vector of points. `share(axis, at)` reads at an index.
template <int kTaps, int kAxes, typename V, typename Share>
JGATHER_INLINE inline void multiply_group(const Outer<kTaps, kAxes>& outer, int i, Share share, V* products) {
  V start = share(0, i);
  for (int axis = 1; axis < outer.axes; ++axis) start = start * share(axis, i);
  const auto inner = [&](int axis, int tap) JGATHER_INLINE {
    const V own = share(outer.axes + axis, tap * kPoints + i);
    return axis == 0 && outer.axes ? start * own : own;
  };
  multiply_out<kTaps, kAxes>(inner, products);
}

template <int kTaps, int kAxes, typename W>
void weigh(const GridProblem& problem, const Window& window, Corners& corners) {
  constexpr int M = kLanes<W>, kCorners = power_of(kTaps, kAxes);
  using V = Vector<W, M>;
  const Stencil& stencil = *corners.stencil;
  const Outer<kTaps, kAxes> outer(corners);
  const int last = problem.directions - 1;
  W* __restrict result = corners.weights_of<W>(0);
  decltype(V{} == 0) has_zero{};
  const auto write = [&](int at, V weight)
                         JGATHER_INLINE { store<M>(result + at, weight), has_zero |= weight == 0; };
  if (last < 0) {
    const W* shares = stencil.shares_of<W>(0, 0);
    const auto share = [&](int axis, int at) JGATHER_INLINE {
      return load<M>(shares + (axis * kTaps + (axis < outer.axes ? outer.taps[axis] : 0)) * kPoints + at);
    };
    JGATHER_ROLLED
    for (int i = 0; i < kPoints; i += M) {
      V products[kCorners];
      multiply_group(outer, i, share, products);
      JGATHER_UNROLLED
      for (int c = 0; c < kCorners; ++c) write(c * kPoints + i, products[c]);
    }
  } else {
    if (last) std::memset(result, 0, kCorners * kPoints * sizeof(W));
    const W* steps = stencil.steps_of<W>(last, 0);
    for_each_term<W>(stencil, outer, last, [&](const Term<W>& term) JGATHER_INLINE {
      JGATHER_ROLLED
      for (int i = 0; i < kPoints; i += M) {
        const auto share = [&](int axis, int at) JGATHER_INLINE {
          const V step = load<M>(steps + axis * kPoints + i);
          return Dual<V>{load<M>(term.shares[axis] + at), weighted(load<M>(term.slopes[axis] + at), step)};
        };
        Dual<V> products[kCorners];
        multiply_group(outer, i, share, products);
        JGATHER_UNROLLED
        for (int c = 0; c < kCorners; ++c) {
          const int at = c * kPoints + i;
          const V own = products[c].tangent;
          write(at, last ? load<M>(result + at) + weighted(own, load<M>(term.factors + i)) : own);
        }
      }
    });
  }
  if (any_bit(has_zero) || stencil.left_out) set_apart<W>(problem, window, corners);
}

// Sums a group's dots by their shares on its first kAxes axes. `sums[1 + axis]` takes the slopes on one axis
// in their place. An axis is summed at a time, so that the linear slope between equal cells is exactly 0.
template <int kTaps, int kAxes, typename W, typename V>
JGATHER_INLINE inline void contract(const W* const* shares, const W* const* slopes, const W* dots, int i,
                                    V (&sums)[kAxes + 1]) {
  constexpr int M = kLanes<W>;
  if constexpr (kAxes == 0) {
    sums[0] = load<M>(dots + i);
  } else {
    constexpr int kStep = power_of(kTaps, kAxes - 1) * kPoints;
    JGATHER_UNROLLED
    for (int tap = 0; tap < kTaps; ++tap) {
      V parts[kAxes];
      contract<kTaps, kAxes - 1>(shares, slopes, dots + tap * kStep, i, parts);
      JGATHER_UNROLLED
      for (int k = 0; k <= kAxes; ++k) {
        const W* own = (k < kAxes ? shares : slopes)[kAxes - 1] + tap * kPoints;
        const V term = weighted(load<M>(own + i), parts[k % kAxes]);
        sums[k] = tap ? sums[k] + term : term;
      }
    }
  }
}

template <int kTaps, int kAxes, typename W>
void add_slopes(const GridProblem& problem, const Corners& corners, const void* dots, void* totals) {
  constexpr int M = kLanes<W>;
  using V = Vector<W, M>;
  const Outer<kTaps, kAxes> outer(corners);
  bool is_first = corners.group == 0;
  for_each_term<W>(*corners.stencil, outer, problem.directions, [&](const Term<W>& term) JGATHER_INLINE {
    JGATHER_ROLLED
    for (int i = 0; i < kPoints; i += M) {
      V sums[kAxes + 1] = {};
      contract<kTaps, kAxes>(term.shares + outer.axes, term.slopes + outer.axes, static_cast<const W*>(dots),
                             i, sums);
      const auto add = [&](int along, V slope) JGATHER_INLINE {
        for (int axis = 0; axis < outer.axes; ++axis)
          slope = weighted(load<M>((axis == along ? term.slopes : term.shares)[axis] + i), slope);
        if (term.factors) slope = weighted(load<M>(term.factors + i), slope);
        W* total = static_cast<W*>(totals) + along * kPoints + i;
        store<M>(total, is_first ? slope : load<M>(total) + slope);
      };
      for (int axis = 0; axis < outer.axes; ++axis) add(axis, sums[0]);
      JGATHER_UNROLLED
      for (int axis = 0; axis < kAxes; ++axis) add(outer.axes + axis, sums[1 + axis]);
    }
    is_first = false;
  });
}

template <int kDepth, typename Coord, typename W>
void store_slopes(const Stencil& stencil, const void* totals, void* result) {
  Coord tuples[kPoints * kDepth];
  for (int i = 0; i < kPoints; ++i) {
    for (int axis = 0; axis < kDepth; ++axis)
      tuples[i * kDepth + axis] = static_cast<const W*>(totals)[axis * kPoints + i];
  }
  for (uint64_t rest = stencil.left_out; rest; rest &= rest - 1) {
    std::memset(tuples + __builtin_ctzll(rest) * kDepth, 0, kDepth * sizeof(Coord));
  }
  std::memcpy(result, tuples, stencil.count * kDepth * sizeof(Coord));
}

template <typename Coord, typename W>
PointLoops typed_loops(const GridProblem& problem) {
  const auto store =
      with_constant<1, kMaxDepth>(problem.depth, [](auto k) { return store_slopes<k(), Coord, W>; });
  return with_constant<1, kMaxTaps>(problem.taps(), [&](auto taps) {
    constexpr int kTaps = taps();
    return with_constant<1, max_group_axes(kTaps)>(problem.group_axes(), [&](auto axes) {
      return PointLoops{locate<kTaps, Coord, W>, find_rows<kTaps, axes()>, weigh<kTaps, axes(), W>,
                        add_slopes<kTaps, axes(), W>, store};
    });
  });
}

}  // namespace

template <>
PointLoops point_loops<ThisInstructionSet>(const GridProblem& problem) {
  if (problem.wide_dtype() == Dtype::kFloat64) return typed_loops<double, double>(problem);
  if (problem.coords_dtype == Dtype::kFloat64) return typed_loops<double, float>(problem);
  return typed_loops<float, float>(problem);
}

}  // namespace jgather
