// The part of CUDA's driver that loading.cuh uses, over a module of make-believe kernels.
#pragma once

#include <string_view>

#include "cuda_runtime.h"

enum CUresult { CUDA_SUCCESS };
using CUfunction = cudaFunction_t;
using CUmodule = struct EmulatedModule*;

struct EmulatedKernel {
  int loads = 0;
};

struct EmulatedModule {
  static constexpr unsigned kKernels = 3;
  EmulatedKernel kernels[kKernels];
};

inline EmulatedModule emulated_module;

inline cudaError_t cudaGetFuncBySymbol(cudaFunction_t* kernel, const void*) {
  *kernel = emulated_module.kernels;
  return cudaSuccess;
}

inline CUresult cuFuncGetModule(CUmodule* module, CUfunction) {
  *module = &emulated_module;
  return CUDA_SUCCESS;
}

inline CUresult cuModuleGetFunctionCount(unsigned* count, CUmodule) {
  *count = EmulatedModule::kKernels;
  return CUDA_SUCCESS;
}

inline CUresult cuModuleEnumerateFunctions(CUfunction* kernels, unsigned count, CUmodule module) {
  for (unsigned i = 0; i < count; ++i) kernels[i] = &module->kernels[i];
  return CUDA_SUCCESS;
}

inline CUresult cuFuncLoad(CUfunction kernel) {
  ++kernel->loads;
  return CUDA_SUCCESS;
}

inline cudaError_t cudaGetDriverEntryPointByVersion(std::string_view name, void** address, unsigned, int) {
  if (name == "cuFuncGetModule") *address = reinterpret_cast<void*>(cuFuncGetModule);
  if (name == "cuModuleGetFunctionCount") *address = reinterpret_cast<void*>(cuModuleGetFunctionCount);
  if (name == "cuModuleEnumerateFunctions") *address = reinterpret_cast<void*>(cuModuleEnumerateFunctions);
  if (name == "cuFuncLoad") *address = reinterpret_cast<void*>(cuFuncLoad);
  return cudaSuccess;
}
