// Reduces edges whose targets come in order. Each row of the result has a list of consecutive edges, and is
// finished in the cache and written once.
//
// A long list is summed in blocks, so that it does not drift. A very long one is first cut into chunks, at
// fixed positions, that any thread may take. So the bits do not depend on the number of threads.
#include <algorithm>

#include "job.h"

namespace jgather {
namespace {

constexpr int64_t kRowBlockBytes = 16 << 10;
constexpr int64_t kMaxListsPerBlock = 256;
constexpr int64_t kSumBlock = 256;
constexpr int64_t kMinChunkSize = 1024;
constexpr int64_t kMaxListChunks = 512;
constexpr int64_t kLongList = 16;  // Shorter lists of narrow rows do not repay a mispredicted end.

class InOrder {
 public:
  InOrder(const EdgeJob& job, const Job& scatter, Scratch& scratch)
      : job_(job),
        scatter_(scatter),
        lists_(job.target.rows()),
        edges_(job.problem.edges),
        run_(job.target.run()),
        width_(job.problem.width()),
        row_bytes_(job.row_bytes()),
        lists_per_block_(
            std::clamp<int64_t>(kRowBlockBytes / row_bytes_, 1, std::min(lists_, kMaxListsPerBlock))),
        chunk_size_(std::max(kMinChunkSize, ceil_div(edges_, kMaxListChunks))),
        max_chunks_(edges_ > chunk_size_ ? ceil_div(edges_, chunk_size_) : 0),
        tasks_(std::min(lists_,
                        ceil_div((edges_ + lists_) * std::max(row_bytes_, kCacheLine / 4), 2 * kTaskBytes))),
        starts_(job.target.start_count() ? scratch.take<uint32_t>(job.target.start_count()) : nullptr),
        unrounded_(scratch.take_slots(std::min(job.problem.max_threads, tasks_),
                                      scatter.direct() ? 0 : lists_per_block_ * row_bytes_)),
        spares_(scratch.take_slots(std::min(job.problem.max_threads, std::max(tasks_, max_chunks_)),
                                   edges_ > kSumBlock ? row_bytes_ : 0)),
        chunk_rows_(scratch.take_slots(max_chunks_, row_bytes_)),
        chunks_(scratch.take<Range>(max_chunks_)) {}

  void run() const {
    const Threads& threads = job_.machine.threads;
    job_.target.find_starts(threads, starts_);
    reduce_chunks();
    // Reading a source and writing a row cost about the same.
    const auto first_list_of = [&](int64_t task) {
      const int64_t work_before = Range{start(0), start(lists_) + lists_}.part(task, tasks_).begin;
      return first_list_where({0, lists_}, [&](int64_t list) { return start(list) + list >= work_before; });
    };
    threads.for_each(tasks_, [&](int64_t task, int64_t thread) {
      const int64_t end = first_list_of(task + 1);
      for (int64_t list = first_list_of(task); list < end;) list = write_block({list, end}, thread);
    });
  }

 private:
  // A list's first edge, and for one past the last list, the end of that.
  int64_t start(int64_t list) const { return starts_ ? starts_[list] : list * run_; }
  Range edges_of(int64_t list) const { return {start(list), start(list + 1)}; }

  // Or the end of the range, if there is none.
  template <typename Predicate>
  int64_t first_list_where(Range left, Predicate holds) const {
    while (left.size() > 0) {
      const int64_t middle = left.begin + left.size() / 2;
      left = holds(middle) ? Range{left.begin, middle} : Range{middle + 1, left.end};
    }
    return left.begin;
  }

