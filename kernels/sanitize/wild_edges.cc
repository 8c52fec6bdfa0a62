// Runs wild ids and offsets through every kind of edge call, to be built with sanitizers, and compares each
// result with plain loops in double precision.
#include <algorithm>
#include <cmath>

#include "edges/problem.h"
#include "harness.h"
#include "scatter/loops.h"

namespace jgather {
namespace {

using Numbers = std::vector<double>;

Loops conversions(Dtype dtype) {
  Problem problem{};
  problem.operation = Operation::kSum;
  problem.table_dtype = problem.values_dtype = dtype;
  return find_loops(problem, InstructionSet::kBaseline);
}

template <typename T>
Numbers read_as(const Bytes& bytes) {
  const T* first = reinterpret_cast<const T*>(bytes.data());
  return Numbers(first, first + bytes.size() / sizeof(T));
}

Numbers read(const Bytes& bytes, Dtype dtype) {
  if (dtype == Dtype::kFloat32) return read_as<float>(bytes);
  if (dtype == Dtype::kFloat64) return read_as<double>(bytes);
  if (dtype == Dtype::kInt32) return read_as<int32_t>(bytes);
  if (dtype == Dtype::kInt8) return read_as<int8_t>(bytes);
  if (dtype == Dtype::kUint8) return read_as<uint8_t>(bytes);
  Bytes floats(2 * bytes.size());
  conversions(dtype).widen(floats.data(), bytes.data(), bytes.size() / 2);
  return read_as<float>(floats);
}

Bytes written(const std::vector<float>& floats, Dtype dtype) {
  if (dtype == Dtype::kFloat32) return as_bytes(floats);
  if (dtype == Dtype::kFloat64) return as_bytes(Numbers(floats.begin(), floats.end()));
  if (dtype == Dtype::kInt32) return as_bytes(std::vector<int32_t>(floats.begin(), floats.end()));
  if (bytes_of(dtype) == 1) return as_bytes(std::vector<int8_t>(floats.begin(), floats.end()));
  Bytes halves(2 * floats.size());
  conversions(dtype).narrow(halves.data(), floats.data(), floats.size());
  return halves;
}

class RandomCall {
 public:
  explicit RandomCall(uint64_t seed) : seed_(seed), random_(seed) {
    choose_shapes();
    choose_types();
    if (seed % 3 == 0) choose_packing();
    const std::vector<int64_t> sizes = EdgeFamily::buffer_bytes(p_);
    inputs_ = {p_.code_bits ? records() : numbers(sizes[kSource], p_.source_dtype),
               index(p_.source_indexing, p_.source_rows, p_.source_wraps, sources_),
               index(p_.target_indexing, p_.target_rows, p_.target_wraps, targets_),
               numbers(sizes[kWeights], p_.weights_dtype),
               random_numbers(random_, sizes[kMask], 8),
               numbers(sizes[kTarget], p_.target_dtype)};
  }

  void check() const {
    const Bytes result = checked_result<EdgeFamily>(p_, inputs_, seed_);
    const Numbers expected = reference();
    if (p_.operation == Operation::kWinners) {
      for (size_t at = 0; at < expected.size(); ++at) {
        require(bit(result, at / p_.width(), at % p_.width()) == expected[at], "the winners are right",
                seed_);
      }
      return;
    }
    const Dtype dtype = p_.reduces() ? p_.target_dtype : p_.weights_dtype;
    const Numbers actual = read(result, dtype);
    double largest = 1;
    for (double x : expected) largest = std::isfinite(x) ? std::max(largest, std::abs(x)) : largest;
    for (size_t at = 0; at < expected.size(); ++at) {
      const double x = actual[at], y = expected[at], rounding = bytes_of(dtype) == 2 ? 0x1p-8 : 0;
      const bool overflows = dtype == Dtype::kFloat16 && std::abs(y) > 65000;
      const bool is_close =
          dtype != Dtype::kInt32 && std::abs(x - y) <= rounding * std::abs(y) + 2e-5 * largest;
      require(x == y || is_close || overflows || (x != x && y != y), "the result is right", seed_);
    }
  }

 private:
  bool flip() { return random_() % 2; }

  template <typename T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }

