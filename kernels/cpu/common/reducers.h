// The ways in which two vectors meet. A term goes through `admit` before it is combined.
#pragma once

#include "simd.h"

namespace jgather {
namespace {

// With AVX-512 a comparison gives a mask, which selects for free but takes a step to become a vector.
constexpr bool kHasMasks = kVectorBytes == 64;

struct Reducer {
  template <typename V>
  JGATHER_INLINE static V admit(V term) {
    return term;
  }
};

// As in XLA on a CPU, a NaN wins, -0 is below +0, and a subnormal number counts as a zero of its sign.
struct Extreme {
  template <typename V>
  JGATHER_INLINE static V admit(V term) {
    using Bits = decltype(term == term);
    constexpr int64_t kExponent = sizeof(term[0]) == 4 ? 0x7f800000 : 0x7ff0000000000000;
    using Word = std::remove_reference_t<decltype(Bits{}[0])>;
    return ((Bits)term & static_cast<Word>(kExponent)) == 0 ? (V)((Bits)term & (Bits)(-V{})) : term;
  }
};

struct Sum : Reducer {
  static constexpr float kIdentity = -0.0f;
  template <typename V>
  JGATHER_INLINE static V combine(V a, V b) {
    return a + b;
  }
};

struct Prod : Reducer {
  static constexpr float kIdentity = 1;
  template <typename V>
  JGATHER_INLINE static V combine(V a, V b) {
    return a * b;
  }
};

struct Max : Extreme {
  static constexpr float kIdentity = -__builtin_inff();
  template <typename V>
  JGATHER_INLINE static V combine(V a, V b) {
    using Bits = decltype(a == b);
    const Bits greater = (Bits)(b > a ? b : a);
    if constexpr (kHasMasks) return b == b ? (V)(a == b ? greater & (Bits)b : greater) : b;
    return b == b ? (V)(greater & ((Bits)b | (a != b))) : b;
  }
};

struct Min : Extreme {
  static constexpr float kIdentity = __builtin_inff();
  template <typename V>
  JGATHER_INLINE static V combine(V a, V b) {
    using Bits = decltype(a == b);
    const Bits less = (Bits)(b < a ? b : a);
    if constexpr (kHasMasks) return b == b ? (V)(a == b ? less | (Bits)b : less) : b;
    return b == b ? (V)(less | ((Bits)b & (a == b))) : b;
  }
};

struct Overwrite : Reducer {
  template <typename V>
  JGATHER_INLINE static V combine(V, V b) {
    return b;
  }
};

// `is_kept` is 0 or -1.
template <typename Op, typename V>
JGATHER_INLINE inline V or_identity(V term, int32_t is_kept) {
  using Bits = decltype(term == term);
  using Element = std::remove_reference_t<decltype(V{}[0])>;
  const Bits identity = (Bits)(static_cast<Element>(Op::kIdentity) - V{});  // Adding 0 would lose a -0.
  return (V)((((Bits)term ^ identity) & is_kept) ^ identity);
}

template <typename Op, int N, typename T>
JGATHER_INLINE inline void combine_into(T* to, Vector<Wide<T>, N> term) {
  if constexpr (N == 1 && std::is_integral_v<T> && std::is_same_v<Op, Sum>) {
    *to += term[0];  // A count that repeats waits far less for a plain register than for a vector.
  } else {
    store<N>(to, Op::combine(load<N>(to), Op::admit(term)));
  }
}

// Combines `term(lanes, column, values)` for the `kWidth` values at `from`. An extreme takes so many steps
// that three columns had better share one vector.
template <typename Op, int kWidth, typename To, typename From, typename Term>
JGATHER_INLINE inline void combine_row(To* to, const From* from, Term term) {
  if constexpr (kWidth == 3 && std::is_base_of_v<Extreme, Op> && std::is_same_v<To, float>) {
    const auto terms = term(std::integral_constant<int, 4>{}, 0, load_three(from));
    store_three(to, Op::combine(load_three(to), Op::admit(terms)));
  } else {
    for_each_vector<From>(kWidth, [=](auto lanes, int64_t at) JGATHER_INLINE {
      combine_into<Op, lanes()>(to + at, term(lanes, at, load<lanes()>(from + at)));
    });
  }
}

template <typename Op, int kWidth, typename To, typename From>
JGATHER_INLINE inline void combine_row(To* to, const From* from) {
  combine_row<Op, kWidth>(to, from, [](auto, int64_t, auto values) JGATHER_INLINE { return values; });
}

}  // namespace
}  // namespace jgather
