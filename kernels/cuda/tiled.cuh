// Two methods that read the values in order, sum them in shared memory and need no sort.
//
// Many lookups are cut into parts, which adds blocks and bounds the float32 drift of a hot row. Each part
// then writes a float32 table to scratch, and a second kernel merges those in a fixed order.
#pragma once

#include <algorithm>

#include "tiled_kernels.cuh"

namespace jgather::gpu {

constexpr int kWarp = 32;
constexpr int kMaxSharedFloats = kMaxSharedBytes / sizeof(float);

class TiledSum {
 protected:
  // Cuts each row of `slices` into tiles of at most `most_slices`, and gives a block at most `most_slabs`
  // slabs.
  void PlanTiles(const Shape& shape, int64_t slices, int64_t most_slices, int64_t most_slabs) {
    tiling_.slabs = shape.slabs();
    tiling_.outer = shape.outer;
    tiling_.lookups = shape.lookups;
    tiling_.slices = slices;
    tiling_.per_column = shape.per_column;
    tiling_.slice_tiles = CeilDiv(slices, most_slices);
    tiling_.tile_slices = CeilDiv(slices, tiling_.slice_tiles);

    // Small slabs share a block, but keep enough groups each to read and write whole 32-byte sectors.
    const int64_t span = std::max(shape.rows, shape.lookups);
    const int64_t useful_groups = std::max(CeilDiv(span, kLookupsInFlight), std::min<int64_t>(span, 8));
    const int64_t slabs_that_fit = kThreads / (useful_groups * tiling_.tile_slices);
    tiling_.tile_slabs = std::clamp<int64_t>(slabs_that_fit, 1, std::min(most_slabs, shape.slabs()));
    tiling_.slab_tiles = CeilDiv(shape.slabs(), tiling_.tile_slabs);
    tiling_.groups = kThreads / (tiling_.tile_slabs * tiling_.tile_slices);
  }

  void PlanParts(const Shape& shape, int64_t part_length, Scratch& scratch) {
    cells_ = shape.table_cells();
    tiling_.part_length = part_length;
    tiling_.parts = CeilDiv(shape.lookups, part_length);
    if (tiling_.parts > 1) tiling_.partials = scratch.Take<float>(tiling_.parts * cells_);
  }

  void LaunchParts(void (*kernel)(Tiling, Ids, const void*, Table), int64_t shared_floats,
                   const Job& job) const {
    const int64_t blocks = int64_t{tiling_.parts} * tiling_.slab_tiles * tiling_.slice_tiles;
    Launch(kernel, {blocks, shared_floats * int64_t{sizeof(float)}}, job.stream, tiling_, job.ids, job.values,
           job.table);
    if (tiling_.parts == 1) return;
    const uint32_t lanes = std::min(kWarp, 1 << CeilLog2(CeilDiv(tiling_.parts, kLookupsInFlight)));
    Launch(MergeParts, {CeilDiv(cells_, kThreads / lanes), kThreads * sizeof(double)}, job.stream,
           tiling_.partials, tiling_.parts, cells_, lanes, job.table);
  }

  Tiling tiling_{};

 private:
  int64_t cells_ = 0;
};

// For tables so short that every thread can hold its own copy of one slice. The same bits on every run.
class FewRowsSum : TiledSum {
 public:
  FewRowsSum(const Shape& shape, Scratch& scratch) : shape_(shape) {
    Require(shape.rows <= kMaxRows, "the few-rows method takes at most 64 rows");
    int length = shape.per_column ? 1 : VectorLength(shape.width, kLongestCell);
    while (length * shape.rows > kMaxRows) length /= 2;
    PlanVectors(length);
    PlanParts(shape, kLookupsPerThread * tiling_.groups, scratch);
  }

  void Run(const Job& job) const {
    if (job.longest_vector < length_) {
      // The parts, and so the scratch, stay as they were planned.
      FewRowsSum narrower = *this;
      narrower.PlanVectors(job.longest_vector);
      return narrower.Run(job);
    }
    WithFormat(shape_.values_dtype, [&](auto format) {
      using Format = decltype(format);
      WithLength<kLongestCell>(length_, [&](auto length) {
        LaunchParts(SumInPrivateTables<Format, decltype(length)::value>, job.ids.rows * length_ * kThreads,
                    job);
      });
    });
  }

 private:
  static constexpr int kMaxRows = kMaxSharedFloats / kThreads;
  static constexpr int kLongestCell = kVectorBytes / sizeof(float);
  static constexpr int kLookupsPerThread = 128;

  void PlanVectors(int length) {
    length_ = length;
    PlanTiles(shape_, shape_.width / length, kWarp, kThreads);
  }

  Shape shape_;
  int length_;
};

// For single elements, inner axes and per-column ids. Its atomics add in a different order on every run.
class SharedTileSum : TiledSum {
 public:
  SharedTileSum(const Shape& shape, Scratch& scratch) : dtype_(shape.values_dtype) {
    Require(shape.rows <= kMaxSharedFloats, "the shared-tile method takes at most 16384 rows");
    const int64_t columns = std::min<int64_t>({shape.width, kWarp, kMaxSharedFloats / shape.rows});
    PlanTiles(shape, shape.width, columns, kMaxSharedFloats / (columns * shape.rows));
    PlanParts(shape, kPartLength, scratch);
  }

  void Run(const Job& job) const {
    const int64_t tile_cells = tiling_.tile_slabs * job.ids.rows * tiling_.tile_slices;
    WithFormat(dtype_, [&](auto format) { LaunchParts(SumInSharedTile<decltype(format)>, tile_cells, job); });
  }

 private:
  // This many equal terms, added one by one, drift by about 1e-4.
  static constexpr int kPartLength = 8192;

  Dtype dtype_;
};

}  // namespace jgather::gpu
