// Runs wild ids through every CPU method, to be built with sanitizers. Each array is a heap block of its
// exact size. All instruction sets and thread counts must give the same bits.
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <set>
#include <thread>
#include <vector>

#include "../cpu/job.h"

namespace jgather {
namespace {

using Bytes = std::vector<unsigned char>;

struct Shape {
  int64_t batch, outer, rows, lookups, width;
  bool per_column;
};

constexpr Shape kShapes[] = {
    {1, 1, 1, 1, 1, false},         {1, 1, 5, 9000, 33, false},    {1, 1, 40000, 70000, 1, false},
    {1, 1, 90000, 20000, 5, false}, {900, 1, 4, 3, 3, false},      {2, 37, 300, 200, 1, false},
    {1, 6, 7, 70000, 1, false},     {2, 2, 1800, 300, 300, false}, {1, 1, 1100, 5000, 520, false},
    {1, 1, 33, 135, 17000, false},  {2, 3, 20000, 1500, 7, false}, {2, 1, 30, 2000, 37, true},
    {1, 1, 9, 20, 700, true},       {2, 1, 200000, 300, 3, true},
};

struct Kind {
  Operation operation;
  Dtype table_dtype, values_dtype;
  int64_t table_bytes, value_bytes;
  bool onto_zeros;
};

constexpr Kind kKinds[] = {
    {Operation::kGather, Dtype::kBytes, Dtype::kBytes, 2, 2, false},
    {Operation::kSet, Dtype::kBytes, Dtype::kBytes, 4, 4, false},
    {Operation::kSum, Dtype::kFloat32, Dtype::kFloat32, 4, 4, true},
    {Operation::kSum, Dtype::kBfloat16, Dtype::kBfloat16, 2, 2, true},
    {Operation::kSum, Dtype::kFloat16, Dtype::kFloat16, 2, 2, false},
    {Operation::kSum, Dtype::kFloat32, Dtype::kBfloat16, 4, 2, false},
    {Operation::kSum, Dtype::kInt32, Dtype::kInt32, 4, 4, false},
    {Operation::kProd, Dtype::kFloat32, Dtype::kFloat32, 4, 4, false},
    {Operation::kMax, Dtype::kBfloat16, Dtype::kBfloat16, 2, 2, false},
    {Operation::kMin, Dtype::kFloat64, Dtype::kFloat64, 8, 8, false},
};

constexpr int64_t kMaxThreads = 64;

void require(bool holds, const char* claim) {
  if (holds) return;
  std::fprintf(stderr, "FAILED: %s\n", claim);
  std::exit(1);
}

// Numbers of any floating-point type, all below 2 in size: NaNs would compare by their payloads.
Bytes random_numbers(std::mt19937_64& random, int64_t count, int64_t element_bytes) {
  uint64_t top_exponent_bits = 0;
  for (int64_t end = element_bytes; end <= 8; end += element_bytes)
    top_exponent_bits |= uint64_t{1} << (8 * end - 2);
  Bytes bytes(count * element_bytes);
  for (size_t at = 0; at < bytes.size(); at += 8) {
    const uint64_t word = random() & ~top_exponent_bits;
    std::memcpy(&bytes[at], &word, std::min<size_t>(8, bytes.size() - at));
  }
  return bytes;
}

std::vector<int32_t> wild_ids(std::mt19937_64& random, int64_t count, int32_t rows) {
  const int32_t edges[] = {INT_MIN, INT_MIN + rows, INT_MAX, rows, -rows - 1, -rows, -1, rows - 1};
  std::vector<int32_t> ids(count);
  for (int32_t& id : ids) {
    const int64_t choices[] = {edges[random() % 8], static_cast<int32_t>(random()),
                               static_cast<int64_t>(random() % rows)};
    id = random() % 8 ? rows / 2 : choices[random() % 3];
  }
  return ids;
}

Bytes result_of(const Problem& problem, const Bytes& table, const std::vector<int32_t>& ids,
                const Bytes& values, int64_t output_bytes, InstructionSet instructions, int64_t thread_count,
                std::set<Method>& methods) {
  Bytes output = problem.start == Start::kInPlace ? table : Bytes(output_bytes, thread_count);
  Bytes scratch(scratch_bytes(problem), 0xff);
  std::vector<std::thread> pool;
  const Threads threads(thread_count, [&](std::function<void()> task) { pool.emplace_back(task); });
  const void* readable_table = problem.start == Start::kTable ? table.data() : nullptr;
  const Job job(problem, {readable_table, ids.data(), values.data(), output.data()}, threads, instructions);
  methods.insert(choose_method(job));
  run(job, scratch.data());
  for (std::thread& thread : pool) thread.join();
  return output;
}

void check(std::mt19937_64& random, const Shape& shape, const Kind& kind, std::set<Method>& methods) {
  const bool gathers = kind.operation == Operation::kGather,
             in_place = !gathers && shape.lookups < shape.rows;
  const Start start = kind.onto_zeros ? Start::kZeros : in_place ? Start::kInPlace : Start::kTable;
  const bool wrap_negative = random() % 2;
  const Problem problem{kind.operation, kind.table_dtype, kind.values_dtype, kind.table_bytes,
                        shape.batch,    shape.outer,      shape.rows,        shape.lookups,
                        shape.width,    shape.per_column, wrap_negative,     start,
                        kMaxThreads};
  const int64_t columns = shape.batch * shape.outer * shape.width;
  const Bytes table = random_numbers(random, columns * shape.rows, kind.table_bytes);
  const Bytes values = random_numbers(random, gathers ? 1 : columns * shape.lookups, kind.value_bytes);
  const auto ids =
      wild_ids(random, shape.batch * shape.lookups * (shape.per_column ? shape.width : 1), shape.rows);
  const auto result = [&](InstructionSet instructions, int64_t threads) {
    const int64_t output_bytes = columns * (gathers ? shape.lookups : shape.rows) * kind.table_bytes;
    return result_of(problem, table, ids, values, output_bytes, instructions, threads, methods);
  };
  const Bytes expected = result(InstructionSet::kBaseline, 1);
  const InstructionSet best = best_instruction_set();
  require(result(std::min(InstructionSet::kAvx2, best), 3) == expected, "3 threads give the bits of one");
  require(result(best, kMaxThreads) == expected, "64 threads give the bits of one");
}

// The portable float16 conversions against the processor's own.
void check_float16_conversions() {
  Problem problem{};
  problem.operation = Operation::kSum;
  problem.table_dtype = problem.values_dtype = Dtype::kFloat16;
  // Every pattern of the high 20 bits, with the low 12 clear and not: that covers all ties and near ties.
  std::vector<uint32_t> floats(1 << 21);
  for (uint32_t i = 0; i < floats.size(); ++i) floats[i] = i / 2 << 12 | i % 2;
  const auto round_trip = [&](InstructionSet instructions) {
    const Loops loops = find_loops(problem, instructions);
    std::vector<uint16_t> halves(floats.size());
    std::vector<uint32_t> widened(floats.size());
    loops.narrow(halves.data(), floats.data(), floats.size());
    loops.widen(widened.data(), halves.data(), floats.size());
    return widened;
  };
  require(round_trip(InstructionSet::kBaseline) == round_trip(best_instruction_set()),
          "float16 conversions agree");
}

void check_pool_that_never_runs() {
  int64_t done = 0;
  Threads(8, [](std::function<void()>) {}).for_each(100, [&](int64_t, int64_t) { ++done; });
  require(done == 100, "the caller finishes a loop alone");
}

}  // namespace
}  // namespace jgather

int main() {
  using namespace jgather;
  check_float16_conversions();
  check_pool_that_never_runs();
  std::mt19937_64 random(0);
  std::set<Method> methods;
  for (const Shape& shape : kShapes) {
    for (const Kind& kind : kKinds) check(random, shape, kind, methods);
  }
  const std::set<Method> all{Method::kGather, Method::kStreamed, Method::kBucketed, Method::kSparse};
  require(methods == all, "every method ran");
  std::printf("%zu problems with wild ids passed.\n", std::size(kShapes) * std::size(kKinds));
}
