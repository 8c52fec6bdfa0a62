// Interior points with two taps. Compiled once for each instruction set.
//
// An edge is two corners that are neighbours along the last axis, and so in memory. Only moving edges is done
// point by point; the arithmetic is in vectors of points, and gives the bits of the general loops.
#include "interior_vectors.h"

namespace jgather {
namespace {

// The edges of a point at offset 0, in a copy that stays in registers.
template <int kEdges>
struct Edges {
  JGATHER_INLINE explicit Edges(const Interior& grid) {
    for (int e = 0; e < kEdges; ++e) starts[e] = grid.cells + grid.steps[e];
  }
  float* starts[kEdges];
};

// The result is [corners][kPoints].
template <int kDepth>
JGATHER_INLINE inline void find_weights(const float (&fractions)[kDepth][kPoints], float* __restrict result) {
  for (int i = 0; i < kPoints; i += N) {
    Floats shares[kDepth][2], weights[1 << kDepth];
    JGATHER_UNROLLED
    for (int axis = 0; axis < kDepth; ++axis)
      find_shares<float>(Method::kLinear, 0, load<N>(fractions[axis] + i), shares[axis]);
    multiply_out<2, kDepth>([&](int axis, int tap) JGATHER_INLINE { return shares[axis][tap]; }, weights);
    JGATHER_UNROLLED
    for (int corner = 0; corner < 1 << kDepth; ++corner)
      store<N>(result + corner * kPoints + i, weights[corner]);
  }
}

template <int kDepth, int kWidth>
uint64_t read(const Interior& grid, const float* coords, const float*, float* __restrict values,
              int32_t* __restrict offsets) {
  constexpr int kEdges = 1 << (kDepth - 1), kEdge = 2 * kWidth;
  alignas(kCacheLine) float fractions[kDepth][kPoints], weights[2 * kEdges * kPoints];
  alignas(kCacheLine) float edges[kEdges][kPoints * kEdge];
  const uint64_t skipped = place<2>(grid, coords, offsets, fractions);
  if (are_too_many<2>(skipped)) return kAllPoints;
  find_weights(fractions, weights);
  const Edges<kEdges> own(grid);
  for (int i = 0; i < kPoints; ++i) {
    JGATHER_UNROLLED
    for (int e = 0; e < kEdges; ++e)
      store<kEdge>(edges[e] + i * kEdge, load<kEdge>(own.starts[e] + offsets[i]));
    asm("" ::: "memory");  // Gather instructions would be slower.
  }
  for (int i = 0; i < kPoints; i += N) {
    Floats ends[kEdges][kEdge], totals[kWidth];
    JGATHER_UNROLLED
    for (int e = 0; e < kEdges; ++e) load_unzipped(edges[e] + i * kEdge, ends[e]);
    JGATHER_UNROLLED
    for (int c = 0; c < 2 * kEdges; ++c) {
      for (int k = 0; k < kWidth; ++k) {
        const Floats term = load<N>(weights + c * kPoints + i) * ends[c % kEdges][c / kEdges * kWidth + k];
        totals[k] = c ? totals[k] + term : term;
      }
    }
    store_zipped(values + i * kWidth, totals);
  }
  return skipped | not_finite<kWidth>(values);
}

template <int kDepth, int kWidth>
uint64_t add(const Interior& grid, const float* coords, const float* values, float*,
             int32_t* __restrict offsets) {
  constexpr int kEdges = 1 << (kDepth - 1), kEdge = 2 * kWidth;
  alignas(kCacheLine) float fractions[kDepth][kPoints], weights[2 * kEdges * kPoints];
  alignas(kCacheLine) float edges[kEdges][kPoints * kEdge];
  const uint64_t skipped = place<2>(grid, coords, offsets, fractions) | not_finite<kWidth>(values);
  if (are_too_many<2>(skipped)) return kAllPoints;
  find_weights(fractions, weights);
  const Edges<kEdges> own(grid);
  for (int i = 0; i < kPoints; i += N) {
    Floats channels[kWidth], terms[kEdge];
    load_unzipped(values + i * kWidth, channels);
    JGATHER_UNROLLED
    for (int e = 0; e < kEdges; ++e) {
      for (int k = 0; k < kEdge; ++k) {
        terms[k] = load<N>(weights + (e + k / kWidth * kEdges) * kPoints + i) * channels[k % kWidth];
      }
      store_zipped(edges[e] + i * kEdge, terms);
    }
  }
  // An edge that must not be added moves to the start of the slab and becomes -0, which changes no number.
  constexpr int kSides = kDepth == 1 ? 1 : 2;  // An edge's lowest digit is its tap on the first axis.
  alignas(kCacheLine) int32_t places[kSides][kPoints];
  const uint32_t begin = grid.slab_begin, size = grid.slab_size;
  for (int side = 0; side < kSides; ++side) {
    const uint32_t step = grid.steps[side];
    uint64_t left_out = skipped;
    for (int i = 0; i < kPoints; i += N) {
      const Ints offset = load<N>(offsets + i);
      store<N>(places[side] + i, offset);
      left_out |= sign_bits((Words)offset + step - begin >= size) << i;
    }
    for (; left_out; left_out &= left_out - 1) {
      const int i = __builtin_ctzll(left_out);
      places[side][i] = begin - step;
      for (int e = side; e < kEdges; e += kSides) store<kEdge>(edges[e] + i * kEdge, -Vector<float, kEdge>{});
    }
  }
  // Consecutive points often have edges that half overlap, and such a load must wait for the store to retire.
  constexpr int kApart = 8;
  for (int first = 0; first < kApart; ++first) {
    JGATHER_UNROLLED
    for (int i = first, k = 0; k < kPoints / kApart; ++k, i += kApart) {
      const int64_t sides[] = {places[0][i], places[kSides - 1][i]};
      JGATHER_UNROLLED
      for (int e = 0; e < kEdges; ++e) {
        float* edge = own.starts[e] + sides[e % 2];
        store<kEdge>(edge, load<kEdge>(edge) + load<kEdge>(edges[e] + i * kEdge));
      }
    }
  }
  return skipped;
}

}  // namespace

template <>
InteriorLoop pair_loop<ThisInstructionSet>(const GridProblem& problem) {
  if (problem.taps() != 2 || problem.depth > 4 || problem.width > 2) return nullptr;
  if (problem.operation == GridOperation::kSlopes) return nullptr;
  return with_constant<1, 4>(problem.depth, [&](auto depth) {
    constexpr int kDepth = depth();
    if (problem.operation == GridOperation::kDeposit)
      return problem.width == 1 ? add<kDepth, 1> : add<kDepth, 2>;
    return problem.width == 1 ? read<kDepth, 1> : read<kDepth, 2>;
  });
}

}  // namespace jgather
