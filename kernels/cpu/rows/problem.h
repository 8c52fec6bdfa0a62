// One call on the distinct rows of a sparse gradient, as jgather/_backends/cpu/rows.py sends it.
// jgather/_base/rows.py says what each operation means.
#pragma once

#include "common/family.h"

namespace jgather {

enum class RowOperation : int64_t {
  kGroup,
  kValues,
  kUsedValues,
  kSquares,
  kFlaws,
  kAdd,
  kDecay,
  kDecaySquares,
};

// No length is 0. Rows, slots, lookups and the width are each below 2^31.
struct RowProblem {
  // clang-format off
  JGATHER_FIELDS(
    RowOperation operation;
    int64_t rows;
    int64_t slots;
    int64_t width;
    int64_t lookups;
    int64_t is_grouped;      // If not, each slot has the one lookup of its own number.
    Dtype source_dtype;      // Each dtype is float32 or half precision.
    int64_t source_rows;
    int64_t has_picks;       // If not, each source row serves as many consecutive lookups.
    int64_t heads;           // The weights of a lookup, in float32, or 0.
    int64_t has_mask;
    int64_t reads_lookups;   // If not, only the momentum counts.
    int64_t has_momentum;
    Dtype momentum_dtype;
    int64_t squares_width;   // In float32: 0, 1 or `width`.
    int64_t rests_at_zero;   // Whether a value is 0 where its squares are.
    Dtype target_dtype;
    int64_t target_width;    // `width`, or for kDecaySquares also 1.
    int64_t is_stochastic;
    Start start;             // kInPlace where there is a target.
    int64_t max_threads;     // The scratch is sized for this many.
  )
  // clang-format on

  bool has_target() const { return operation >= RowOperation::kAdd; }
  int64_t mask_bytes() const { return ceil_div(width, 8); }
  // The groups are each slot's row, and if `is_grouped`, where each slot's lookups start and those lookups.
  int64_t groups_length() const { return is_grouped ? 2 * slots + 1 + lookups : slots; }
};

struct Coefficients {
  float is_live;
  float scale;
  float sum_gain;
  float momentum_gain;
  float squares_gain;
  float eps_root;
  float eps;
  float last_scale;
  float decay;
  float gain;
  uint32_t seed;  // If it is 0, rounding is to the nearest.
};

// The inputs, in order; kGroup has only ids. One that the call lacks is empty. Integers may hold any values.
enum class RowInput {
  kGroups,
  kSource,
  kPicks,
  kWeights,
  kMask,
  kCoefficients,
  kMomentum,
  kSquares,
  kTarget
};

struct RowFamily {
  using Problem = RowProblem;
  static std::vector<int64_t> buffer_bytes(const Problem& problem);
  static void run(const Problem& problem, const Buffers& buffers, const Machine& machine, Scratch& scratch);
};

}  // namespace jgather
