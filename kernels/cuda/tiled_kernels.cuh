// The device half of the methods that sum in shared memory. tiled.cuh describes them.
#pragma once

#include "job.cuh"
#include "launch.cuh"

namespace jgather::gpu {

constexpr int kLookupsInFlight = 8;

// A block owns every row of `tile_slices` slices in `tile_slabs` slabs, for one part of the lookups. Its
// threads are laid out as [tile_slabs, groups, tile_slices], and the groups take that part's lookups in turn.
struct Tiling {
  uint32_t slabs, outer, lookups, slices;
  bool per_column;
  uint32_t tile_slabs, groups, tile_slices;
  uint32_t slab_tiles, slice_tiles;
  uint32_t parts, part_length;
  float* partials;  // [parts, table cells] if there are several parts.
};

// A thread's place in a Tiling.
class Lane {
 public:
  // Parts vary slowest, so blocks that run together read the same ids and find them in the L2 cache.
  __device__ explicit Lane(const Tiling& tiling)
      : local_slice(threadIdx.x % tiling.tile_slices),
        group(threadIdx.x / tiling.tile_slices % tiling.groups),
        local_slab(threadIdx.x / tiling.tile_slices / tiling.groups),
        tiling_(tiling),
        slice_(blockIdx.x % tiling.slice_tiles * tiling.tile_slices + local_slice),
        slab_(blockIdx.x / tiling.slice_tiles % tiling.slab_tiles * tiling.tile_slabs + local_slab),
        part_(blockIdx.x / tiling.slice_tiles / tiling.slab_tiles) {}

  // Calls `add(row, vector)` for each of this thread's lookups whose id is in range.
  template <class Format, int N, class Add>
  __device__ void ForEachTerm(const Ids& ids, const void* values, Add add) const {
    if (!active()) return;
    const uint32_t begin = part_ * tiling_.part_length,
                   end = min(begin + tiling_.part_length, tiling_.lookups);
    uint32_t lookup = begin + group;
    const uint32_t id_columns = tiling_.per_column ? tiling_.slices : 1;
    const int32_t* next_id = ids.data +
                             (int64_t{slab_ / tiling_.outer} * tiling_.lookups + lookup) * id_columns +
                             (tiling_.per_column ? slice_ : 0);
    const auto* next_term = static_cast<const Vector<Format, N>*>(values) +
                            (int64_t{slab_} * tiling_.lookups + lookup) * tiling_.slices + slice_;
    const int64_t id_step = int64_t{tiling_.groups} * id_columns,
                  term_step = int64_t{tiling_.groups} * tiling_.slices;

    while (lookup < end) {
      int32_t loaded_ids[kLookupsInFlight];
      Vector<Format, N> terms[kLookupsInFlight] = {};
#pragma unroll
      for (int k = 0; k < kLookupsInFlight; ++k) {
        loaded_ids[k] = lookup < end ? *next_id : INT32_MAX;
        if (lookup < end) terms[k] = *next_term;
        lookup += tiling_.groups;
        next_id += id_step;
        next_term += term_step;
      }
#pragma unroll
      for (int k = 0; k < kLookupsInFlight; ++k) {
        const uint32_t row = ids.Row(loaded_ids[k]);
        if (row < ids.rows) add(row, terms[k]);
      }
    }
  }

  // Commits this thread's share of the rows. `read(row, sums)` adds a row's total to `sums`.
  template <int N, class Read>
  __device__ void CommitRows(uint32_t rows, const Table& table, Read read) const {
    if (!active()) return;
    const Table destination = tiling_.parts == 1 ? table : Table{tiling_.partials, Dtype::kFloat32, true};
    const int64_t first = (int64_t{part_} * tiling_.slabs + slab_) * rows * tiling_.slices + slice_;
    for (uint32_t row = group; row < rows; row += tiling_.groups) {
      float sums[N];
      Fill(sums, table.EmptySum());
      read(row, sums);
      destination.Commit(first + int64_t{row} * tiling_.slices, sums);
    }
  }

