// Runs wild ids through every method of the pair, to be built with sanitizers.
#include <set>

#include "harness.h"
#include "scatter/job.h"

namespace jgather {
namespace {

struct Shape {
  int64_t batch, outer, rows, lookups, width;
  bool per_column;
};

constexpr Shape kShapes[] = {
    {1, 1, 1, 1, 1, false},          {1, 1, 5, 9000, 33, false},    {1, 1, 40000, 70000, 1, false},
    {1, 1, 90000, 20000, 5, false},  {900, 1, 4, 3, 3, false},      {2, 37, 300, 200, 1, false},
    {1, 6, 7, 70000, 1, false},      {2, 2, 1800, 300, 300, false}, {1, 1, 1100, 5000, 520, false},
    {1, 1, 33, 135, 17000, false},   {2, 3, 20000, 1500, 7, false}, {2, 1, 30, 2000, 37, true},
    {1, 1, 9, 20, 700, true},        {2, 1, 200000, 300, 3, true},  {2, 3, 9000, 5000, 2, false},
    {1, 1, 90000, 140000, 1, false}, {2, 2, 3000, 40, 11, false},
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
    {Operation::kSum, Dtype::kFloat32, Dtype::kFloat32, 4, 4, false},
    {Operation::kSum, Dtype::kBfloat16, Dtype::kBfloat16, 2, 2, true},
    {Operation::kSum, Dtype::kFloat16, Dtype::kFloat16, 2, 2, false},
    {Operation::kSum, Dtype::kFloat32, Dtype::kBfloat16, 4, 2, false},
    {Operation::kSum, Dtype::kInt32, Dtype::kInt32, 4, 4, false},
    {Operation::kProd, Dtype::kFloat32, Dtype::kFloat32, 4, 4, false},
    {Operation::kMax, Dtype::kBfloat16, Dtype::kBfloat16, 2, 2, false},
    {Operation::kMax, Dtype::kInt32, Dtype::kInt32, 4, 4, false},
    {Operation::kMin, Dtype::kFloat64, Dtype::kFloat64, 8, 8, false},
};

void check(std::mt19937_64& random, const Shape& shape, const Kind& kind, std::set<Method>& methods) {
  const bool gathers = kind.operation == Operation::kGather,
             in_place = !gathers && shape.lookups < shape.rows;
  const Start start = kind.onto_zeros ? Start::kEmpty : in_place ? Start::kInPlace : Start::kTable;
  const bool wrap_negative = random() % 2;
  const Problem problem{kind.operation, kind.table_dtype, kind.values_dtype, kind.table_bytes,
                        shape.batch,    shape.outer,      shape.rows,        shape.lookups,
                        shape.width,    shape.per_column, wrap_negative,     start,
                        kMaxThreads};
  const std::vector<int64_t> sizes = PairFamily::buffer_bytes(problem);
  std::vector<Bytes> inputs{as_bytes(wild_ids(random, sizes[0] / 4, shape.rows)),
                            random_numbers(random, sizes[1], kind.value_bytes)};
  if (start != Start::kEmpty) inputs.push_back(random_numbers(random, sizes[2], kind.table_bytes));
  checked_result<PairFamily>(problem, inputs, &shape - kShapes);
  if (kind.onto_zeros && kind.table_dtype == Dtype::kFloat32) {
    checked_result<HotSumsFamily>(problem, inputs, &shape - kShapes);
  }
  methods.insert(choose_method(Job(problem, {}, Threads(), InstructionSet::kBaseline)));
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
  const std::set<Method> all{Method::kGather, Method::kStreamed, Method::kInPlace, Method::kBucketed,
                             Method::kSparse};
  require(methods == all, "every method ran");
  std::printf("%zu problems with wild ids passed.\n", std::size(kShapes) * std::size(kKinds));
}
