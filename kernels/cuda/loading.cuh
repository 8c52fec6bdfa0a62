// Loads every kernel of this library onto the current GPU, before a program that calls one starts.
//
// CUDA otherwise loads a kernel at its first launch. That can wait for the kernels already running, and so
// hang beside a collective that is itself waiting for this GPU.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <mutex>
#include <set>
#include <vector>

#include "sorted_kernels.cuh"

namespace jgather::gpu {

#if CUDART_VERSION >= 12050
// Calls a function of the driver, which the library must not link to. False if it is absent or fails.
template <class Function, class... Arguments>
bool CallDriver(const char* name, Arguments... arguments) {
  constexpr int kFirstDriverThatListsKernels = 12040;
  void* address = nullptr;
  cudaGetDriverEntryPointByVersion(name, &address, kFirstDriverThatListsKernels, cudaEnableDefault);
  return address && reinterpret_cast<Function*>(address)(arguments...) == CUDA_SUCCESS;
}

#define JGATHER_CALL_DRIVER(function, ...) CallDriver<decltype(function)>(#function, __VA_ARGS__)

// The driver lists the kernels, since CUB's have no names that stay the same. One kernel leads to the module.
inline void LoadModule() {
  cudaFunction_t any_kernel;
  CUmodule module;
  unsigned count = 0;
  if (cudaGetFuncBySymbol(&any_kernel, reinterpret_cast<const void*>(ListEntries)) != cudaSuccess) return;
  if (!JGATHER_CALL_DRIVER(cuFuncGetModule, &module, any_kernel)) return;
  if (!JGATHER_CALL_DRIVER(cuModuleGetFunctionCount, &count, module)) return;
  std::vector<CUfunction> kernels(count);
  if (!JGATHER_CALL_DRIVER(cuModuleEnumerateFunctions, kernels.data(), count, module)) return;
  for (CUfunction kernel : kernels) JGATHER_CALL_DRIVER(cuFuncLoad, kernel);
}
#else
inline void LoadModule() {}
#endif

// Never fails: a kernel that did not load here loads at its launch, or reports its error there.
inline void LoadKernels() {
  static std::mutex mutex;
  static std::set<int> gpus;
  int gpu = 0;
  if (cudaGetDevice(&gpu) == cudaSuccess) {
    const std::lock_guard lock(mutex);
    if (gpus.insert(gpu).second) LoadModule();
  }
  cudaGetLastError();  // CUB would take an error left here for its own.
}

}  // namespace jgather::gpu
