// The steps that work on a block of terms, compiled once for each instruction set.
// Throughout, a `kWidth` of 0 stands for any width.
#include "common/reducers.h"
#include "terms.h"

namespace jgather {
namespace {

template <typename W, int kWidth>
void mask(const Terms& terms, Links links, Range columns, void* block) {
  const int64_t width = kWidth ? kWidth : columns.size(), first = kWidth ? 0 : columns.begin;
  for (int64_t i = 0; i < links.count; ++i) {
    const uint8_t* bits = terms.mask + links.data[i].edge * terms.mask_bytes;
    W* row = static_cast<W*>(block) + i * width;
    for_each_vector<W>(width, [&](auto lanes, int64_t at) JGATHER_INLINE {
      store<lanes()>(row + at, under_mask<lanes()>(bits, first + at, load<lanes()>(row + at)));
    });
  }
}

// A bit for each of the first N lanes that a comparison has set.
template <int N, typename Lanes>
JGATHER_INLINE inline uint32_t bits_of(Lanes lanes) {
  uint32_t bits = 0;
#ifdef __AVX2__
  if constexpr (sizeof(lanes[0]) == 4 && N > 1) {
    if constexpr (N <= 4) bits = _mm_movemask_ps((__m128)lanes) & ((1 << N) - 1);
    if constexpr (N == 8) bits = _mm256_movemask_ps((__m256)lanes);
    if constexpr (N == 16) bits = _mm512_movepi32_mask((__m512i)lanes);
    return bits;
  }
#endif
  for (int lane = 0; lane < N; ++lane) bits |= lanes[lane] & 1 << lane;
  return bits;
}

// Sets the bits of the terms that equal their target's extreme. A NaN always does. `columns` begin a byte.
template <typename W, int kWidth>
void find_winners(const Terms& given, Links links, Range columns, const void* block, void* result) {
  const Terms terms = given;
  const int64_t width = kWidth ? kWidth : columns.size();
  const W* targets = static_cast<const W*>(terms.target) + columns.begin;
  for (int64_t i = 0; i < links.count; ++i) {
    const Link link = links.data[i];
    const W *own = static_cast<const W*>(block) + i * width, *extremes = targets + link.target * terms.width;
    const W* coming = targets + links.data[i + 8].target * terms.width;
    uint8_t* byte = static_cast<uint8_t*>(result) + link.edge * terms.mask_bytes + columns.begin / 8;
    uint32_t pending = 0;
    for_each_vector_by_line<W>(width, [&](auto lanes, int64_t at) JGATHER_INLINE {
      if (lanes.kStartsLine) prefetch(coming + at);
      const auto term = Extreme::admit(load<lanes()>(own + at));
      const uint32_t bits = bits_of<lanes()>((term == load<lanes()>(extremes + at)) | (term != term));
      // Vectors come in falling sizes, so a short one never straddles two bytes.
      pending = lanes() >= 8 || at % 8 == 0 ? bits : pending | bits << at % 8;
      byte[at / 8] = pending;
      if (lanes() > 8) byte[at / 8 + 1] = pending >> 8;
    });
  }
}

// Finishes a narrow dot, whose heads are `kWidth` wide.
template <typename W, int kWidth>
void sum_heads(const Terms& terms, Links links, const void* block, void* result) {
  const int64_t head_width = kWidth ? kWidth : terms.head_width, heads = terms.heads, width = terms.width;
  const auto total_of = [head_width](W sum, const W* products) JGATHER_INLINE {
    for (int64_t at = 0; at < head_width; ++at) sum += products[at];
    return sum;
  };
  if (heads * head_width == width && links.data[links.count - 1].edge - links.data->edge == links.count - 1) {
    // With no edge left out, the totals lie end to end like the products.
    W* __restrict totals = static_cast<W*>(result) + links.data->edge * heads;
    for (int64_t i = 0; i < links.count * heads; ++i)
      totals[i] = total_of(0, static_cast<const W*>(block) + i * head_width);
    return;
  }
  for (int64_t column = 0, head = 0; column < width;
       column += head_width, head = head + 1 < heads ? head + 1 : 0) {
    const bool is_first = column < heads * head_width;
    const W* products = static_cast<const W*>(block) + column;
    for (int64_t i = 0; i < links.count; ++i, products += width) {
      W* total = static_cast<W*>(result) + links.data[i].edge * heads + head;
      *total = total_of(is_first ? 0 : *total, products);
    }
  }
}

template <typename W, int kWidth>
void divide(void* tile, int64_t any_width, const int32_t* counts, int64_t rows) {
  const int64_t width = kWidth ? kWidth : any_width;
  for (int64_t i = 0; i < rows; ++i) {
    W *const row = static_cast<W*>(tile) + i * width, count = counts[i] + (counts[i] == 0);
    for_each_vector<W>(width, [=](auto lanes, int64_t at) JGATHER_INLINE {
      store<lanes()>(row + at, load<lanes()>(row + at) / count);
    });
  }
}

template <typename W>
BlockLoops typed_loops(const EdgeProblem& problem) {
  return {for_fixed_width(problem.width(), [](auto width) { return &mask<W, width()>; }),
          for_fixed_width(problem.width(), [](auto width) { return &find_winners<W, width()>; }),
          for_fixed_width(problem.head_width, [](auto width) { return &sum_heads<W, width()>; }),
          for_fixed_width(problem.width(), [](auto width) { return &divide<W, width()>; })};
}

}  // namespace

template <>
BlockLoops block_loops<ThisInstructionSet>(const EdgeProblem& problem) {
  return problem.wide_dtype() == Dtype::kFloat64 ? typed_loops<double>(problem) : typed_loops<float>(problem);
}

}  // namespace jgather
