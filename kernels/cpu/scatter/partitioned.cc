#include "partitioned.h"

#include <algorithm>
#include <array>
#include <utility>

#include "row_parts.h"

namespace jgather {
namespace {

// Fewer threads are as quick if each reads all the ids.
constexpr int64_t kLeastThreads = 3, kLeastSelectingThreads = 5;

// For each thread, in a round. More would leave the caches, and fewer would not repay fetching its rows.
constexpr int64_t kRoundSegments = 4;

// A shorter one does not repay the sample and the extra waits.
constexpr int64_t kLeastStream = 8 * kSegment;

// Where ids are ranks, several parts lie in a table's first few cache lines. An owner whose rows end within
// so many bytes works on a copy, or else the threads would take those lines from each other at every lookup.
constexpr int64_t kCopiedBytes = 4096;

using Cuts = std::array<int32_t, kMaxParts + 1>;

// A partitioned segment.
struct Lists {
  std::array<uint16_t, kMaxParts + 1> starts;  // Of each part.
  bool has_entries;                            // Or else one part has all the lookups.
};

// The row that is set aside after a stretch (common/drift.h).
struct Pick {
  int32_t row;    // -1 for a bad id.
  int32_t place;  // Of the row's part's next entry, in the segment where the stretch ends.
};

// Joins a part's short lists. The loops fetch ahead within a list, so each starts by waiting for memory.
class Batch {
 public:
  Batch(const Job& job, char* tile, Range rows, int64_t lookups, bool carries)
      : job_(job), tile_(tile), carries_(carries), strides_{job.width, job.width} {
    const Range bytes = rows * job.row_bytes();
    strides_.far_tile = bytes.size() > kTileBytes;
    if (!carries || bytes.size() > std::min(kCoreCacheBytes, lookups * kCacheLine / 2)) return;
    // Lines that will be hit several times come sooner in order. So many prefetches would be dropped.
    for (int64_t at = bytes.begin; at < bytes.end; at += kCacheLine) {
      [[maybe_unused]] const char byte = static_cast<const volatile char*>(tile)[at];
    }
    strides_.far_tile = false;
  }

  void add(Entries entries) {
    if (carries_) return job_.loops.scatter_carried(tile_, nullptr, entries, strides_);
    if (count_ + entries.count > kCapacity) flush();
    if (entries.count > kCapacity) return job_.combine(tile_, 0, entries, strides_);
    count_ = std::copy_n(entries.data, entries.count, waiting_ + count_) - waiting_;
  }

  // These all name rows of the part. `rows` are those of their slice.
  void add(Range lookups, Range rows) {
    flush();
    for (int64_t at = lookups.begin; at < lookups.end; at += kBlock) {
      const Range block{at, std::min(at + kBlock, lookups.end)};
      if (carries_ && job_.loops.scatter_straight &&
          job_.loops.scatter_straight(tile_, job_.values + at * job_.loops.value_bytes, job_.id_of(at),
                                      block.size(), rows.size(), strides_.far_tile)) {
        continue;
      }
      job_.combine(tile_, 0, job_.loops.decode(job_.ids, block, rows, waiting_), strides_);
    }
  }

  void flush() {
    if (count_ > 0) job_.combine(tile_, 0, {waiting_, std::exchange(count_, 0)}, strides_);
  }

 private:
  static constexpr int64_t kCapacity = 4 * kBlock;

  const Job& job_;
  char* const tile_;
  const bool carries_;
  Strides strides_;
  int64_t count_ = 0;
  Entry waiting_[kCapacity];
};

}  // namespace

class Partitioned::Run {
 public:
  Run(const Partitioned& method, const std::vector<Stream>& streams, int64_t parts)
      : method_(method),
        job_(method.job_),
        streams_(streams),
        parts_(parts),
        stretch_(method.accumulator_.stretch()),
        carries_(job_.values && job_.width == 1 && job_.loops.scatter_carried) {
    for (const Stream& stream : streams) {
      const int64_t most = std::min(method.round_segments_, parts * kRoundSegments);
      rounds_ = std::max(rounds_, ceil_div(ceil_div(stream.lookups.size(), kSegment), most));
    }
    cuts_.resize(streams.size() * rounds_);
  }

