// Sums the values of the hot rows, so that a scatter which adds one by one, as XLA's does, can leave them
// out.
//
// Most ids have no hot row, and then the values are never read.
#include <cstring>

#include "accumulator.h"
#include "hot_rows.h"

namespace jgather {
namespace {

// Rows are hot from about 2,500 hits, which is too few for a float32 sum to be off by 1e-4.
constexpr int64_t kSampleWindow = 128;
constexpr int64_t kHotSamples = 20;

// This much room in the map of hot rows spares nearly every lookup a second probe.
constexpr int64_t kMapRoom = 32;

// Ids are first looked up, by so many bits of their hash, in a table that rules out most of the cold ones.
constexpr int kFilterBits = 13;

// A row's lookups take turns among this many sums, so that an addition need not wait for the one before.
constexpr int64_t kSumsPerRow = 4;

int64_t slots_of(const Problem& problem) {
  const int64_t columns = problem.per_column ? problem.width : 1;
  return HotRows::capacity_for(problem.batch * problem.lookups * columns, kSampleWindow, kHotSamples);
}

class HotSums {
 public:
  HotSums(const Job& job, Scratch& scratch)
      : job_(job),
        lookups_(job.problem.batch * job.lookups),
        slots_(slots_of(job.problem)),
        chunks_(std::clamp<int64_t>(lookups_ * lookup_bytes() / kTaskBytes, 1,
                                    std::min(lookups_, kMaxChunks / 2))),
        hot_rows_(job, scratch, kSampleWindow, kHotSamples),
        places_(scratch, kMapRoom * slots_),
        may_be_hot_(scratch.take<uint8_t>(1 << kFilterBits)),
        tiles_(scratch.take_slots(chunks_, kSumsPerRow * slots_ * lookup_bytes())),
        accumulator_(job, scratch, chunks_, ceil_div(lookups_, chunks_), job.problem.outer * job.width) {}

  void run() {
    int32_t* const is_hot = reinterpret_cast<int32_t*>(job_.output);
    int32_t* const rows = is_hot + lookups_;
    char* sums = reinterpret_cast<char*>(rows + slots_);
    std::fill_n(rows, slots_, -1);
    std::memset(sums, 0, slots_ * lookup_bytes());
    const Entries hot = hot_rows_.find();
    if (hot.count == 0) return void(std::fill_n(is_hot, lookups_, 0));
    fill_filter(hot);
    places_.reset(kMapRoom * hot.count);
    for (int64_t i = 0; i < hot.count; ++i) places_[rows[i] = hot.data[i].row] = i + 1;

    const int64_t tile_rows = kSumsPerRow * hot.count, elements = job_.problem.outer * tile_rows * job_.width;
    job_.threads.for_each(chunks_, [&](int64_t chunk, int64_t thread) {
      job_.loops.fill_identity(tiles_[chunk], elements);
      Entry block[kBlock];
      accumulator_.add(thread, tiles_[chunk], 0,
                       {job_.width, job_.width, job_.problem.outer, tile_rows, job_.lookups},
                       Range{0, lookups_}.part(chunk, chunks_), kBlock,
                       [&](Range lookups) { return hot_entries(lookups, block, is_hot); });
    });
    for (int64_t chunk = 1; chunk < chunks_; ++chunk) job_.merge(tiles_[0], tiles_[chunk], elements);
    for (int64_t first = 0; first < tile_rows; first += kSumsPerRow) {
      for (int64_t outer = 0; outer < job_.problem.outer; ++outer, sums += job_.row_bytes()) {
        for (int64_t row = first; row < first + kSumsPerRow; ++row) {
          job_.merge(sums, tiles_[0] + (outer * tile_rows + row) * job_.row_bytes(), job_.width);
        }
      }
    }
  }

 private:
  int64_t lookup_bytes() const { return job_.problem.outer * job_.row_bytes(); }

  void fill_filter(Entries hot) const {
    std::fill_n(may_be_hot_, 1 << kFilterBits, 0);
    for (int64_t i = 0; i < hot.count; ++i) {
      const uint32_t wrap = job_.ids.wrap, id = count_from_start(job_.ids.data[hot.data[i].lookup], wrap);
      may_be_hot_[hash_of_row(id, kFilterBits)] = may_be_hot_[hash_of_row(id - wrap, kFilterBits)] = 1;
    }
  }

  // A bit for each of at most 64 ids.
  uint64_t candidates_among(const int32_t* ids, int64_t count) const {
    const uint8_t* const filter = may_be_hot_;
    uint64_t bits = 0;
#pragma GCC unroll 8
    for (int64_t i = count - 1; i >= 0; --i) bits = 2 * bits + filter[hash_of_row(ids[i], kFilterBits)];
    return bits;
  }

  // Marks the lookups that hit a hot row, and gives each a place in a tile.
  Entries hot_entries(Range lookups, Entry* block, int32_t* is_hot) const {
    // Copies stay in registers.
    const Ids ids = job_.batch_ids();
    const RowMap places = places_;
    std::fill_n(is_hot + lookups.begin, lookups.size(), 0);
    int64_t count = 0;
    for (int64_t first = lookups.begin; first < lookups.end; first += 64) {
      uint64_t bits = candidates_among(ids.data + first, std::min<int64_t>(lookups.end - first, 64));
      for (; bits; bits &= bits - 1) {
        const uint32_t lookup = first + __builtin_ctzll(bits),
                       id = count_from_start(ids.data[lookup], ids.wrap);
        const uint32_t place = id < ids.bound ? places.number_of(row_hit_by(ids, lookup, id)) : 0;
        if (place == 0) continue;
        block[count++] = {static_cast<uint32_t>((place - 1) * kSumsPerRow + lookup % kSumsPerRow), lookup};
        is_hot[lookup] = 1;
      }
    }
    if (job_.problem.batch > 1) {
      for (int64_t i = 0; i < count; ++i) block[i].lookup = job_.with_outer_slices(block[i]).lookup;
    }
    return {block, count};
  }

  const Job& job_;
  const int64_t lookups_;  // Of one outer slice of every batch entry.
  const int64_t slots_;
  const int64_t chunks_;
  HotRows hot_rows_;
  RowMap places_;  // From 1.
  uint8_t* const may_be_hot_;
  const Slots tiles_;
  const Accumulator accumulator_;
};

}  // namespace

std::vector<int64_t> HotSumsFamily::buffer_bytes(const Problem& problem) {
  const std::vector<int64_t> scatter = PairFamily::buffer_bytes(problem);
  const bool sums_floats = problem.operation == Operation::kSum && problem.table_dtype == Dtype::kFloat32;
  if (scatter.empty() || !sums_floats || problem.start != Start::kEmpty) return {};
  const int64_t slot_elements = 1 + (problem.per_column ? 1 : problem.outer * problem.width);
  return {scatter[0], scatter[1], scatter[0] + slots_of(problem) * slot_elements * 4};
}

void HotSumsFamily::run(const Problem& problem, const Buffers& buffers, const Machine& machine,
                        Scratch& scratch) {
  const Job job(problem,
                {nullptr, static_cast<const int32_t*>(buffers.inputs[0]), buffers.inputs[1], buffers.output},
                machine.threads, machine.instructions);
  HotSums method(job, scratch);
  if (!scratch.measuring()) method.run();
}

}  // namespace jgather
