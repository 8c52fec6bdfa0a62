// The loops that visit the rows at a block's corners, compiled once for each instruction set.
// A `kWidth` of 0 stands for any width, and a `kCorners` of 0 for any number.
#include "common/simd.h"
#include "loops.h"

namespace jgather {
namespace {

JGATHER_INLINE inline void fetch(const Ahead& ahead, int64_t i, const void* values) {
  if (!ahead.corners) return;
  for (int64_t at = 0; at < ahead.row_bytes; at += kCacheLine) {
    for (int c = 0; c < ahead.corner_count; ++c)
      prefetch(reinterpret_cast<void*>(ahead.corners->rows[c][i]), at);
    if (ahead.row_bytes >= kCacheLine) prefetch(values, (i + kPoints) * ahead.row_bytes + at);
  }
}

// Calls `visit(c)` for each corner from `first` on.
template <int kCorners, typename Visit>
JGATHER_INLINE inline void for_each_corner(int first, int any_count, Visit visit) {
  if constexpr (kCorners == 0) {
    for (int c = first; c < any_count; ++c) visit(c);
  } else {
    JGATHER_UNROLLED
    for (int c = first; c < kCorners; ++c) visit(c);
  }
}

// One point's corners. If their number is known they are copied, so that they stay in registers.
template <typename T, int kCorners>
class Point {
 public:
  using W = Wide<std::remove_const_t<T>>;

  JGATHER_INLINE Point(const Corners& corners, int64_t i) : corners_(corners), i_(i) {
    for_each_corner<kCorners>(0, 0, [&](int c) JGATHER_INLINE {
      rows_[c] = corners.rows[c][i], weights_[c] = corners.weights_of<W>(c)[i];
    });
  }

  JGATHER_INLINE T* row(int c) const {
    return reinterpret_cast<T*>(kCorners ? rows_[c] : corners_.rows[c][i_]);
  }
  JGATHER_INLINE W weight(int c) const { return kCorners ? weights_[c] : corners_.weights_of<W>(c)[i_]; }

