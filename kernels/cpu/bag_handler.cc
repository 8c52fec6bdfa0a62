// What the library exports for bags.
#include <cstring>

#include "../library_version.h"
#include "bags.h"
#include "xla/ffi/api/ffi.h"
#include "xla_threads.h"

namespace jgather {
namespace {

namespace ffi = xla::ffi;

constexpr size_t kOperands = 8;

// The arguments are those of BagOperands, in order. One that the call lacks is empty.
ffi::Error handle_bags(ffi::ThreadPool pool, ffi::Span<const int64_t> fields, ffi::RemainingArgs arguments,
                       ffi::Result<ffi::AnyBuffer> output, ffi::Result<ffi::AnyBuffer> buffer) {
  BagProblem problem;
  // A compilation cache can hold a program that was lowered for another build of this library.
  const auto stale = [] { return ffi::Error::InvalidArgument("jgather: compiled for other CPU kernels"); };
  if (fields.size() * sizeof(int64_t) != sizeof(problem) || arguments.size() != kOperands) return stale();
  std::memcpy(&problem, fields.begin(), sizeof(problem));
  if (static_cast<uint64_t>(bag_scratch_bytes(problem)) > buffer->size_bytes()) return stale();

  const auto argument = [&](size_t index) -> const void* {
    const ffi::AnyBuffer array = *arguments.get<ffi::AnyBuffer>(index);
    return array.element_count() ? array.untyped_data() : nullptr;
  };
  const auto integers = [&](size_t index) { return static_cast<const int32_t*>(argument(index)); };
  const BagOperands operands{integers(0), integers(1), argument(2), argument(3),           argument(4),
                             argument(5), argument(6), argument(7), output->untyped_data()};
  advise_huge_pages(output->untyped_data(), output->size_bytes());
  advise_huge_pages(buffer->untyped_data(), buffer->size_bytes());
  Scratch scratch(buffer->untyped_data());
  run_bags(problem, operands, borrow_threads(pool, problem.max_threads), best_instruction_set(), scratch);
  return ffi::Error::Success();
}

}  // namespace
}  // namespace jgather

// At least 1, since an empty buffer may be null, which would mean measuring.
JGATHER_EXPORT int64_t jgather_cpu_bags_scratch_bytes(const jgather::BagProblem* problem) {
  return jgather::bag_scratch_bytes(*problem) + 1;
}

JGATHER_EXPORT XLA_FFI_Error* jgather_cpu_bags(XLA_FFI_CallFrame* call_frame);
XLA_FFI_DEFINE_HANDLER_SYMBOL(jgather_cpu_bags, jgather::handle_bags,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Attr<xla::ffi::Span<const int64_t>>("problem")
                                  .RemainingArgs()
                                  .Ret<xla::ffi::AnyBuffer>()    // output
                                  .Ret<xla::ffi::AnyBuffer>());  // scratch
