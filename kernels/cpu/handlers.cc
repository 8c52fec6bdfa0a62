// What the library exports: for each family an XLA handler, its fields' names and its need for scratch.
#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <iterator>
#include <memory>

#include "../library_version.h"
#include "common/family.h"
#include "common/recording.h"
#include "common/xla_threads.h"
#include "edges/problem.h"
#include "grids/problem.h"
#include "programs/decoded.h"
#include "rows/problem.h"
#include "scatter/problem.h"
#include "statistics/problem.h"
#include "xla/ffi/api/ffi.h"

namespace jgather {
namespace {

namespace ffi = xla::ffi;

// A problem's need for scratch, and the sizes of its buffers.
template <typename Family>
struct Measures {
  // Measuring takes as long as a small call's work, and a loop repeats a few problems.
  static const Measures& of(const typename Family::Problem& problem) {
    thread_local Measures recent[4];
    thread_local size_t next = 0;
    for (const Measures& known : recent) {
      if (std::memcmp(&known.problem, &problem, sizeof(problem)) == 0) return known;
    }
    return recent[next++ % std::size(recent)] = {problem, scratch_bytes<Family>(problem),
                                                 Family::buffer_bytes(problem)};
  }

  typename Family::Problem problem{};
  int64_t scratch = -1;
  std::vector<int64_t> buffers;
};

template <typename Family>
ffi::Error handle(ffi::ThreadPool pool, ffi::Span<const int64_t> fields, ffi::RemainingArgs inputs,
                  ffi::Result<ffi::AnyBuffer> output, ffi::Result<ffi::AnyBuffer> spare) {
  Recording recording;
  typename Family::Problem problem{};
  // A compilation cache can hold a program that was lowered for another build of this library.
  const auto stale = [] { return ffi::Error::InvalidArgument("jgather: compiled for other CPU kernels"); };
  // A saved program lacks the fields that were added after it, and their 0 keeps its meaning.
  const size_t given = fields.size() * sizeof(int64_t);
  if (given <= offsetof(typename Family::Problem, max_threads) || given > sizeof(problem)) return stale();
  std::memcpy(&problem, fields.begin(), given);
  // An exported program names no number of threads. Its machine, or a later release, may need more scratch.
  const bool is_exported = problem.max_threads == 0;
  if (is_exported) problem.max_threads = std::max<int64_t>(pool.num_threads(), 1);
  const Measures<Family>& measures = Measures<Family>::of(problem);
  const int64_t needed = measures.scratch;
  const bool is_short = needed > int64_t(spare->size_bytes());
  if (needed < 0 || (is_short && !is_exported)) return stale();
  const std::unique_ptr<void, void (*)(void*)> own(
      is_short ? std::aligned_alloc(kCacheLine, ceil_div(needed, kCacheLine) * kCacheLine) : nullptr,
      std::free);
  if (is_short && !own)
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jgather: no memory for scratch");
  void* const memory = is_short ? own.get() : spare->untyped_data();

  // Only sizes matter, so that callers need not reshape.
  const std::vector<int64_t>& sizes = measures.buffers;
  bool sizes_match = sizes.size() == inputs.size() + 1 && sizes.back() == int64_t(output->size_bytes());
  Buffers buffers{{}, output->untyped_data()};
  for (size_t i = 0; sizes_match && i < inputs.size(); ++i) {
    const ffi::AnyBuffer input = *inputs.get<ffi::AnyBuffer>(i);
    sizes_match = sizes[i] == int64_t(input.size_bytes());
    buffers.inputs[i] = sizes[i] ? input.untyped_data() : nullptr;
  }
  if (!sizes_match) {
    return ffi::Error::InvalidArgument("jgather: the CPU kernel's operands do not have its problem's sizes");
  }

  if (problem.start != Start::kInPlace) advise_huge_pages(output->untyped_data(), output->size_bytes());
  advise_huge_pages(memory, needed);
  Scratch scratch(memory);
  Family::run(problem, buffers, {borrow_threads(pool, problem.max_threads), best_instruction_set()}, scratch);
  return ffi::Error::Success();
}

auto binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Attr<ffi::Span<const int64_t>>("problem")
      .RemainingArgs()
      .Ret<ffi::AnyBuffer>()   // output
      .Ret<ffi::AnyBuffer>();  // scratch
}

// Its first result is its ids, which XLA then lets it overwrite.
ffi::Error handle_hot_sums(ffi::ThreadPool pool, ffi::Span<const int64_t> fields, ffi::RemainingArgs inputs,
                           ffi::Result<ffi::AnyBuffer> ids, ffi::Result<ffi::AnyBuffer> output,
                           ffi::Result<ffi::AnyBuffer> spare) {
  if (inputs.empty() || inputs.get<ffi::AnyBuffer>(0)->untyped_data() != ids->untyped_data()) {
    return ffi::Error::InvalidArgument("jgather: the kernel for hot rows must be given its ids to overwrite");
  }
  return handle<HotSumsFamily>(pool, fields, inputs, output, spare);
}

// An edge program names its own arrays, so it is no `Family`. Its last result is scratch.
ffi::Error handle_program(ffi::ThreadPool pool, ffi::Span<const int64_t> words, ffi::RemainingArgs arguments,
                          ffi::RemainingRets results) {
  Recording recording;
  const auto decoded = programs::find_or_decode(words.begin(), words.size());
  if (!decoded->flaw.empty()) return ffi::Error::InvalidArgument(decoded->flaw);
  const programs::Program& program = decoded->program;

  bool sizes_match =
      arguments.size() == program.input_bytes.size() && results.size() == program.outputs.size() + 1;
  std::vector<const void*> inputs;
  for (size_t i = 0; sizes_match && i < arguments.size(); ++i) {
    const ffi::AnyBuffer input = *arguments.get<ffi::AnyBuffer>(i);
    sizes_match = int64_t(input.size_bytes()) == program.input_bytes[i];
    inputs.push_back(input.untyped_data());
  }
  std::vector<char*> outputs;
  for (size_t i = 0; sizes_match && i < results.size(); ++i) {
    const ffi::AnyBuffer output = **results.get<ffi::AnyBuffer>(i);
    const int64_t bytes = output.size_bytes();
    sizes_match = i < program.outputs.size() ? bytes == program.outputs[i].given_bytes()
                                             : bytes >= decoded->scratch_bytes;
    outputs.push_back(static_cast<char*>(output.untyped_data()));
    advise_huge_pages(outputs.back(), bytes);
  }
  if (!sizes_match) {
    return ffi::Error::InvalidArgument(
        "jgather: the edge program's arrays do not have the sizes that it names");
  }
  Scratch scratch(outputs.back());
  run(program, inputs.data(), outputs.data(),
      {borrow_threads(pool, program.max_threads), best_instruction_set()}, scratch);
  return ffi::Error::Success();
}

auto program_binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Attr<ffi::Span<const int64_t>>("program")
      .RemainingArgs()
      .RemainingRets();
}

