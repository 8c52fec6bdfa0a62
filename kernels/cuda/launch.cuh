// Checked launches on XLA's stream, and the scratch memory that XLA lends.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace jgather::gpu {

constexpr int kThreads = 256;
// Three blocks of this size fit on an H100's multiprocessor, and one on any Ampere or later chip.
constexpr int kMaxSharedBytes = 64 * 1024;

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t step) { return CeilDiv(a, step) * step; }

// The fewest bits that tell `count` things apart.
constexpr int CeilLog2(int64_t count) {
  int bits = 0;
  while (int64_t{1} << bits < count) ++bits;
  return bits;
}

// The handler turns what these two throw into an XLA error.
inline void Require(bool holds, const char* rule) {
  if (!holds) throw std::runtime_error(rule);
}

inline void Check(cudaError_t status, const char* step) {
  if (status != cudaSuccess) throw std::runtime_error(std::string(step) + ": " + cudaGetErrorString(status));
}

struct Grid {
  int64_t blocks;
  int64_t shared_bytes = 0;
};

constexpr Grid GridOfThreads(int64_t threads) { return {CeilDiv(threads, kThreads)}; }

template <class... Parameters, class... Arguments>
void Launch(void (*kernel)(Parameters...), Grid grid, cudaStream_t stream, Arguments... arguments) {
  Require(grid.blocks <= INT32_MAX, "a launch must have under 2^31 blocks");
  if (grid.shared_bytes > 0) {
    // Always the same limit, so that concurrent calls cannot lower it for each other.
    Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxSharedBytes),
          "reserving shared memory");
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(grid.blocks);
  config.blockDim = dim3(kThreads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream;
  Check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

__device__ inline int64_t GridThread() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

extern __shared__ float4 block_memory[];

template <class T>
__device__ T* SharedMemory() {
  return reinterpret_cast<T*>(block_memory);
}

// Cuts the scratch buffer into arrays. Without a buffer it only measures, so one plan both sizes and uses it.
class Scratch {
 public:
  explicit Scratch(void* buffer = nullptr) : start_(reinterpret_cast<uintptr_t>(buffer)) {}

  template <class T>
  T* Take(int64_t count) {
    const uintptr_t address = RoundUp(start_ + used_, kAlignment);
    used_ = address - start_ + count * sizeof(T);
    return reinterpret_cast<T*>(address);
  }

  int64_t used() const { return used_; }
  // What to ask XLA for, since its buffer may start off the alignment.
  int64_t needed() const { return used_ + kAlignment; }

 private:
  static constexpr int kAlignment = 256;
  uintptr_t start_;
  int64_t used_ = 0;
};

}  // namespace jgather::gpu
