// Which bag and which row each lookup belongs to. Ids, offsets and segment ids may hold any values.
#pragma once

#include <algorithm>
#include <atomic>

#include "bags.h"

namespace jgather {

class Membership {
 public:
  Membership(const BagProblem& problem, const BagOperands& operands, Scratch& scratch)
      : grouping_(problem.grouping),
        lookups_(problem.lookups),
        bags_(problem.bags),
        size_(lookups_ / bags_),
        rows_(problem.rows),
        wrap_(problem.wrap_negative ? problem.rows : 0),
        ids_(operands.ids),
        groups_(operands.groups),
        starts_(scratch.take<uint32_t>(grouping_ == Grouping::kEqualSizes ? 0 : bags_ + 1)) {}

  // Prepares `start`, unless the bags do not lie end to end, in order. Returns whether they do.
  bool find_starts(const Threads& threads) const {
    if (grouping_ == Grouping::kSegmentIds) return find_segment_starts(threads);
    if (grouping_ == Grouping::kOffsets) {
      int32_t highest = 0;
      for (int64_t bag = 0; bag < bags_; ++bag) {
        highest = std::max(highest, groups_[bag]);
        starts_[bag] = std::min<int64_t>(highest, lookups_);
      }
      starts_[bags_] = lookups_;
    }
    return true;
  }

  // The first lookup of a bag, or for one past the last bag, the end of that.
  int64_t start(int64_t bag) const { return grouping_ == Grouping::kEqualSizes ? bag * size_ : starts_[bag]; }

  // At least `rows` if the id is out of range.
  uint32_t row(int64_t lookup) const { return ids_[lookup] + (ids_[lookup] < 0 ? wrap_ : 0); }

  // Calls `visit(lookup, bag)` for those of `lookups` that are in a bag. Offsets need `find_starts` first.
  template <typename Visit>
  void for_each_in_a_bag(Range lookups, Visit visit) const {
    if (grouping_ == Grouping::kSegmentIds) {
      for (int64_t at = lookups.begin; at < lookups.end; ++at) {
        if (const uint32_t bag = groups_[at]; bag < bags_) visit(at, bag);
      }
      return;
    }
    int64_t at = std::max(lookups.begin, start(0));
    int64_t bag = grouping_ == Grouping::kEqualSizes
                      ? at / size_
                      : std::upper_bound(starts_, starts_ + bags_, at) - starts_ - 1;
    for (; at < lookups.end; ++bag) {
      for (const int64_t end = std::min(start(bag + 1), lookups.end); at < end; ++at) visit(at, bag);
    }
  }

  // How many lookups each bag keeps.
  void count(const Threads& threads, uint32_t* counts) const {
    if (grouping_ == Grouping::kSegmentIds) {
      std::fill_n(counts, bags_, 0);
      return for_each_in_a_bag({0, lookups_},
                               [&](int64_t at, uint32_t bag) { counts[bag] += row(at) < rows_; });
    }
    for_each_part(threads, bags_, [&](Range bags) {
      for (int64_t bag = bags.begin; bag < bags.end; ++bag) {
        uint32_t kept = 0;
        for (int64_t at = start(bag), end = start(bag + 1); at < end; ++at) kept += row(at) < rows_;
        counts[bag] = kept;
      }
    });
  }

 private:
  template <typename Body>
  void for_each_part(const Threads& threads, int64_t count, Body body) const {
    const int64_t parts = ceil_div(lookups_ * sizeof(int32_t), kTaskBytes);
    threads.for_each(parts, [&](int64_t part, int64_t) { body(Range{0, count}.part(part, parts)); });
  }

  bool find_segment_starts(const Threads& threads) const {
    std::atomic<bool> is_sorted = true;
    for_each_part(threads, lookups_ - 1, [&](Range part) {
      if (is_sorted && !std::is_sorted(groups_ + part.begin, groups_ + part.end + 1)) is_sorted = false;
    });
    if (!is_sorted) return false;
    // A bag starts at the first lookup whose segment id is not below it.
    const auto bags_begun = [&](int64_t at) {
      return at < 0 ? 0 : at == lookups_ ? bags_ + 1 : std::clamp<int64_t>(groups_[at], -1, bags_) + 1;
    };
    for_each_part(threads, lookups_ + 1, [&](Range part) {
      for (int64_t at = part.begin, bag = bags_begun(at - 1); at < part.end; ++at) {
        for (const int64_t end = bags_begun(at); bag < end; ++bag) starts_[bag] = at;
      }
    });
    return true;
  }

  const Grouping grouping_;
  const int64_t lookups_;
  const int64_t bags_;
  const int64_t size_;  // Of a bag, if all are equal.
  const uint32_t rows_;
  const uint32_t wrap_;
  const int32_t* const ids_;
  const int32_t* const groups_;
  uint32_t* const starts_;
};

}  // namespace jgather
