#include "interior.h"

namespace jgather {

InteriorLoop InteriorPass::loop_for(const GridProblem& problem, InstructionSet instructions) {
  const auto is_float = [](Dtype dtype) { return dtype == Dtype::kFloat32; };
  if (!is_float(problem.grid_dtype) || !is_float(problem.values_dtype) || !is_float(problem.coords_dtype))
    return nullptr;
  if (problem.boundary == Boundary::kHash || problem.directions || problem.has_origin) return nullptr;
  // Of points that are spread evenly, this share is interior.
  const int taps = problem.taps();
  double inner_share = 1;
  for (int axis = 0; axis < problem.depth; ++axis)
    inner_share *= std::max(1 - (taps - 1.0) / problem.size(axis), 0.0);
  const double most_skipped = taps == 2 ? max_skipped(taps) / 2 : max_skipped(taps) - kPoints / 8;
  if (problem.points < 4 * kPoints || (1 - inner_share) * kPoints > most_skipped) return nullptr;
  return for_instruction_set(instructions, [&](auto set) {
    if (taps == 1) return cell_loop<decltype(set)>(problem);
    const InteriorLoop for_pairs = pair_loop<decltype(set)>(problem);
    return for_pairs ? for_pairs : patch_loop<decltype(set)>(problem);
  });
}

InteriorPass::InteriorPass(const GridJob& job, const Window& window, int64_t example, int64_t thread)
    : job_(job),
      thread_(thread),
      operation_(job.problem.operation),
      depth_(job.problem.depth),
      values_width_(operation_ == GridOperation::kInterpolate ? 0 : job.problem.width),
      result_width_(operation_ == GridOperation::kInterpolate ? job.problem.width
                    : operation_ == GridOperation::kSlopes    ? depth_
                                                              : 0),
      coords_(static_cast<const float*>(job.buffers.inputs[kCoords])),
      values_(static_cast<const float*>(job.buffers.inputs[kPointValues])),
      result_(static_cast<float*>(job.buffers.output)),
      window_(window),
      grid_{} {
  const int taps = job.problem.taps();
  for (int axis = 0, count = 1; axis < depth_; ++axis, count *= taps) {
    grid_.last[axis] = job.problem.size(axis) - 1;
    grid_.strides[axis] = job.problem.stride(axis);
    for (int c = count; c < count * taps; ++c) grid_.steps[c] = grid_.steps[c - count] + grid_.strides[axis];
  }
  window_.address += example * window.example_bytes;
  grid_.method = job.problem.method;
  grid_.boundary = job.problem.boundary;
  grid_.slab_begin = window.first[0] * grid_.strides[0];
  grid_.slab_size = window.lengths[0] * grid_.strides[0];
  grid_.cells = reinterpret_cast<float*>(window_.address) - grid_.slab_begin;
}

void InteriorPass::visit(Range block) {
  const float *coords = coords_ + block.begin * depth_, *values = values_ + block.begin * values_width_;
  float* result = result_ + block.begin * result_width_;
  job_.fetch_ahead(block);
  block_ = block;
  skipped_ = block.size() < kPoints ? kAllPoints : job_.on_interior(grid_, coords, values, result, offsets_);
  if (skipped_all()) return visit_generally(coords, block.size(), values, result);
  for (uint64_t rest = skipped_; rest; rest &= rest - 1) {
    waiting_points_[waiting_++] = block.begin + __builtin_ctzll(rest);
    if (waiting_ == kPoints) visit_skipped();
  }
}

void InteriorPass::visit_skipped() {
  if (waiting_ == 0) return;
  // Calls `copy(place in a packed array, place in the whole one)`.
  const auto for_each_float = [&](int64_t width, auto copy) {
    for (int k = 0; k < width; ++k) {
      for (int i = 0; i < waiting_; ++i) copy(i * width + k, waiting_points_[i] * width + k);
    }
  };
  float coords[kPoints * kMaxDepth], values[kPoints * kMaxInteriorWidth], result[kPoints * kMaxDepth];
  for_each_float(depth_, [&](int64_t packed, int64_t own) { coords[packed] = coords_[own]; });
  for_each_float(values_width_, [&](int64_t packed, int64_t own) { values[packed] = values_[own]; });
  visit_generally(coords, waiting_, values, result);
  for_each_float(result_width_, [&](int64_t packed, int64_t own) { result_[own] = result[packed]; });
  waiting_ = 0;
}

template <typename Visit>
void InteriorPass::for_each_group(const float* coords, int64_t count, Visit visit) const {
  Buffers own{};
  own.inputs[kCoords] = coords;
  job_.for_each_group(own, window_, {0, count}, visit);
}

void InteriorPass::find_rows(int point, uintptr_t* rows) const {
  if (skipped_ >> point & 1) {
    return for_each_group(coords_ + (block_.begin + point) * depth_, 1,
                          [&](Range, const Corners& corners, const Ahead&) { corners.copy_rows(0, rows); });
  }
  for (int64_t c = 0, count = job_.problem.corners(); c < count; ++c) {
    const uint32_t offset = offsets_[point] + grid_.steps[c];
    const bool is_own = offset - grid_.slab_begin < grid_.slab_size;
    rows[c] = is_own ? reinterpret_cast<uintptr_t>(grid_.cells + offset) : window_.spare;
  }
}

void InteriorPass::visit_generally(const float* coords, int64_t count, const float* values,
                                   float* result) const {
  for_each_group(coords, count, [&](Range, const Corners& corners, const Ahead& ahead) {
    if (operation_ == GridOperation::kInterpolate) return job_.read_group(corners, ahead, result, thread_);
    if (operation_ == GridOperation::kDeposit) return job_.add_group(window_, corners, ahead, values);
    job_.slope_group(corners, ahead, values, result, thread_);
  });
}

}  // namespace jgather
