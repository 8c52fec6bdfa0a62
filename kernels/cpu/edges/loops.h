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
  Packing packing;
  bool are_far;  // The rows at the two ends are too many for a core's own cache.
};

// Consecutive rows of a result. Each reduces the entries up to its end, where an entry is a source row and
// an edge. They are in the edges' order, and followed by one that is past every end.
struct Lists {
  const Entry* entries;
  const uint32_t* ends;
  int64_t count;
};

// Common kinds of terms have loops that go straight from the source to the result. The rest take steps,
// through a block of terms that stays in the cache: a row of `columns.size()` elements for each link.
// Blocks and tiles have the type of the arithmetic.
using Step = void (*)(const Terms& terms, Links links, Range columns, void* out);

constexpr int64_t kBlockOfTermsBytes = 16 << 10;

// Rows up to this wide are cheaper in steps, each of which has loops for small fixed widths.
constexpr int64_t kNarrowWidth = 32;

struct SourceLoops {
  Step read;  // Writes a block of terms, or for a narrow dot of products. It ignores the mask.
  // Combines the terms into their rows of a tile that has only these columns. Null for rarer kinds.
  Step add;
  // Writes a row for each list, which it reduces in registers. Null for rarer kinds.
  void (*reduce)(const Terms& terms, Lists lists, void* tile);
  void (*dot)(const Terms& terms, Links links, void* result);  // Null if the dot takes steps.
  // For a quantised source: writes a block of its rows, which `read` and `dot` then take as their source.
  Step decode = nullptr;
  // Does the work of `add` for rows of a few elements, where making links would take as long again. Each
  // entry is a row of the tile and an edge. Returns whether any edge lacked a source row. Null for other
  // kinds. If `sources` has no data, each row of the source has `sources.lookups` edges in turn.
  bool (*add_narrow)(const Terms& terms, const Ids& sources, Entries entries, void* tile) = nullptr;
};

// Consecutive rows of a result, each of which reduces the edges up to its end. They have at most kBlock
// edges.
struct NarrowLists {
  int64_t begin;
  const uint32_t* ends;
  int64_t count;
};

// Steps that take a piece of each row, of at most four columns, through a block with a term for each edge.
struct NarrowLoops {
  static constexpr int64_t kBlockBytes = (kBlock + 4) * 16;

  int64_t piece;  // 0 if the problem has no such loops.
  void (*read)(const Terms& terms, Range edges, const uint32_t* rows, int64_t column, void* block);
  void (*mask)(const Terms& terms, Range edges, int64_t column, void* block);
  void (*leave_out)(const int32_t* is_kept, int64_t count, void* block);  // Reads up to three more flags.
  // Both write the same rows. The first has a branch for each list, and the second more work for each edge.
  void (*fold_each)(void* block, const NarrowLists& lists, int64_t width, void* tile);
  void (*fold_running)(void* block, const NarrowLists& lists, int64_t width, void* tile);
  // All the steps up to `fold_each`, with no block. Null for rarer kinds. `is_kept` is null if all are.
  void (*reduce_each)(const Terms& terms, const NarrowLists& lists, const uint32_t* rows,
                      const int32_t* is_kept, int64_t column, void* tile);
};

// The steps that follow `read`.
struct BlockLoops {
  Step mask;
  void (*find_winners)(const Terms& terms, Links links, Range columns, const void* block, void* result);
  void (*sum_heads)(const Terms& terms, Links links, const void* block, void* result);
  void (*divide)(void* tile, int64_t width, const int32_t* counts, int64_t rows);  // For a mean.
};

template <typename Instructions>
SourceLoops term_loops(const EdgeProblem& problem);

template <typename Instructions>
SourceLoops dot_loops(const EdgeProblem& problem);

// The loops for a quantised source, from those for the same problem with a source of floats.
template <typename Instructions>
SourceLoops packed_loops(const EdgeProblem& problem, SourceLoops of_floats);

template <typename Instructions>
NarrowLoops narrow_loops(const EdgeProblem& problem);

template <typename Instructions>
BlockLoops block_loops(const EdgeProblem& problem);

}  // namespace jgather