  const uint32_t local_slice, group, local_slab;

 private:
  __device__ bool active() const {
    return local_slab < tiling_.tile_slabs && slab_ < tiling_.slabs && slice_ < tiling_.slices;
  }

  const Tiling& tiling_;
  const uint32_t slice_, slab_, part_;
};

// Shared memory is [rows, threads]: each thread sums into a table of its own, free of bank conflicts.
// The launch bounds ask for as many blocks on a multiprocessor as leave enough registers not to spill.
template <class Format, int N>
__global__ void __launch_bounds__(kThreads, N == 1 ? 4 : 3)
    SumInPrivateTables(Tiling tiling, Ids ids, const void* values, Table table) {
  using Cell = Vector<Float32, N>;
  const Lane lane(tiling);
  Cell* own = SharedMemory<Cell>() + threadIdx.x;
  float empty[N];
  Fill(empty, table.EmptySum());
  for (uint32_t row = 0; row < ids.rows; ++row) own[row * kThreads] = Cell::Rounded(empty);

  lane.ForEachTerm<Format, N>(ids, values, [&](uint32_t row, const Vector<Format, N>& term) {
    const Cell cell = own[row * kThreads];
    float sums[N];
    Fill(sums, -0.0f);
    cell.AddTo(sums);
    term.AddTo(sums);
    own[row * kThreads] = Cell::Rounded(sums);
  });
  __syncthreads();

  const Cell* first_group = own - lane.group * tiling.tile_slices;
  lane.CommitRows<N>(ids.rows, table, [&](uint32_t row, float (&sums)[N]) {
    // Each thread starts at its own group, so that neighbours stay in different banks.
    for (uint32_t step = 0, group = lane.group; step < tiling.groups; ++step) {
      const Cell cell = first_group[row * kThreads + group * tiling.tile_slices];
      cell.AddTo(sums);
      group = group + 1 == tiling.groups ? 0 : group + 1;
    }
  });
}

// Shared memory is [tile_slabs, rows, tile_slices]: one copy of the tile, which all groups add to.
template <class Format>
__global__ void __launch_bounds__(kThreads)
    SumInSharedTile(Tiling tiling, Ids ids, const void* values, Table table) {
  const Lane lane(tiling);
  float* tile = SharedMemory<float>();
  const uint32_t slab_cells = ids.rows * tiling.tile_slices;
  for (uint32_t i = threadIdx.x; i < tiling.tile_slabs * slab_cells; i += kThreads)
    tile[i] = table.EmptySum();
  __syncthreads();

  const uint32_t column = lane.local_slab * slab_cells + lane.local_slice;
  lane.ForEachTerm<Format, 1>(ids, values, [&](uint32_t row, const Vector<Format, 1>& term) {
    atomicAdd(&tile[column + row * tiling.tile_slices], term[0]);
  });
  __syncthreads();

  lane.CommitRows<1>(ids.rows, table, [&](uint32_t row, float (&sums)[1]) {
    sums[0] = tile[column + row * tiling.tile_slices];
  });
}

// Threads are [lanes, cells of this block]. Doubles keep any number of parts from drifting.
__global__ void MergeParts(const float* partials, uint32_t parts, int64_t cells, uint32_t lanes,
                           Table table) {
  const uint32_t block_cells = kThreads / lanes, lane = threadIdx.x / block_cells;
  const int64_t cell = int64_t{blockIdx.x} * block_cells + threadIdx.x % block_cells;
  double total = table.EmptySum();
  if (cell < cells) {
#pragma unroll 8
    for (uint32_t part = lane; part < parts; part += lanes) total += partials[part * cells + cell];
  }
  double* totals = SharedMemory<double>();
  totals[threadIdx.x] = total;
  __syncthreads();

  if (lane > 0 || cell >= cells) return;
  for (uint32_t other = 1; other < lanes; ++other) total += totals[other * block_cells + threadIdx.x];
  float sums[1] = {float(total)};
  table.Commit(cell, sums);
}

}  // namespace jgather::gpu
