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

// The map of hot rows is read for every lookup, and this much room spares nearly all of them a second probe.
constexpr int64_t kMapRoom = 32;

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
        tiles_(scratch.take_slots(chunks_, kSumsPerRow * slots_ * lookup_bytes())),
        accumulator_(job, scratch, chunks_, ceil_div(lookups_, chunks_), job.problem.outer * job.width) {}

  void run() {
    int32_t* const is_hot = reinterpret_cast<int32_t*>(job_.output);
    int32_t* const rows = is_hot + lookups_;
    char* sums = reinterpret_cast<char*>(rows + slots_);
    std::fill_n(is_hot, lookups_, 0);
    std::fill_n(rows, slots_, -1);
    std::memset(sums, 0, slots_ * lookup_bytes());
    const Entries hot = hot_rows_.find();
    if (hot.count == 0) return;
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

  // Marks the lookups that hit a hot row, and gives each a place in a tile.
  Entries hot_entries(Range lookups, Entry* block, int32_t* is_hot) const {
    Entry decoded[kBlock];
    const Entries all =
        job_.loops.decode(job_.batch_ids(), lookups, {0, job_.problem.batch * job_.rows}, decoded);
    const RowMap places = places_;  // A copy stays in registers.
    int64_t count = 0;
    for (int64_t i = 0; i < all.count; ++i) {
      const uint32_t place = places.number_of(decoded[i].row), lookup = decoded[i].lookup;
      block[count] = {static_cast<uint32_t>((place - 1) * kSumsPerRow + lookup % kSumsPerRow), lookup};
      count += is_hot[lookup] = place != 0;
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
