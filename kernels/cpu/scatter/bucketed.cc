// Sorts the lookups into buckets, one for each cache-sized tile of a large table. A task then finishes a
// whole tile, so the output goes to memory once, while the rows of values are prefetched.
//
// A crowded bucket is cut into chunks with private tiles, merged in a fixed order. A row that is wider than
// a tile is cut into strips. All outer slices and strips, called planes here, share one sort.
#include <algorithm>

#include "accumulator.h"
#include "common/counting_sort.h"
#include "job.h"

namespace jgather {
namespace {

// A private tile must be cleared and merged. These many lookups for each of its rows repay that, and bound
// the tiles' memory. Narrow rows take the second number, so that a chunk stays a short task.
constexpr int64_t kChunkLookupsPerRow = 64;
constexpr int64_t kChunkLookupsPerNarrowRow = 8;
constexpr int64_t kShortChunk = 4096;

int64_t least_chunk(int64_t tile_rows) {
  return std::clamp(kShortChunk, kChunkLookupsPerNarrowRow * tile_rows, kChunkLookupsPerRow * tile_rows);
}

// Treating a row on its own costs as much as widening and rounding this many elements.
constexpr int64_t kElementsPerLoneRow = 256;
constexpr int64_t kMaxTileElements = kTileBytes / sizeof(float);

struct Chunk {
  int64_t bucket;
  int64_t index;  // Among the bucket's chunks,
  int64_t count;  // of which there are this many.
};

struct Tile {
  Range elements;
  int64_t first_value;
  int64_t width;
};

class Bucketed {
 public:
  Bucketed(const Job& job, Scratch& scratch)
      : job_(job),
        strips_(ceil_div(job.row_bytes(), kTileBytes)),
        strip_width_(ceil_div(job.width, strips_)),
        shift_(floor_log2(std::clamp<int64_t>(kTileBytes / job.row_bytes(), 1, job.rows))),
        tiles_per_slice_(ceil_div(job.rows, int64_t{1} << shift_)),
        buckets_(job.problem.batch * tiles_per_slice_),
        planes_(job.problem.outer * strips_),
        lookups_(job.problem.batch * job.lookups),
        chunk_size_(job.mergeable() ? std::max(least_chunk(1 << shift_), lookups_ * planes_ / kMaxChunks)
                                    : job.lookups),
        sorter_(scratch, lookups_, buckets_, job.problem.max_threads),
        entries_(scratch.take<Entry>(lookups_)),
        chunks_(scratch.take<Chunk>(max_chunks())),
        private_tiles_(scratch.take_slots(max_chunks() * planes_, tile_bytes())),
        spares_(scratch.take_slots(job.problem.max_threads, job.direct() ? 0 : tile_bytes())),
        accumulator_(job, scratch, (buckets_ + max_chunks()) * planes_,
                     std::min(2 * chunk_size_, job.lookups), strip_width_) {}

  void run() const {
    sort_lookups();
    const int64_t chunk_tasks = list_chunks() * planes_;
    // The tiles are numbered as they lie in the output, so that each thread writes a stretch of its own.
    job_.threads.for_each(chunk_tasks + buckets_ * planes_, [&](int64_t task, int64_t thread) {
      if (task < chunk_tasks) return add_chunk(task, thread);
      task -= chunk_tasks;
      add_bucket(task / strips_ % buckets_, task / strips_ / buckets_ * strips_ + task % strips_, thread);
    });
    job_.threads.for_each(chunk_tasks, [&](int64_t task, int64_t thread) { merge_chunks(task, thread); });
  }

 private:
  int64_t tile_bytes() const { return (strip_width_ << shift_) * job_.loops.tile_bytes; }
  int64_t max_chunks() const { return job_.lookups >= 2 * chunk_size_ ? lookups_ / chunk_size_ : 0; }
  bool crowded(int64_t bucket) const { return sorter_.bucket(bucket).size() >= 2 * chunk_size_; }

  void sort_lookups() const {
    // With the rows padded to whole tiles, a row's high bits are its bucket.
    Ids ids = job_.batch_ids();
    ids.rows = tiles_per_slice_ << shift_;
    const Range rows{0, buckets_ << shift_};
    sorter_.sort(
        job_.threads, lookups_,
        [&](Range range, Entry* block) { return job_.loops.decode(ids, range, rows, block); },
        [shift = shift_](Entry entry) { return entry.row >> shift; }, (1u << shift_) - 1, entries_);
  }

  int64_t list_chunks() const {
    int64_t listed = 0;
    for (int64_t bucket = 0; bucket < buckets_; ++bucket) {
      if (!crowded(bucket)) continue;
      const int64_t count = sorter_.bucket(bucket).size() / chunk_size_;
      for (int64_t index = 0; index < count; ++index) chunks_[listed++] = {bucket, index, count};
    }
    return listed;
  }

