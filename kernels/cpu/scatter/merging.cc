// Prepares values for a scatter that adds them one by one, as XLA's does, so that its sums do not drift.
//
// One lookup of each hot row gets the sum of all that row's values, and its other lookups get zeros. Most ids
// have no hot row, and then the values are never touched.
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

class Merging {
 public:
  Merging(Job& job, Scratch& scratch)
      : job_(job),
        lookups_(job.problem.batch * job.lookups),
        chunks_(std::clamp<int64_t>(lookups_ * lookup_bytes() / kTaskBytes, 1,
                                    std::min(lookups_, kMaxChunks / 2))),
        hot_rows_(job, scratch, kSampleWindow, kHotSamples),
        places_(scratch, kMapRoom * hot_rows_.capacity()),
        tiles_(scratch.take_slots(chunks_, hot_rows_.capacity() * lookup_bytes())),
        accumulator_(job, scratch, chunks_, ceil_div(lookups_, chunks_), job.problem.outer * job.width) {
    job.combine = [this, add = job.combine](char* tile, int64_t first, Entries entries,
                                            const Strides& strides) {
      add(tile, first, entries, strides);
      clear_values(entries);
    };
  }

  void run() {
    const Entries hot = hot_rows_.find();
    if (hot.count == 0) return;
    places_.reset(kMapRoom * hot.count);
    for (int64_t i = 0; i < hot.count; ++i) places_[hot.data[i].row] = i + 1;
    const int64_t elements = job_.problem.outer * hot.count * job_.width;
    job_.threads.for_each(chunks_, [&](int64_t chunk, int64_t thread) {
      job_.loops.fill_identity(tiles_[chunk], elements);
      Entry block[kBlock];
      accumulator_.add(thread, tiles_[chunk], 0,
                       {job_.width, job_.width, job_.problem.outer, hot.count, job_.lookups},
                       Range{0, lookups_}.part(chunk, chunks_), kBlock,
                       [&](Range lookups) { return hot_entries(lookups, block); });
    });
    for (int64_t chunk = 1; chunk < chunks_; ++chunk) job_.merge(tiles_[0], tiles_[chunk], elements);
    for (int64_t outer = 0; outer < job_.problem.outer; ++outer) {
      for (int64_t i = 0; i < hot.count; ++i) {
        std::memcpy(values_of(job_.with_outer_slices(hot.data[i]), outer),
                    tiles_[0] + (outer * hot.count + i) * job_.row_bytes(), job_.row_bytes());
      }
    }
  }

 private:
  int64_t lookup_bytes() const { return job_.problem.outer * job_.row_bytes(); }

  char* values_of(Entry entry, int64_t outer) const {
    return job_.output + (entry.lookup + outer * job_.lookups) * job_.row_bytes();
  }

  // The lookups that hit a hot row, each with that row's place in a tile.
  Entries hot_entries(Range lookups, Entry* block) const {
    Entry decoded[kBlock];
    const Entries all =
        job_.loops.decode(job_.batch_ids(), lookups, {0, job_.problem.batch * job_.rows}, decoded);
    const RowMap places = places_;  // A copy stays in registers.
    int64_t count = 0;
    for (int64_t i = 0; i < all.count; ++i) {
      const uint32_t place = places.number_of(decoded[i].row);
      block[count] = {place - 1, decoded[i].lookup};
      count += place != 0;
    }
    if (job_.problem.batch > 1) {
      for (int64_t i = 0; i < count; ++i) block[i].lookup = job_.with_outer_slices(block[i]).lookup;
    }
    return {block, count};
  }

  void clear_values(Entries entries) const {
    const auto clear = [&](auto bytes) {
      for (int64_t outer = 0; outer < job_.problem.outer; ++outer) {
        char* const slice = values_of({0, 0}, outer);
        for (int64_t i = 0; i < entries.count; ++i)
          std::memset(slice + entries.data[i].lookup * bytes, 0, bytes);
      }
    };
    job_.width == 1 ? clear(std::integral_constant<int64_t, sizeof(float)>()) : clear(job_.row_bytes());
  }

  const Job& job_;
  const int64_t lookups_;  // Of one outer slice of every batch entry.
  const int64_t chunks_;
  HotRows hot_rows_;
  RowMap places_;  // From 1.
  const Slots tiles_;
  const Accumulator accumulator_;
};

}  // namespace

std::vector<int64_t> MergingFamily::buffer_bytes(const Problem& problem) {
  const bool is_float32 = problem.table_dtype == Dtype::kFloat32 && problem.values_dtype == Dtype::kFloat32;
  if (!is_float32 || problem.operation != Operation::kSum || problem.start != Start::kInPlace) return {};
  const std::vector<int64_t> scatter = PairFamily::buffer_bytes(problem);
  return {scatter[0], scatter[1], scatter[1]};
}

void MergingFamily::run(const Problem& problem, const Buffers& buffers, const Machine& machine,
                        Scratch& scratch) {
  Job job(problem, {nullptr, static_cast<const int32_t*>(buffers.inputs[0]), buffers.output, buffers.output},
          machine.threads, machine.instructions);
  Merging merging(job, scratch);
  if (!scratch.measuring()) merging.run();
}

}  // namespace jgather