  void reduce_narrow(const NarrowLists& lists, char* tile) const {
    const NarrowLoops& loops = job_.narrow_loops;
    const Range edges{lists.begin, lists.ends[lists.count - 1]};
    uint32_t rows[kBlock + kMaxLookahead];
    int32_t has_row[kBlock + kMaxLookahead];
    const bool keeps_all = job_.source.find_rows(edges, rows, has_row);
    if (!keeps_all) job_.note_missing_source();
    std::fill_n(rows + edges.size(), kMaxLookahead, 0);
    std::fill_n(has_row + edges.size(), 3, 0);
    if (!loops.reduce_each) {
      const Range coming{edges.end, std::min(edges.end + kMaxLookahead, edges_)};
      job_.source.find_rows(coming, rows + edges.size(), has_row + edges.size());
    }
    const bool affords_branches = !starts_ || edges.size() >= kLongList * lists.count;
    alignas(kCacheLine) char block[NarrowLoops::kBlockBytes];
    for (int64_t done = 0; done < width_; done += loops.piece) {
      const int64_t column = std::min(done, width_ - loops.piece);  // The last piece may overlap.
      char* const piece = tile + column * sizeof(float);
      if (affords_branches && loops.reduce_each) {
        loops.reduce_each(job_.terms, lists, rows, keeps_all ? nullptr : has_row, column, piece);
        continue;
      }
      loops.read(job_.terms, edges, rows, column, block);
      if (job_.problem.has_mask) loops.mask(job_.terms, edges, column, block);
      if (!keeps_all) loops.leave_out(has_row, edges.size(), block);
      (affords_branches ? loops.fold_each : loops.fold_running)(block, lists, width_, piece);
    }
  }

  // Reduces `count` lists that hold at most kBlock edges, from `begin` on.
  void reduce(int64_t begin, const uint32_t* ends, int64_t count, char* tile) const {
    if (job_.narrow_loops.piece) return reduce_narrow({begin, ends, count}, tile);
    // The edges that follow are decoded too, so that their rows can be prefetched.
    const Range edges{begin, std::min<int64_t>(ends[count - 1] + kMaxLookahead, edges_)};
    Entry block[kBlock + 2 * kMaxLookahead];
    const Entries entries = job_.source.decode(scatter_.loops.decode, edges, block);
    if (entries.count < edges.size()) job_.note_missing_source();
    std::fill_n(block + entries.count, kMaxLookahead, Entry{0, UINT32_MAX});
    if (job_.loops.reduce) return job_.loops.reduce(job_.terms, {block, ends, count}, tile);
    // Each edge's list is found from the last end before it, which takes no branch for each list.
    uint16_t lists[kBlock + 1];
    const int64_t length = ends[count - 1] - begin;
    std::fill_n(lists, length + 1, 0);
    for (int64_t list = 0; list < count; ++list) lists[ends[list] - begin] = list + 1;
    for (uint16_t at = 0, list = 0; at < length; ++at) lists[at] = list = std::max(list, lists[at]);
    const int64_t own = std::partition_point(block, block + entries.count,
                                             [&](Entry entry) { return entry.lookup < ends[count - 1]; }) -
                        block;
    LinkBlock links;
    scatter_.clear(tile, count * width_);
    const auto link_of = [&](int64_t i) {
      return Link{block[i].row, lists[block[i].lookup - begin], block[i].lookup};
    };
    combine_terms(job_, scatter_, links.fill(own, UINT32_MAX, UINT32_MAX, link_of), {0, width_}, tile);
  }

  void reduce_in_blocks(Range edges, char* row, int64_t thread) const {
    for (int64_t at = edges.begin; at < edges.end; at += kSumBlock) {
      const uint32_t end = std::min(at + kSumBlock, edges.end);
      reduce(at, &end, 1, at == edges.begin ? row : spares_[thread]);
      if (at > edges.begin) scatter_.merge(row, spares_[thread], width_);
    }
  }

  // A list that is longer than a chunk gives up all that follows its first multiple of the chunk size.
  void reduce_chunks() const {
    int64_t count = 0;
    for (int64_t at = chunk_size_, list = 0; at < start(lists_); at += chunk_size_) {
      // Its list is seldom far from the last one's, so the search widens from there.
      const auto reaches = [&](int64_t own) { return start(own + 1) > at; };
      int64_t step = 1;
      for (; list + step < lists_ && !reaches(list + step - 1); step *= 2) list += step;
      list = first_list_where({list, std::min(list + step, lists_)}, reaches);
      if (start(list) < at && edges_of(list).size() > chunk_size_) {
        chunks_[count++] = {at, std::min(at + chunk_size_, start(list + 1))};
      }
    }
    job_.machine.threads.for_each(count, [&](int64_t task, int64_t thread) {
      const Range edges = chunks_[task];
      reduce_in_blocks(edges, chunk_rows_[edges.begin / chunk_size_], thread);
    });
  }

