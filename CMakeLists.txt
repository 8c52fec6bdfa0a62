cmake_minimum_required(VERSION 3.24)
# No language is required: without a compiler, jgather installs without kernels and runs on XLA.
project(jgather LANGUAGES NONE)

option(JGATHER_CUDA "Build the CUDA kernels if there is a CUDA compiler" ON)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "Found no GCC or Clang for C++: jgather will run on XLA alone.")
  return()
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

if(NOT JGATHER_XLA_INCLUDE)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0] + '/include')"
    OUTPUT_VARIABLE JGATHER_XLA_INCLUDE OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()

add_subdirectory(kernels/cpu)

if(JGATHER_CUDA)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    add_subdirectory(kernels/cuda)
  endif()
endif()
