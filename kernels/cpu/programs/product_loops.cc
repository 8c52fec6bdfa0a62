// The instructions that multiply by a matrix which all edges share, and that sum such a matrix's gradient.
#include "lanes.h"

namespace jgather::programs {
namespace {

constexpr int kTileRows = 4, kTileVectors = 2;  // Eight sums fill half of the processor's registers.

// sums[row] = the sum over `i` of scalar(i, row) * vectors(i), in the order of `i`.
template <int kRows, int kVectors, typename V, typename Scalar, typename Vectors>
JGATHER_INLINE inline void multiply_tile(int count, Scalar scalar, Vectors vectors,
                                         V (&sums)[kRows][kVectors]) {
  for (int row = 0; row < kRows; ++row) {
    for (int v = 0; v < kVectors; ++v) sums[row][v] = V{};
  }
  for (int i = 0; i < count; ++i) {
    V terms[kVectors];
    for (int v = 0; v < kVectors; ++v) terms[v] = read<V>(vectors(i) + v * kCount<V>);
    for (int row = 0; row < kRows; ++row) {
      const V factor = splat<V>(scalar(i, row));
      for (int v = 0; v < kVectors; ++v) sums[row][v] += factor * terms[v];
    }
  }
}

// Covers [0, count) with calls `visit(rows, first)`, where `rows` is a compile-time constant.
template <typename Visit>
JGATHER_INLINE inline void for_each_tile(int count, Visit visit) {
  int first = 0;
  for (; first + kTileRows <= count; first += kTileRows)
    visit(std::integral_constant<int, kTileRows>{}, first);
  for (; first < count; ++first) visit(std::integral_constant<int, 1>{}, first);
}

template <typename T>
void matmul(const Step& step, const Block& block) {
  using V = Lanes<T, kLanes<T>>;
  const Access access = *step.access;
  const T* const matrix = static_cast<const T*>(block.inputs[access.array]) + access.column;
  for (int lane = 0; lane < kBlockEdges; lane += kTileVectors * kCount<V>) {
    for_each_tile(access.columns, [&](auto columns, int first) JGATHER_INLINE {
      V sums[decltype(columns)::value][kTileVectors];
      multiply_tile(
          access.factors,
          [&](int i, int column) JGATHER_INLINE { return matrix[i * access.width + first + column]; },
          [&](int i) JGATHER_INLINE { return register_at<T>(block, access.factor_registers[i]) + lane; },
          sums);
      for (int column = 0; column < columns; ++column) {
        T* const to = register_at<T>(block, access.column_registers[first + column]) + lane;
        for (int v = 0; v < kTileVectors; ++v) write(to + v * kCount<V>, sums[column][v]);
      }
    });
  }
}

// A block's products are summed in their own type, and the blocks in float64.
template <typename T>
void contract(const Step& step, const Block& block) {
  using V = Lanes<T, kLanes<T>>;
  constexpr int kVectors = kCount<V> < kMaxColumns ? kTileVectors : 1, kAtOnce = kVectors * kCount<V>;
  if (block.terms) return step.access->list_terms(step, block);
  const Access access = *step.access;
  double* const table = reinterpret_cast<double*>(block.outputs[access.array]) + access.column;
  for (int column = 0; column < access.columns; column += kAtOnce) {
    const int columns = access.columns - column < kAtOnce ? access.columns - column : kAtOnce;
    alignas(64) T rows[kBlockEdges][kAtOnce];
    for (int i = 0; i < kAtOnce; ++i) {
      const T* const from = register_at<T>(block, access.column_registers[column + (i < columns ? i : 0)]);
      for (int lane = 0; lane < kBlockEdges; ++lane) rows[lane][i] = from[lane];
    }
    for_each_tile(access.factors, [&](auto factors, int first) JGATHER_INLINE {
      constexpr int kFactors = decltype(factors)::value;
      const T* from[kFactors];
      for (int i = 0; i < kFactors; ++i) from[i] = register_at<T>(block, access.factor_registers[first + i]);
      V sums[kFactors][kVectors];
      multiply_tile(
          block.count, [&](int lane, int i) JGATHER_INLINE { return from[i][lane]; },
          [&](int lane) JGATHER_INLINE { return rows[lane]; }, sums);
      for (int i = 0; i < kFactors; ++i) {
        T row[kAtOnce];
        for (int v = 0; v < kVectors; ++v) write(row + v * kCount<V>, sums[i][v]);
        double* const to = table + (first + i) * access.width + column;
        for (int j = 0; j < columns; ++j) to[j] += row[j];
      }
    });
  }
}

}  // namespace

template <>
Loop find_product<ThisInstructionSet>(Opcode opcode, Type type) {
  return for_type<kFloats>(type, [&](auto tag) -> Loop {
    using T = typename decltype(tag)::Type;
    if (opcode == Opcode::matmul) return matmul<T>;
    return contract<T>;
  });
}

}  // namespace jgather::programs
