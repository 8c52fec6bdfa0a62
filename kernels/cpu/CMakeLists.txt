file(GLOB sources CONFIGURE_DEPENDS *.cc */*.cc)
add_library(jgather_cpu MODULE ${sources})
set(targets jgather_cpu)

# On x86-64, a file whose name ends in loops.cc is compiled again for each wider instruction set.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  file(GLOB loops CONFIGURE_DEPENDS */*loops.cc)
  set(avx2 -DJGATHER_AVX2 -mavx2 -mf16c -mfma)
  set(avx512 -DJGATHER_AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c)
  foreach(instructions avx2 avx512)
    add_library(${instructions}_loops OBJECT ${loops})
    target_compile_options(${instructions}_loops PRIVATE ${${instructions}})
    target_link_libraries(jgather_cpu PRIVATE ${instructions}_loops)
    list(APPEND targets ${instructions}_loops)
  endforeach()

  if(NOT DEFINED JGATHER_FOR_AMD AND NOT CMAKE_CROSSCOMPILING)
    include(CheckCXXSourceRuns)
    check_cxx_source_runs("int main() { return !__builtin_cpu_is(\"amd\"); }" JGATHER_FOR_AMD)
  endif()
endif()

foreach(target ${targets})
  target_include_directories(${target} PRIVATE .)
  # Without contraction, every instruction set gives the same bits.
  target_compile_options(${target} PRIVATE -Wall -Wextra -ffp-contract=off)
  target_compile_definitions(${target} PRIVATE $<$<BOOL:${JGATHER_FOR_AMD}>:JGATHER_FOR_AMD>)
endforeach()
set_target_properties(${targets}
  PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_include_directories(jgather_cpu SYSTEM PRIVATE "${JGATHER_XLA_INCLUDE}")
set_target_properties(jgather_cpu PROPERTIES SUFFIX .so)
install(TARGETS jgather_cpu LIBRARY DESTINATION jgather/_lib)
