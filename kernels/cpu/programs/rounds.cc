#include "rounds.h"

#include <algorithm>
#include <utility>

#include "common/drift.h"
#include "set_aside.h"

namespace jgather::programs {
namespace {

constexpr int64_t kRoundBytes = 256 << 10;  // Of one thread's terms. They stay in the second cache.
constexpr int64_t kMostBlockBytes = 4 << 20;
constexpr int64_t kMostTasksPerOwner = 4;
constexpr int64_t kClearingTasks = 8;  // For each owner. Some meet fresh pages, and take much longer.
constexpr int64_t kSamples = 128;      // Of one part's round.
constexpr int64_t kRowCost = 8;        // Of finding a term's row, in columns.

// Wide values are left to the loop, which fetches only the owner's.
void fetch(const Access& access, const Terms& terms) {
  const int64_t bytes = std::min(terms.head->count, kBlockEdges) * sizeof(uint32_t);
  for (int64_t at = 0; at < bytes; at += kCacheLine) prefetch(terms.ids, at);
  for (int64_t at = 0; access.columns < 8 && at < bytes * access.columns; at += kCacheLine)
    prefetch(terms.values, at);
}

}  // namespace

bool Rounds::suit(const Program& program, int64_t threads) {
  return !program.reductions.empty() && program.term_bytes <= kMostBlockBytes &&
         threads >= 2 * Parts::count_for(program);
}

Rounds::Rounds(const Program& program, Parts& parts, int64_t threads, Scratch& scratch)
    : program_(program), parts_(parts), owners_(threads / parts.count()) {
  const int64_t blocks_per_owner = std::max<int64_t>(kRoundBytes / program.term_bytes, 1);
  round_blocks_ = std::min(owners_ * blocks_per_owner, parts.most_blocks());
  rounds_ = ceil_div(parts.most_blocks(), round_blocks_);
  tasks_per_owner_ = std::min(ceil_div(round_blocks_, owners_), kMostTasksPerOwner);
  samples_per_task_ = std::max<int64_t>(kSamples / (owners_ * tasks_per_owner_), 4);
  terms_ = scratch.take_slots(2 * parts.count(), round_blocks_ * program.term_bytes);
}

void Rounds::run(const Threads& threads) {
  samples_.assign(2 * parts_.count(), std::vector<int64_t>(owners_ * tasks_per_owner_ * samples_per_task_));
  std::vector<Memory> fresh = parts_.copies_in_memory();
  fresh.push_back({terms_.data, 2 * parts_.count() * terms_.stride});
  map_pages(fresh, threads);
  for (int64_t round = 0; round <= rounds_; ++round) {
    // A thread starts with an owner's task, whose length is uncertain, and the short ones fill the gaps.
    const int64_t clearing = round == 0 ? kClearingTasks : 0, group = 1 + tasks_per_owner_ + clearing;
    threads.for_each(parts_.count() * owners_ * group, [&](int64_t task, int64_t thread) {
      flush_subnormals();
      const int64_t part = task / group / owners_, owner = task / group % owners_, turn = task % group;
      if (turn > tasks_per_owner_) {
        parts_.clear(part, owner * clearing + turn - tasks_per_owner_ - 1, owners_ * clearing);
      } else if (turn > 0) {
        if (round < rounds_) list_terms(part, round, owner * tasks_per_owner_ + turn - 1, thread);
      } else if (round > 0) {
        const Range rows = rows_of(part, round - 1, owner);
        reduce_terms(part, round - 1, rows);
        if (round == rounds_) parts_.add_back(part, rows);
      }
    });
  }
}

Range Rounds::blocks_of(int64_t part, int64_t round) const {
  // A round takes as long with an idle thread as without, so only the last is short.
  const int64_t all = parts_.blocks_in(part);
  return {std::min(round * round_blocks_, all), std::min((round + 1) * round_blocks_, all)};
}

void Rounds::list_terms(int64_t part, int64_t round, int64_t task, int64_t thread) {
  const Range all = blocks_of(part, round), own = all.part(task, owners_ * tasks_per_owner_);
  char* const terms = terms_[slot_of(part, round)] + (own.begin - all.begin) * program_.term_bytes;
  parts_.run(part, own, thread, terms);
  sample(terms, own.size(), own.begin, samples_[slot_of(part, round)].data() + task * samples_per_task_);
}

// A term is drawn as often as it is costly to reduce.
void Rounds::sample(const char* terms, int64_t blocks, uint64_t seed, int64_t* rows) const {
  const auto for_each_list = [&](auto visit) {
    for (int64_t block = 0; block < blocks; ++block) {
      for (const Access* access : program_.reductions) {
        visit(*access, Terms(*access, const_cast<char*>(terms) + block * program_.term_bytes));
      }
    }
  };
  int64_t total = 0, passed = 0, drawn = 0;
  for_each_list(
      [&](const Access& access, Terms list) { total += list.head->count * (kRowCost + access.columns); });
  const auto next_place = [&] {
    const Range stratum = Range{0, total}.part(drawn, samples_per_task_);
    return stratum.begin + int64_t(hash_of_position(seed * kSamples + drawn) % (stratum.size() + 1));
  };
  std::fill_n(rows, samples_per_task_, -1);
  int64_t place = next_place();
  for_each_list([&](const Access& access, Terms list) {
    const int64_t cost = kRowCost + access.columns, end = passed + list.head->count * cost;
    for (; drawn < samples_per_task_ && place < end; ++drawn, place = next_place()) {
      const uint32_t id = list.ids[(place - passed) / cost];
      if (id < access.rows) rows[drawn] = access.first_row + id;
    }
    passed = end;
  });
}

Range Rounds::rows_of(int64_t part, int64_t round, int64_t owner) const {
  std::vector<int64_t> rows = samples_[slot_of(part, round)];
  rows.erase(std::remove(rows.begin(), rows.end(), -1), rows.end());
  auto unsorted = rows.begin();
  const auto start_of = [&](int64_t number) {
    if (number == 0) return int64_t{0};
    if (number == owners_ || rows.empty()) return program_.rows;
    const auto quantile = rows.begin() + rows.size() * number / owners_;
    std::nth_element(std::exchange(unsorted, quantile), quantile, rows.end());
    return *quantile;
  };
  return {start_of(owner), start_of(owner + 1)};
}

void Rounds::reduce_terms(int64_t part, int64_t round, Range rows) const {
  std::vector<std::pair<const Access*, Range>> owned;
  for (const Access* access : program_.reductions) {
    if (const Range ids = access->ids_within(rows); ids.size() > 0) owned.emplace_back(access, ids);
  }
  struct Work {
    const Access* access;
    Range ids;
    int64_t block;
  };
  // A list with none of the owner's terms sets none of its rows aside either.
  const Range blocks = blocks_of(part, round);
  const auto terms_of = [&, first = terms_[slot_of(part, round)]](const Work& work) {
    return Terms(*work.access, first + (work.block - blocks.begin) * program_.term_bytes);
  };
  std::vector<Work> works;
  for (int64_t number = blocks.begin; number < blocks.end; ++number) {
    for (const auto& [access, ids] : owned) {
      const Work work{access, ids, number};
      const Terms::Head& head = *terms_of(work).head;
      if (head.least < ids.end && head.greatest >= ids.begin) works.push_back(work);
    }
  }
  Block block{};
  for (size_t i = 0; i < works.size(); ++i) {
    const auto& [access, ids, number] = works[i];
    if (i + 1 < works.size()) fetch(*works[i + 1].access, terms_of(works[i + 1]));
    if (i == 0 || number != works[i - 1].block) block = parts_.block(part, number);
    access->reduce_terms(*access, terms_of(works[i]), ids, block.outputs[access->array]);
    if (block.picked >= 0) set_aside(*access, block, ids);
  }
}

}  // namespace jgather::programs
