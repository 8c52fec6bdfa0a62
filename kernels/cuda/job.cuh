// One scatter-add: table[b, o, ids[b, l], :] += values[b, o, l, :].
#pragma once

#include "numbers.cuh"

namespace jgather::gpu {

// All that a method's plan, and so the order of its additions, may depend on.
struct Shape {
  int64_t batch, outer, rows, lookups, width;
  bool per_column;  // The ids are [batch, lookups, width], and `outer` is 1.
  Dtype values_dtype;

  // A slab is one [rows, width] table with its [lookups, width] values.
  int64_t slabs() const { return batch * outer; }
  int64_t table_cells() const { return slabs() * rows * width; }
};

struct Ids {
  const int32_t* data;
  uint32_t rows;
  bool wrap_negative;

  // At least `rows` for an id that is out of range.
  __device__ uint32_t Row(int32_t id) const { return uint32_t(id) + (wrap_negative && id < 0 ? rows : 0); }
};

// Where finished sums go. Its dtype is a run-time value, which keeps the number of kernels small.
struct Table {
  void* data;
  Dtype dtype;
  bool fresh;  // Holds nothing yet, so sums replace its contents instead of joining them.

  // What a sum starts from. Adding -0.0 changes no number, not even another -0.0.
  __device__ float EmptySum() const { return fresh ? 0.0f : -0.0f; }

  // Rounds once. `slice` counts in vectors of N, and only one thread may own it.
  template <int N>
  __device__ void Commit(int64_t slice, float (&sums)[N]) const {
    if (dtype == Dtype::kFloat32) return CommitAs<Float32>(slice, sums);
    if (dtype == Dtype::kBfloat16) return CommitAs<Bfloat16>(slice, sums);
    CommitAs<Float16>(slice, sums);
  }

 private:
  template <class Format, int N>
  __device__ void CommitAs(int64_t slice, float (&sums)[N]) const {
    auto* slices = static_cast<Vector<Format, N>*>(data);
    if (!fresh) {
      bool empty = true;
#pragma unroll
      for (int i = 0; i < N; ++i) empty &= __float_as_uint(sums[i]) == __float_as_uint(-0.0f);
      if (empty) return;
      const Vector<Format, N> held = slices[slice];
      held.AddTo(sums);
    }
    slices[slice] = Vector<Format, N>::Rounded(sums);
  }
};

struct Job {
  Ids ids;
  const void* values;
  Table table;
  int longest_vector;  // In elements. XLA may pass a slice in place, aligned to no more than one.
  cudaStream_t stream;
};

}  // namespace jgather::gpu
