// Shares lists among threads. Each row of the result is finished in the cache and written once.
//
// A long list is summed in blocks, so that it does not drift. A very long one is first cut into chunks, at
// fixed positions, that any thread may take. So the bits do not depend on the number of threads.
#pragma once

#include <algorithm>

#include "bag_loops.h"

namespace jgather {

class ListReducer {
 public:
  // `types` are the loops for a sum in the problem's dtype, which know its sizes and how to round to it.
  ListReducer(const BagProblem& problem, const BagLoops& loops, const Loops& types, Scratch& scratch)
      : problem_(problem),
        loops_(loops),
        types_(types),
        makes_table_(problem.result == BagResult::kTable),
        rounds_(types.table_bytes < types.tile_bytes &&
                !(makes_table_ ? problem.table_is_wide : problem.bags_are_wide)),
        lists_(makes_table_ ? problem.rows : problem.bags),
        row_bytes_(problem.width * types.tile_bytes),
        lists_per_block_(
            std::clamp<int64_t>(kBlockBytes / row_bytes_, 1, std::min(lists_, kMaxListsPerBlock))),
        chunk_size_(std::max(kMinChunkSize, ceil_div(problem.lookups, kMaxListChunks))),
        chunks_(problem.lookups > chunk_size_ ? ceil_div(problem.lookups, chunk_size_) : 0),
        tasks_(std::min(
            lists_, ceil_div((problem.lookups + lists_) * std::max(row_bytes_, kCacheLine), 2 * kTaskBytes))),
        unrounded_(scratch.take_slots(std::min(problem.max_threads, tasks_),
                                      rounds_ ? lists_per_block_ * row_bytes_ : 0)),
        spares_(scratch.take_slots(std::min(problem.max_threads, std::max(tasks_, chunks_)),
                                   problem.lookups > kSumBlock ? row_bytes_ : 0)),
        chunk_rows_(scratch.take_slots(chunks_, row_bytes_)),
        chunk_tallies_(scratch.take<Tally>(chunks_)),
        chunk_lists_(scratch.take<ChunkOfList>(chunks_)) {}

  // `start(list)` is a list's first position, and for one past the last list, the end of that.
  template <typename Start>
  void run(const Lists& lists, Start start, const Threads& threads) const {
    reduce_chunks(lists, start, threads);
    // Reading a source and writing a row cost about the same.
    const auto first_list_of = [&](int64_t task) {
      const int64_t work_before = Range{start(0), start(lists_) + lists_}.part(task, tasks_).begin;
      return first_list_where([&](int64_t list) { return start(list) + list >= work_before; });
    };
    threads.for_each(tasks_, [&](int64_t task, int64_t thread) {
      uint32_t bounds[kMaxListsPerBlock + 1];
      for (int64_t first = first_list_of(task), end = first_list_of(task + 1); first < end;
           first += lists_per_block_) {
        const int64_t count = std::min(lists_per_block_, end - first);
        for (int64_t i = 0; i <= count; ++i) bounds[i] = start(first + i);
        write_block(lists, {first, count, bounds}, thread);
      }
    });
  }

 private:
  static constexpr int64_t kBlockBytes = 8 << 10;
  static constexpr int64_t kMaxListsPerBlock = 128;
  static constexpr int64_t kSumBlock = 256;
  static constexpr int64_t kMinChunkSize = 4096;
  static constexpr int64_t kMaxListChunks = 512;

  struct ChunkOfList {
    int64_t list;
    Range positions;
  };

  // Or the number of lists, if there is none.
  template <typename Predicate>
  int64_t first_list_where(Predicate holds) const {
    Range left{0, lists_};
    while (left.size() > 0) {
      const int64_t middle = left.begin + left.size() / 2;
      left = holds(middle) ? Range{left.begin, middle} : Range{middle + 1, left.end};
    }
    return left.begin;
  }

