// Runs wild ids, offsets and segment ids through the bag kernels, to be built with sanitizers. Each array is
// a heap block of its exact size. All instruction sets and thread counts must give the same bits.
#include <algorithm>
#include <climits>
#include <cstdio>
#include <random>
#include <thread>
#include <vector>

#include "../cpu/bags.h"

namespace jgather {
namespace {

using Halves = std::vector<uint16_t>;

constexpr int64_t kMaxThreads = 16;

template <typename T>
const T* or_null(const std::vector<T>& array, bool is_present) {
  return is_present ? array.data() : nullptr;
}

class RandomCall {
 public:
  explicit RandomCall(uint64_t seed) : random_(seed) {
    BagProblem& p = problem_;
    p.result = static_cast<BagResult>(seed % 5);
    p.grouping = static_cast<Grouping>(seed % 3);
    p.dtype = pick({Dtype::kFloat32, Dtype::kFloat64, Dtype::kBfloat16, Dtype::kFloat16});
    p.table_is_wide = flip();
    p.bags_are_wide = flip();
    p.rows = pick({2, 50, 20000});
    p.bags = pick({1, 7, 3000});
    const int64_t size = std::max<int64_t>(pick({3, 700, 40000}) / p.bags, 1);
    p.lookups = p.bags * size;
    p.width = p.lookups + p.rows > 10000 ? pick({1, 5, 19}) : pick({2, 3, 9, 16, 47, 128, 300});
    const bool has_max = p.result >= BagResult::kMaxima || flip();
    p.max_table_rows = !has_max ? 0 : p.result < BagResult::kMaxima && flip() ? p.rows / 2 : p.rows;
    p.wrap_negative = flip();
    p.mean = !has_max && flip();
    p.poison = flip();
    p.marks_padding = flip();
    p.zero_if_empty = flip();
    p.max_threads = kMaxThreads;

    ids_ = wild(p.lookups, p.rows);
    groups_ = p.grouping == Grouping::kOffsets ? wild(p.bags, p.lookups) : wild(p.lookups, p.bags);
    if (flip()) std::sort(groups_.begin(), groups_.end());
    table_ = numbers(p.rows * p.width, p.table_is_wide);
    weights_ = numbers(p.lookups, true);
    bags_ = numbers(p.bags * p.width, p.bags_are_wide);
    max_table_ = numbers(p.max_table_rows * p.width, false);
    maxima_ = numbers(p.bags * p.width, true);
    // Zeros tie, whatever their weights.
    for (Halves* array : {&max_table_, &maxima_}) std::fill_n(array->begin(), array->size() / 2, 0);
    is_weighted_ = flip();
  }

  Halves result(InstructionSet instructions, int64_t thread_count) const {
    const BagResult wanted = problem_.result;
    const Halves& like = wanted == BagResult::kTable     ? table_
                         : wanted == BagResult::kWeights ? weights_
                                                         : bags_;
    Halves output(like.size(), thread_count);
    const auto is_factor = [=](BagResult factor) { return wanted < BagResult::kMaxima && wanted != factor; };
    const bool has_max = problem_.max_table_rows > 0;
    const BagOperands operands{ids_.data(),
                               or_null(groups_, problem_.grouping != Grouping::kEqualSizes),
                               or_null(table_, is_factor(BagResult::kTable)),
                               or_null(weights_, is_factor(BagResult::kWeights) && is_weighted_),
                               or_null(bags_, is_factor(BagResult::kBags)),
                               or_null(max_table_, has_max),
                               or_null(weights_, has_max && is_weighted_),
                               or_null(maxima_, has_max && wanted != BagResult::kMaxima),
                               output.data()};
    std::vector<unsigned char> buffer(bag_scratch_bytes(problem_) + 1, 0xff);
    Scratch scratch(buffer.data());
    std::vector<std::thread> pool;
    const Threads threads(thread_count, [&](std::function<void()> task) { pool.emplace_back(task); });
    run_bags(problem_, operands, threads, instructions, scratch);
    for (std::thread& thread : pool) thread.join();
    return output;
  }

 private:
  bool flip() { return random_() % 2; }

  template <typename T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }

  // Mostly in `[0, size)`, with one popular value.
  std::vector<int32_t> wild(int64_t count, int32_t size) {
    std::vector<int32_t> values(count);
    for (int32_t& value : values) {
      const int32_t any = random_(), odd = pick({INT_MIN, INT_MAX, size, -size - 1, -size, -1, any});
      value = random_() % 16 == 0 ? odd : flip() ? size / 2 : random_() % size;
    }
    return values;
  }

  // Any run of these halves is a finite float, since each has its top exponent bit clear.
  Halves numbers(int64_t count, bool is_wide) {
    const Dtype dtype = problem_.dtype;
    Halves halves(count * (dtype == Dtype::kFloat64 ? 4 : dtype == Dtype::kFloat32 || is_wide ? 2 : 1));
    for (uint16_t& half : halves) half = 0x3c00 | (random_() & 0x83ff);
    return halves;
  }

  std::mt19937_64 random_;
  BagProblem problem_;
  std::vector<int32_t> ids_, groups_;
  Halves table_, weights_, bags_, max_table_, maxima_;
  bool is_weighted_;
};

}  // namespace
}  // namespace jgather

int main() {
  using namespace jgather;
  constexpr int kCalls = 600;
  const InstructionSet best = best_instruction_set();
  for (int seed = 0; seed < kCalls; ++seed) {
    const RandomCall call(seed);
    const Halves expected = call.result(InstructionSet::kBaseline, 1);
    if (call.result(std::min(InstructionSet::kAvx2, best), 3) != expected ||
        call.result(best, kMaxThreads) != expected) {
      std::fprintf(stderr, "FAILED: the bits of bag call %d depend on the threads or instructions\n", seed);
      return 1;
    }
  }
  std::printf("%d bag calls with wild ids passed.\n", kCalls);
}