  void reduce_long_list(Range edges, char* row, int64_t thread) const {
    if (edges.size() <= chunk_size_) return reduce_in_blocks(edges, row, thread);
    int64_t chunk = edges.begin / chunk_size_ + 1;
    reduce_in_blocks({edges.begin, chunk * chunk_size_}, row, thread);
    for (; chunk * chunk_size_ < edges.end; ++chunk) scatter_.merge(row, chunk_rows_[chunk], width_);
  }

  // After the lists have been reduced, when it is known whether any of their edges may be missing.
  void divide_by_counts(Range lists, char* tile) const {
    int32_t counts[kMaxListsPerBlock];
    const bool may_miss = job_.misses_a_source;
    for (int64_t list = lists.begin; list < lists.end; ++list) {
      counts[list - lists.begin] =
          may_miss ? job_.source.count_with_rows(edges_of(list)) : edges_of(list).size();
    }
    job_.block_loops.divide(tile, width_, counts, lists.size());
  }

  // Likewise.
  void zero_empty_lists(Range lists, char* tile) const {
    const MayBeEmpty may_be_empty(scatter_);
    const bool may_miss = job_.misses_a_source;
    // Empty lists come at random, so they are found without a branch.
    for (int64_t first = 0; first < lists.size(); first += 64) {
      uint64_t bits = 0;
      for (int64_t i = std::min<int64_t>(lists.size() - first, 64); i--;)
        bits = 2 * bits + may_be_empty(tile + (first + i) * row_bytes_);
      for (; bits; bits &= bits - 1) {
        const int64_t own = first + __builtin_ctzll(bits);
        const Range edges = edges_of(lists.begin + own);
        const int64_t kept = may_miss ? job_.source.count_with_rows(edges) : edges.size();
        if (kept == 0) std::memset(tile + own * row_bytes_, 0, row_bytes_);
      }
    }
  }

  // Writes a block of short lists, or one long one, from the front of `lists`. Returns the next list.
  int64_t write_block(Range lists, int64_t thread) const {
    const int64_t begin = start(lists.begin), most = std::min(lists_per_block_, lists.size());
    uint32_t ends[kMaxListsPerBlock];
    int64_t count = 0;
    for (int64_t previous = begin; count < most; previous = ends[count++]) {
      ends[count] = start(lists.begin + count + 1);
      if (ends[count] - previous > kSumBlock || ends[count] - begin > kBlock) break;
    }
    const Range written{lists.begin, lists.begin + std::max<int64_t>(count, 1)}, elements = written * width_;
    char* tile = scatter_.home(elements.begin, unrounded_[thread]);
    count ? reduce(begin, ends, count, tile) : reduce_long_list(edges_of(lists.begin), tile, thread);
    if (job_.problem.mean) divide_by_counts(written, tile);
    if (job_.problem.empty_is_zero) zero_empty_lists(written, tile);
    scatter_.close(tile, elements);
    return written.end;
  }

  const EdgeJob& job_;
  const Job& scatter_;
  const int64_t lists_;
  const int64_t edges_;
  const int64_t run_;
  const int64_t width_;
  const int64_t row_bytes_;
  const int64_t lists_per_block_;
  const int64_t chunk_size_;
  const int64_t max_chunks_;
  const int64_t tasks_;
  uint32_t* const starts_;  // Null for runs.
  const Slots unrounded_;
  const Slots spares_;
  const Slots chunk_rows_;
  Range* const chunks_;
};

}  // namespace

void reduce_in_order(const EdgeJob& job, const Job& scatter, Scratch& scratch) {
  const InOrder method(job, scatter, scratch);
  if (!scratch.measuring()) method.run();
}

}  // namespace jgather
