#include "job.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "interior.h"

namespace jgather {
namespace {

constexpr int64_t kPointsAhead = 4 * kPoints;

// How often each line must be visited for its first visit not to matter.
constexpr int64_t kVisitsToWarm = 32;

bool has_loops(const GridProblem& problem) {
  const auto is_half = [](Dtype dtype) { return dtype == Dtype::kBfloat16 || dtype == Dtype::kFloat16; };
  const Dtype wide = problem.wide_dtype(), grid = problem.grid_dtype, values = problem.values_dtype;
  const bool only_reads = problem.operation != GridOperation::kDeposit;
  if (static_cast<uint64_t>(problem.method) >= kMethods || problem.depth < 1 || problem.depth > kMaxDepth)
    return false;
  for (int axis = 0; axis < problem.axes(); ++axis) {
    if (problem.period(axis) > INT32_MAX) return false;
  }
  const int64_t order = problem.directions + (problem.operation == GridOperation::kSlopes);
  return problem.directions <= kMaxDirections && order <= problem.depth * (problem.taps() - 1) &&
         (grid == wide || (only_reads && (is_half(grid) || grid == Dtype::kUint8))) &&
         (values == wide || (is_half(values) && wide == Dtype::kFloat32)) &&
         (problem.coords_dtype == wide || problem.coords_dtype == Dtype::kFloat64) &&
         problem.stride(-1) <= INT32_MAX;
}

Loops conversions_of(Dtype dtype, InstructionSet instructions) {
  Problem sum{};
  sum.operation = Operation::kSum;
  sum.table_dtype = sum.values_dtype = dtype;
  sum.width = 1;
  return find_loops(sum, instructions);
}

}  // namespace

GridJob::GridJob(const GridProblem& problem, const Buffers& buffers, const Machine& machine, Scratch& scratch,
                 int64_t reach)
    : problem(problem),
      buffers(buffers),
      machine(machine),
      threads(machine.threads),
      on_points(for_instruction_set(machine.instructions,
                                    [&](auto set) { return point_loops<decltype(set)>(problem); })),
      on_rows(for_instruction_set(machine.instructions,
                                  [&](auto set) { return row_loops<decltype(set)>(problem); })),
      on_interior(InteriorPass::loop_for(problem, machine.instructions)),
      groups(problem.groups()),
      group_corners_(problem.group_corners()),
      fetched_corners_(fetched_corners(reach)),
      conversions_(conversions_of(problem.values_dtype, machine.instructions)),
      spares_(scratch.take_slots(problem.max_threads, spare_bytes())),
      widened_(scratch.take_slots(problem.max_threads, has_half_values() * block_bytes())),
      parts_(scratch.take_slots(
          problem.max_threads,
          problem.operation == GridOperation::kSlopes
              ? problem.depth * kPoints * bytes_of(problem.wide_dtype())
              : (problem.operation == GridOperation::kInterpolate && groups > 1) * block_bytes())) {}

void GridJob::find_corners(const Window& window, const Stencil& stencil, int64_t group,
                           Corners& corners) const {
  corners.stencil = &stencil, corners.group = group;
  corners.size = group_corners_, corners.count = stencil.count;
  on_points.find_rows(problem, window, corners);
  if (problem.operation != GridOperation::kSlopes) on_points.weigh(problem, window, corners);
}

void GridJob::read_group(const Corners& corners, const Ahead& ahead, void* values, int64_t thread) const {
  on_rows.read(corners, ahead, problem.width, corners.group ? parts_[thread] : values);
  if (corners.group) on_rows.merge(values, parts_[thread], corners.count * problem.width);
}

void GridJob::add_group(const Window& window, const Corners& corners, const Ahead& ahead,
                        const void* values) const {
  uint8_t chosen[kPoints];
  int64_t count = 0;
  if (window.may_miss) {
    for (int i = 0; i < corners.count; ++i) chosen[count] = i, count += corners.is_inside[i] != 0;
  } else {
    std::iota(chosen, chosen + kPoints, 0);
    count = corners.count;
  }
  on_rows.add(corners, ahead, {chosen, count}, problem.width, values);
}

void GridJob::slope_group(const Corners& corners, const Ahead& ahead, const void* values, void* slopes,
                          int64_t thread) const {
  const int64_t vector_bytes = kPoints * bytes_of(problem.wide_dtype());
  alignas(kCacheLine) char dots[sizeof(corners.weights)];
  if (corners.count < kPoints) std::memset(dots, 0, corners.size * vector_bytes);
  on_rows.dots(corners, ahead, problem.width, values, dots);
  on_points.add_slopes(problem, corners, dots, parts_[thread]);
  if (corners.group + 1 == groups) on_points.store_slopes(*corners.stencil, parts_[thread], slopes);
}

// Additions to one narrow row would wait for each other.
int64_t GridJob::spare_stride() const {
  const bool is_narrow = problem.wide_row_bytes() <= 4 * kCacheLine;
  return problem.operation == GridOperation::kDeposit && is_narrow ? problem.wide_row_bytes() : 0;
}

Window GridJob::window(const void* grid, int64_t example, Range slab, int64_t thread) const {
  Window window{};
  window.address = reinterpret_cast<uintptr_t>(grid) - example * problem.example_bytes() +
                   slab.begin * problem.stride(0) * bytes_of(problem.grid_dtype);
  window.example_bytes = problem.example_bytes();
  const auto* origin = static_cast<const uint32_t*>(buffers.inputs[kOrigin]);
  window.may_miss = problem.boundary == Boundary::kFill || origin;
  for (int axis = 0; axis < problem.axes(); ++axis) {
    window.first[axis] = (origin ? origin[axis] : 0) + (axis == 0 ? slab.begin : 0);
    window.lengths[axis] = axis == 0 ? slab.size() : problem.held(axis);
    window.may_miss |= window.lengths[axis] < problem.size(axis);
  }
  window.spare = reinterpret_cast<uintptr_t>(std::memset(spares_[thread], 0, spare_bytes()));
  window.spare_stride = spare_stride();
  return window;
}

void GridJob::fetch_ahead(Range points) const {
  const auto fetch = [&](const void* array, int64_t point_bytes) {
    const Range bytes = Range{points.begin + kPointsAhead, points.end + kPointsAhead} * point_bytes;
    for (int64_t at = bytes.begin; at < bytes.end; at += kCacheLine) prefetch(array, at);
  };
  fetch(buffers.inputs[kCoords], problem.depth * bytes_of(problem.coords_dtype));
  if (problem.wide_row_bytes() >= kCacheLine) return;
  fetch(problem.operation == GridOperation::kInterpolate ? buffers.output : buffers.inputs[kPointValues],
        problem.width * bytes_of(problem.values_dtype));
}

int64_t GridJob::fetched_corners(int64_t reach) const {
  if (problem.wide_row_bytes() >= kCacheLine && problem.taps() <= 2) return group_corners_;
  const bool was_cleared = problem.operation == GridOperation::kDeposit && problem.start == Start::kEmpty;
  const bool soon_warms =
      problem.points * problem.corners() >= kVisitsToWarm * (problem.example_bytes() / kCacheLine);
  if (reach <= kCoreCacheBytes && (was_cleared || soon_warms)) return 0;
  // Unless they are hashed, neighbours along the last axis mostly share a cache line.
  const bool share_lines =
      problem.boundary != Boundary::kHash && problem.taps() * problem.wide_row_bytes() <= kCacheLine / 2;
  return share_lines ? group_corners_ / problem.taps() : group_corners_;
}

char* GridJob::wide_room(Range points, int64_t thread) const {
  return has_half_values() ? widened_[thread] : static_cast<char*>(buffers.output) + offset_of(points);
}

void GridJob::round_values(Range points, int64_t thread) const {
  if (!has_half_values()) return;
  conversions_.narrow(static_cast<char*>(buffers.output) + offset_of(points), widened_[thread],
                      points.size() * problem.width);
}

const void* GridJob::wide_values(Range points, int64_t thread) const {
  const char* values = static_cast<const char*>(buffers.inputs[kPointValues]) + offset_of(points);
  if (!has_half_values()) return values;
  conversions_.widen(widened_[thread], values, points.size() * problem.width);
  return widened_[thread];
}

std::vector<int64_t> GridFamily::buffer_bytes(const GridProblem& problem) {
  if (!has_loops(problem)) return {};
  const int64_t points = problem.batch * problem.points, grid = problem.batch * problem.example_bytes();
  const int64_t coords = points * problem.depth * bytes_of(problem.coords_dtype);
  const int64_t values = points * problem.width * bytes_of(problem.values_dtype);
  const GridOperation operation = problem.operation;
  std::vector<int64_t> sizes(kGrid + 2);
  sizes[kCoords] = coords;
  sizes[kOrigin] = problem.has_origin ? problem.axes() * sizeof(int32_t) : 0;
  std::fill_n(sizes.begin() + kDirections, problem.directions, coords);
  sizes[kPointValues] = operation == GridOperation::kInterpolate ? 0 : values;
  sizes[kGrid] = operation == GridOperation::kDeposit && problem.start == Start::kEmpty ? 0 : grid;
  sizes.back() = operation == GridOperation::kInterpolate ? values
                 : operation == GridOperation::kDeposit   ? grid
                                                          : coords;
  return sizes;
}

void GridFamily::run(const GridProblem& problem, const Buffers& buffers, const Machine& machine,
                     Scratch& scratch) {
  const GridJob job(problem, buffers, machine, scratch, problem.example_bytes());
  if (problem.operation == GridOperation::kDeposit) {
    deposit_points(job, scratch);
  } else if (!scratch.measuring()) {
    read_points(job);
  }
}

}  // namespace jgather
