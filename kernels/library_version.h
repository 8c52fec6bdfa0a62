// The stamp that jgather/_backends/library.py reads before it registers a library's handlers.
#pragma once

#include <cstdint>

#include "xla/ffi/api/c_api.h"

#define JGATHER_EXPORT extern "C" __attribute__((visibility("default")))

// Use once in each library. Raise `interface`, here and in the library's Python module, whenever a
// handler's operands or attributes change.
#define JGATHER_DEFINE_LIBRARY_VERSION(interface) \
  JGATHER_EXPORT const int32_t jgather_library_version[3] = {interface, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR}