  void run() {
    const int64_t owners = streams_.size() * parts_, samples = cuts_.size();
    job_.threads.for_each(owners * kRoundSegments, [&](int64_t task, int64_t) {
      const Range own = Range{0, samples}.part(task, owners * kRoundSegments);
      for (int64_t sample = own.begin; sample < own.end; ++sample) cut(sample / rounds_, sample % rounds_);
      open(task / kRoundSegments / parts_, task % (parts_ * kRoundSegments));
    });
    // A thread starts with its part, whose length is uncertain, and the short partitions fill the gaps.
    const int64_t turns = 1 + kRoundSegments;
    for (int64_t round = 0; round <= rounds_; ++round) {
      job_.threads.for_each(owners * turns, [&](int64_t task, int64_t) {
        const int64_t stream = task / turns / parts_, part = task / turns % parts_, turn = task % turns;
        if (turn > 0) {
          if (round == rounds_) return;
          const Range own = Range{0, segments_of(stream, round).size()}.part(part, parts_);
          if (turn - 1 < own.size()) partition(stream, round, own.begin + turn - 1);
        } else if (round > 0) {
          combine(stream, round - 1, part);
          if (round == rounds_) add_back(stream, rows_of(stream, round - 1, part));
        }
      });
    }
  }

 private:
  Range segments_of(int64_t stream, int64_t round) const {
    return Range{0, ceil_div(streams_[stream].lookups.size(), kSegment)}.part(round, rounds_);
  }

  Range lookups_of(int64_t stream, Range segments) const {
    const Range all = streams_[stream].lookups;
    return {all.begin + segments.begin * kSegment, std::min(all.begin + segments.end * kSegment, all.end)};
  }

  Range rows_of(int64_t stream, int64_t round, int64_t part) const {
    const Cuts& cuts = cuts_[stream * rounds_ + round];
    return {cuts[part], cuts[part + 1]};
  }

  // The stretches that end in these segments. The stream's last one has no pick.
  Range picks_in(int64_t stream, Range segments) const {
    const int64_t last = streams_[stream].lookups.size() - 1;
    return {segments.begin * kSegment / stretch_, std::min(segments.end * kSegment, last) / stretch_};
  }

  Entry* entries(int64_t stream, int64_t round, int64_t index) const {
    return reinterpret_cast<Entry*>(method_.entries_[2 * stream + round % 2]) + index * kSegment;
  }
  Lists& lists(int64_t stream, int64_t round, int64_t index) const {
    return reinterpret_cast<Lists*>(method_.lists_[2 * stream + round % 2])[index];
  }
  Pick* picks(int64_t stream) const { return reinterpret_cast<Pick*>(method_.picks_[stream]); }

  void cut(int64_t stream, int64_t round) {
    cut_rows(job_, lookups_of(stream, segments_of(stream, round)), streams_[stream].rows, parts_,
             cuts_[stream * rounds_ + round].data());
  }

  void open(int64_t number, int64_t piece) const {
    const Stream& stream = streams_[number];
    const Range rows = stream.rows.part(piece, parts_ * kRoundSegments);
    char* const tile = stream.tile + (rows.begin - stream.rows.begin) * job_.row_bytes();
    stream.is_first ? job_.open(tile, rows * job_.width)
                    : job_.loops.fill_identity(tile, rows.size() * job_.width);
  }

  void partition(int64_t number, int64_t round, int64_t index) const {
    const Stream& stream = streams_[number];
    const Range segments = segments_of(number, round),
                own{segments.begin + index, segments.begin + index + 1};
    const Range lookups = lookups_of(number, own);
    const Ids& ids = job_.ids;
    const int32_t* const cuts = cuts_[number * rounds_ + round].data();
    const Segment segment{job_.id_of(lookups.begin),
                          carries_ ? job_.values + lookups.begin * job_.loops.value_bytes : nullptr,
                          static_cast<uint32_t>(lookups.begin),
                          lookups.size(),
                          static_cast<uint32_t>(ids.wrap),
                          parts_,
                          cuts};
    Places places;
    Lists& found = lists(number, round, index);
    found.has_entries = job_.loops.parts.partition(segment, entries(number, round, index), places);
    std::copy_n(places[0], parts_ + 1, found.starts.begin());
    for (Range left = picks_in(number, own); left.begin < left.end; ++left.begin) {
      const int64_t begin = stream.lookups.begin + left.begin * stretch_, end = begin + stretch_;
      const int64_t position = pick_in({begin, end}, stream.lookups);
      Entry picked;
      Pick& pick = picks(number)[left.begin] = {-1, 0};
      if (job_.loops.decode(ids, {position, position + 1}, stream.rows, &picked).count == 0) continue;
      pick.row = picked.row;
      const int64_t part = std::upper_bound(cuts, cuts + parts_, pick.row) - cuts - 1;
      pick.place = places[(end - lookups.begin) / kBlock][part];
    }
  }

