// A program's edges, cut into parts. Each part reduces its edges, in order, into its own copy of its group's
// outputs.
//
// The copies are merged in order along a chain of parts, which is a whole group, or half of an only one. Two
// threads can then each keep a chain's sums in their own cache.
#pragma once

#include <vector>

#include "program.h"

namespace jgather::programs {

// As XLA does. `Threads::for_each` puts the mode back.
void flush_subnormals();

struct Memory {
  char* data;
  int64_t bytes;
};

// Writes a zero to each page. Where memory is fresh, some pages take as long as a part's whole work, and here
// any thread may take them.
void map_pages(const std::vector<Memory>& all, const Threads& threads);

class Parts {
 public:
  Parts(const Program& program, const void* const* inputs, char* const* outputs, int64_t threads,
        Scratch& scratch);

  static int64_t count_for(const Program& program);

  int64_t count() const { return count_; }
  bool share_copies() const { return copies_ < later_parts(); }
  int64_t blocks_in(int64_t part) const { return blocks_of(part).size(); }
  int64_t most_blocks() const { return ceil_div(blocks_, per_group_); }

  int64_t chains() const { return count_ / per_chain_; }
  Range chain(int64_t number) const { return Range{number, number + 1} * per_chain_; }

  // The first part of a chain holds its sums. Where the others share copies, each is lent one.
  bool needs_copy(int64_t part) const { return part % per_chain_ != 0; }
  int64_t copies() const { return copies_; }
  int64_t copy_of(int64_t part) const { return copy_of_[part]; }
  void lend(int64_t part, int64_t copy) { copy_of_[part] = copy; }

  // A part's block, without registers or terms.
  Block block(int64_t part, int64_t number) const;

  // Fills one of `pieces` pieces of each of the part's copies with its reduction's identity.
  void clear(int64_t part, int64_t piece, int64_t pieces) const;

  std::vector<Memory> copies_in_memory() const;

  // With `terms`, which has room for each block's, the copies are left alone.
  void run(int64_t part, Range blocks, int64_t thread, char* terms = nullptr);

  // From clear copies: runs its blocks, and adds back.
  void run_whole(int64_t part, int64_t thread);

  // Those of the program's `rows` that were set aside.
  void add_back(int64_t part, Range rows) const;

  // Combines a part's copy into its chain's sums. It can clear the copy while that is in the cache.
  void merge_one(int64_t part, bool clears, InstructionSet instructions) const;

  // Completes the outputs. Parts that share copies must have been merged already.
  void finish(const Machine& machine) const;

 private:
  struct Span {
    size_t output;
    int64_t offset;
    int64_t bytes;
  };

  template <typename Visit>
  void for_each_block(int64_t part, Range blocks, Visit visit) const;
  std::vector<Span> spans_to_merge() const;
  void merge(Span span, int64_t into, int64_t part, bool clears, InstructionSet instructions) const;
  void round(Span span, int64_t group) const;
  Range blocks_of(int64_t part) const { return Range{0, blocks_}.part(part % per_group_, per_group_); }
  Range edges_of(int64_t part) const;
  char* const* tables_of(int64_t part) const;

  int64_t later_parts() const { return count_ - chains(); }

  const Program& program_;
  const void* const* const inputs_;
  char* const* const outputs_;
  const int64_t group_edges_;
  const int64_t blocks_;  // Of a group.
  const int64_t count_;
  const int64_t per_group_;
  const int64_t per_chain_;
  const int64_t copies_;
  std::vector<int64_t> copy_of_;
  int64_t stretch_;
  Slots registers_;                  // For each thread.
  std::vector<char> has_registers_;  // Whether each thread has filled its own.
  Slots records_;                    // For each part.
  std::vector<char*> tables_;        // For each chain and each copy, and for each output.
};

}  // namespace jgather::programs
