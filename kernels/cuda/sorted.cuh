// A segmented sum over sorted ids: any shape, no atomics, the same bits on every run.
//
// The sorted entries are cut into equal chunks, so the work is even however the ids fall. A run of equal
// targets that a chunk holds whole is committed at once. The pieces of a longer run are carried, still
// sorted, to a far shorter list that is summed in the same way, until one chunk is left.
#pragma once

#include <algorithm>
#include <cub/device/device_radix_sort.cuh>
#include <vector>

#include "sorted_kernels.cuh"

namespace jgather::gpu {

class SortedSum {
 public:
  SortedSum(const Shape& shape, Scratch& scratch) : shape_(shape) {
    if (shape.per_column) {
      // Each element is then a row of its own.
      columns_ = shape.width;
      shape_.rows *= columns_;
      shape_.lookups *= columns_;
      shape_.width = 1;
    }
    const int64_t count = RoundUp(shape_.batch * shape_.lookups, kEntriesPerStep);
    listed_ = TakeEntries(scratch, count);
    spare_ = TakeEntries(scratch, count);
    // CUB reports its needs only on a GPU: 8 KiB of digit counts, and 1 KiB for each tile of over 6000 keys.
    sort_bytes_ = 16 * 1024 + count / 2;
    sort_space_ = scratch.Take<char>(sort_bytes_);
    if (FlagsPay()) written_ = scratch.Take<uint8_t>(table_rows());
    PlanLevels(scratch);
  }

  void Run(const Job& job) const {
    Rows rows{uint32_t(shape_.outer), uint32_t(shape_.rows), 0, nullptr};
    const int64_t row_bytes = shape_.width * BytesOf(job.table.dtype);
    if (job.table.fresh && FlagsPay() && job.longest_vector == kLongestVector) {
      rows.written = written_;
      Check(cudaMemsetAsync(written_, 0, table_rows(), job.stream), "clearing the row flags");
    } else if (job.table.fresh) {
      Check(cudaMemsetAsync(job.table.data, 0, table_rows() * row_bytes, job.stream), "clearing the table");
    }

    Entries entries = Sort(job);
    const void* values = job.values;
    Dtype dtype = shape_.values_dtype;
    for (Level level : levels_) {
      level.entries = entries;
      level.values = values;
      LaunchLevel(job, level, rows, dtype);
      entries = level.carried;
      values = level.carries;
      dtype = Dtype::kFloat32;
    }

    if (rows.written) {
      const int64_t vectors = row_bytes / kVectorBytes;
      const int lane_bits = std::max(kFewestClearingLaneBits, CeilLog2(CeilDiv(vectors, kClearsPerThread)));
      Launch(ClearUnwritten, GridOfThreads(table_rows() << lane_bits), job.stream, written_, table_rows(),
             vectors, lane_bits, static_cast<float4*>(job.table.data));
    }
  }

 private:
  // Longer chunks carry less, but a large GPU needs about this many threads for a few full waves.
  static constexpr int kShortestChunk = 32, kLongestChunk = 256, kEnoughThreads = 1 << 19;
  static constexpr int kFewestClearingLaneBits = 3, kClearsPerThread = 4;

  static Entries TakeEntries(Scratch& scratch, int64_t count) {
    return {scratch.Take<uint32_t>(count), scratch.Take<uint32_t>(count), uint32_t(count)};
  }

  int64_t table_rows() const { return shape_.slabs() * shape_.rows; }
  int LengthFor(Dtype dtype) const { return VectorLength(shape_.width, kVectorBytes / BytesOf(dtype)); }

  // Flags spare the rows that are hit from being written twice. With narrow rows or few hits, a memset is
  // cheaper.
  bool FlagsPay() const {
    const int64_t row_bytes = shape_.width * BytesOf(shape_.values_dtype);
    return row_bytes >= 128 && row_bytes % kVectorBytes == 0 && shape_.rows <= 8 * shape_.lookups;
  }

  void PlanLevels(Scratch& scratch) {
    int64_t count = listed_.count, outer_sources = shape_.lookups;
    const int64_t threads_per_chunk = shape_.outer * shape_.width / LengthFor(shape_.values_dtype);
    int length = kLongestChunk;
    while (length > kShortestChunk && count / length * threads_per_chunk < kEnoughThreads) length /= 2;
    for (; count > 0; length = kShortestChunk) {
      Level level{};
      level.chunk_length = length;
      level.chunks = CeilDiv(count, length);
      level.outer_sources = outer_sources;
      count = outer_sources = level.chunks == 1 ? 0 : RoundUp(2 * level.chunks, kEntriesPerStep);
      level.carried = TakeEntries(scratch, count);
      level.carries = scratch.Take<float>(shape_.outer * count * shape_.width);
      levels_.push_back(level);
    }
  }

  // The sort is stable, so each row's terms keep the order of their lookups.
  Entries Sort(const Job& job) const {
    const int64_t targets = table_rows() - (shape_.outer - 1) * shape_.rows;
    Numbering numbering{};
    numbering.ids = shape_.batch * shape_.lookups;
    numbering.ids_per_batch = shape_.lookups;
    numbering.columns = columns_;
    numbering.batch_targets = shape_.outer * shape_.rows;
    numbering.batch_sources = shape_.outer * shape_.lookups;
    numbering.last_target = targets - 1;
    Launch(ListEntries, GridOfThreads(listed_.count), job.stream, job.ids, numbering, listed_);
    if (targets == 1) return listed_;

    cub::DoubleBuffer<uint32_t> keys(listed_.targets, spare_.targets),
        sources(listed_.sources, spare_.sources);
    size_t bytes = 0;
    const auto sort = [&](void* space) {
      Check(cub::DeviceRadixSort::SortPairs(space, bytes, keys, sources, listed_.count, 0, CeilLog2(targets),
                                            job.stream),
            "sorting the ids");
    };
    sort(nullptr);
    Require(bytes <= sort_bytes_, "this version of CUB needs more scratch memory than was set aside");
    sort(sort_space_);
    return {keys.Current(), sources.Current(), listed_.count};
  }

  void LaunchLevel(const Job& job, const Level& level, Rows rows, Dtype dtype) const {
    const int vector_length = std::min(LengthFor(dtype), job.longest_vector);
    rows.slices = shape_.width / vector_length;
    const Grid grid = GridOfThreads(shape_.outer * level.chunks * rows.slices);
    WithFormat(dtype, [&](auto format) {
      using Format = decltype(format);
      WithLength<kVectorBytes / Format::kBytes>(vector_length, [&](auto length) {
        Launch(SumRuns<Format, decltype(length)::value>, grid, job.stream, level, rows, job.table);
      });
    });
  }

  Shape shape_;
  int64_t columns_ = 1;
  Entries listed_, spare_;
  size_t sort_bytes_;
  void* sort_space_;
  uint8_t* written_ = nullptr;
  std::vector<Level> levels_;
};

}  // namespace jgather::gpu
