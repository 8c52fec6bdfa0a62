// Scratch memory, and advice about fresh memory.
#pragma once

#include <sys/mman.h>

#include <cstdint>

#include "types.h"

namespace jgather {

// Equal arrays that share no cache line, such as one for each thread.
struct Slots {
  char* data;
  int64_t stride;

  char* operator[](int64_t index) const { return data + index * stride; }
};

// Hands out parts of one buffer. XLA's CPU runtime has no scratch allocator, so the buffer is a second
// result of the call, whose size must be known when the call is lowered. For that, a kernel runs on a
// Scratch without a buffer: it takes what it needs, and returns as soon as it sees `measuring()`.
class Scratch {
 public:
  explicit Scratch(void* buffer = nullptr) : buffer_(static_cast<char*>(buffer)) {}

  bool measuring() const { return buffer_ == nullptr; }
  int64_t bytes() const { return bytes_; }

  Slots take_slots(int64_t count, int64_t bytes_each) {
    const Slots slots{measuring() ? nullptr : buffer_ + bytes_,
                      ceil_div(bytes_each, kCacheLine) * kCacheLine};
    bytes_ += count * slots.stride;
    return slots;
  }

  template <typename T>
  T* take(int64_t count) {
    return reinterpret_cast<T*>(take_slots(1, count * sizeof(T)).data);
  }

  // Of two methods that start from copies of one Scratch, only one runs, so they may share their memory.
  void cover(const Scratch& other) { bytes_ = other.bytes_ > bytes_ ? other.bytes_ : bytes_; }

 private:
  char* buffer_;
  int64_t bytes_ = 0;
};

enum class Cache { kSecond = 2, kFirst = 3 };

// On Intel's cores the second-level cache can wait for more lines at once than the first. AMD's are quicker
// with the first. The choice is part of the instruction, so the build makes it.
#ifdef JGATHER_FOR_AMD
constexpr Cache kFetchedInto = Cache::kFirst;
#else
constexpr Cache kFetchedInto = Cache::kSecond;
#endif

// The address may be past the end of an array.
template <Cache kInto = kFetchedInto>
__attribute__((always_inline)) static inline void prefetch(const void* address, int64_t bytes_beyond = 0) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + bytes_beyond), 0,
                     static_cast<int>(kInto));
  // GCC finds no effect in a function that only prefetches, and drops the calls to it.
  __asm__ volatile("");
}

// A large buffer is usually unmapped, and faulting it in by small pages takes longer than filling it. The
// advice covers the huge pages at its ends too, which it mostly shares with the program's other temporaries.
inline void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = address & ~(kHugePage - 1),
                  end = (address + bytes + kHugePage - 1) & ~(kHugePage - 1);
  if (bytes >= int64_t{kHugePage / 2}) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace jgather
