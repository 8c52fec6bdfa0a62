// Runs wild ids through every method of the pair, to be built with sanitizers.
#include <atomic>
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

// The harness gives the same ids to several runs.
struct HotSumsOnCopiedIds : HotSumsFamily {
  static void run(const Problem& problem, Buffers buffers, const Machine& machine, Scratch& scratch) {
    const auto* first = static_cast<const unsigned char*>(buffers.inputs[0]);
    Bytes ids(first, first + (first ? buffer_bytes(problem)[0] : 0));
    buffers.inputs[0] = ids.data();
    HotSumsFamily::run(problem, buffers, machine, scratch);
  }
};

Problem make_problem(std::mt19937_64& random, const Shape& shape, const Kind& kind) {
  const bool gathers = kind.operation == Operation::kGather,
             in_place = !gathers && shape.lookups < shape.rows;
  const Start start = kind.onto_zeros ? Start::kEmpty : in_place ? Start::kInPlace : Start::kTable;
  const bool wrap_negative = random() % 2;
  return {kind.operation, kind.table_dtype, kind.values_dtype, kind.table_bytes, shape.batch,   shape.outer,
          shape.rows,     shape.lookups,    shape.width,       shape.per_column, wrap_negative, start,
          kMaxThreads};
}

std::vector<Bytes> make_inputs(std::mt19937_64& random, const Problem& problem, const Kind& kind) {
  const std::vector<int64_t> sizes = PairFamily::buffer_bytes(problem);
  std::vector<Bytes> inputs{as_bytes(wild_ids(random, sizes[0] / 4, problem.rows)),
                            random_numbers(random, sizes[1], kind.value_bytes)};
  if (problem.start != Start::kEmpty) inputs.push_back(random_numbers(random, sizes[2], kind.table_bytes));
  return inputs;
}

void check(std::mt19937_64& random, const Shape& shape, const Kind& kind, std::set<Method>& methods) {
  const Problem problem = make_problem(random, shape, kind);
  const std::vector<Bytes> inputs = make_inputs(random, problem, kind);
  checked_result<PairFamily>(problem, inputs, &shape - kShapes);
  if (kind.onto_zeros) {
    Problem hot = problem;
    hot.wrap_negative = false;
    hot.start = kind.table_bytes == 2 ? Start::kInPlace : Start::kEmpty;
    checked_result<HotSumsOnCopiedIds>(hot, inputs, &shape - kShapes);
  }
  methods.insert(choose_method(Job(problem, {}, Threads(), InstructionSet::kBaseline)));
}

// Streams of several rounds, which many threads partition.
constexpr Shape kLongShapes[] = {
    {1, 1, 300000, 1000037, 1, false},
    {1, 1, 30000, 140011, 12, false},
    {2, 2, 100000, 90000, 7, false},
};

// The pair, noting whether it partitions.
struct WatchedFamily : PairFamily {
  static inline std::atomic<bool> has_partitioned, has_spared_entries;
  static inline Partition partition;

  static void run(const Problem& problem, const Buffers& buffers, const Machine& machine, Scratch& scratch) {
    Job job(problem,
            {buffers.inputs[2], static_cast<const int32_t*>(buffers.inputs[0]), buffers.inputs[1],
             buffers.output},
            machine.threads, machine.instructions);
    partition = job.loops.parts.partition;
    job.loops.parts.partition = [](const Segment& segment, Entry* entries, Places& places) {
      has_partitioned.store(true, std::memory_order_relaxed);
      const bool has_entries = partition(segment, entries, places);
      if (!has_entries) has_spared_entries.store(true, std::memory_order_relaxed);
      return has_entries;
    };
    jgather::run(job, scratch);
  }
};

// The popular id gives way to ranks in the first third of the ids, and to ascending ids in the second.
// A few of those are spelled from the end.
void vary_ids(std::mt19937_64& random, Bytes& bytes, int64_t rows) {
  int32_t* const ids = reinterpret_cast<int32_t*>(bytes.data());
  const int64_t third = bytes.size() / sizeof(int32_t) / 3;
  for (int64_t i = 0; i < third; ++i) {
    if (ids[i] == rows / 2) ids[i] = random() % rows >> random() % 18;
    ids[third + i] = i * rows / third - (random() % 20000 == 0) * rows;
  }
}

void check_partitioned(std::mt19937_64& random, const Shape& shape, const Kind& kind, int64_t call) {
  const Problem problem = make_problem(random, shape, kind);
  std::vector<Bytes> inputs = make_inputs(random, problem, kind);
  vary_ids(random, inputs[0], shape.rows);
  const InstructionSet best = best_instruction_set(), middle = std::min(InstructionSet::kAvx2, best);
  WatchedFamily::has_partitioned = false;
  const Bytes expected = result_of<WatchedFamily>(problem, inputs, InstructionSet::kBaseline, 1);
  require(result_of<WatchedFamily>(problem, inputs, best, 2) == expected, "2 threads give the bits of one",
          call);
  require(!WatchedFamily::has_partitioned, "two threads do not partition", call);
  for (const InstructionSet instructions : {InstructionSet::kBaseline, middle, best}) {
    if (shape.width * kind.value_bytes != 4) break;
    require(result_of<WatchedFamily>(problem, inputs, instructions, 8) == expected,
            "8 threads give the bits of one", call);
    require(!WatchedFamily::has_partitioned, "8 threads select single numbers", call);
  }
  for (const int64_t threads : {int64_t{16}, kMaxThreads}) {
    const InstructionSet instructions = threads == kMaxThreads ? best
                                        : call % 4 < 2         ? InstructionSet::kBaseline
                                                               : middle;
    require(result_of<WatchedFamily>(problem, inputs, instructions, threads) == expected,
            "16 and 64 give the bits of one", call);
    require(WatchedFamily::has_partitioned.exchange(false), "16 and 64 threads partition", call);
  }
  print_digest(expected, Dtype::kBytes, call);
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
  for (const auto [shape, kind] :
       {std::pair{0, 2}, {0, 5}, {0, 7}, {1, 1}, {1, 3}, {1, 4}, {1, 9}, {2, 3}, {2, 10}}) {
    check_partitioned(random, kLongShapes[shape], kKinds[kind], 100 * (shape + 1) + kind);
  }
  require(WatchedFamily::has_spared_entries, "a segment lay in one part");
  const std::set<Method> all{Method::kGather, Method::kStreamed, Method::kInPlace, Method::kBucketed,
                             Method::kSparse};
  require(methods == all, "every method ran");
  std::printf("%zu problems with wild ids passed.\n", std::size(kShapes) * std::size(kKinds));
}