  void choose_shapes() {
    p_.operation = pick({Operation::kSum, Operation::kSum, Operation::kSum, Operation::kSum, Operation::kMax,
                         Operation::kMin, Operation::kDot, Operation::kDot, Operation::kWinners});
    p_.has_weights = p_.operation != Operation::kDot && flip();
    const bool has_heads = (p_.has_weights || p_.operation == Operation::kDot) && flip();
    p_.heads = has_heads ? pick({2, 3, 4, 7, 21}) : 1;
    p_.repeats = has_heads ? pick({1, 1, 2}) : 1;
    p_.head_width =
        has_heads ? pick({1, 1, 2, 3, 5, 8, 16, 32}) : pick({1, 2, 3, 4, 7, 8, 16, 19, 47, 80, 128, 300});
    // A few calls have rows that are cut into strips, or tables too large for the cache.
    const bool is_large = seed_ % 16 == 0;
    if (seed_ % 64 == 0) (p_.head_width == 1 && has_heads ? p_.heads : p_.head_width) += 17000 / p_.heads;
    const int64_t room = (is_large ? 700000 : 60000) / p_.width() + 1;
    p_.edges = 6 * std::max<int64_t>(std::min<int64_t>(pick({1, 100, 2500}), room / 6), 1);
    const auto choose_end = [&](Indexing& indexing, int64_t& rows, int64_t& wraps) {
      indexing = is_large ? Indexing::kIds
                          : pick({Indexing::kIds, Indexing::kIds, Indexing::kOffsets, Indexing::kRuns});
      rows = indexing == Indexing::kRuns ? pick<int64_t>({1, 3, p_.edges / 6, p_.edges})
                                         : std::min<int64_t>(is_large ? room : pick({2, 50, 20000}), room);
      wraps = indexing == Indexing::kIds && flip();
    };
    choose_end(p_.source_indexing, p_.source_rows, p_.source_wraps);
    choose_end(p_.target_indexing, p_.target_rows, p_.target_wraps);
    // Enough edges for each row of a large result that they may be sorted.
    if (seed_ % 64 == 16 && p_.width() >= 80) p_.edges = 6 * (p_.target_rows = 270000 / p_.width());
    // Enough narrow ones that many threads partition them.
    if (seed_ % 64 == 32 && p_.width() >= 3 && p_.width() <= 8) p_.edges = 6 * (p_.target_rows = 24000);
    const bool sums = p_.operation == Operation::kSum;
    p_.has_mask = (sums || p_.operation == Operation::kDot) && random_() % 4 == 0;
    p_.poison = p_.reduces() && p_.source_indexing == Indexing::kIds && random_() % 4 == 0;
    p_.mean = sums && !p_.has_mask && p_.target_indexing != Indexing::kIds && flip();
    p_.empty_is_zero = p_.reduces() && !sums && flip();
    p_.marks_padding = flip();
    p_.start =
        sums && p_.target_indexing == Indexing::kIds && random_() % 3 == 0 ? Start::kInPlace : Start::kEmpty;
    p_.max_threads = kMaxThreads;
  }

  void choose_types() {
    p_.source_dtype = pick({Dtype::kFloat32, Dtype::kFloat32, Dtype::kFloat64, Dtype::kBfloat16,
                            Dtype::kFloat16, pick({Dtype::kInt32, Dtype::kInt8, Dtype::kUint8})});
    const Dtype wide = p_.source_dtype == Dtype::kFloat64 ? Dtype::kFloat64 : Dtype::kFloat32,
                own = bytes_of(p_.source_dtype) == 2 ? p_.source_dtype : wide;
    const Dtype half = p_.source_dtype == Dtype::kFloat32 ? pick({Dtype::kBfloat16, Dtype::kFloat16}) : own;
    p_.weights_dtype = p_.heads > 1 && p_.head_width == 1 && flip() ? half : wide;
    p_.target_dtype = p_.operation == Operation::kDot && flip() ? own : wide;
    if (p_.operation == Operation::kSum && wide == Dtype::kFloat32) {
      p_.target_dtype = pick({wide, wide, Dtype::kBfloat16, Dtype::kFloat16});
    }
    if (p_.reduces() && p_.source_dtype == Dtype::kInt32 && !p_.has_mask && flip()) {
      p_.weights_dtype = p_.target_dtype = Dtype::kInt32;
      p_.poison = p_.mean = false;
    }
  }

  void choose_packing() {
    p_.code_bits = pick({8, 4});
    p_.record_width = pick({p_.width(), p_.width(), p_.head_width});
    p_.block_size =
        std::min(pick<int64_t>({p_.record_width, p_.record_width, 1, 5, 16, 32, 33}), p_.record_width);
    p_.source_dtype = p_.weights_dtype = Dtype::kFloat32;
    if (p_.operation != Operation::kSum || bytes_of(p_.target_dtype) != 2) p_.target_dtype = Dtype::kFloat32;
  }

  // A quantised source, whose values are noted in `decoded_`.
  Bytes records() {
    const bool is_exact = p_.operation == Operation::kWinners;
    Bytes all;
    for (int64_t record = 0; record < p_.source_rows * p_.width() / p_.record_width; ++record) {
      Bytes codes(ceil_div(p_.record_width * p_.code_bits, 8));
      std::vector<float> factors;
      for (int64_t at = 0; at < p_.record_width; ++at) {
        if (at % p_.block_size == 0) {
          factors.push_back(is_exact ? random_() % 2 : std::ldexp(random_() % 65536, -14 - p_.code_bits));
          factors.push_back((is_exact ? -1 : -1.1f) * (random_() % 4));
        }
        const int code = random_() % (is_exact ? 4 : 1 << p_.code_bits);
        codes[at * p_.code_bits / 8] |= code << at * p_.code_bits % 8;
        decoded_.push_back(code * factors.end()[-2] + factors.back());
      }
      for (const Bytes& part : {codes, as_bytes(factors)}) all.insert(all.end(), part.begin(), part.end());
    }
    return Bytes(all.begin(), all.end());  // Without spare capacity.
  }

