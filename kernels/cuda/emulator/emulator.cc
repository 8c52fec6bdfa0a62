// Builds library.cu, unchanged, as an FFI handler for XLA's CPU back end, so that tests can run it without a
// GPU.
//
// Blocks, and the threads between two barriers, run one at a time in a seeded random order. Memory that a GPU
// leaves undefined starts as NaN, and writes beside any buffer or past the shared memory are errors.
#include <ucontext.h>

#include <algorithm>
#include <mutex>
#include <numeric>
#include <random>
#include <vector>

#include "cuda_runtime.h"
#include "xla/ffi/api/ffi.h"

template <>
struct xla::ffi::CtxDecoding<xla::ffi::PlatformStream<cudaStream_t>> {
  using Type = cudaStream_t;
  static std::optional<Type> Decode(const XLA_FFI_Api*, XLA_FFI_ExecutionContext*, DiagnosticEngine&) {
    return Type{};
  }
};

#include "../library.cu"

namespace {

// 0x7fff repeated is NaN in every format and, unlike all ones, is not the sorted method's mark for no source.
void Poison(char* start, size_t bytes) {
  for (size_t i = 0; i < bytes; ++i) start[i] = char(i % 2 == 0 ? 0xff : 0x7f);
}

// Not NaN, which would survive being added to. An odd number of vectors keeps alignment to the promised
// minimum.
constexpr char kGuard = 0x3c;
constexpr size_t kGuardBytes = 257 * jgather::gpu::kVectorBytes;

bool GuardIsIntact(const char* guard) {
  return std::all_of(guard, guard + kGuardBytes, [](char byte) { return byte == kGuard; });
}

std::mt19937 scheduler;

std::vector<unsigned> Shuffled(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), scheduler);
  return order;
}

struct Fiber {
  ucontext_t context;
  bool finished;
  char stack[64 * 1024];
};

Fiber fibers[jgather::gpu::kThreads];
ucontext_t block_context;
const std::function<void()>* thread_body;

// False if some threads left while others waited at a barrier, which CUDA leaves undefined.
bool RunBlockWithBarriers(const std::function<void()>& thread) {
  thread_body = &thread;
  for (Fiber& fiber : fibers) {
    getcontext(&fiber.context);
    fiber.context.uc_stack.ss_sp = fiber.stack;
    fiber.context.uc_stack.ss_size = sizeof(fiber.stack);
    fiber.context.uc_link = &block_context;
    fiber.finished = false;
    const auto start = [] {
      (*thread_body)();
      fibers[threadIdx.x].finished = true;
    };
    makecontext(&fiber.context, start, 0);
  }
  size_t finished = 0;
  while (finished == 0) {
    for (unsigned index : Shuffled(std::size(fibers))) {
      threadIdx = index;
      swapcontext(&block_context, &fibers[index].context);
      finished += fibers[index].finished;
    }
  }
  return finished == std::size(fibers);
}

// How many elements past an aligned address the values start, and how many every other buffer does.
int values_shift = 0, other_shift = 0;

// Stands in for one of XLA's buffers during a call.
class GuardedCopy {
 public:
  GuardedCopy(xla::ffi::AnyBuffer buffer, int shift)
      : original_(buffer.untyped_data()),
        bytes_(buffer.size_bytes()),
        start_(kGuardBytes + shift * xla::ffi::ByteWidth(buffer.element_type())),
        memory_(start_ + bytes_ + kGuardBytes, kGuard) {}

  void* original() const { return original_; }
  char* data() { return memory_.data() + start_; }
  void Spoil() { Poison(data(), bytes_); }
  void CopyIn() { std::memcpy(data(), original_, bytes_); }
  void CopyOut() { std::memcpy(original_, data(), bytes_); }
  bool IsIntact() { return GuardIsIntact(data() - kGuardBytes) && GuardIsIntact(data() + bytes_); }

 private:
  void* original_;
  size_t bytes_, start_;
  std::vector<char> memory_;
};

}  // namespace

