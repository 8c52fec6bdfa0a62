// Runs the grid kernels on coordinates and origins of any value.
#include <cmath>

#include "grids/interior.h"
#include "harness.h"

namespace jgather {
namespace {

bool takes_interior_pass(const GridProblem& problem) {
  return InteriorPass::loop_for(problem, InstructionSet::kBaseline);
}

void set_axis(GridProblem& problem, int axis, int64_t held, int64_t size) {
  *std::array{
      &problem.held0, &problem.held1, &problem.held2, &problem.held3, &problem.held4, &problem.held5}[axis] =
      held;
  *std::array{
      &problem.size0, &problem.size1, &problem.size2, &problem.size3, &problem.size4, &problem.size5}[axis] =
      size;
}

// Most lie near the grid, one place is popular, and a few are anything at all.
template <typename Coord>
Bytes wild_coordinates(std::mt19937_64& random, const GridProblem& problem) {
  const double wild[] = {NAN,    INFINITY,     -INFINITY,     1e30,   -1e30,        0x1p31, -0x1p31,
                         0x1p32, 0x1p31 - 0.5, -0x1p31 - 0.5, -1e-30, 0x1p31 - 128, -1,     -0.0};
  std::vector<Coord> coords(problem.batch * problem.points * problem.depth);
  const bool has_calm_runs = takes_interior_pass(problem);
  for (size_t i = 0; i < coords.size(); ++i) {
    const double size = problem.size(i % problem.depth), near = (size + 4) * (random() % 4096) / 4096 - 2;
    // An interior pass needs runs of points that mostly touch no boundary, and runs that do.
    const bool is_calm = has_calm_runs && i / problem.depth % 1000 < 700 && random() % 8;
    // A deposit leaves points where they are if their first coordinates rise.
    if (repays_sorting(problem) && problem.points % 2 && i % problem.depth == 0) {
      const double margin = problem.boundary == Boundary::kWrap ? 3 : -3;
      coords[i] = margin + (size - 2 * margin) * std::pow(double(i) / coords.size(), 3);
      continue;
    }
    coords[i] = is_calm              ? (size - 1) * (random() % 4096) / 4096
                : random() % 40 == 0 ? wild[random() % std::size(wild)]
                : random() % 3       ? near
                                     : size - 1;
  }
  return as_bytes(coords);
}

GridProblem random_problem(std::mt19937_64& random, int64_t call) {
  const auto one_of = [&](std::initializer_list<int64_t> choices) {
    return choices.begin()[random() % choices.size()];
  };
  constexpr Dtype kDtypes[] = {Dtype::kFloat32, Dtype::kFloat64, Dtype::kBfloat16, Dtype::kFloat16,
                               Dtype::kUint8};
  GridProblem problem{};
  problem.method = random() % 3 ? Method(random() % kMethods) : Method::kLinear;
  problem.operation = GridOperation(call % (problem.taps() == 1 ? 2 : 3));
  problem.boundary = Boundary(call / 3 % 6);
  problem.depth = 1 + call / 18 % kMaxDepth;
  while (problem.corners() > 256) --problem.depth;
  const bool deposits = problem.operation == GridOperation::kDeposit;
  const Dtype dtype = kDtypes[random() % 5];
  problem.grid_dtype = deposits && dtype != Dtype::kFloat64 ? Dtype::kFloat32 : dtype;
  problem.values_dtype = dtype == Dtype::kUint8 || random() % 3 == 0 ? problem.wide_dtype() : dtype;
  problem.coords_dtype = random() % 4 ? problem.wide_dtype() : Dtype::kFloat64;
  problem.width = one_of({1, 2, 3, 4, 5, 16, 31, 70});
  // Enough points, at times, for private grids, slabs and rows that are set aside.
  const bool is_long = problem.corners() <= 64 && random() % (deposits ? 2 : 8) == 0;
  problem.batch = is_long ? one_of({1, 1, 2}) : one_of({1, 3, problem.corners() <= 16 ? 50 : 2});
  problem.points =
      is_long ? 1100 + 60000 / (problem.corners() + 1) / (1 + problem.width / 8) : one_of({1, 7, 64, 67});
  problem.has_origin = random() % 4 == 0;
  const int64_t longest = problem.boundary > Boundary::kHash ? INT32_MAX / 2 : INT32_MAX - 1;
  for (int axis = 0; axis < kMaxDepth; ++axis) {
    const bool is_large = axis == 0 && is_long && random() % 2;
    const int64_t held = axis >= problem.axes() ? 1
                         : is_large             ? 20000 >> 2 * problem.axes()
                                                : one_of({1, 2, 3, 4});
    set_axis(problem, axis, held, problem.has_origin ? one_of({held, 2 * held, longest}) : held);
  }
  const int64_t most = problem.depth * (problem.taps() - 1) - (problem.operation == GridOperation::kSlopes);
  // The terms of a derivative number depth^directions.
  const int64_t affordable = is_long || problem.depth > 2 ? 2 : kMaxDirections;
  problem.directions = random() % 2 ? 0 : random() % (std::min(most, affordable) + 1);
  problem.poison = problem.operation == GridOperation::kInterpolate && random() % 2;
  problem.start = deposits && random() % 2 ? Start::kInPlace : Start::kEmpty;
  problem.max_threads = kMaxThreads;
  return problem;
}

// The smallest grid that takes an interior pass, so that a step too far leaves the array, or at times one
// that is long enough for slabs. Returns false if there is no such loop.
bool make_interior(std::mt19937_64& random, GridProblem& problem) {
  const bool deposits = problem.operation == GridOperation::kDeposit;
  problem.boundary =
      std::array{Boundary::kClip, Boundary::kWrap, Boundary::kFill, Boundary::kMirror}[random() % 4];
  problem.grid_dtype = problem.values_dtype = problem.coords_dtype = Dtype::kFloat32;
  problem.batch = problem.depth < 4 ? 1 + random() % 2 : 1;
  problem.points = 256 + random() % 64;
  problem.poison = problem.operation == GridOperation::kInterpolate;
  problem.start = deposits && random() % 2 ? Start::kInPlace : Start::kEmpty;
  problem.max_threads = kMaxThreads;
  for (int size = 1; size == 1 || !takes_interior_pass(problem); ++size) {
    if (size > 40) return false;
    for (int axis = 0; axis < kMaxDepth; ++axis)
      set_axis(problem, axis, axis < problem.depth ? size : 1, axis < problem.depth ? size : 1);
  }
  if (random() % 2) problem.points = 1100 + 30000 / (problem.corners() + 1);
  if (deposits && InteriorPass::filters_slabs(problem) && random() % 3 == 0) {
    const int64_t length = 300000 / problem.stride(0);
    set_axis(problem, 0, length, length);
  }
  return true;
}

// A deposit that sorts its points by slabs. Its popular place makes crowded slabs.
GridProblem sorted_problem(std::mt19937_64& random, int64_t number) {
  constexpr Boundary kBoundaries[] = {Boundary::kClip, Boundary::kWrap, Boundary::kFill, Boundary::kMirror,
                                      Boundary::kReflect};
  GridProblem problem{};
  problem.operation = GridOperation::kDeposit;
  problem.boundary = kBoundaries[number % 5];
  problem.method = number % 7 == 1 ? Method::kCubic : Method::kLinear;
  problem.depth = problem.method == Method::kCubic ? 3 : 2 + random() % 2;
  problem.width = problem.method == Method::kCubic ? 1 : 1 + random() % 3;
  problem.grid_dtype = problem.coords_dtype = number % 6 == 3 ? Dtype::kFloat64 : Dtype::kFloat32;
  problem.values_dtype = number % 6 == 4 ? Dtype::kBfloat16 : problem.grid_dtype;
  problem.batch = 1, problem.points = 33000 + random() % 64;
  problem.has_origin = number % 4 == 2;
  for (int axis = 0; axis < kMaxDepth; ++axis) {
    const int64_t held = axis >= problem.depth ? 1 : (problem.depth == 2 ? 512 : 64) + random() % 40;
    set_axis(problem, axis, held, held + (problem.has_origin && random() % 2 ? 3 : 0));
  }
  problem.start = random() % 2 ? Start::kInPlace : Start::kEmpty;
  problem.max_threads = kMaxThreads;
  require(repays_sorting(problem), "the points are sorted", number);
  return problem;
}

void check(std::mt19937_64& random, const GridProblem& problem, int64_t call) {
  const std::vector<int64_t> sizes = GridFamily::buffer_bytes(problem);
  require(!sizes.empty(), "there are loops for the problem", call);
  std::vector<Bytes> inputs(kGrid + 1);
  inputs[kCoords] = (problem.coords_dtype == Dtype::kFloat64 ? wild_coordinates<double>
                                                             : wild_coordinates<float>)(random, problem);
  inputs[kOrigin] = as_bytes(wild_ids(random, sizes[kOrigin] / sizeof(int32_t), 3));
  for (int input = kDirections; input <= kGrid; ++input) {
    const Dtype dtype = input == kGrid          ? problem.grid_dtype
                        : input == kPointValues ? problem.values_dtype
                                                : problem.coords_dtype;
    inputs[input] = random_numbers(random, sizes[input], bytes_of(dtype));
  }
  const Dtype dtype = problem.operation == GridOperation::kInterpolate ? problem.values_dtype
                      : problem.operation == GridOperation::kDeposit   ? problem.grid_dtype
                                                                       : problem.coords_dtype;
  checked_result<GridFamily>(problem, inputs, call, dtype);
}

}  // namespace
}  // namespace jgather