  void combine(int64_t stream, int64_t round, int64_t part) const {
    const Range rows = rows_of(stream, round, part), bytes = rows * job_.row_bytes();
    if (rows.size() == 0) return;
    char* const tile = streams_[stream].tile;
    if (bytes.end > kCopiedBytes) return combine(stream, round, part, tile);
    alignas(kCacheLine) char copy[kCopiedBytes];
    std::memcpy(copy + bytes.begin, tile + bytes.begin, bytes.size());
    combine(stream, round, part, copy);
    std::memcpy(tile + bytes.begin, copy + bytes.begin, bytes.size());
  }

  void combine(int64_t stream, int64_t round, int64_t part, char* tile) const {
    const Range rows = rows_of(stream, round, part), segments = segments_of(stream, round);
    int64_t listed = 0;  // The others are likely to be sorted, and so to hit few of the part's lines.
    for (int64_t index = 0; index < segments.size(); ++index) {
      const Lists& found = lists(stream, round, index);
      if (found.has_entries) listed += found.starts[part + 1] - found.starts[part];
    }
    Batch batch(job_, tile, rows, listed, carries_);
    for (int64_t index = 0; index < segments.size(); ++index) {
      const Lists& found = lists(stream, round, index);
      const Range segment{segments.begin + index, segments.begin + index + 1};
      int64_t done = found.starts[part];
      const auto add_until = [&](int64_t place) {
        const int64_t from = std::exchange(done, place);
        if (from == place) return;
        if (found.has_entries) return batch.add({entries(stream, round, index) + from, place - from});
        const int64_t first = lookups_of(stream, segment).begin;
        batch.add({first + from, first + place}, streams_[stream].rows);
      };
      const Range stretches = picks_in(stream, segment);
      for (int64_t stretch = stretches.begin; stretch < stretches.end; ++stretch) {
        const Pick pick = picks(stream)[stretch];
        if (pick.row < rows.begin || pick.row >= rows.end) continue;
        add_until(pick.place);
        batch.flush();
        method_.accumulator_.set_aside(stream, stretch, tile + pick.row * job_.row_bytes(), job_.width);
      }
      add_until(found.starts[part + 1]);
    }
    batch.flush();
  }

  void add_back(int64_t stream, Range rows) const {
    const int64_t count = (streams_[stream].lookups.size() - 1) / stretch_;
    std::vector<Entry> moved;
    for (uint32_t stretch = 0; stretch < count; ++stretch) {
      const int32_t row = picks(stream)[stretch].row;
      if (rows.begin <= row && row < rows.end) moved.push_back({static_cast<uint32_t>(row), stretch});
    }
    method_.accumulator_.add_back(stream, streams_[stream].tile, {moved.data(), int64_t(moved.size())},
                                  {job_.width, job_.width});
  }

  const Partitioned& method_;
  const Job& job_;
  const std::vector<Stream>& streams_;
  const int64_t parts_;  // Of each stream: one for each thread.
  const int64_t stretch_;
  const bool carries_;  // Whether entries hold their values, which would else be fetched from all over.
  int64_t rounds_ = 1;
  std::vector<Cuts> cuts_;  // For each stream and round.
};

bool Partitioned::suits(const Job& job, int64_t longest, int64_t threads) {
  return threads >= (job.selects() ? kLeastSelectingThreads : kLeastThreads) && longest >= kLeastStream &&
         job.ids.columns == 1;
}

Partitioned::Partitioned(const Job& job, const Accumulator& accumulator, Scratch& scratch, int64_t streams,
                         int64_t longest, int64_t most_threads)
    : job_(job), accumulator_(accumulator) {
  if (!suits(job, longest, most_threads)) return;
  const int64_t segments = ceil_div(longest, kSegment);
  round_segments_ = std::min(most_threads * kRoundSegments, segments);
  entries_ = scratch.take_slots(2 * streams, round_segments_ * kSegment * sizeof(Entry));
  lists_ = scratch.take_slots(2 * streams, round_segments_ * sizeof(Lists));
  picks_ = scratch.take_slots(streams, longest / accumulator.stretch() * sizeof(Pick));
}

void Partitioned::run(const std::vector<Stream>& streams, int64_t threads) const {
  Run(*this, streams, threads).run();
}

}  // namespace jgather