  Tile locate(int64_t bucket, int64_t plane) const {
    const int64_t batch = bucket / tiles_per_slice_, slice = batch * job_.problem.outer + plane / strips_;
    const int64_t row = bucket % tiles_per_slice_ << shift_,
                  rows = std::min(int64_t{1} << shift_, job_.rows - row);
    const Range columns = Range{0, job_.width}.part(plane % strips_, strips_);
    // Only a tile of one row has strips, so a tile is always contiguous.
    const int64_t first = (slice * job_.rows + row) * job_.width + columns.begin;
    const int64_t first_value = (slice - batch) * job_.lookups * job_.width + columns.begin;
    return {{first, first + rows * columns.size()}, first_value, columns.size()};
  }

  void add_bucket(int64_t bucket, int64_t plane, int64_t thread) const {
    if (crowded(bucket)) return;
    const Tile tile = locate(bucket, plane);
    char* data = job_.home(tile.elements.begin, spares_[thread]);
    const Range stream = sorter_.bucket(bucket);
    if (!job_.direct() && stream.size() * kElementsPerLoneRow <= tile.elements.size()) {
      return add_few(tile, data, stream, thread);
    }
    job_.open(data, tile.elements);
    accumulator_.add(thread, data, tile.first_value, tile.width, entries_, stream);
    job_.close(data, tile.elements);
  }

  // Widens and rounds only the rows that are hit.
  void add_few(const Tile& tile, char* data, Range stream, int64_t thread) const {
    uint32_t hits[kMaxTileElements / kElementsPerLoneRow];
    std::transform(entries_ + stream.begin, entries_ + stream.end, hits,
                   [](Entry entry) { return entry.row; });
    std::sort(hits, hits + stream.size());
    const int64_t hit_count = std::unique(hits, hits + stream.size()) - hits;
    const auto place_of = [&](int64_t hit) { return data + hits[hit] * tile.width * job_.loops.tile_bytes; };
    const auto elements_of = [&](int64_t hit) {
      const int64_t first = tile.elements.begin + hits[hit] * tile.width;
      return Range{first, first + tile.width};
    };
    for (int64_t hit = 0; hit < hit_count; ++hit) job_.open(place_of(hit), elements_of(hit));
    accumulator_.add(thread, data, tile.first_value, tile.width, entries_, stream);
    int64_t done = tile.elements.begin;
    for (int64_t hit = 0; hit < hit_count; done = elements_of(hit++).end) {
      job_.skip({done, elements_of(hit).begin});
      job_.close(place_of(hit), elements_of(hit));
    }
    job_.skip({done, tile.elements.end});
  }

  void add_chunk(int64_t task, int64_t thread) const {
    const Chunk& chunk = chunks_[task / planes_];
    const Tile tile = locate(chunk.bucket, task % planes_);
    job_.loops.fill_identity(private_tiles_[task], tile.elements.size());
    accumulator_.add(thread, private_tiles_[task], tile.first_value, tile.width, entries_,
                     sorter_.bucket(chunk.bucket).part(chunk.index, chunk.count));
  }

  // Each chunk's task merges a part of the tile.
  void merge_chunks(int64_t task, int64_t thread) const {
    const Chunk& chunk = chunks_[task / planes_];
    const Range whole = locate(chunk.bucket, task % planes_).elements;
    const Range elements = whole.part(chunk.index, chunk.count);
    if (elements.size() == 0) return;
    const int64_t offset = (elements.begin - whole.begin) * job_.loops.tile_bytes;
    char* data = job_.home(elements.begin, spares_[thread]);
    job_.open(data, elements);
    for (int64_t index = 0; index < chunk.count; ++index) {
      job_.merge(data, private_tiles_[task + (index - chunk.index) * planes_] + offset, elements.size());
    }
    job_.close(data, elements);
  }

  const Job& job_;
  const int64_t strips_;
  const int64_t strip_width_;
  const int shift_;  // A tile has 2^shift_ rows.
  const int64_t tiles_per_slice_;
  const int64_t buckets_;
  const int64_t planes_;
  const int64_t lookups_;  // Of one plane.
  const int64_t chunk_size_;
  const CountingSort sorter_;
  Entry* const entries_;
  Chunk* const chunks_;
  const Slots private_tiles_;
  const Slots spares_;
  const Accumulator accumulator_;
};

}  // namespace

void scatter_bucketed(const Job& job, Scratch& scratch) {
  const Bucketed method(job, scratch);
  if (!scratch.measuring()) method.run();
}

}  // namespace jgather
