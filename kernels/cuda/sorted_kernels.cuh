// The device half of the sorted method. sorted.cuh describes it.
#pragma once

#include "job.cuh"
#include "launch.cuh"

namespace jgather::gpu {

// A thread reads this many entries with two loads, and then has as many loads of values in flight.
constexpr int kEntriesPerStep = 4;
constexpr uint32_t kNoSource = UINT32_MAX;

// Entry i adds row `sources[i]` of the values to row `targets[i]` of the table, both counted at outer index
// 0. Bad ids, padding and unused carries have no source. `count` is a multiple of kEntriesPerStep.
struct Entries {
  uint32_t* targets;
  uint32_t* sources;
  uint32_t count;
};

struct Numbering {
  uint32_t ids, ids_per_batch;
  uint32_t columns;                       // Ids per lookup.
  uint32_t batch_targets, batch_sources;  // The strides of the batch axis.
  uint32_t last_target;
};

__global__ void ListEntries(Ids ids, Numbering numbering, Entries entries) {
  if (GridThread() >= entries.count) return;
  const uint32_t i = GridThread();
  // A valid target, unlike a marker past the end, never costs the sort another bit.
  uint32_t target = numbering.last_target, source = kNoSource;
  const uint32_t row = i < numbering.ids ? ids.Row(ids.data[i]) : ids.rows;
  if (row < ids.rows) {
    const uint32_t batch = i / numbering.ids_per_batch, place = i % numbering.ids_per_batch;
    target = batch * numbering.batch_targets + row * numbering.columns + place % numbering.columns;
    source = batch * numbering.batch_sources + place;
  }
  entries.targets[i] = target;
  entries.sources[i] = source;
}

// One pass over sorted entries. Chunk c hands its unfinished runs on as entries 2c and 2c + 1 of `carried`.
struct Level {
  Entries entries, carried;
  uint32_t chunk_length, chunks;
  uint32_t outer_sources;  // The stride of the outer axis in `values`.
  const void* values;
  float* carries;  // [outer, carried.count, width]
};

struct Rows {
  uint32_t outer, outer_targets;
  uint32_t slices;   // Vectors in a row.
  uint8_t* written;  // If not null, a flag to raise for each row that is committed.
};

struct alignas(kVectorBytes) Step {
  uint32_t at[kEntriesPerStep];
};

__device__ inline Step LoadStep(const uint32_t* entries) { return *reinterpret_cast<const Step*>(entries); }

// A thread sums one slice of every row in one chunk, at one outer index.
// Asking for four blocks on a multiprocessor allows 64 registers, which is enough not to spill.
template <class Format, int N>
__global__ void __launch_bounds__(kThreads, 4) SumRuns(Level level, Rows rows, Table table) {
  const int64_t outer_chunk = GridThread() / rows.slices;
  if (outer_chunk >= int64_t{rows.outer} * level.chunks) return;
  const uint32_t slice = GridThread() - outer_chunk * rows.slices;
  const uint32_t outer = uint32_t(outer_chunk) / level.chunks, chunk = uint32_t(outer_chunk) % level.chunks;
  const auto* values = static_cast<const Vector<Format, N>*>(level.values) +
                       int64_t{outer} * level.outer_sources * rows.slices + slice;

  const uint32_t* targets = level.entries.targets;
  const uint32_t begin = chunk * level.chunk_length,
                 end = min(begin + level.chunk_length, level.entries.count);
  const uint32_t first = targets[begin], last = targets[end - 1];
  const bool first_began_earlier = begin > 0 && targets[begin - 1] == first;
  const bool last_goes_on = end < level.entries.count && targets[end] == last;

  uint32_t target = first, head_carry = kNoSource, tail_carry = kNoSource;
  bool has_terms = false;
  float sums[N];
  Fill(sums, table.EmptySum());

  const auto finish_run = [&] {
    if (!has_terms) return;
    const bool is_head = first_began_earlier && target == first;
    if (is_head || (last_goes_on && target == last)) {
      const uint32_t slot = 2 * chunk + !is_head;
      head_carry = is_head ? slot : head_carry;
      tail_carry = is_head ? tail_carry : slot;
      const Table carries{level.carries, Dtype::kFloat32, true};
      carries.Commit((int64_t{outer} * level.carried.count + slot) * rows.slices + slice, sums);
    } else {
      const uint32_t row = outer * rows.outer_targets + target;
      table.Commit(int64_t{row} * rows.slices + slice, sums);
      if (rows.written && slice == 0) rows.written[row] = 1;
    }
    has_terms = false;
    Fill(sums, table.EmptySum());
  };

  Step sources = LoadStep(level.entries.sources + begin);
  for (uint32_t i = begin; i < end; i += kEntriesPerStep) {
    Vector<Format, N> terms[kEntriesPerStep] = {};
#pragma unroll
    for (int k = 0; k < kEntriesPerStep; ++k) {
      if (sources.at[k] != kNoSource) terms[k] = values[int64_t{sources.at[k]} * rows.slices];
    }
    const Step step_targets = LoadStep(targets + i);
    // Fetched a step ahead, so that the next loads of values need not wait for their addresses.
    const Step next_sources =
        LoadStep(level.entries.sources + min(i + kEntriesPerStep, end - kEntriesPerStep));
#pragma unroll
    for (int k = 0; k < kEntriesPerStep; ++k) {
      if (sources.at[k] == kNoSource) continue;
      if (step_targets.at[k] != target) finish_run();
      target = step_targets.at[k];
      has_terms = true;
      terms[k].AddTo(sums);
    }
    sources = next_sources;
  }
  finish_run();

  if (slice > 0 || outer > 0 || level.chunks == 1) return;
  // The last chunk also writes the padding.
  const uint32_t slots_end = chunk + 1 == level.chunks ? level.carried.count : 2 * chunk + 2;
  for (uint32_t slot = 2 * chunk; slot < slots_end; ++slot) {
    level.carried.targets[slot] = slot == 2 * chunk ? first : last;
    level.carried.sources[slot] = slot == head_carry || slot == tail_carry ? slot : kNoSource;
  }
}

// 2^lane_bits threads clear each row of `vectors` that SumRuns did not write.
__global__ void ClearUnwritten(const uint8_t* written, int64_t rows, int64_t vectors, int lane_bits,
                               float4* table) {
  const int64_t row = GridThread() >> lane_bits, lanes = int64_t{1} << lane_bits;
  if (row >= rows || written[row]) return;
  for (int64_t i = GridThread() & (lanes - 1); i < vectors; i += lanes) table[row * vectors + i] = float4{};
}

}  // namespace jgather::gpu
