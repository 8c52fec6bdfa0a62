// Cuts the segments into tiles. A segment meets its rows in their order, so the tiles cannot change a bit.
#include <algorithm>
#include <cstring>

#include "problem.h"

namespace jgather {
namespace {

// Every tile tests all the ids, which takes as long as visiting this many columns of each row.
constexpr int64_t kColumnsPerTile = 4;
constexpr int64_t kStateBytes = 4 * kTileBytes;

void run_tile(const StatisticsProblem& problem, const Buffers& buffers, const StatisticsLoops& loops,
              Range rows, char* states) {
  const Ids ids{
      static_cast<const int32_t*>(buffers.inputs[0]), problem.rows, 0, 1, problem.lookups, problem.rows, 1};
  std::memset(states, 0, rows.size() * loops.state_bytes);
  // A tile may keep few of a block's lookups, and rows are fetched ahead only within what is kept.
  Entry entries[2 * kBlock];
  for (int64_t at = 0; at < problem.lookups;) {
    int64_t count = 0;
    for (; count < kBlock && at < problem.lookups; at += kBlock)
      count += loops.decode(ids, {at, std::min(at + kBlock, problem.lookups)}, rows, entries + count).count;
    loops.add(problem, buffers.inputs[1], {entries, count}, states);
  }
  loops.finish(problem, rows, states, buffers.output);
}

}  // namespace

std::vector<int64_t> StatisticsFamily::buffer_bytes(const Problem& problem) {
  if (problem.dtype != Dtype::kFloat32 && problem.dtype != Dtype::kFloat64) return {};
  const int64_t bytes = bytes_of(problem.dtype), places = problem.rows * problem.width;
  return {problem.lookups * 4, problem.lookups * problem.width * bytes,
          problem.statistic == Statistic::kMoments ? (3 * places + problem.rows) * bytes : places * 4};
}

void StatisticsFamily::run(const Problem& problem, const Buffers& buffers, const Machine& machine,
                           Scratch& scratch) {
  const StatisticsLoops loops = for_instruction_set(
      machine.instructions, [&](auto set) { return statistics_loops<decltype(set)>(problem); });
  const int64_t bytes = problem.lookups * problem.width * bytes_of(problem.dtype);
  const int64_t for_threads = std::min(problem.max_threads, bytes / kTaskBytes);
  const int64_t for_cache = ceil_div(problem.rows * loops.state_bytes, kStateBytes);
  const int64_t most = std::min(problem.rows, 2 * ceil_div(problem.width, 2 * kColumnsPerTile));
  const int64_t tiles = std::min(std::max(for_threads, for_cache), most);
  const Slots states = scratch.take_slots(std::min(problem.max_threads, tiles),
                                          ceil_div(problem.rows, tiles) * loops.state_bytes);
  if (scratch.measuring()) return;
  machine.threads.for_bytes(bytes).for_each(tiles, [&](int64_t tile, int64_t thread) {
    run_tile(problem, buffers, loops, Range{0, problem.rows}.part(tile, tiles), states[thread]);
  });
}

}  // namespace jgather
