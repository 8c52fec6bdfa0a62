// One call of an edge primitive, as jgather/_backends/cpu/edges.py sends it.
// jgather/_base/edges.py says what each operation means.
#pragma once

#include "common/family.h"

namespace jgather {

// How an end says which row each edge touches. With kRuns, each row has as many consecutive edges.
enum class Indexing : int64_t { kIds, kOffsets, kRuns };

constexpr int64_t kScaleAndOffsetBytes = 2 * sizeof(float);

// A quantised row is one or more records, each with the codes of `width` elements and then a scale and an
// offset for each block of them. jgather/_base/packing.py defines the format.
struct Packing {
  int64_t width;
  int64_t block_size;
  int64_t code_bytes;
  int64_t record_bytes;
  int64_t row_bytes;
};

// A row is [repeats, heads, head_width], and an edge has a weight, or a dot product, for each head.
// No length is 0. Edges, rows and the width of a row are each below 2^31.
struct EdgeProblem {
  // clang-format off
  JGATHER_FIELDS(
    Operation operation;
    Dtype source_dtype;   // float64 if the target is, and int32 if that is, which is only to reduce.
    Dtype weights_dtype;  // Wide, or if `head_width` is 1 also half: the source's, or any beside float32.
    Dtype target_dtype;   // Wide, or also: for a sum any half precision, and for a dot the source's.
    int64_t code_bits;    // 8 or 4 if the source is quantised, and its dtype then float32. Otherwise 0.
    int64_t record_width;  // Divides the width of a row.
    int64_t block_size;
    int64_t edges;
    int64_t repeats;
    int64_t heads;
    int64_t head_width;
    Indexing source_indexing;
    int64_t source_rows;
    int64_t source_wraps;
    Indexing target_indexing;
    int64_t target_rows;
    int64_t target_wraps;
    int64_t has_weights;
    int64_t has_mask;
    int64_t mean;           // Of a sum into a target without ids: divides each row by the edges that it keeps.
    int64_t poison;         // A bad source id makes its target NaN, or the lowest int32,
    int64_t marks_padding;  // unless this is set and it is the lowest int32.
    Start start;            // kEmpty, or kInPlace for a sum into a target with ids.
    int64_t max_threads;    // The scratch is sized for this many.
    int64_t empty_is_zero;  // For an extreme: a row that keeps no edge is 0, and not the identity.
  )
  // clang-format on

  int64_t width() const { return repeats * heads * head_width; }
  int64_t mask_bytes() const { return ceil_div(width(), 8); }
  Packing packing() const {
    if (!code_bits) return {};
    const int64_t codes = ceil_div(record_width * code_bits, 8),
                  record = codes + ceil_div(record_width, block_size) * kScaleAndOffsetBytes;
    return {record_width, block_size, codes, record, width() / record_width * record};
  }
  int64_t source_row_bytes() const {
    return code_bits ? packing().row_bytes : width() * bytes_of(source_dtype);
  }
  // The type of the arithmetic.
  Dtype wide_dtype() const {
    return target_dtype == Dtype::kFloat64 || target_dtype == Dtype::kInt32 ? target_dtype : Dtype::kFloat32;
  }
  bool reduces() const { return operation != Operation::kDot && operation != Operation::kWinners; }
};

// The inputs, in order. One that the call lacks is empty. The indexes may hold any values.
enum EdgeInput { kSource, kSourceIndex, kTargetIndex, kWeights, kMask, kTarget };

struct EdgeFamily {
  using Problem = EdgeProblem;
  static std::vector<int64_t> buffer_bytes(const Problem& problem);
  static void run(const Problem& problem, const Buffers& buffers, const Machine& machine, Scratch& scratch);
};

}  // namespace jgather
