// Deposits many points with narrow rows in a large grid, after sorting them by slabs of its first axis.
//
// A point touches one slab or two neighbours, and its bucket is the sum of its lowest and highest slab. So
// all the points that touch a slab lie together. Those that wrap from the last slab to the first, the seam,
// come last. A crowded slab's points are cut into chunks with private slabs, merged in a fixed order.
//
// Points that come nearly in order, as those of a warped image do, are not moved. A slab then visits the span
// from the first point that touches it to the last.
#include <algorithm>
#include <cstring>
#include <utility>

#include "accumulator.h"
#include "common/counting_sort.h"

namespace jgather {
namespace {

// Anything smaller is too little work to share, and copying wider points costs more than it saves.
constexpr int64_t kLeastGridBytes = 1 << 20;
constexpr int64_t kLeastPoints = 1 << 15;
constexpr int64_t kMostPointBytes = kCacheLine;

// Sorting a point must cost little beside locating and adding it. Two taps on two axes are enough. With other
// numbers of taps an interior pass is quicker at locating, so the point must add to this many elements.
constexpr int64_t kLeastSplineElements = 64;

// A grid has about this many slabs, and fewer than twice as many. There are no more private slabs either.
constexpr int64_t kSlabs = 32;
constexpr int64_t kLeastSlabs = 4;
static_assert(4 * kSlabs < 256, "a bucket's number must fit a byte");

// Clearing and merging this much of a private slab takes half as long as adding a point.
constexpr int64_t kSlabBytesPerPoint = 64;

// Moving the points into order costs as much as this share of their visits.
constexpr double kMovingCost = 0.3;

int64_t coord_bytes(const GridProblem& problem) { return problem.depth * bytes_of(problem.coords_dtype); }
int64_t value_bytes(const GridProblem& problem) { return problem.width * bytes_of(problem.values_dtype); }

// A slab is 2 to this power cells thick, and the last one has the rest too. In a thinner one, too many points
// would be added twice.
int slab_shift(const GridProblem& problem) {
  return floor_log2(std::max<int64_t>(problem.held(0) / kSlabs, 4 * problem.taps() - 1));
}

// Copies consecutive items to their places. A `kBytes` of 0 stands for any size.
template <int kBytes>
void copy_to_places(const char* from, int64_t count, int64_t any_bytes, const uint32_t* places, char* to) {
  const int64_t bytes = kBytes ? kBytes : any_bytes;
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(to + places[i] * bytes, from + i * bytes, bytes);
    prefetch(to + places[i] * bytes, kCacheLine);
  }
}

auto copier_for(int64_t bytes) {
  if (bytes == 4) return copy_to_places<4>;
  if (bytes == 8) return copy_to_places<8>;
  if (bytes == 12) return copy_to_places<12>;
  return bytes == 16 ? copy_to_places<16> : copy_to_places<0>;
}

template <typename Coord>
void copy_first_coords(const void* coords, int64_t depth, Range points, void* firsts) {
  for (int64_t i = 0; i < points.size(); ++i)
    static_cast<Coord*>(firsts)[i] = static_cast<const Coord*>(coords)[(points.begin + i) * depth];
}

// Finds buckets with the loops that later find the corners, on the first axis alone, so the two cannot
// disagree.
class Buckets {
 public:
  Buckets(const GridJob& job, int shift, int32_t slabs)
      : job_(job), line_(job.problem), shift_(shift), slabs_(slabs) {
    line_.depth = line_.width = 1;
    loops_ = for_instruction_set(job.machine.instructions,
                                 [&](auto set) { return point_loops<decltype(set)>(line_); });
    const auto* origin = static_cast<const uint32_t*>(job.buffers.inputs[kOrigin]);
    window_.first[0] = origin ? origin[0] : 0;
    window_.lengths[0] = line_.held(0);
    window_.may_miss = true;
  }

  // For at most kPoints points. One that touches no slab gets the bucket after the seam.
  void find(Range points, uint8_t* buckets) const {
    const GridProblem& problem = job_.problem;
    alignas(double) char firsts[kPoints * sizeof(double)];
    (problem.coords_dtype == Dtype::kFloat64
         ? copy_first_coords<double>
         : copy_first_coords<float>)(job_.buffers.inputs[kCoords], problem.depth, points, firsts);
    Buffers inputs{};
    inputs.inputs[kCoords] = firsts;
    Stencil stencil;
    loops_.locate(line_, inputs, window_, {0, points.size()}, stencil);
    // Narrow numbers have a minimum and a maximum in every processor's vectors.
    const int16_t last = slabs_ - 1;
    int16_t lowest[kPoints], highest[kPoints];
    std::fill_n(lowest, kPoints, last), std::fill_n(highest, kPoints, -1);
    for (int64_t tap = 0; tap < stencil.taps; ++tap) {
      for (int i = 0; i < kPoints; ++i) {
        static_assert(int32_t(kOutside) == -1);
        const int16_t slab = int32_t(stencil.offsets[tap][i]) >> shift_;
        lowest[i] = std::min<int16_t>(lowest[i], slab & INT16_MAX);
        highest[i] = std::max(highest[i], slab);
      }
    }
    for (int64_t i = 0; i < points.size(); ++i) {
      const int16_t low = lowest[i], high = std::min(highest[i], last);
      buckets[i] = high < 0 ? 2 * last + 2 : int16_t(high - low) > 1 ? 2 * last + 1 : low + high;
    }
  }