 private:
  const Corners& corners_;
  const int64_t i_;
  uintptr_t rows_[kCorners ? kCorners : 1];
  W weights_[kCorners ? kCorners : 1];
};

// Sums a few vectors of a point's rows side by side, so that no addition waits for the one before.
template <int kVectors, typename T>
JGATHER_INLINE inline void read_abreast(const Corners& corners, int64_t i, int64_t at, Wide<T>* sums) {
  using W = Wide<T>;
  constexpr int M = kLanes<T>;
  const auto term = [&](int c, int k) JGATHER_INLINE {
    return corners.weights_of<W>(c)[i] * load<M>(reinterpret_cast<const T*>(corners.rows[c][i]) + at + k * M);
  };
  Vector<W, M> totals[kVectors];
  JGATHER_UNROLLED
  for (int k = 0; k < kVectors; ++k) totals[k] = term(0, k);
  for (int c = 1, size = corners.size; c < size; ++c) {
    JGATHER_UNROLLED
    for (int k = 0; k < kVectors; ++k) totals[k] += term(c, k);
  }
  JGATHER_UNROLLED
  for (int k = 0; k < kVectors; ++k) store<M>(sums + at + k * M, totals[k]);
}

// For rows of whole pairs of vectors, and more corners than there are registers for.
template <typename T>
void read_wide(const Corners& corners, const Ahead& given, int64_t width, void* values) {
  constexpr int M = kLanes<T>;
  const Ahead ahead = given;
  for (int64_t i = 0, count = corners.count; i < count; ++i) {
    fetch(ahead, i, values);
    Wide<T>* sums = static_cast<Wide<T>*>(values) + i * width;
    int64_t at = 0;
    for (; at + 4 * M <= width; at += 4 * M) read_abreast<4, T>(corners, i, at, sums);
    if (at < width) read_abreast<2, T>(corners, i, at, sums);
  }
}

template <typename T, int kCorners, int kWidth>
void read(const Corners& corners, const Ahead& given, int64_t any_width, void* values) {
  using W = Wide<T>;
  const Ahead ahead = given;
  const int64_t width = kWidth ? kWidth : any_width, count = corners.count, size = corners.size;
  for (int64_t i = 0; i < count; ++i) {
    fetch(ahead, i, values);
    const Point<const T, kCorners> point(corners, i);
    for_each_vector<T>(width, [&](auto lanes, int64_t at) JGATHER_INLINE {
      constexpr int M = lanes();
      auto total = point.weight(0) * load<M>(point.row(0) + at);
      for_each_corner<kCorners>(
          1, size, [&](int c) JGATHER_INLINE { total += point.weight(c) * load<M>(point.row(c) + at); });
      store<lanes()>(static_cast<W*>(values) + i * width + at, total);
    });
  }
}

template <typename W, int kCorners, int kWidth>
void add(const Corners& corners, const Ahead& given, Chosen chosen, int64_t any_width, const void* values) {
  const Ahead ahead = given;
  const int64_t width = kWidth ? kWidth : any_width, size = corners.size;
  for (int64_t k = 0; k < chosen.count; ++k) {
    const int64_t i = chosen.points[k];
    fetch(ahead, i, values);
    const Point<W, kCorners> point(corners, i);
    for_each_vector<W>(width, [&](auto lanes, int64_t at) JGATHER_INLINE {
      constexpr int M = lanes();
      const auto value = load<M>(static_cast<const W*>(values) + i * width + at);
      for_each_corner<kCorners>(0, size, [&](int c) JGATHER_INLINE {
        store<M>(point.row(c) + at, load<M>(point.row(c) + at) + point.weight(c) * value);
      });
    });
  }
}

// The smallest vector, which every instruction set has.
template <typename W>
constexpr int kFewLanes = 16 / sizeof(W);

template <typename W, int N, int kCount>
JGATHER_INLINE inline Vector<W, 1> fold_in_halves(const Vector<W, N>* lanes) {
  if constexpr (kCount == kFewLanes<W>) {
    return *lanes;
  } else {
    constexpr int kHalf = kCount / 2, M = N < kHalf ? N : kHalf;
    Vector<W, M> halves[kCount / M];
    std::memcpy(halves, lanes, sizeof(halves));
    for (int k = 0; k < kHalf / M; ++k) halves[k] += halves[k + kHalf / M];
    return fold_in_halves<W, M, kHalf>(halves);
  }
}

// A dot product, but for the sum over a few lanes. Its order is the same for every instruction set.
template <typename T, typename W>
JGATHER_INLINE inline Vector<W, 1> partial_dot(const T* row, const W* values, int64_t width) {
  constexpr int N = kLanes<W>, kLine = kCacheLine / sizeof(W), kFew = kFewLanes<W>;
  Vector<W, 1> total{};
  int64_t at = 0;
  if (width >= kLine) {
    Vector<W, N> lanes[kLine / N] = {};
    for (; at + kLine <= width; at += kLine) {
      for (int k = 0; k < kLine / N; ++k)
        lanes[k] += load<N>(row + at + k * N) * load<N>(values + at + k * N);
    }
    total = fold_in_halves<W, N, kLine>(lanes);
  }
  const auto step = [&](auto lanes, int64_t first) JGATHER_INLINE {
    total += load<lanes()>(row + first) * load<lanes()>(values + first);
  };
  for (; at + kFew <= width; at += kFew) step(std::integral_constant<int, kFew>{}, at);
  for_each_leftover<kFew / 2>(at, width, step);
  return total;
}

// The sum of each vector's lanes.
template <typename V, int kCount>
JGATHER_INLINE inline V sum_each(const V (&v)[kCount]) {
  if constexpr (kCount == 2) {
    return V{v[0][0], v[1][0]} + V{v[0][1], v[1][1]};
  } else {
    const auto pairs = [](V a, V b) { return V{a[0], a[2], b[0], b[2]} + V{a[1], a[3], b[1], b[3]}; };
    return pairs(pairs(v[0], v[1]), pairs(v[2], v[3]));
  }
}

template <typename T, int kCorners, int kWidth>
void narrow_dots(const Corners& corners, const Ahead& given, int64_t, const void* values, void* result) {
  using W = Wide<T>;
  const Ahead ahead = given;
  for (int64_t i = 0, count = corners.count, size = corners.size; i < count; ++i) {
    fetch(ahead, i, values);
    const auto value = load<kWidth>(static_cast<const W*>(values) + i * kWidth);
    for_each_corner<kCorners>(0, size, [&](int c) JGATHER_INLINE {
      const auto products = load<kWidth>(reinterpret_cast<const T*>(corners.rows[c][i])) * value;
      static_cast<W*>(result)[c * kPoints + i] = kWidth == 1 ? products[0] : products[0] + products[1];
    });
  }
}

template <typename T, int kWidth>
void dots(const Corners& corners, const Ahead& given, int64_t any_width, const void* values, void* result) {
  using W = Wide<T>;
  constexpr int kFew = kFewLanes<W>;
  const Ahead ahead = given;
  const int64_t width = kWidth ? kWidth : any_width, count = corners.count, size = corners.size;
  for (int64_t i = 0; i < count; i += kFew) {
    const W* own[kFew];
    for (int k = 0; k < kFew; ++k)
      own[k] = static_cast<const W*>(values) + (i + k < count ? i + k : i) * width;
    for (int k = 0; k < kFew; ++k) fetch(ahead, i + k, values);
    for (int64_t c = 0; c < size; ++c) {
      Vector<W, 1> parts[kFew];
      JGATHER_UNROLLED
      for (int k = 0; k < kFew; ++k) {
        parts[k] = partial_dot(reinterpret_cast<const T*>(corners.rows[c][i + k]), own[k], width);
      }
      store<kFew>(static_cast<W*>(result) + c * kPoints + i, sum_each(parts));
    }
  }
}

template <typename W>
void merge(void* sums, const void* others, int64_t count) {
  for_each_vector<W>(count, [&](auto lanes, int64_t at) JGATHER_INLINE {
    W* own = static_cast<W*>(sums) + at;
    store<lanes()>(own, load<lanes()>(own) + load<lanes()>(static_cast<const W*>(others) + at));
  });
}

template <typename T, int kCorners, int kWidth>
RowLoops loops_of() {
  RowLoops loops{read<T, kCorners, kWidth>, nullptr, add<Wide<T>, kCorners, kWidth>, merge<Wide<T>>};
  if constexpr (kWidth == 1 || kWidth == 2) {
    loops.dots = narrow_dots<T, kCorners, kWidth>;
  } else {
    loops.dots = dots<T, kWidth>;
  }
  return loops;
}

template <typename T>
RowLoops typed_loops(const GridProblem& problem) {
  constexpr bool kIsCommon =
      std::is_same_v<T, float>;  // The other types get fewer loops, for a quicker build.
  RowLoops loops = with_constant<0, 4>(problem.width <= 4 ? problem.width : 0, [&](auto width) {
    switch (problem.group_corners()) {
      case 1:
        return loops_of<T, kIsCommon ? 1 : 0, width()>();
      case 2:
        return loops_of<T, 2, width()>();
      case 4:
        return loops_of<T, 4, width()>();
      case 8:
        return loops_of<T, 8, width()>();
      case 9:
        return loops_of<T, kIsCommon ? 9 : 0, width()>();
      case 16:
        return loops_of<T, 16, width()>();
      default:
        return loops_of<T, 0, width()>();
    }
  });
  if (problem.group_corners() >= 8 && problem.width % (2 * kLanes<T>) == 0) loops.read = read_wide<T>;
  return loops;
}

}  // namespace

template <>
RowLoops row_loops<ThisInstructionSet>(const GridProblem& problem) {
  if (problem.grid_dtype == Dtype::kFloat64) return typed_loops<double>(problem);
  if (problem.grid_dtype == Dtype::kBfloat16) return typed_loops<Bfloat16>(problem);
  if (problem.grid_dtype == Dtype::kFloat16) return typed_loops<Float16>(problem);
  if (problem.grid_dtype == Dtype::kUint8) return typed_loops<AsFloat<uint8_t>>(problem);
  return typed_loops<float>(problem);
}

}  // namespace jgather
