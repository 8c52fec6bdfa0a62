// Sums the values of the hot rows, and takes their lookups from a scatter that adds one by one, as XLA's
// does.
//
// Most ids have no hot row, and then only a sample of them is read.
#include <cstring>

#include "accumulator.h"
#include "hot_rows.h"

namespace jgather {
namespace {

// Which rows are hot, and how their sums are kept.
struct Heat {
  int64_t sample_window, hot_samples;
  int64_t map_room;  // For each hot row. More spares lookups a second probe.
  int64_t
      sums_per_row;  // A power of two. A row's lookups take turns, so that no addition waits for the last.
  int64_t max_chunks;
};

// Rows are hot from about 2,500 hits, which is too few for a float32 sum to be off by 1e-4.
constexpr Heat kFloat32Heat{128, 20, 32, 4, kMaxChunks / 2};
// Half precision must be rounded once, so every row that repeats is hot.
constexpr Heat kHalfHeat{1, 2, 1, 1, 1};

bool is_half(const Problem& problem) { return problem.element_bytes == 2; }
const Heat& heat_of(const Problem& problem) { return is_half(problem) ? kHalfHeat : kFloat32Heat; }

int64_t slots_of(const Problem& problem) {
  const int64_t lookups = problem.batch * problem.lookups * (problem.per_column ? problem.width : 1);
  return HotRows::capacity_for(lookups, heat_of(problem).sample_window, heat_of(problem).hot_samples);
}

class HotSums {
 public:
  HotSums(const Job& job, int32_t* ids, Scratch& scratch)
      : job_(job),
        heat_(heat_of(job.problem)),
        ids_(ids),
        lookups_(job.problem.batch * job.lookups),
        slots_(slots_of(job.problem)),
        chunks_(std::clamp<int64_t>(lookups_ * lookup_bytes() / kTaskBytes, 1,
                                    std::min(lookups_, heat_.max_chunks))),
        hot_rows_(job, scratch, heat_.sample_window, heat_.hot_samples),
        places_(scratch, heat_.map_room * slots_),
        may_be_hot_(scratch.take<uint8_t>(int64_t{1} << filter_bits_for(slots_))),
        tiles_(scratch.take_slots(chunks_, heat_.sums_per_row * slots_ * lookup_bytes())),
        taken_(scratch.take_slots(std::min(job.problem.max_threads, chunks_),
                                  ceil_div(lookups_, chunks_) * sizeof(uint32_t))),
        accumulator_(job, scratch, chunks_, ceil_div(lookups_, chunks_), job.problem.outer * job.width) {}

  void run() {
    hot_ = hot_rows_.find();
    if (hot_.count > 0) sum_hot_rows();
    is_half(job_.problem) ? put_sums_in_values() : list_sums();
  }

 private:
  int64_t lookup_bytes() const { return job_.problem.outer * job_.row_bytes(); }
  int64_t tile_rows() const { return heat_.sums_per_row * hot_.count; }
  int filter_bits_for(int64_t hot_rows) const {
    return std::min({floor_log2(hot_rows + 1) + 9, floor_log2(lookups_) + 3, 32});
  }

  void sum_hot_rows() {
    filter_bits_ = filter_bits_for(hot_.count);
    std::fill_n(may_be_hot_, int64_t{1} << filter_bits_, 0);
    places_.reset(heat_.map_room * hot_.count);
    for (int64_t i = 0; i < hot_.count; ++i) {
      may_be_hot_[hash_of_row(job_.ids.data[hot_.data[i].lookup], filter_bits_)] = 1;
      places_[hot_.data[i].row] = i + 1;
    }
    const int64_t elements = job_.problem.outer * tile_rows() * job_.width;
    job_.threads.for_each(chunks_, [&](int64_t chunk, int64_t thread) {
      job_.loops.fill_identity(tiles_[chunk], elements);
      sum_chunk(chunk, thread);
    });
    for (int64_t chunk = 1; chunk < chunks_; ++chunk) job_.merge(tiles_[0], tiles_[chunk], elements);
  }

  void sum_chunk(int64_t chunk, int64_t thread) const {
    Entry block[kBlock];
    uint32_t* const taken = reinterpret_cast<uint32_t*>(taken_[thread]);
    int64_t count = 0, end = 0;
    const auto entries_of = [&](Range lookups) {
      // The accumulator also looks back, to pick a row that it sets aside.
      uint32_t again;
      if (lookups.begin < end) return hot_entries(lookups, block, &again);
      const Entries entries = hot_entries(lookups, block, taken + count);
      count += entries.count, end = lookups.end;
      return entries;
    };
    accumulator_.add(thread, tiles_[chunk], 0,
                     {job_.width, job_.width, job_.problem.outer, tile_rows(), job_.lookups},
                     Range{0, lookups_}.part(chunk, chunks_), kBlock, entries_of);
    for (int64_t i = 0; i < count; ++i) ids_[taken[i]] = -1;
  }

