// A stand-in for CUB's radix sort. Like CUB's, it is stable, reads only the bits asked for, may leave the
// result in either buffer, and overwrites its temporary storage, of which it asks about as much.
#pragma once

#include <cuda_runtime.h>

#include <numeric>

namespace cub {

template <class T>
struct DoubleBuffer {
  DoubleBuffer(T* current, T* alternate) : buffers{current, alternate} {}
  T* Current() { return buffers[selector]; }
  T* Alternate() { return buffers[1 - selector]; }

  T* buffers[2];
  int selector = 0;
};

struct DeviceRadixSort {
  static cudaError_t SortPairs(void* space, size_t& bytes, DoubleBuffer<uint32_t>& keys,
                               DoubleBuffer<uint32_t>& values, uint32_t count, int begin_bit, int end_bit,
                               cudaStream_t) {
    if (space == nullptr) {
      bytes = 10 * 1024 + count / 6;
      return cudaSuccess;
    }
    std::memset(space, 0, bytes);
    for (int bit = begin_bit; bit < end_bit; bit += 8) {
      const auto digit = [&](uint32_t i) {
        return keys.Current()[i] >> bit & ((1u << min(8, end_bit - bit)) - 1);
      };
      uint32_t starts[257] = {};
      for (uint32_t i = 0; i < count; ++i) ++starts[digit(i) + 1];
      std::partial_sum(starts, starts + 257, starts);
      for (uint32_t i = 0; i < count; ++i) {
        const uint32_t place = starts[digit(i)]++;
        keys.Alternate()[place] = keys.Current()[i];
        values.Alternate()[place] = values.Current()[i];
      }
      keys.selector ^= 1;
      values.selector ^= 1;
    }
    return cudaSuccess;
  }
};

}  // namespace cub