 private:
  const GridJob& job_;
  GridProblem line_;
  PointLoops loops_;
  Window window_{};
  const int shift_;
  const int32_t slabs_;
};

struct Chunk {
  int64_t slab;
  Range points;
  char* private_slab;  // Null for a slab's first chunk, which adds to the grid itself.
};

class SortedDeposit {
 public:
  SortedDeposit(const GridJob& job, Scratch& scratch)
      : job_(job),
        problem_(job.problem),
        shift_(slab_shift(problem_)),
        slabs_(problem_.held(0) >> shift_),
        slab_bytes_(bytes_of_slab(slabs_ - 1).size()),
        least_chunk_(std::max(slab_bytes_ / kSlabBytesPerPoint, kBlock)),
        // A point is in at most two chunks, and the seam may be one of its own however short it is.
        most_private_(std::min({kSlabs, slabs_, 2 * problem_.points / least_chunk_}) +
                      (problem_.boundary == Boundary::kWrap)),
        sorter_(scratch, problem_.points, 2 * slabs_ + 1, problem_.max_threads),
        buckets_(scratch.take<uint8_t>(problem_.points)),
        coords_(scratch.take<char>(problem_.points * coord_bytes(problem_))),
        values_(scratch.take<char>(problem_.points * value_bytes(problem_))),
        chunks_(scratch.take<Chunk>(slabs_ + most_private_)),
        private_slabs_(scratch.take_slots(most_private_, slab_bytes_)),
        spans_(scratch.take<Range>(slabs_)),
        visited_(job.buffers),
        slab_job_(problem_, visited_, job.machine, scratch, slab_bytes_),
        accumulator_(slab_job_, scratch, slabs_ + most_private_,
                     std::min(problem_.points, 2 * chunk_size(2 * problem_.points))) {}

  void run() {
    const Threads threads = job_.threads.for_bytes(problem_.points * job_.point_bytes() / 2);
    sort_points(threads);
    const int64_t chunks = list_chunks();
    threads.for_each(chunks, [&](int64_t task, int64_t thread) { add_chunk(chunks_[task], thread); });
    if (chunks == slabs_) return;
    const Threads merging = threads.for_bytes((chunks - slabs_) * slab_bytes_);
    merging.for_each(merging.count(), [&](int64_t part, int64_t) {
      for (int64_t chunk = 0; chunk < chunks; ++chunk) merge_chunk(chunks_[chunk], part, merging.count());
    });
  }

 private:
  Range cells_of(int64_t slab) const {
    return {slab << shift_, slab + 1 == slabs_ ? problem_.held(0) : (slab + 1) << shift_};
  }

  Range bytes_of_slab(int64_t slab) const {
    return cells_of(slab) * (problem_.stride(0) * bytes_of(problem_.grid_dtype));
  }

  char* home_of(int64_t slab) const {
    return static_cast<char*>(job_.buffers.output) + bytes_of_slab(slab).begin;
  }

  int64_t chunk_size(int64_t visits) const {
    return std::max(least_chunk_, ceil_div(visits, std::min(kSlabs, slabs_)));
  }

  void sort_points(const Threads& threads) {
    const auto entries_of = [buckets = buckets_](Range points, Entry* block) {
      for (uint32_t i = 0, count = points.size(), first = points.begin; i < count; ++i)
        block[i] = {buckets[points.begin + i], first + i};
      return Entries{block, points.size()};
    };
    const Buckets finder(job_, shift_, slabs_);
    const auto new_entries_of = [&](Range points, Entry* block) {
      for (int64_t at = points.begin; at < points.end; at += kPoints)
        finder.find({at, std::min(at + kPoints, points.end)}, buckets_ + at);
      return entries_of(points, block);
    };
    const auto bucket_of = [](Entry entry) { return entry.row; };
    sorter_.count_buckets(threads, problem_.points, new_entries_of, bucket_of);
    if (find_spans_in_place()) return;
    for (int64_t slab = 0; slab < slabs_; ++slab) spans_[slab] = sorted_span(slab);
    visited_.inputs[kCoords] = coords_, visited_.inputs[kPointValues] = values_;
    sorter_.place(threads, problem_.points, entries_of, bucket_of,
                  [&](Entries entries, const uint32_t* places) {
                    const auto copy = [&](GridInput input, int64_t bytes, char* to) {
                      const char* from =
                          static_cast<const char*>(job_.buffers.inputs[input]) + entries.data->lookup * bytes;
                      copier_for(bytes)(from, entries.count, bytes, places, to);
                    };
                    copy(kCoords, coord_bytes(problem_), coords_);
                    copy(kPointValues, value_bytes(problem_), values_);
                  });
  }

