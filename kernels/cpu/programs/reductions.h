// What the loops that reduce have in common.
#pragma once

#include "lanes.h"

namespace jgather::programs {
namespace {

template <Reduction kReduction, int N, typename T>
JGATHER_INLINE inline void combine_at(T* to, Vector<T, N> term) {
  store<N>(to, combine<kReduction>(load<N>(to), term));
}

template <Reduction kReduction, typename T>
constexpr T identity() {
  using Limits = std::numeric_limits<T>;
  if (kReduction == Reduction::kSum) return 0;
  if (kReduction == Reduction::kMin) return Limits::has_infinity ? Limits::infinity() : Limits::max();
  return Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
}

template <Reduction kReduction, typename V>
JGATHER_INLINE inline V negated_if(bool negates, V terms) {
  if constexpr (kReduction == Reduction::kSum && std::is_same_v<Element<V>, float>) {
    return (V)((Bits<V>)terms ^ uint32_t{negates} << 31);
  }
  return terms;
}

// Of a whole register. The halves are independent, where a run's partial results would wait for each other.
template <Reduction kReduction, int kBytes, typename V>
JGATHER_INLINE inline V reduce_halves(const char* from) {
  if constexpr (kBytes == 32) {
    return read<V>(from);
  } else {
    return combine<kReduction>(reduce_halves<kReduction, kBytes / 2, V>(from),
                               reduce_halves<kReduction, kBytes / 2, V>(from + kBytes / 2));
  }
}

// Reduces lanes [begin, end) of a few registers into `row`. Every instruction set keeps 32 bytes of partial
// results for each, and folds them in the same order.
template <Reduction kReduction, int kColumns, typename T>
JGATHER_INLINE inline void reduce_run(const T* const* from, int begin, int end, bool negates, T* row) {
  constexpr int kStride = 32 / sizeof(T), kPieces = kVectorBytes < 32 ? 2 : 1, kHalf = kStride / 2;
  using V = Lanes<T, kStride / kPieces>;
  using Half = Lanes<T, kHalf>;
  V partial[kColumns][kPieces] = {};
  if (kColumns == 1 && end - begin == kBlockEdges) {
    for (int piece = 0; piece < kPieces; ++piece) {
      partial[0][piece] = reduce_halves<kReduction, kBlockEdges * sizeof(T), V>(
          reinterpret_cast<const char*>(from[0] + piece * kHalf));
    }
  } else {
    const int last = begin + (end - begin - 1) / kStride * kStride;
    for (int piece = 0; piece < kPieces; ++piece) {
      const auto is_inside = lane_numbers<SignedBits<V>>() < end - last - piece * kHalf;
      for (int i = 0; i < kColumns; ++i) {
        partial[i][piece] =
            is_inside ? read<V>(from[i] + last + piece * kHalf) : splat<V>(identity<kReduction, T>());
      }
    }
    for (int lane = begin; lane < last; lane += kStride) {
      for (int i = 0; i < kColumns; ++i) {
        for (int piece = 0; piece < kPieces; ++piece) {
          partial[i][piece] = combine<kReduction>(partial[i][piece], read<V>(from[i] + lane + piece * kHalf));
        }
      }
    }
  }
  const auto fold = [&](int i) JGATHER_INLINE {
    Half halves[2];
    std::memcpy(halves, partial[i], sizeof(halves));
    return negated_if<kReduction>(negates, combine<kReduction>(halves[0], halves[1]));
  };
  if constexpr (kColumns % 4 == 0 && kHalf == 4) {
    const auto fold_pairs = [](Half a, Half b) JGATHER_INLINE {
      return combine<kReduction>(Half{a[0], a[1], b[0], b[1]}, Half{a[2], a[3], b[2], b[3]});
    };
    for (int i = 0; i < kColumns; i += 4) {
      const Half a = fold_pairs(fold(i), fold(i + 1)), b = fold_pairs(fold(i + 2), fold(i + 3));
      combine_at<kReduction, 4>(
          row + i, combine<kReduction>(Half{a[0], a[2], b[0], b[2]}, Half{a[1], a[3], b[1], b[3]}));
    }
  } else {
    for (int i = 0; i < kColumns; ++i) {
      Half half = fold(i);
      if constexpr (kHalf == 4) half = combine<kReduction>(half, Half{half[2], half[3], half[2], half[3]});
      combine_at<kReduction, 1>(row + i, combine<kReduction>(half, Half{half[1]}));
    }
  }
}

// Fills in the head of a list whose first `count` ids are written, and pads those with bad ones.
JGATHER_INLINE inline void close(const Access& access, const Terms& terms, int32_t count) {
  using V = Lanes<uint32_t, kLanes<uint32_t>>;
  const uint32_t rows = access.rows;
  V least = ~V{}, greatest{}, greatest_valid{};
  int32_t at = 0;
  for (; at + kCount<V> <= count; at += kCount<V>) {
    const V ids = read<V>(terms.ids + at);
    least = combine<Reduction::kMin>(least, ids);
    greatest = combine<Reduction::kMax>(greatest, ids);
    greatest_valid = combine<Reduction::kMax>(greatest_valid, ids & (V)(ids < rows));
  }
  Terms::Head head{count, lane_bits(greatest >= rows) == 0, UINT32_MAX, 0};
  for (int lane = 0; lane < kCount<V>; ++lane) {
    head.least = least[lane] < head.least ? least[lane] : head.least;
    head.greatest = greatest_valid[lane] > head.greatest ? greatest_valid[lane] : head.greatest;
  }
  for (; at < count; ++at) {
    const uint32_t id = terms.ids[at];
    head.are_valid &= id < rows;
    head.least = id < head.least ? id : head.least;
    head.greatest = id > head.greatest && id < rows ? id : head.greatest;
  }
  for (; at % kTermPadding; ++at) terms.ids[at] = UINT32_MAX;
  *terms.head = head;
}

// Gives `find(reduction, Tag<T>{})` with both as constants. Integers are summed without a sign, to wrap.
template <typename Result, typename Find>
Result for_reduction(Reduction reduction, Type type, Find find) {
  const auto with = [&](auto constant) { return [=](auto tag) -> Result { return find(constant, tag); }; };
  if (reduction == Reduction::kMax) {
    return for_type<kNumbers, Result>(type, with(std::integral_constant<Reduction, Reduction::kMax>{}));
  }
  if (reduction == Reduction::kMin) {
    return for_type<kNumbers, Result>(type, with(std::integral_constant<Reduction, Reduction::kMin>{}));
  }
  type = type == Type::kInt32 ? Type::kUint32 : type == Type::kInt64 ? Type::kUint64 : type;
  return for_type<kWrapping, Result>(type, with(std::integral_constant<Reduction, Reduction::kSum>{}));
}

}  // namespace
}  // namespace jgather::programs
