# nvcc runs from a script, not through CMake's CUDA language, so that a toolkit that is too old or broken costs
# only the CUDA kernels and never the install.
set(library "${CMAKE_CURRENT_BINARY_DIR}/libjgather_cuda.so")
file(GLOB headers CONFIGURE_DEPENDS "*.cuh")

add_custom_command(
  OUTPUT "${library}"
  COMMAND "${CMAKE_COMMAND}" "-DNVCC=${CMAKE_CUDA_COMPILER}" "-DXLA_INCLUDE=${JGATHER_XLA_INCLUDE}"
          "-DLIBRARY=${library}" -P "${CMAKE_CURRENT_SOURCE_DIR}/compile.cmake"
  DEPENDS library.cu compile.cmake ../library_version.h ${headers}
  COMMENT "Compiling the CUDA kernels"
  VERBATIM)
add_custom_target(jgather_cuda ALL DEPENDS "${library}")

install(PROGRAMS "${library}" DESTINATION jgather/_lib OPTIONAL)