  Range seam() const { return sorter_.bucket(2 * slabs_ - 1); }

  Range sorted_span(int64_t slab) const {
    return {sorter_.bucket(std::max<int64_t>(2 * slab - 1, 0)).begin, sorter_.bucket(2 * slab + 1).end};
  }

  // Returns false, and soon, if sorting is quicker.
  bool find_spans_in_place() const {
    if (seam().size() > 0) return false;
    int64_t sorted_visits = 0, visits = 0;
    for (int64_t slab = 0; slab < slabs_; ++slab) sorted_visits += sorted_span(slab).size();
    const int64_t most_visits = std::min<int64_t>((1 + kMovingCost) * sorted_visits, 2 * problem_.points);
    const uint8_t outside = 2 * slabs_;
    std::fill_n(spans_, slabs_, Range{0, 0});
    for (int64_t at = 0; at < problem_.points && visits <= most_visits; at += kBlock) {
      const int64_t end = std::min(at + kBlock, problem_.points);
      // Counted from the bucket of points outside, modulo 256, those are the lowest. A test would stop
      // vectors.
      uint8_t lowest = outside, from_outside = 0;
      for (const uint8_t *bucket = buckets_ + at, *last = buckets_ + end; bucket < last; ++bucket) {
        lowest = std::min(lowest, *bucket);
        from_outside = std::max<uint8_t>(from_outside, *bucket - outside);
      }
      if (lowest == outside) continue;
      const uint8_t highest = from_outside + outside;
      for (int64_t slab = lowest / 2; slab <= (highest + 1) / 2; ++slab) {
        if (spans_[slab].size() == 0) spans_[slab] = {at, at};
        visits += end - std::exchange(spans_[slab].end, end);
      }
    }
    return visits <= most_visits;
  }

  int64_t list_chunks() const {
    int64_t visits = seam().size(), listed = 0, private_count = 0;
    for (int64_t slab = 0; slab < slabs_; ++slab) visits += spans_[slab].size();
    const auto list = [&](int64_t slab, Range points, bool has_first) {
      const int64_t count = std::max<int64_t>(points.size() / chunk_size(visits), 1);
      for (int64_t index = 0; index < count; ++index) {
        char* const private_slab = has_first && index == 0 ? nullptr : private_slabs_[private_count++];
        chunks_[listed++] = {slab, points.part(index, count), private_slab};
      }
    };
    if (seam().size() > 0) list(0, seam(), false);
    for (int64_t slab = 0; slab < slabs_; ++slab) list(slab, spans_[slab], true);
    return listed;
  }

  void add_chunk(const Chunk& chunk, int64_t thread) const {
    char* const cells = chunk.private_slab ? chunk.private_slab : home_of(chunk.slab);
    if (chunk.private_slab || problem_.start == Start::kEmpty)
      std::memset(cells, 0, bytes_of_slab(chunk.slab).size());
    Window window = slab_job_.window(job_.buffers.output, 0, cells_of(chunk.slab), thread);
    window.address = reinterpret_cast<uintptr_t>(cells);
    accumulator_.add(window, 0, chunk.points, true, thread);
  }

  void merge_chunk(const Chunk& chunk, int64_t part, int64_t parts) const {
    if (!chunk.private_slab) return;
    const Range elements = Range{0, cells_of(chunk.slab).size() * problem_.stride(0)}.part(part, parts);
    const int64_t offset = elements.begin * bytes_of(problem_.grid_dtype);
    job_.on_rows.merge(home_of(chunk.slab) + offset, chunk.private_slab + offset, elements.size());
  }

  const GridJob& job_;
  const GridProblem& problem_;
  const int shift_;
  const int64_t slabs_;
  const int64_t slab_bytes_;  // Of the largest.
  const int64_t least_chunk_;
  const int64_t most_private_;
  const CountingSort sorter_;
  uint8_t* const buckets_;
  char* const coords_;
  char* const values_;
  Chunk* const chunks_;
  const Slots private_slabs_;
  Range* const spans_;  // For each slab, the points that it visits. The first one's leave out the seam.
  Buffers visited_;     // Where those lie.
  const GridJob slab_job_;
  const PointAccumulator accumulator_;
};

}  // namespace

bool repays_sorting(const GridProblem& problem) {
  const bool is_dear = problem.taps() == 2 || problem.corners() * problem.width >= kLeastSplineElements;
  return is_dear && problem.depth > 1 && problem.batch == 1 && problem.boundary != Boundary::kHash &&
         problem.directions == 0 && problem.points >= kLeastPoints && problem.points <= INT32_MAX &&
         coord_bytes(problem) + value_bytes(problem) <= kMostPointBytes &&
         problem.example_bytes() >= kLeastGridBytes && problem.held(0) >> slab_shift(problem) >= kLeastSlabs;
}

void deposit_sorted(const GridJob& job, Scratch& scratch) {
  SortedDeposit method(job, scratch);
  if (!scratch.measuring()) method.run();
}

}  // namespace jgather
