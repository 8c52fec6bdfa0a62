// The inner loops. One kind finds the corners of a block of points, and another visits their rows. A third
// does both, for the points of `interior.h`.
#pragma once

#include "problem.h"

// The first is for a loop over corners or axes, whose arrays then stay in registers. The second is for one
// over a block's points, whose copies would only crowd the cache of instructions. Under sanitizers GCC warns.
#ifdef __SANITIZE_ADDRESS__
#define JGATHER_UNROLLED
#define JGATHER_ROLLED
#else
#define JGATHER_UNROLLED _Pragma("GCC unroll 16")
#define JGATHER_ROLLED _Pragma("GCC unroll 1")
#endif

namespace jgather {

constexpr int kPoints = 64;  // In a block. Its corners stay in the first-level cache.

// The cells that a task may touch. A corner that lies elsewhere gets a spare row in their place.
struct Window {
  uintptr_t address;  // Of its first cell, in example 0.
  int64_t example_bytes;
  uint32_t first[kMaxDepth];
  uint32_t lengths[kMaxDepth];
  bool may_miss;
  uintptr_t spare;
  int64_t spare_stride;  // From one corner's spare row to the next's.
};

// In a stencil, the offset of a cell that is not in the window.
constexpr uint32_t kOutside = UINT32_MAX;

// What a block's points touch along each axis apart. The entries past `count` are safe to read: they are
// points at the coordinates 0.
struct alignas(kCacheLine) Stencil {
  uint64_t left_out;  // A bit for each point that is not finite.
  int64_t count;
  int64_t depth;
  int64_t taps;
  alignas(kCacheLine) uint64_t examples[kPoints];   // The address of the window in each point's example.
  uint32_t offsets[kMaxDepth * kMaxTaps][kPoints];  // [depth][taps], in elements. With kHash, keys.
  char shares[kMaxTaps * kMaxDepth * kMaxTaps * kPoints * sizeof(double)];  // [orders][depth][taps], wide.
  char steps[kMaxDirections * kMaxDepth * kPoints * sizeof(double)];        // [directions][depth], wide.

  // The taps' shares on an axis, differentiated `order` times.
  template <typename W>
  const W* shares_of(int order, int axis) const {
    return reinterpret_cast<const W*>(shares) + (order * depth + axis) * taps * kPoints;
  }
  template <typename W>
  const W* steps_of(int direction, int axis) const {
    return reinterpret_cast<const W*>(steps) + (direction * depth + axis) * kPoints;
  }
};

// One group of a stencil's corners. The digits of a corner's number are its taps on the group's axes, and
// those of the group's number its taps on the axes before them. The lowest digit is the first axis's.
struct alignas(kCacheLine) Corners {
  uintptr_t rows[kMaxGroup][kPoints];
  alignas(kCacheLine) char weights[kMaxGroup * kPoints * sizeof(double)];  // [corners][kPoints], wide.
  int32_t is_inside[kPoints];  // If the window may be missed: whether any corner lies in it.
  const Stencil* stencil;
  int64_t group;
  int64_t size;   // How many corners.
  int64_t count;  // How many points.

  // Into this group's part of an array for all of a point's corners.
  void copy_rows(int point, uintptr_t* all) const {
    for (int corner = 0; corner < size; ++corner) all[group * size + corner] = rows[corner][point];
  }

  template <typename W>
  W* weights_of(int corner) {
    return reinterpret_cast<W*>(weights) + corner * kPoints;
  }
  template <typename W>
  const W* weights_of(int corner) const {
    return reinterpret_cast<const W*>(weights) + corner * kPoints;
  }
};

// Some of a block's points, in order.
struct Chosen {
  const uint8_t* points;
  int64_t count;
};

// What to ask memory for while a block's points are visited: the same points of the next block.
struct Ahead {
  const Corners* corners;  // Null if nothing is worth asking for.
  int64_t corner_count;
  int64_t row_bytes;
};

struct PointLoops {
  // For at most kPoints points, numbered through all the examples.
  void (*locate)(const GridProblem& problem, const Buffers& buffers, const Window& window, Range points,
                 Stencil& stencil);
  // These two fill in a `Corners` that names its stencil and group.
  void (*find_rows)(const GridProblem& problem, const Window& window, Corners& corners);
  // A corner whose weight is 0 gets a spare row, so that it takes no part.
  void (*weigh)(const GridProblem& problem, const Window& window, Corners& corners);
  // Adds a group's part of the slopes to `totals`, [depth][kPoints], which the first group overwrites.
  // `dots` is laid out like the weights.
  void (*add_slopes)(const GridProblem& problem, const Corners& corners, const void* dots, void* totals);
  void (*store_slopes)(const Stencil& stencil, const void* totals, void* result);
};

// Values and sums are wide, and start at the block's first point.
struct RowLoops {
  void (*read)(const Corners& corners, const Ahead& ahead, int64_t width, void* values);
  void (*dots)(const Corners& corners, const Ahead& ahead, int64_t width, const void* values, void* dots);
  void (*add)(const Corners& corners, const Ahead& ahead, Chosen chosen, int64_t width, const void* values);
  void (*merge)(void* sums, const void* others, int64_t count);
};

constexpr int kMaxInteriorWidth = 4;
constexpr int kMaxInteriorCorners = power_of(kMaxTaps, 3);

// An example's grid, for the points whose corners all lie in it. Those are fixed steps from the lowest one.
struct Interior {
  float* cells;
  Method method;
  Boundary boundary;
  int32_t last[kMaxDepth];     // The last cell of each axis.
  int32_t strides[kMaxDepth];  // In elements, like the slab and the steps.
  uint32_t slab_begin;         // A deposit may write only here.
  uint32_t slab_size;
  int32_t steps[kMaxInteriorCorners];
};

constexpr uint64_t kAllPoints = ~uint64_t{0};

// With more points to skip than this, the general loops had better take the whole block.
constexpr int max_skipped(int taps) { return taps == 2 ? kPoints / 4 : kPoints * 3 / 4; }

// Takes a whole block, and writes the offset of each interior point's lowest corner. Returns a bit for each
// point that it leaves to the general loops: those that are not interior, and those that meet a number
// which is not finite, since a weight of 0 must hide it.
using InteriorLoop = uint64_t (*)(const Interior& grid, const float* coords, const float* values,
                                  float* result, int32_t* offsets);

// Each is null if it has no loop for the problem's method, depth, width and operation.
template <typename Instructions>
InteriorLoop cell_loop(const GridProblem& problem);
template <typename Instructions>
InteriorLoop pair_loop(const GridProblem& problem);
template <typename Instructions>
InteriorLoop patch_loop(const GridProblem& problem);

template <typename Instructions>
PointLoops point_loops(const GridProblem& problem);
template <typename Instructions>
RowLoops row_loops(const GridProblem& problem);

}  // namespace jgather
