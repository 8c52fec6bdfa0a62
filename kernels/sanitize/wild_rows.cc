// Groups wild ids and runs every operation on the rows that they name, then does so with wild groups.
#include <algorithm>
#include <cmath>

#include "harness.h"
#include "rows/problem.h"

namespace jgather {
namespace {

using Random = std::mt19937_64;

template <typename T>
T one_of(Random& random, std::initializer_list<T> choices) {
  return choices.begin()[random() % choices.size()];
}

template <typename T>
const T* as_array(const Bytes& bytes) {
  return reinterpret_cast<const T*>(bytes.data());
}

RowProblem random_problem(Random& random, int64_t call) {
  const auto dtype = [&] { return one_of(random, {Dtype::kFloat32, Dtype::kBfloat16, Dtype::kFloat16}); };
  RowProblem p{};
  p.operation = static_cast<RowOperation>(1 + call % 7);
  p.rows = one_of<int64_t>(random, {1, 7, 300, 5000});
  p.source_rows = one_of<int64_t>(random, {1, 6, 500});
  p.lookups = p.source_rows * one_of<int64_t>(random, {1, 3, 9});
  p.slots = std::min(p.rows, p.lookups);
  p.is_grouped = true;
  p.heads = random() % 3;
  p.width = std::max<int64_t>(p.heads, 1) * one_of<int64_t>(random, {1, 3, 15, 33, 70});
  p.source_dtype = dtype(), p.momentum_dtype = dtype(), p.target_dtype = dtype();
  p.has_picks = random() % 2, p.has_mask = random() % 3 == 0, p.has_momentum = random() % 3 == 0;
  p.reads_lookups = !p.has_momentum || random() % 2;
  p.squares_width = one_of<int64_t>(random, {0, 0, 1, p.width});
  p.rests_at_zero = random() % 2;
  p.target_width = p.operation == RowOperation::kDecaySquares && random() % 2 ? 1 : p.width;
  p.is_stochastic = p.operation == RowOperation::kAdd && random() % 2;
  p.start = p.has_target() ? Start::kInPlace : Start::kEmpty;
  p.max_threads = kMaxThreads;
  return p;
}

Bytes checked_groups(RowProblem p, const std::vector<int32_t>& ids, int64_t call) {
  p.operation = RowOperation::kGroup, p.start = Start::kEmpty;
  const Bytes groups = checked_result<RowFamily>(p, {as_bytes(ids)}, call);
  const int32_t *rows = as_array<int32_t>(groups), *starts = rows + p.slots, *order = starts + p.slots + 1;
  const auto is_row = [&](int32_t id) { return id >= 0 && id < p.rows; };
  require(starts[p.slots] == std::count_if(ids.begin(), ids.end(), is_row), "bad ids are left out", call);
  for (int64_t slot = 0; slot < p.slots; ++slot) {
    require(slot == 0 || rows[slot] == p.rows || rows[slot] > rows[slot - 1], "the rows rise", call);
    require(is_row(rows[slot]) == (starts[slot] < starts[slot + 1]), "only used slots have lookups", call);
    for (int64_t i = starts[slot]; i < starts[slot + 1]; ++i) {
      require(ids[order[i]] == rows[slot], "a slot's lookups name its row", call);
      require(i == starts[slot] || order[i] > order[i - 1], "and keep their order", call);
    }
  }
  return groups;
}

std::vector<Bytes> random_inputs(Random& random, const RowProblem& p, const Bytes& groups) {
  const std::vector<int64_t> sizes = RowFamily::buffer_bytes(p);
  const auto numbers = [&](RowInput input, Dtype dtype) {
    return random_numbers(random, sizes[static_cast<int>(input)], bytes_of(dtype));
  };
  Bytes squares = numbers(RowInput::kSquares, Dtype::kFloat32);
  for (size_t top = 3; top < squares.size(); top += 4) squares[top] &= 0x7f;
  const Coefficients k{random() % 9 ? 1.f : 0.f, 0.5, 2, 0.25, 3, 1e-3, 1, -1e-3, 0.9, 0.1,
                       uint32_t(random())};
  return {groups,
          numbers(RowInput::kSource, p.source_dtype),
          as_bytes(wild_ids(random, p.has_picks ? p.lookups : 0, p.source_rows)),
          numbers(RowInput::kWeights, Dtype::kFloat32),
          numbers(RowInput::kMask, Dtype::kBytes),
          as_bytes(std::vector{k}),
          numbers(RowInput::kMomentum, p.momentum_dtype),
          squares,
          numbers(RowInput::kTarget, p.target_dtype)};
}

}  // namespace
}  // namespace jgather

int main() {
  using namespace jgather;
  constexpr int64_t kCalls = 280;
  Random random(0);
  for (int64_t call = 0; call < kCalls; ++call) {
    RowProblem p = random_problem(random, call);
    Bytes groups = checked_groups(p, wild_ids(random, p.lookups, p.rows), call);
    if (call % 5 == 0) {
      p.is_grouped = false, p.lookups = p.source_rows = p.slots;
      groups.resize(p.slots * sizeof(int32_t));
    }
    std::vector<Bytes> inputs = random_inputs(random, p, groups);
    // It leaves the spare slots as it finds them, which differs from run to run.
    if (p.operation != RowOperation::kUsedValues) checked_result<RowFamily>(p, inputs, call);
    inputs[0] = as_bytes(wild_ids(random, p.groups_length(), std::max(p.rows, p.lookups)));
    result_of<RowFamily>(p, inputs, best_instruction_set(), 1);
  }
  // Enough lookups for threads to share their grouping, with one digit and with several.
  for (const int64_t rows : {3, 20'000, 3'000'000}) {
    RowProblem p = random_problem(random, 0);
    p.rows = rows, p.lookups = 100'000, p.slots = std::min(p.rows, p.lookups);
    std::vector<int32_t> ids = wild_ids(random, p.lookups, rows);
    p.max_threads = 1;
    p.operation = RowOperation::kGroup, p.start = Start::kEmpty;
    const Bytes alone = result_of<RowFamily>(p, {as_bytes(ids)}, InstructionSet::kBaseline, 1);
    p.max_threads = kMaxThreads;
    require(checked_groups(p, ids, rows) == alone, "a program for one core gives the same groups", rows);
    std::sort(ids.begin(), ids.end());
    checked_groups(p, ids, rows);
  }
  std::printf("%ld calls on rows stayed in bounds, with the same bits everywhere\n",
              static_cast<long>(kCalls));
}