  // Gives each lookup of a hot row a row of the tile, and lists it in `found`, which has room for all.
  Entries hot_entries(Range lookups, Entry* block, uint32_t* found) const {
    // Copies stay in registers.
    const Ids ids = job_.batch_ids();
    const RowMap places = places_;
    const uint8_t* const filter = may_be_hot_;
    const uint32_t bits = filter_bits_, turns = heat_.sums_per_row;
    // The filter rules out most cold ids, without a branch.
    int64_t suspects = 0, count = 0;
#pragma GCC unroll 8
    for (int64_t lookup = lookups.begin; lookup < lookups.end; ++lookup) {
      found[suspects] = lookup;
      suspects += filter[hash_of_row(ids.data[lookup], bits)];
    }
    for (int64_t i = 0; i < suspects; ++i) {
      const uint32_t lookup = found[i], id = ids.data[lookup];
      const uint32_t place = id < ids.bound ? places.number_of(row_hit_by(ids, lookup, id)) : 0;
      if (place == 0) continue;
      block[count] = {(place - 1) * turns + (lookup & (turns - 1)), lookup};
      found[count++] = lookup;
    }
    if (job_.problem.batch > 1) {
      for (int64_t i = 0; i < count; ++i) block[i].lookup = job_.with_outer_slices(block[i]).lookup;
    }
    return {block, count};
  }

  // Merges the sums among which a hot row's lookups took turns.
  const char* total_of(int64_t place, int64_t outer) const {
    char* const total = tiles_[0] + (outer * tile_rows() + place * heat_.sums_per_row) * job_.row_bytes();
    for (int64_t turn = 1; turn < heat_.sums_per_row; ++turn) {
      job_.merge(total, total + turn * job_.row_bytes(), job_.width);
    }
    return total;
  }

  void list_sums() const {
    int32_t* const rows = reinterpret_cast<int32_t*>(job_.output);
    char* sums = reinterpret_cast<char*>(rows + slots_);
    std::fill_n(rows, slots_, -1);
    std::fill_n(sums, slots_ * lookup_bytes(), 0);
    for (int64_t place = 0; place < hot_.count; ++place) {
      rows[place] = hot_.data[place].row;
      for (int64_t outer = 0; outer < job_.problem.outer; ++outer, sums += job_.row_bytes()) {
        std::memcpy(sums, total_of(place, outer), job_.row_bytes());
      }
    }
  }

  // One lookup of each hot row gets the row's sum as its value, and its id back.
  void put_sums_in_values() const {
    const int64_t bytes = job_.width * job_.loops.table_bytes;
    const uint32_t rows = job_.rows, columns = job_.ids.columns;
    for (int64_t place = 0; place < hot_.count; ++place) {
      const Entry entry = hot_.data[place];
      ids_[entry.lookup] = job_.slices * columns == 1 ? entry.row : entry.row % rows / columns;
      char* const value = job_.output + job_.with_outer_slices(entry).lookup * bytes;
      for (int64_t outer = 0; outer < job_.problem.outer; ++outer) {
        job_.loops.narrow(value + outer * job_.lookups * bytes, total_of(place, outer), job_.width);
      }
    }
  }

  const Job& job_;
  const Heat& heat_;
  int32_t* const ids_;
  const int64_t lookups_;  // Of one outer slice of every batch entry.
  const int64_t slots_;
  const int64_t chunks_;
  HotRows hot_rows_;
  Entries hot_{};
  RowMap places_;              // From 1.
  uint8_t* const may_be_hot_;  // By so many bits of an id's hash.
  int filter_bits_ = 0;
  const Slots tiles_;
  const Slots taken_;  // For each thread, the hot lookups of its chunk.
  const Accumulator accumulator_;
};

}  // namespace

std::vector<int64_t> HotSumsFamily::buffer_bytes(const Problem& problem) {
  const std::vector<int64_t> scatter = PairFamily::buffer_bytes(problem);
  if (scatter.empty() || problem.operation != Operation::kSum || problem.wrap_negative) return {};
  if (is_half(problem) && problem.start == Start::kInPlace) return {scatter[0], scatter[1], scatter[1]};
  if (problem.table_dtype != Dtype::kFloat32 || problem.start != Start::kEmpty) return {};
  const int64_t slot_elements = 1 + (problem.per_column ? 1 : problem.outer * problem.width);
  return {scatter[0], scatter[1], slots_of(problem) * slot_elements * 4};
}

void HotSumsFamily::run(const Problem& problem, const Buffers& buffers, const Machine& machine,
                        Scratch& scratch) {
  int32_t* const ids = static_cast<int32_t*>(const_cast<void*>(buffers.inputs[0]));
  const Job job(problem, {nullptr, ids, buffers.inputs[1], buffers.output}, machine.threads,
                machine.instructions);
  HotSums method(job, ids, scratch);
  if (!scratch.measuring()) method.run();
}

}  // namespace jgather
