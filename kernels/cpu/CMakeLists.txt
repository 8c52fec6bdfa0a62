# A file named *_avx2.cc or *_avx512.cc is compiled for that instruction set, and on x86-64 only.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
file(GLOB avx2_sources CONFIGURE_DEPENDS *_avx2.cc)
file(GLOB avx512_sources CONFIGURE_DEPENDS *_avx512.cc)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  set_source_files_properties(${avx2_sources} PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
  set_source_files_properties(${avx512_sources}
    PROPERTIES COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mf16c")
else()
  list(REMOVE_ITEM sources ${avx2_sources} ${avx512_sources})
endif()

add_library(jgather_cpu MODULE ${sources})
target_include_directories(jgather_cpu SYSTEM PRIVATE "${JGATHER_XLA_INCLUDE}")
# Without contraction, every instruction set gives the same bits.
target_compile_options(jgather_cpu PRIVATE -Wall -Wextra -ffp-contract=off)
set_target_properties(jgather_cpu PROPERTIES SUFFIX .so CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
install(TARGETS jgather_cpu LIBRARY DESTINATION jgather/_lib)