int main() {
  using namespace jgather;
  std::mt19937_64 random(0);
  int64_t call = 0;
  for (const Method method : {Method::kNearest, Method::kLinear, Method::kBspline2, Method::kCubic,
                              Method::kBspline4, Method::kBspline5}) {
    for (int kind = 0; kind < 3 * 4 * kMaxInteriorWidth; ++kind) {
      GridProblem problem{};
      problem.method = method, problem.operation = GridOperation(kind % 3);
      problem.depth = 1 + kind / 3 % 4, problem.width = 1 + kind / 12;
      if (method == Method::kNearest && problem.operation == GridOperation::kSlopes) continue;
      if (make_interior(random, problem)) check(random, problem, call++);
    }
  }
  for (int kind = 0; kind < 2 * kMaxDepth * 3; ++kind) {
    GridProblem problem{};
    problem.method = Method::kNearest, problem.operation = GridOperation(kind % 2);
    problem.depth = 1 + kind / 2 % kMaxDepth, problem.width = std::array{3, 7, 31}[kind / 2 / kMaxDepth];
    if (make_interior(random, problem)) check(random, problem, call++);
  }
  require(call >= 100, "the interior loops were found");
  for (const int64_t end = call + 432; call < end; ++call) check(random, random_problem(random, call), call);
  for (int64_t number = 0; number < 15; ++number) check(random, sorted_problem(random, number), call++);
  std::printf("%ld grid calls with wild coordinates stayed inside their arrays\n", static_cast<long>(call));
}
