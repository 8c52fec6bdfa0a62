// What the library exports for gathers and scatters.
#include <cstring>
#include <optional>

#include "../library_version.h"
#include "job.h"
#include "xla/ffi/api/ffi.h"
#include "xla_threads.h"

namespace jgather {
namespace {

namespace ffi = xla::ffi;

// Only sizes matter, so that callers need not reshape.
bool sizes_match(const Problem& problem, int64_t ids, ffi::AnyBuffer values, ffi::AnyBuffer table,
                 ffi::AnyBuffer output) {
  const size_t columns = problem.batch * problem.outer * problem.width;
  const size_t table_size = columns * problem.rows, values_size = columns * problem.lookups;
  const bool gathers = problem.operation == Operation::kGather;
  return ids == problem.batch * problem.lookups * (problem.per_column ? problem.width : 1) &&
         table.size_bytes() == table_size * problem.element_bytes &&
         values.element_count() == (gathers ? 1 : values_size) &&
         output.element_count() == (gathers ? values_size : table_size);
}

ffi::Error handle(ffi::ThreadPool pool, ffi::Span<const int64_t> fields, ffi::Buffer<ffi::S32> ids,
                  ffi::AnyBuffer values, std::optional<ffi::AnyBuffer> table,
                  ffi::Result<ffi::AnyBuffer> output, ffi::Result<ffi::AnyBuffer> scratch) {
  Problem problem;
  // A compilation cache can hold a program that was lowered for another build of this library.
  const auto stale = [] { return ffi::Error::InvalidArgument("jgather: compiled for other CPU kernels"); };
  if (fields.size() * sizeof(int64_t) != sizeof(problem)) return stale();
  std::memcpy(&problem, fields.begin(), sizeof(problem));
  if (static_cast<uint64_t>(scratch_bytes(problem)) > scratch->size_bytes()) return stale();
  if (!sizes_match(problem, ids.element_count(), values, table ? *table : *output, *output)) {
    return ffi::Error::InvalidArgument("jgather: the CPU kernel's operands do not have its problem's sizes");
  }

  const Operands operands{table ? table->untyped_data() : nullptr, ids.typed_data(), values.untyped_data(),
                          output->untyped_data()};
  const Threads threads = borrow_threads(pool, problem.max_threads);
  advise_huge_pages(scratch->untyped_data(), scratch->size_bytes());
  run(Job(problem, operands, threads, best_instruction_set()), scratch->untyped_data());
  return ffi::Error::Success();
}

}  // namespace
}  // namespace jgather

JGATHER_DEFINE_LIBRARY_VERSION(1);

JGATHER_EXPORT int64_t jgather_cpu_scratch_bytes(const jgather::Problem* problem) {
  return jgather::scratch_bytes(*problem);
}

JGATHER_EXPORT XLA_FFI_Error* jgather_cpu(XLA_FFI_CallFrame* call_frame);
XLA_FFI_DEFINE_HANDLER_SYMBOL(jgather_cpu, jgather::handle,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Attr<xla::ffi::Span<const int64_t>>("problem")
                                  .Arg<xla::ffi::Buffer<xla::ffi::S32>>()  // ids
                                  .Arg<xla::ffi::AnyBuffer>()              // values
                                  .OptionalArg<xla::ffi::AnyBuffer>()      // table
                                  .Ret<xla::ffi::AnyBuffer>()              // output
                                  .Ret<xla::ffi::AnyBuffer>());            // scratch
