# Compiles LIBRARY with NVCC and the headers in XLA_INCLUDE, or warns and leaves no library.
file(REMOVE "${LIBRARY}")
execute_process(
  COMMAND "${NVCC}" "${CMAKE_CURRENT_LIST_DIR}/library.cu" -o "${LIBRARY}" -isystem "${XLA_INCLUDE}"
          -std=c++17 -O1 -shared --cudart=static --threads=2
          # jgather/_backends/cuda refuses the GPUs and drivers that this list cannot serve.
          -gencode=arch=compute_80,code=sm_80 "-gencode=arch=compute_90,code=[sm_90,compute_90]"
          -Xptxas=--warn-on-spills
          # JAX and PyTorch bring their own CUDA runtime and CUB, which must not meet these.
          -Xcompiler=-fPIC,-fvisibility=hidden -Xlinker=--exclude-libs,ALL,--strip-all
  RESULT_VARIABLE status)
if(NOT status EQUAL 0)
  file(REMOVE "${LIBRARY}")
  message(WARNING "${NVCC} failed (the kernels need CUDA 12 or later): jgather will run on XLA on GPUs.")
endif()
