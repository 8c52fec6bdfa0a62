// What jgather/_backends/cuda/ calls: the FFI handler, the size of its scratch, and facts about this
// machine.
#include <algorithm>
#include <string_view>

#include "../library_version.h"
#include "loading.cuh"
#include "sorted.cuh"
#include "tiled.cuh"
#include "xla/ffi/api/ffi.h"

namespace jgather::gpu {
namespace {

namespace ffi = xla::ffi;

// Plans `method` in `scratch`, and calls `use(plan)`.
template <class Use>
void WithPlan(std::string_view method, const Shape& shape, Scratch& scratch, Use use) {
  Require(std::min({shape.batch, shape.outer, shape.rows, shape.lookups, shape.width}) > 0,
          "no axis may be empty");
  Require(!shape.per_column || shape.outer == 1, "per-column ids allow no outer axis");
  // Rows are numbered in 32 bits, and only the offsets of elements in 64. Doubles cannot overflow here.
  const double rows = double(shape.batch) * shape.outer * std::max(shape.rows, shape.lookups);
  Require(rows * (shape.per_column ? shape.width : 1) <= INT32_MAX && shape.width <= INT32_MAX,
          "the table and the values must have under 2^31 rows and columns");
  if (method == "sorted") return use(SortedSum(shape, scratch));
  if (method == "few_rows") return use(FewRowsSum(shape, scratch));
  Require(method == "shared_tile", "the method must be sorted, few_rows or shared_tile");
  use(SharedTileSum(shape, scratch));
}

Dtype DtypeOf(const ffi::AnyBuffer& buffer) {
  if (buffer.element_type() == ffi::BF16) return Dtype::kBfloat16;
  if (buffer.element_type() == ffi::F16) return Dtype::kFloat16;
  Require(buffer.element_type() == ffi::F32, "the dtype must be float32, bfloat16 or float16");
  return Dtype::kFloat32;
}

Shape ShapeOf(const ffi::BufferR3<ffi::S32>& ids, const ffi::AnyBuffer& values, const ffi::AnyBuffer& table) {
  const auto of_ids = ids.dimensions(), of_values = values.dimensions();
  Require(of_values.size() == 4 && values.element_count() > 0, "the values must have four axes, none empty");
  // The table comes in the caller's shape, so only its size tells the rows.
  const int64_t cells = table.element_count(), cells_per_row = values.element_count() / of_values[2];
  const Shape shape{of_values[0], of_values[1],   cells / cells_per_row, of_values[2],
                    of_values[3], of_ids[2] != 1, DtypeOf(values)};
  Require(cells % cells_per_row == 0 && of_ids[0] == shape.batch && of_ids[1] == shape.lookups &&
              (of_ids[2] == 1 || of_ids[2] == shape.width),
          "the shapes of the table, the ids and the values must agree");
  Require(DtypeOf(table) == shape.values_dtype || DtypeOf(table) == Dtype::kFloat32,
          "the table must be float32 or have the dtype of the values");
  return shape;
}

// The most elements that one load or store may move, given where the buffer starts.
int LongestVector(const ffi::AnyBuffer& buffer) {
  const int offset = reinterpret_cast<uintptr_t>(buffer.untyped_data()) % kVectorBytes;
  return VectorLength(offset / BytesOf(DtypeOf(buffer)), kLongestVector);
}

// `given` is empty for a sum onto zeros, and otherwise holds the table, which XLA has aliased to the result.
ffi::Error ScatterAdd(cudaStream_t stream, ffi::BufferR3<ffi::S32> ids, ffi::AnyBuffer values,
                      ffi::RemainingArgs given, ffi::Result<ffi::AnyBuffer> table,
                      ffi::Result<ffi::AnyBuffer> space, std::string_view method, bool wrap_negative) {
  try {
    const Shape shape = ShapeOf(ids, values, *table);
    if (!given.empty()) {
      const auto before = given.get<ffi::AnyBuffer>(0);
      Require(before.has_value() && before->untyped_data() == table->untyped_data(),
              "a given table must be aliased to the result");
    }
    const Job job{{ids.typed_data(), uint32_t(shape.rows), wrap_negative},
                  values.untyped_data(),
                  {table->untyped_data(), DtypeOf(*table), given.empty()},
                  std::min(LongestVector(values), LongestVector(*table)),
                  stream};
    Scratch scratch(space->untyped_data());
    WithPlan(method, shape, scratch, [&](const auto& plan) {
      Require(scratch.used() <= int64_t(space->size_bytes()), "the scratch buffer is too small");
      plan.Run(job);
    });
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jgather's CUDA scatter-add: ") + error.what());
  }
}

ffi::Error Initialize(ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary) {
  LoadKernels();
  return ffi::Error::Success();
}

}  // namespace

JGATHER_EXPORT XLA_FFI_Error* jgather_cuda_scatter_add_initialize(XLA_FFI_CallFrame* frame);
XLA_FFI_DEFINE_HANDLER_SYMBOL(jgather_cuda_scatter_add_initialize, Initialize,
                              ffi::Ffi::BindInitialize().RemainingArgs().RemainingRets().Attrs(),
                              {ffi::Traits::kCmdBufferCompatible});

JGATHER_EXPORT XLA_FFI_Error* jgather_cuda_scatter_add(XLA_FFI_CallFrame* frame);
XLA_FFI_DEFINE_HANDLER_SYMBOL(jgather_cuda_scatter_add, ScatterAdd,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                  .Arg<ffi::BufferR3<ffi::S32>>()
                                  .Arg<ffi::AnyBuffer>()
                                  .RemainingArgs()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<std::string_view>("method")
                                  .Attr<bool>("wrap_negative"),
                              {ffi::Traits::kCmdBufferCompatible});

// `lengths` is batch, outer, rows, lookups and width. Negative if the method cannot run them. Needs no GPU.
JGATHER_EXPORT int64_t jgather_cuda_scratch_bytes(const char* method, const int64_t* lengths, bool per_column,
                                                  bool half_values) {
  const Dtype dtype = half_values ? Dtype::kFloat16 : Dtype::kFloat32;
  Scratch scratch;
  try {
    WithPlan(method, {lengths[0], lengths[1], lengths[2], lengths[3], lengths[4], per_column, dtype}, scratch,
             [](const auto&) {});
  } catch (const std::exception&) {
    return -1;
  }
  return scratch.needed();
}

// Versions are 1000 * major + 10 * minor, and compute capabilities 10 * major + minor.
struct Machine {
  int toolkit, driver, oldest_gpu, newest_gpu;
};

// Returns CUDA's complaint, or null once `machine` is filled in. None of these calls creates a context.
JGATHER_EXPORT const char* jgather_cuda_describe_machine(Machine* machine) {
  *machine = {CUDART_VERSION, 0, INT32_MAX, 0};
  int gpus = 0;
  cudaError_t status = cudaDriverGetVersion(&machine->driver);
  if (status == cudaSuccess) status = cudaGetDeviceCount(&gpus);
  for (int gpu = 0; gpu < gpus && status == cudaSuccess; ++gpu) {
    int major = 0, minor = 0;
    status = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, gpu);
    if (status == cudaSuccess)
      status = cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, gpu);
    machine->oldest_gpu = std::min(machine->oldest_gpu, 10 * major + minor);
    machine->newest_gpu = std::max(machine->newest_gpu, 10 * major + minor);
  }
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace jgather::gpu

JGATHER_DEFINE_LIBRARY_VERSION(1);
