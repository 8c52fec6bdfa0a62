// What the drivers share. Each array is a heap block of its exact size, so that ASan sees any step outside.
#pragma once

#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include "common/family.h"

namespace jgather {

using Bytes = std::vector<unsigned char>;

constexpr int64_t kMaxThreads = 64;

inline void require(bool holds, const char* claim, int64_t call = -1) {
  if (holds) return;
  std::fprintf(stderr, "FAILED in call %ld: %s\n", static_cast<long>(call), claim);
  std::exit(1);
}

// Numbers of any floating-point type, all below 2 in size: NaNs would compare by their payloads.
inline Bytes random_numbers(std::mt19937_64& random, int64_t bytes, int64_t element_bytes) {
  uint64_t top_exponent_bits = 0;
  for (int64_t end = element_bytes; end <= 8; end += element_bytes) {
    top_exponent_bits |= uint64_t{1} << (8 * end - 2);
  }
  Bytes numbers(bytes);
  for (int64_t at = 0; at < bytes; at += 8) {
    const uint64_t word = random() & ~top_exponent_bits;
    std::memcpy(&numbers[at], &word, std::min<int64_t>(8, bytes - at));
  }
  return numbers;
}

// One id is popular, and a few are anything at all.
inline std::vector<int32_t> wild_ids(std::mt19937_64& random, int64_t count, int32_t rows) {
  const int32_t limits[] = {INT_MIN, INT_MIN + rows, INT_MAX, rows, -rows - 1, -rows, -1, rows - 1};
  std::vector<int32_t> ids(count);
  const uint64_t rarity = random() % 3 ? 12 : 1000;  // Some loops take only blocks without a wild id.
  for (int32_t& id : ids) {
    const int32_t wild = random() % 2 ? limits[random() % 8] : static_cast<int32_t>(random());
    id = random() % rarity == 0 ? wild : random() % 4 ? rows / 2 : random() % rows;
  }
  return ids;
}

template <typename T>
Bytes as_bytes(const std::vector<T>& array) {
  const auto* first = reinterpret_cast<const unsigned char*>(array.data());
  return Bytes(first, first + array.size() * sizeof(T));
}

// NaNs differ between processors in sign and payload, and with the order that a compiler gave to operands.
inline void make_nans_equal(Bytes& numbers, Dtype dtype) {
  const uint64_t infinity = dtype == Dtype::kFloat64    ? 0x7ff0000000000000
                            : dtype == Dtype::kFloat32  ? 0x7f800000
                            : dtype == Dtype::kBfloat16 ? 0x7f80
                            : dtype == Dtype::kFloat16  ? 0x7c00
                                                        : UINT64_MAX;
  const size_t size = bytes_of(dtype);
  const uint64_t magnitude = UINT64_MAX >> (65 - 8 * size);
  for (size_t at = 0; at < numbers.size(); at += size) {
    uint64_t bits = 0;
    std::memcpy(&bits, &numbers[at], size);
    if ((bits & magnitude) > infinity) std::memset(&numbers[at], 0xff, size);
  }
}

// The FNV-1a hash of a result, which `make test-arm` compares between processors.
inline void print_digest(Bytes result, Dtype dtype, int64_t call) {
  if (!std::getenv("JGATHER_PRINT_DIGESTS")) return;
  if (dtype != Dtype::kBytes) make_nans_equal(result, dtype);
  uint64_t digest = 0xcbf29ce484222325;
  for (const unsigned char byte : result) digest = (digest ^ byte) * 0x100000001b3;
  std::printf("call %ld: %016llx\n", static_cast<long>(call), static_cast<unsigned long long>(digest));
}

template <typename Family>
Bytes result_of(const typename Family::Problem& problem, const std::vector<Bytes>& inputs,
                InstructionSet instructions, int64_t thread_count) {
  const std::vector<int64_t> sizes = Family::buffer_bytes(problem);
  Bytes output = problem.start == Start::kInPlace ? inputs.back() : Bytes(sizes.back(), thread_count);
  Buffers buffers{{}, output.data()};
  for (size_t i = 0; i < inputs.size(); ++i) {
    require(int64_t(inputs[i].size()) == sizes[i], "the inputs have the sizes that the family asks for");
    buffers.inputs[i] = sizes[i] ? inputs[i].data() : nullptr;
  }
  Bytes spare(scratch_bytes<Family>(problem), 0xff);
  Scratch scratch(spare.data());
  std::vector<std::thread> pool;
  const Threads threads(thread_count, [&](std::function<void()> task) { pool.emplace_back(task); });
  Family::run(problem, buffers, {threads, instructions}, scratch);
  for (std::thread& thread : pool) thread.join();
  return output;
}

// The result, after checking that all instruction sets and numbers of threads give its bits. One that can
// hold NaNs names its `dtype`.
template <typename Family>
Bytes checked_result(const typename Family::Problem& problem, const std::vector<Bytes>& inputs, int64_t call,
                     Dtype dtype = Dtype::kBytes) {
  const Bytes expected = result_of<Family>(problem, inputs, InstructionSet::kBaseline, 1);
  const InstructionSet best = best_instruction_set(), middle = std::min(InstructionSet::kAvx2, best);
  require(result_of<Family>(problem, inputs, middle, 3) == expected, "3 threads give the bits of one", call);
  require(result_of<Family>(problem, inputs, best, kMaxThreads) == expected, "64 give the bits of one", call);
  print_digest(expected, dtype, call);
  return expected;
}

}  // namespace jgather
