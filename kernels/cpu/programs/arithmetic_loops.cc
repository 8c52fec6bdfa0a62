// The instructions that work lane by lane.
#include <utility>

#include "functions.h"

namespace jgather::programs {
namespace {

template <typename V>
constexpr int kBits = 8 * sizeof(Element<V>);

template <typename V>
JGATHER_INLINE inline V wrapping_sum(V a, V b) {
  return kIsFloat<V> ? a + b : (V)((Bits<V>)a + (Bits<V>)b);
}

// As in XLA, x / 0 has all its bits set, and the one quotient that overflows wraps.
template <typename V>
JGATHER_INLINE inline V quotient(V a, V b) {
  if constexpr (kIsFloat<V>) {
    return a / b;
  } else {
    constexpr Element<V> kLowest = std::numeric_limits<Element<V>>::lowest();
    const V divisor = ((b == 0) | ((a == kLowest) & (b == ~V{}) & (b < 0))) ? splat<V>(1) : b;
    if constexpr (std::is_same_v<Element<V>, int32_t>) {
      return b == 0 ? ~V{} : convert<int32_t>(convert<double>(a) / convert<double>(divisor));
    } else {
      return b == 0 ? ~V{} : a / divisor;
    }
  }
}

template <typename V>
JGATHER_INLINE inline V remainder(V a, V b) {
  if constexpr (kIsFloat<V>) {
    return float_remainder(a, b);
  } else {
    return (V)((Bits<V>)a - (Bits<V>)quotient(a, b) * (Bits<V>)b);
  }
}

// A shift by the width or more moves every bit out.
template <typename V>
JGATHER_INLINE inline V shifted_right(V a, V b) {
  const auto is_short = (Bits<V>)b < kBits<V>;
  const V shifted = a >> (is_short ? b : splat<V>(kBits<V> - 1));
  return std::is_signed_v<Element<V>> ? shifted : shifted & (V)is_short;
}

// As in XLA, a float saturates on its way to an integer, and a NaN becomes 0.
template <typename To, typename V>
JGATHER_INLINE inline auto cast(V x) {
  if constexpr (kIsFloat<V> && std::is_integral_v<To>) {
    using Limits = std::numeric_limits<To>;
    using Result = Lanes<To, kCount<V>>;
    constexpr Element<V> kLowest = Limits::lowest(), kBeyond = Element<V>{2} * (Limits::max() / 2 + 1);
#ifdef __AVX2__
    // The instruction gives the lowest integer for all that does not fit.
    if constexpr (std::is_same_v<To, int32_t> && kIsSingle<V>) {
#ifdef __AVX512F__
      const Result whole = (Result)_mm512_maskz_cvttps_epi32(_mm512_cmp_ps_mask(x, x, _CMP_ORD_Q), x);
      return x >= kBeyond ? splat<Result>(Limits::max()) : whole;
#else
      return (Result)(((Result)_mm256_cvttps_epi32(x) ^ (x >= kBeyond)) & (x == x));
#endif
    }
#endif
    const V inside = x < kBeyond ? (x > kLowest ? x : splat<V>(kLowest)) : V{};
    return (Result)(convert<To>(inside) | (convert<To>(x >= kBeyond) & Limits::max()));
  } else {
    return convert<To>(x);
  }
}

template <typename V>
JGATHER_INLINE inline auto cell_of(V x) {
#ifdef __AVX512F__
  if constexpr (kIsSingle<V>) {
    using Result = Lanes<int32_t, kCount<V>>;
    const __mmask16 is_number = _mm512_cmp_ps_mask(x, x, _CMP_ORD_Q);
    const Result cell = (Result)_mm512_maskz_cvt_roundps_epi32(is_number, x, kDown | _MM_FROUND_NO_EXC);
    return x >= 0x1p31f ? splat<Result>(INT32_MAX) : cell;
  }
#endif
  return cast<int32_t>(rounded<kDown>(x));
}

// The bits of a float16 are in the low half of a lane.
template <typename V>
JGATHER_INLINE inline V widen_half(V lanes) {
  const Bits<V> bits = (Bits<V>)lanes, size = bits & 0x7fff;
  const Bits<V> subnormal = (Bits<V>)(convert<float>((SignedBits<V>)size) * 0x1p-24f);
  const Bits<V> large = size >= 0x7c00 ? size << 13 | 0x7f800000 : (size << 13) + (112 << 23);
  return (V)((size < 0x400 ? subnormal : large) | (bits & 0x8000) << 16);
}

template <typename V>
JGATHER_INLINE inline V narrow_half(V x) {
  return (V)convert<uint32_t>((Lanes<uint16_t, kCount<V>>)round_to_float16<kCount<V>>(x));
}

template <typename V, typename Function, typename... Others>
JGATHER_INLINE inline V lane_by_lane(Function function, V first, Others... others) {
  Element<V> results[kCount<V>];
#pragma GCC unroll 1
  for (int lane = 0; lane < kCount<V>; ++lane) results[lane] = function(first[lane], others[lane]...);
  return read<V>(results);
}

template <bool kIsComplement, typename V>
JGATHER_INLINE inline V erf_of(V a) {
  if constexpr (kIsSingle<V>) return error_function<kIsComplement>(a);
  return lane_by_lane([](double x) { return kIsComplement ? std::erfc(x) : std::erf(x); }, a);
}

template <typename V>
JGATHER_INLINE inline V pow_of(V a, V b) {
  if constexpr (kIsSingle<V>) return power(a, b);
  return lane_by_lane([](double x, double y) { return std::pow(x, y); }, a, b);
}

// A cheap formula's loop is unrolled, since its branch would cost as much as its work.
enum Cost { kCheap, kCostly };

template <Opcode kOpcode>
struct Formula;

#define JGATHER_FORMULA(name, cost, parameters, ...) \
  template <>                                        \
  struct Formula<Opcode::name> {                     \
    static constexpr Cost kCost = cost;              \
    template <typename V, typename Other = V>        \
    JGATHER_INLINE static auto of parameters {       \
      return __VA_ARGS__;                            \
    }                                                \
  };

// Through float64, so that a float32 result hardly depends on the C library.
#define JGATHER_FROM_LIBRARY(name) \
  JGATHER_FORMULA(name, kCostly, (V a), lane_by_lane([](double x) { return std::name(x); }, a))

// clang-format off
JGATHER_FORMULA(copy, kCheap, (V a), a)
JGATHER_FORMULA(add, kCheap, (V a, V b), a + b)
JGATHER_FORMULA(sub, kCheap, (V a, V b), a - b)
JGATHER_FORMULA(mul, kCheap, (V a, V b), a * b)
JGATHER_FORMULA(div, kCostly, (V a, V b), quotient(a, b))
JGATHER_FORMULA(rem, kCostly, (V a, V b), remainder(a, b))
JGATHER_FORMULA(max, kCheap, (V a, V b), combine<Reduction::kMax>(a, b))
JGATHER_FORMULA(min, kCheap, (V a, V b), combine<Reduction::kMin>(a, b))
JGATHER_FORMULA(scale, kCostly, (V a, Other b), convert<int32_t>(convert<double>(a) * b))
JGATHER_FORMULA(bit_and, kCheap, (V a, V b), a & b)
JGATHER_FORMULA(bit_or, kCheap, (V a, V b), a | b)
JGATHER_FORMULA(bit_xor, kCheap, (V a, V b), a ^ b)
JGATHER_FORMULA(shift_left, kCheap, (V a, V b), a << (b & (kBits<V> - 1)) & (V)(b < kBits<V>))
JGATHER_FORMULA(shift_right, kCheap, (V a, V b), shifted_right(a, b))
JGATHER_FORMULA(population_count, kCostly, (V a), lane_by_lane([](uint64_t x) { return __builtin_popcountll(x); }, a))
JGATHER_FORMULA(clz, kCostly, (V a), lane_by_lane([](uint64_t x) { return x ? __builtin_clzll(x) : 64; }, a) - (64 - kBits<V>))
JGATHER_FORMULA(eq, kCheap, (V a, V b), convert<int32_t>(a == b))
JGATHER_FORMULA(ne, kCheap, (V a, V b), convert<int32_t>(a != b))
JGATHER_FORMULA(lt, kCheap, (V a, V b), convert<int32_t>(a < b))
JGATHER_FORMULA(le, kCheap, (V a, V b), convert<int32_t>(a <= b))
JGATHER_FORMULA(select, kCheap, (Other mask, V a, V b), convert<Element<SignedBits<V>>>(mask) < 0 ? a : b)
JGATHER_FORMULA(to_float32, kCostly, (V a), cast<float>(a))
JGATHER_FORMULA(to_float64, kCostly, (V a), cast<double>(a))
JGATHER_FORMULA(to_int32, kCheap, (V a), cast<int32_t>(a))
JGATHER_FORMULA(to_uint32, kCostly, (V a), cast<uint32_t>(a))
JGATHER_FORMULA(to_int64, kCostly, (V a), cast<int64_t>(a))
JGATHER_FORMULA(to_uint64, kCostly, (V a), cast<uint64_t>(a))
JGATHER_FORMULA(from_float16, kCostly, (V a), widen_half(a))
JGATHER_FORMULA(to_float16, kCostly, (V a), narrow_half(a))
JGATHER_FORMULA(floor, kCheap, (V a), rounded<kDown>(a))
JGATHER_FORMULA(ceil, kCheap, (V a), rounded<kUp>(a))
JGATHER_FORMULA(round, kCheap, (V a), rounded<kToEven>(a))
JGATHER_FORMULA(sign, kCheap, (V a), magnitude(a) > 0 ? with_sign_of(a, splat<V>(1)) : a)
JGATHER_FORMULA(sqrt, kCostly, (V a), square_root(a))
JGATHER_FORMULA(exp, kCostly, (V a), exponential(a))
JGATHER_FORMULA(expm1, kCostly, (V a), exponential_minus_one(a))
JGATHER_FORMULA(log, kCostly, (V a), logarithm(a))
JGATHER_FORMULA(log1p, kCostly, (V a), logarithm_of_one_plus(a))
JGATHER_FORMULA(tanh, kCostly, (V a), hyperbolic_tangent(a))
JGATHER_FORMULA(sin, kCostly, (V a), sine<0>(a))
JGATHER_FORMULA(cos, kCostly, (V a), sine<1>(a))
JGATHER_FROM_LIBRARY(tan)
JGATHER_FROM_LIBRARY(asin)
JGATHER_FROM_LIBRARY(acos)
JGATHER_FROM_LIBRARY(atan)
JGATHER_FROM_LIBRARY(sinh)
JGATHER_FROM_LIBRARY(cosh)
JGATHER_FROM_LIBRARY(asinh)
JGATHER_FROM_LIBRARY(acosh)
JGATHER_FROM_LIBRARY(atanh)
JGATHER_FROM_LIBRARY(cbrt)
JGATHER_FORMULA(erf, kCostly, (V a), erf_of<false>(a))
JGATHER_FORMULA(erfc, kCostly, (V a), erf_of<true>(a))
JGATHER_FORMULA(erf_inv, kCostly, (V a), lane_by_lane(inverse_erf, a))
JGATHER_FORMULA(atan2, kCostly, (V a, V b), lane_by_lane([](double y, double x) { return std::atan2(y, x); }, a, b))
JGATHER_FORMULA(pow, kCostly, (V a, V b), pow_of(a, b))
JGATHER_FORMULA(nextafter, kCostly, (V a, V b), next_after(a, b))
JGATHER_FORMULA(wrap, kCheap, (V a, V b), a < 0 ? wrapping_sum(a, b) : a)
JGATHER_FORMULA(rem_nearest, kCostly, (V a, V b), a - b * rounded<kToEven>(a / b))
JGATHER_FORMULA(rem_floor, kCostly, (V a, V b), a - b * rounded<kDown>(a / b))
JGATHER_FORMULA(clamp, kCheap, (V a, V b, V c), combine<Reduction::kMin>(combine<Reduction::kMax>(a, b), c))
JGATHER_FORMULA(square, kCheap, (V a), a * a)
JGATHER_FORMULA(square_add, kCheap, (V a, V b), a * a + b)
JGATHER_FORMULA(add_squares, kCheap, (V a, V b), a * a + b * b)
JGATHER_FORMULA(add_add, kCheap, (V a, V b, V c), a + b + c)
JGATHER_FORMULA(add_mul, kCheap, (V a, V b, V c), (a + b) * c)
JGATHER_FORMULA(sub_mul, kCheap, (V a, V b, V c), (a - b) * c)
JGATHER_FORMULA(mul_mul, kCheap, (V a, V b, V c), a * b * c)
JGATHER_FORMULA(mul_add, kCheap, (V a, V b, V c), a * b + c)
JGATHER_FORMULA(mul_sub, kCheap, (V a, V b, V c), a * b - c)
JGATHER_FORMULA(mul_sub_from, kCheap, (V a, V b, V c), c - a * b)
JGATHER_FORMULA(add_products, kCheap, (V a, V b, V c, V d), a * b + c * d)
JGATHER_FORMULA(sub_products, kCheap, (V a, V b, V c, V d), a * b - c * d)
JGATHER_FORMULA(select_eq, kCheap, (V a, V b, V c, V d), a == b ? c : d)
JGATHER_FORMULA(select_lt, kCheap, (V a, V b, V c, V d), a < b ? c : d)
JGATHER_FORMULA(select_le, kCheap, (V a, V b, V c, V d), a <= b ? c : d)
JGATHER_FORMULA(add_and, kCheap, (V a, V b, V c), (a + b) & c)
JGATHER_FORMULA(xor_and, kCheap, (V a, V b, V c), (a ^ b) & c)
JGATHER_FORMULA(and_mul, kCheap, (V a, V b, V c), (a & b) * c)
JGATHER_FORMULA(floor_to_int32, kCheap, (V a), cell_of(a))
JGATHER_FORMULA(fraction, kCheap, (V a), a - rounded<kDown>(a))
JGATHER_FORMULA(rem_nearest_by, kCheap, (V a, V b, V reciprocal), a - b * rounded<kToEven>(a * reciprocal))
JGATHER_FORMULA(rem_floor_by, kCheap, (V a, V b, V reciprocal), a - b * rounded<kDown>(a * reciprocal))
// clang-format on

// The result may share a register with an operand of its own width. `kHeld` has a bit for each operand that
// is known to be uniform, and is read only once: a cheap loop's time is that of its reads and writes.
template <typename F, int kWidest, int kHeld, typename... Operands, size_t... kIndex>
JGATHER_INLINE inline void apply(const Step& step, const Block& block, std::index_sequence<kIndex...>) {
  constexpr int N = kVectorBytes / kWidest;
  using Result = Element<decltype(F::of(Lanes<Operands, N>{}...))>;
  Result* to = register_at<Result>(block, step.result);
  const char* from[] = {register_at<char>(block, step.operands[kIndex])...};
  const size_t advances[] = {step.advances[kIndex] * sizeof(Operands)...};
  Lanes<char, kVectorBytes> held[sizeof...(Operands)];
  (write(held + kIndex, read<Lanes<Operands, N>>(from[kIndex])), ...);
  const auto apply_at = [&](int lane) JGATHER_INLINE {
    write(to + lane,
          F::of((kHeld >> kIndex & 1 ? read<Lanes<Operands, N>>(held + kIndex)
                                     : read<Lanes<Operands, N>>(from[kIndex] + lane * sizeof(Operands)))...));
  };
  const auto advance = [&]() JGATHER_INLINE {
    to += kUniformLanes;
    ((from[kIndex] += advances[kIndex]), ...);
  };
  if constexpr (F::kCost == kCheap && kWidest == 4 && N >= 8) {
#pragma GCC unroll 8
    for (int done = 0; done < kBlockEdges; done += kUniformLanes, advance()) {
      for (int lane = 0; lane < kUniformLanes; lane += N) apply_at(lane);
    }
  } else {
#pragma GCC unroll 1
    for (int done = 0; done < kBlockEdges; done += kUniformLanes, advance()) {
      for (int lane = 0; lane < kUniformLanes; lane += N) apply_at(lane);
    }
  }
}

template <Opcode kOpcode, Form kForm, typename T, int kHeld>
void lanewise(const Step& step, const Block& block) {
  using F = Formula<kOpcode>;
  constexpr bool kDividesInDoubles =
      (kOpcode == Opcode::div || kOpcode == Opcode::rem) && std::is_integral_v<T>;
  constexpr bool kUsesDoubles = kDividesInDoubles || kOpcode == Opcode::sin || kOpcode == Opcode::cos ||
                                kOpcode == Opcode::erf || kOpcode == Opcode::erfc || kOpcode == Opcode::pow;
  constexpr int kWidest = kUsesDoubles || needs_wide_lanes(kOpcode) ? 8 : sizeof(T);
  if constexpr (kForm == Form::kUnary || kForm == Form::kCast) {
    apply<F, kWidest, kHeld, T>(step, block, std::make_index_sequence<1>{});
  } else if constexpr (kForm == Form::kBinary || kForm == Form::kComparison) {
    apply<F, kWidest, kHeld, T, T>(step, block, std::make_index_sequence<2>{});
  } else if constexpr (kForm == Form::kTernary) {
    apply<F, kWidest, kHeld, T, T, T>(step, block, std::make_index_sequence<3>{});
  } else if constexpr (kForm == Form::kQuaternary) {
    apply<F, kWidest, kHeld, T, T, T, T>(step, block, std::make_index_sequence<4>{});
  } else if constexpr (kForm == Form::kSelect) {
    apply<F, kWidest, kHeld, int32_t, T, T>(step, block, std::make_index_sequence<3>{});
  } else {
    apply<F, 8, kHeld, T, double>(step, block, std::make_index_sequence<2>{});
  }
}

void number_edges(const Step& step, const Block& block) {
  using V = Lanes<int32_t, kLanes<int32_t>>;
  int32_t* const to = register_at<int32_t>(block, step.result);
  const V first = splat<V>(block.first), last = splat<V>(block.count - 1);
  for (int lane = 0; lane < kBlockEdges; lane += kCount<V>) {
    write(to + lane, first + combine<Reduction::kMin>(lane_numbers<V>() + lane, last));
  }
}

// Each set of held operands is one more loop to compile, so only the common ones have theirs.
template <Opcode kOpcode, Form kForm, typename T>
Loop holding([[maybe_unused]] int uniforms) {
  if constexpr (Formula<kOpcode>::kCost == kCheap && sizeof(T) == 4 && kVectorBytes > 16) {
    constexpr bool kIsReal = std::is_floating_point_v<T>;
    if constexpr (kOpcode == Opcode::clamp || kOpcode == Opcode::select || kOpcode == Opcode::add_and ||
                  kOpcode == Opcode::and_mul || kOpcode == Opcode::rem_nearest_by ||
                  kOpcode == Opcode::rem_floor_by) {
      if ((uniforms & 0b110) == 0b110) return lanewise<kOpcode, kForm, T, 0b110>;
    }
    if constexpr (operand_count(kForm) == 2 || (operand_count(kForm) == 3 && kIsReal)) {
      if (uniforms & 0b10) return lanewise<kOpcode, kForm, T, 0b10>;
    }
    if constexpr (operand_count(kForm) == 3 && (kIsReal || kOpcode == Opcode::select)) {
      if (uniforms & 0b100) return lanewise<kOpcode, kForm, T, 0b100>;
    }
    if constexpr (kIsReal && (kOpcode == Opcode::sub || kForm == Form::kComparison)) {
      if (uniforms & 0b1) return lanewise<kOpcode, kForm, T, 0b1>;
    }
  }
  return lanewise<kOpcode, kForm, T, 0>;
}

template <Opcode kOpcode, Form kForm, TypeSet kTypes>
Loop find(Type type, [[maybe_unused]] int uniforms) {
  if constexpr (kForm >= Form::kUnary) {
    return for_type<kTypes>(
        type, [=](auto tag) { return holding<kOpcode, kForm, typename decltype(tag)::Type>(uniforms); });
  } else {
    return kForm == Form::kEdge && type == Type::kInt32 ? number_edges : nullptr;
  }
}

}  // namespace

template <>
Loop find_arithmetic<ThisInstructionSet>(Opcode opcode, Type type, int uniforms) {
#define JGATHER_FIND(name, form, types) find<Opcode::name, Form::k##form, k##types>,
  static constexpr Loop (*kFinders[])(Type, int) = {JGATHER_INSTRUCTIONS(JGATHER_FIND)};
#undef JGATHER_FIND
  return kFinders[static_cast<int>(opcode)](type, uniforms);
}

}  // namespace jgather::programs