float4 jgather::gpu::block_memory[(kMaxSharedBytes + kGuardBytes) / sizeof(float4)];

void __syncthreads() { swapcontext(&fibers[threadIdx.x].context, &block_context); }

cudaError_t RunGrid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  const size_t shared_bytes = config.dynamicSmemBytes;
  if (config.gridDim.x == 0 || shared_bytes > jgather::gpu::kMaxSharedBytes) return cudaErrorInvalidValue;
  char* shared = jgather::gpu::SharedMemory<char>();
  std::memset(shared + shared_bytes, kGuard, kGuardBytes);
  const std::vector<unsigned> threads = Shuffled(config.blockDim.x);
  for (unsigned block : Shuffled(config.gridDim.x)) {
    blockIdx = block;
    if (shared_bytes > 0) {
      Poison(shared, shared_bytes);
      if (!RunBlockWithBarriers(thread)) return cudaErrorInvalidValue;
      continue;
    }
    // Kernels without shared memory have no barriers, and need no fibers.
    for (unsigned index : threads) {
      threadIdx = index;
      thread();
    }
  }
  return GuardIsIntact(shared + shared_bytes) ? cudaSuccess : cudaErrorIllegalAddress;
}

JGATHER_EXPORT void jgather_emulator_misalign(int values, int others) {
  values_shift = values;
  other_shift = others;
}

// XLA's CPU back end has no initialize stage, so the tests call this. Fills in how often each kernel loaded.
JGATHER_EXPORT void jgather_emulator_initialize(int (&loads)[EmulatedModule::kKernels]) {
  XLA_FFI_CallFrame frame{};
  frame.struct_size = XLA_FFI_CallFrame_STRUCT_SIZE;
  frame.stage = XLA_FFI_ExecutionStage_INITIALIZE;
  jgather::gpu::jgather_cuda_scatter_add_initialize(&frame);
  for (unsigned i = 0; i < std::size(loads); ++i) loads[i] = emulated_module.kernels[i].loads;
}

JGATHER_EXPORT XLA_FFI_Error* jgather_emulator_scatter_add(XLA_FFI_CallFrame* frame) {
  static std::mutex one_gpu;
  const std::lock_guard lock(one_gpu);
  std::vector<void*> buffers(frame->args.args, frame->args.args + frame->args.size);
  buffers.insert(buffers.end(), frame->rets.rets, frame->rets.rets + frame->rets.size);

  std::vector<GuardedCopy> copies;
  for (void* buffer : buffers) {
    const int shift = copies.size() == 1 ? values_shift : other_shift;
    copies.emplace_back(xla::ffi::AnyBuffer(static_cast<XLA_FFI_Buffer*>(buffer)), shift);
  }
  const auto first_result = copies.begin() + frame->args.size;
  std::for_each(copies.begin(), first_result, std::mem_fn(&GuardedCopy::CopyIn));
  std::for_each(first_result, copies.end(), std::mem_fn(&GuardedCopy::Spoil));
  // Aliased buffers share the first of their copies.
  const auto shared_copy = [&](size_t i) {
    return std::find_if(copies.begin(), copies.end(),
                        [&](const GuardedCopy& copy) { return copy.original() == copies[i].original(); });
  };
  for (size_t i = 0; i < buffers.size(); ++i)
    static_cast<XLA_FFI_Buffer*>(buffers[i])->data = shared_copy(i)->data();

  XLA_FFI_Error* error = jgather::gpu::jgather_cuda_scatter_add(frame);

  for (size_t i = 0; i < buffers.size(); ++i) {
    static_cast<XLA_FFI_Buffer*>(buffers[i])->data = copies[i].original();
    if (int64_t(i) >= frame->args.size) shared_copy(i)->CopyOut();
  }
  if (error || std::all_of(copies.begin(), copies.end(), std::mem_fn(&GuardedCopy::IsIntact))) return error;
  return xla::ffi::internal::CreateError(frame->api,
                                         xla::ffi::Error::Internal("a kernel wrote outside a buffer"));
}
