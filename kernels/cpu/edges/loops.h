// The inner loops of edges. They alone know element types and instruction sets, and see only checked rows.
#pragma once

#include "common/ids.h"
#include "problem.h"

namespace jgather {

// An edge that is not left out.
struct Link {
  uint32_t source;
  uint32_t target;
  uint32_t edge;
};

// Loops prefetch this far ahead at most, so as many links or entries must follow their last one. Those may
// name any row.
constexpr int64_t kMaxLookahead = 64;

struct Links {
  const Link* data;
  int64_t count;
};

// What edges read.
struct Terms {
  const void* source;
  const void* target;
  const void* weights;  // Never null: without weights, every edge reads the same 1.
  int64_t weights_step;
  const uint8_t* mask;
  int64_t mask_bytes;
  int64_t width;
  int64_t heads;
  int64_t head_width;
  Divider by_head_width;
};

// Consecutive rows of a result. Each reduces the entries up to its end, where an entry is a source row and
// an edge. They are in the edges' order, and followed by one that is past every end.
struct Lists {
  const Entry* entries;
  const uint32_t* ends;
  int64_t count;
};

// A tile has the type of the arithmetic.
struct ReducingLoops {
  // Combines the links' terms into their rows of a tile that has only these `columns`.
  void (*combine)(const Terms& terms, Links links, Range columns, void* tile);
  // Writes a row for each list, which it reduces in registers. Null for the rarer kinds of terms.
  void (*reduce)(const Terms& terms, Lists lists, void* tile);
  void (*divide)(void* row, int64_t width, int64_t count);  // For a mean.
};

// Writes each link's part of a result that has one for each edge.
using PairingLoop = void (*)(const Terms& terms, Links links, void* result);

template <typename Instructions>
ReducingLoops reducing_loops(const EdgeProblem& problem);

template <typename Instructions>
PairingLoop pairing_loop(const EdgeProblem& problem);

}  // namespace jgather