  // A list that is longer than a chunk gives up all that follows its first multiple of the chunk size.
  template <typename Start>
  void reduce_chunks(const Lists& lists, Start start, const Threads& threads) const {
    int64_t count = 0;
    for (int64_t at = chunk_size_; at < start(lists_); at += chunk_size_) {
      const int64_t list = first_list_where([&](int64_t list) { return start(list + 1) > at; });
      if (start(list) < at && start(list + 1) - start(list) > chunk_size_) {
        chunk_lists_[count++] = {list, {at, std::min(at + chunk_size_, start(list + 1))}};
      }
    }
    threads.for_each(count, [&](int64_t task, int64_t thread) {
      const auto [list, positions] = chunk_lists_[task];
      const int64_t chunk = positions.begin / chunk_size_;
      chunk_tallies_[chunk] = reduce_in_blocks(lists, list, positions, chunk_rows_[chunk], thread);
    });
  }

  void merge(char* row, Tally& tally, const char* other_row, Tally other) const {
    loops_.merge(row, other_row, problem_.width);
    tally = {tally.kept + other.kept, tally.has_bad_id || other.has_bad_id};
  }

  Tally reduce_in_blocks(const Lists& lists, int64_t list, Range positions, char* row, int64_t thread) const {
    const auto reduce_from = [&](int64_t at, char* into) {
      const uint32_t bounds[] = {static_cast<uint32_t>(at),
                                 static_cast<uint32_t>(std::min(at + kSumBlock, positions.end))};
      Tally tally;
      loops_.reduce(lists, {list, 1, bounds}, into, &tally);
      return tally;
    };
    Tally tally = reduce_from(positions.begin, row);
    for (int64_t at = positions.begin + kSumBlock; at < positions.end; at += kSumBlock) {
      merge(row, tally, spares_[thread], reduce_from(at, spares_[thread]));
    }
    return tally;
  }

  Tally reduce_long_list(const Lists& lists, int64_t list, Range positions, char* row, int64_t thread) const {
    int64_t chunk = positions.begin / chunk_size_ + 1;
    if (positions.size() <= chunk_size_) return reduce_in_blocks(lists, list, positions, row, thread);
    Tally tally = reduce_in_blocks(lists, list, {positions.begin, chunk * chunk_size_}, row, thread);
    for (; chunk * chunk_size_ < positions.end; ++chunk)
      merge(row, tally, chunk_rows_[chunk], chunk_tallies_[chunk]);
    return tally;
  }

  void write_block(const Lists& lists, ListBlock block, int64_t thread) const {
    const int64_t element_bytes = rounds_ ? types_.table_bytes : types_.tile_bytes;
    char* output = static_cast<char*>(lists.operands.output) + block.first * problem_.width * element_bytes;
    char* rows = rounds_ ? unrounded_[thread] : output;
    Tally tallies[kMaxListsPerBlock];
    for (int64_t at = 0; at < block.count;) {
      int64_t end = at;
      while (end < block.count && block.bounds[end + 1] - block.bounds[end] <= kSumBlock) ++end;
      loops_.reduce(lists, {block.first + at, end - at, block.bounds + at}, rows + at * row_bytes_,
                    tallies + at);
      if (end < block.count) {
        const Range positions{block.bounds[end], block.bounds[end + 1]};
        tallies[end] = reduce_long_list(lists, block.first + end, positions, rows + end * row_bytes_, thread);
      }
      at = end + 1;
    }
    if (!makes_table_) loops_.finish(problem_, rows, tallies, block.count);
    if (rounds_) types_.narrow(output, rows, block.count * problem_.width);
  }

  const BagProblem& problem_;
  const BagLoops& loops_;
  const Loops& types_;
  const bool makes_table_;
  const bool rounds_;
  const int64_t lists_;
  const int64_t row_bytes_;
  const int64_t lists_per_block_;
  const int64_t chunk_size_;
  const int64_t chunks_;
  const int64_t tasks_;
  const Slots unrounded_;
  const Slots spares_;
  const Slots chunk_rows_;
  Tally* const chunk_tallies_;
  ChunkOfList* const chunk_lists_;
};

}  // namespace jgather