// Leaves its results unwritten. The arguments only tell XLA when the memory is first needed.
ffi::Error handle_blanks(ffi::RemainingArgs, ffi::RemainingRets results) {
  for (size_t i = 0; i < results.size(); ++i) {
    const ffi::AnyBuffer result = **results.get<ffi::AnyBuffer>(i);
    advise_huge_pages(result.untyped_data(), result.size_bytes());
  }
  return ffi::Error::Success();
}

}  // namespace
}  // namespace jgather

#define JGATHER_DEFINE_HANDLER(name, Family, function, binding)                   \
  JGATHER_EXPORT const char* name##_fields() { return Family::Problem::kFields; } \
  JGATHER_EXPORT int64_t name##_scratch_bytes(const Family::Problem* problem) {   \
    return jgather::scratch_bytes<Family>(*problem);                              \
  }                                                                               \
  JGATHER_EXPORT XLA_FFI_Error* name(XLA_FFI_CallFrame* call_frame);              \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(name, function, binding)
#define JGATHER_DEFINE_FAMILY(name, Family) \
  JGATHER_DEFINE_HANDLER(name, Family, jgather::handle<Family>, jgather::binding())

JGATHER_DEFINE_LIBRARY_VERSION(3);
JGATHER_DEFINE_FAMILY(jgather_cpu, jgather::PairFamily);
JGATHER_DEFINE_HANDLER(jgather_cpu_hot_rows, jgather::HotSumsFamily, jgather::handle_hot_sums,
                       jgather::binding().Ret<xla::ffi::AnyBuffer>());
JGATHER_DEFINE_FAMILY(jgather_cpu_edges, jgather::EdgeFamily);
JGATHER_DEFINE_FAMILY(jgather_cpu_rows, jgather::RowFamily);
JGATHER_DEFINE_FAMILY(jgather_cpu_grids, jgather::GridFamily);
JGATHER_DEFINE_FAMILY(jgather_cpu_statistics, jgather::StatisticsFamily);

// A saved program fits this library if it has the same header, and its instructions the same numbers.
JGATHER_EXPORT const char* jgather_cpu_programs_fields() { return jgather::programs::word_names(); }
// -1 for a malformed program, whose flaw the handler names.
JGATHER_EXPORT int64_t jgather_cpu_programs_scratch_bytes(const int64_t* words, int64_t count) {
  jgather::programs::Program program;
  return decode(words, count, jgather::InstructionSet::kBaseline, program).empty() ? scratch_bytes(program)
                                                                                   : -1;
}
JGATHER_EXPORT XLA_FFI_Error* jgather_cpu_programs(XLA_FFI_CallFrame* call_frame);
XLA_FFI_DEFINE_HANDLER_SYMBOL(jgather_cpu_programs, jgather::handle_program, jgather::program_binding());

JGATHER_EXPORT void jgather_cpu_record(int64_t threads) { jgather::Recording::plan_for(threads); }
JGATHER_EXPORT int64_t jgather_cpu_take_record(int64_t* words, int64_t capacity) {
  return jgather::Recording::take(words, capacity);
}

JGATHER_EXPORT const char* jgather_cpu_blanks_fields() { return ""; }
JGATHER_EXPORT XLA_FFI_Error* jgather_cpu_blanks(XLA_FFI_CallFrame* call_frame);
XLA_FFI_DEFINE_HANDLER_SYMBOL(jgather_cpu_blanks, jgather::handle_blanks,
                              xla::ffi::Ffi::Bind().RemainingArgs().RemainingRets());
