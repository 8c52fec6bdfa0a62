// A segment's running state, and the loop that feeds it. Compiled once for each instruction set.
// A state of zeros is that of an empty segment, and a `kWidth` of 0 stands for any width.
#include <limits>

#include "common/decode.h"
#include "problem.h"

namespace jgather {
namespace {

// The state is each column's best rank so far, and then the lookups that have them.
template <typename T>
class Winners {
 public:
  using Word = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

  explicit Winners(const StatisticsProblem& problem)
      : flip_(problem.statistic == Statistic::kArgmin ? kSign : 0) {}

  static int64_t state_bytes(int64_t width) { return 2 * width * sizeof(Word); }

  JGATHER_INLINE void add(char* state, int64_t width, const T* __restrict row, uint32_t lookup) const {
    Word* __restrict words = reinterpret_cast<Word*>(state);
    for_each_vector<T>(width, [&](auto lanes, int64_t at) JGATHER_INLINE {
      constexpr int N = lanes();
      using Words = Vector<Word, N>;
      const Words rank = rank_of((Words)load<N>(row + at)), best = load<N>(words + at);
      store<N>(words + width + at, rank > best ? Words{} + lookup : load<N>(words + width + at));
      store<N>(words + at, rank > best ? rank : best);
    });
  }

  static void finish(const StatisticsProblem& problem, const char* state, int64_t width, int64_t row,
                     void* output) {
    const Word* __restrict words = reinterpret_cast<const Word*>(state);
    int32_t* __restrict result = static_cast<int32_t*>(output) + row * width;
    const bool is_empty = words[0] == 0;
    for (int64_t k = 0; k < width; ++k) result[k] = is_empty ? problem.lookups : words[width + k];
  }

 private:
  static constexpr Word kSign = Word{1} << (8 * sizeof(T) - 1);
  static constexpr Word kSmallest = Word{1} << (std::numeric_limits<T>::digits - 1);
  static constexpr Word kInfinity = kSign - kSmallest;

  // Above 0, and highest for a NaN. As in XLA on a CPU, both zeros and the subnormal numbers are equal.
  template <typename Words>
  JGATHER_INLINE Words rank_of(Words bits) const {
    using Signed = decltype(bits == bits);
    const Signed size = (Signed)(bits & ~kSign), is_negative = (Signed)(bits ^ flip_) < 0;
    const Signed flushed = size & (size >= (Signed)(Words{} + kSmallest));
    return ((Words)((flushed ^ is_negative) - is_negative) ^ kSign) |
           (Words)(size > (Signed)(Words{} + kInfinity));
  }

  const Word flip_;
};

// The state is a count, and for each column the first value and the sums of the distances from it and of
// their squares. No mean is so far from that value that float64 sums would lose the spread.
template <typename T>
class Moments {
 public:
  explicit Moments(const StatisticsProblem&) {}

  static int64_t state_bytes(int64_t width) { return (1 + 2 * width + ceil_div(width * sizeof(T), 8)) * 8; }

  JGATHER_INLINE void add(char* state, int64_t width, const T* row, uint32_t) const {
    double* __restrict sums = reinterpret_cast<double*>(state) + 1;
    T* __restrict firsts = reinterpret_cast<T*>(sums + 2 * width);
    if ((*reinterpret_cast<int64_t*>(state))++ == 0) std::memcpy(firsts, row, width * sizeof(T));
    for_each_vector<double>(width, [&](auto lanes, int64_t at) JGATHER_INLINE {
      constexpr int N = lanes();
      const auto distance = load_wide<N>(row + at) - load_wide<N>(firsts + at);
      store<N>(sums + at, load<N>(sums + at) + distance);
      store<N>(sums + width + at, load<N>(sums + width + at) + distance * distance);
    });
  }

  static void finish(const StatisticsProblem& problem, const char* state, int64_t width, int64_t row,
                     void* output) {
    const int64_t count = *reinterpret_cast<const int64_t*>(state), plane = problem.rows * width;
    const double* __restrict sums = reinterpret_cast<const double*>(state) + 1;
    const T* __restrict firsts = reinterpret_cast<const T*>(sums + 2 * width);
    T* __restrict means = static_cast<T*>(output) + row * width;
    T* __restrict losses = means + plane, * __restrict squares = losses + plane;
    const double share = 1.0 / (count ? count : 1);
    for (int64_t k = 0; k < width; ++k) {
      const double offset = sums[k] * share, first = firsts[k];
      const T mean = first + offset;
      means[k] = mean, losses[k] = offset - (mean - first), squares[k] = sums[width + k] - sums[k] * offset;
    }
    static_cast<T*>(output)[3 * plane + row] = count;
  }

 private:
  template <int N>
  JGATHER_INLINE static Vector<double, N> load_wide(const T* from) {
    if constexpr (std::is_same_v<T, double>) {
      return load<N>(from);
    } else if constexpr (N <= 2) {
      return Vector<double, N>{from[0], N == 2 ? from[1] : 0};
#ifdef __AVX2__
    } else if constexpr (N == 4) {
      return _mm256_cvtps_pd(load<N>(from));  // GCC would convert each half apart.
#endif
    } else {
      return __builtin_convertvector(load<N>(from), Vector<double, N>);
    }
  }
};

constexpr int64_t kRowsAhead = 8;
constexpr int64_t kMostFetchedBytes = 8 * kCacheLine;  // The processor follows a longer row by itself.

template <typename T, typename State, int kWidth>
void add_rows(const StatisticsProblem& problem, const void* array, Entries entries, char* states) {
  const int64_t width = kWidth ? kWidth : problem.width, stride = State::state_bytes(width);
  const State state(problem);
  const T* values = static_cast<const T*>(array);
  for (int64_t i = 0; i < entries.count; ++i) {
    if constexpr (kWidth == 0) {
      const T* later =
          values + entries.data[i + kRowsAhead < entries.count ? i + kRowsAhead : i].lookup * width;
      for (int64_t at = 0; at < width * int64_t{sizeof(T)} && at < kMostFetchedBytes; at += kCacheLine)
        prefetch(later, at);
    }
    const Entry entry = entries.data[i];
    state.add(states + entry.row * stride, width, values + entry.lookup * width, entry.lookup);
  }
}

template <typename State>
void finish_rows(const StatisticsProblem& problem, Range rows, const char* states, void* output) {
  for (int64_t row = rows.begin; row < rows.end; ++row, states += State::state_bytes(problem.width))
    State::finish(problem, states, problem.width, row, output);
}

template <typename T, typename State>
StatisticsLoops loops_of(int64_t width) {
  constexpr decltype(StatisticsLoops::add) kByWidth[] = {add_rows<T, State, 0>, add_rows<T, State, 1>,
                                                         add_rows<T, State, 2>, add_rows<T, State, 3>,
                                                         add_rows<T, State, 4>};
  return {State::state_bytes(width), decode, kByWidth[width <= 4 ? width : 0], finish_rows<State>};
}

template <typename T>
StatisticsLoops typed_loops(const StatisticsProblem& problem) {
  return (problem.statistic == Statistic::kMoments ? loops_of<T, Moments<T>>
                                                   : loops_of<T, Winners<T>>)(problem.width);
}

}  // namespace

template <>
StatisticsLoops statistics_loops<ThisInstructionSet>(const StatisticsProblem& problem) {
  return problem.dtype == Dtype::kFloat64 ? typed_loops<double>(problem) : typed_loops<float>(problem);
}

}  // namespace jgather