  // Winners need ties and exact products. Elsewhere sums should round, so that their order shows.
  Bytes numbers(int64_t bytes, Dtype dtype) {
    std::vector<float> floats(bytes / bytes_of(dtype));
    const float unit = p_.operation == Operation::kWinners ? 1 : 1.1f;
    for (float& x : floats) x = unit * (static_cast<int>(random_() % 7) - 3);
    return written(floats, dtype);
  }

  // Also notes each edge's row, or -1 for a bad id, or -2 for the mark of padding.
  Bytes index(Indexing indexing, int64_t rows, bool wraps, std::vector<int64_t>& own_rows) {
    const bool has_ids = indexing == Indexing::kIds;
    std::vector<int32_t> values =
        has_ids ? wild_ids(random_, p_.edges, rows) : wild_ids(random_, rows, p_.edges);
    if (flip()) std::sort(values.begin(), values.end());
    int64_t begun = 0;
    for (int64_t edge = 0; edge < p_.edges; ++edge) {
      while (!has_ids && begun < rows && values[begun] <= edge) ++begun;
      int64_t row = indexing == Indexing::kRuns ? edge / (p_.edges / rows)
                    : has_ids                   ? values[edge]
                                                : begun - 1;
      row += row < 0 && wraps ? rows : 0;
      own_rows.push_back(row >= 0 && row < rows ? row : has_ids && values[edge] == INT_MIN ? -2 : -1);
    }
    return indexing == Indexing::kRuns ? Bytes() : as_bytes(values);
  }

  bool bit(const Bytes& mask, int64_t edge, int64_t column) const {
    return mask[edge * p_.mask_bytes() + column / 8] >> column % 8 & 1;
  }

  Numbers reference() const {
    const Numbers source = p_.code_bits ? decoded_ : read(inputs_[kSource], p_.source_dtype),
                  target = read(inputs_[kTarget], p_.target_dtype);
    const Numbers weights = p_.has_weights ? read(inputs_[kWeights], p_.weights_dtype) : Numbers();
    const int64_t width = p_.width();
    const Operation operation = p_.operation;
    const bool is_whole = p_.target_dtype == Dtype::kInt32;
    const double lowest = is_whole ? double{INT32_MIN} : -INFINITY,
                 highest = is_whole ? double{INT32_MAX} : INFINITY;
    const double identity = operation == Operation::kMax   ? lowest
                            : operation == Operation::kMin ? highest
                                                           : 0;
    Numbers result(
        p_.reduces() ? p_.target_rows * width : p_.edges * (operation == Operation::kDot ? p_.heads : width),
        identity);
    if (p_.start == Start::kInPlace) result = target;
    Numbers counts(p_.target_rows);
    for (int64_t edge = 0; edge < p_.edges; ++edge) {
      const bool poisons = p_.poison && (sources_[edge] == -1 || (sources_[edge] == -2 && !p_.marks_padding));
      if (targets_[edge] < 0 || (sources_[edge] < 0 && !poisons)) continue;
      ++counts[targets_[edge]];
      for (int64_t column = 0; column < width; ++column) {
        const int64_t head = edge * p_.heads + column / p_.head_width % p_.heads,
                      to = targets_[edge] * width + column;
        if (poisons) result[to] = NAN;
        if (poisons || (p_.has_mask && !bit(inputs_[kMask], edge, column))) continue;
        const double term = source[sources_[edge] * width + column] * (p_.has_weights ? weights[head] : 1);
        if (operation == Operation::kSum) result[to] += term;
        if (operation == Operation::kMax && term > result[to]) result[to] = term;
        if (operation == Operation::kMin && term < result[to]) result[to] = term;
        if (operation == Operation::kDot) result[head] += term * target[to];
        if (operation == Operation::kWinners) result[edge * width + column] = term == target[to];
      }
    }
    for (size_t at = 0; p_.mean && at < result.size(); ++at) result[at] /= std::max(counts[at / width], 1.0);
    for (size_t at = 0; p_.empty_is_zero && at < result.size(); ++at) {
      if (counts[at / width] == 0) result[at] = 0;
    }
    return result;
  }

  const uint64_t seed_;
  std::mt19937_64 random_;
  EdgeProblem p_{};
  std::vector<Bytes> inputs_;
  Numbers decoded_;
  std::vector<int64_t> sources_, targets_;
};

}  // namespace
}  // namespace jgather

int main(int argc, char** argv) {
  const int calls = argc > 1 ? std::atoi(argv[1]) : 800;
  for (int seed = 0; seed < calls; ++seed) jgather::RandomCall(seed).check();
  std::printf("%d edge calls with wild ids passed.\n", calls);
}
