// The loops that read a quantised source, compiled once for each instruction set.
//
// A code times its scale is exact, so a fused multiply-add gives the same bits as two operations.
#include "common/reducers.h"
#include "terms.h"

namespace jgather {
namespace {

constexpr int N = kLanes<float>;
using Floats = Vector<float, N>;

constexpr int kSoon = 4;  // How many entries ahead a row moves on to the first-level cache.

// Consecutive elements of one block, whose codes lie within N bytes. Offsets count from the start of a row.
struct Unit {
  int64_t codes;
  int64_t scale;  // The block's offset follows it.
  int64_t column;
  int64_t skipped;  // 1 if the first byte begins with another unit's code.
  int64_t count;
};

// The units that cover `columns`, in order. With a larger `kBytes`, they hold that many bytes of codes.
template <int kBits, int64_t kBytes = N, typename Visit>
JGATHER_INLINE inline void for_each_unit(const Packing& packing, Range columns, Visit visit) {
  constexpr int kPerByte = 8 / kBits;
  const auto smaller = [](int64_t a, int64_t b) JGATHER_INLINE { return a < b ? a : b; };
  int64_t record = 0, at = 0, block = 0;
  if (columns.begin) {
    record = columns.begin / packing.width * packing.record_bytes;
    at = columns.begin % packing.width;
    block = at / packing.block_size;
  }
  for (int64_t column = columns.begin; column < columns.end;) {
    const int64_t block_end = smaller((block + 1) * packing.block_size, packing.width),
                  skipped = at % kPerByte;
    const int64_t count = smaller(smaller(block_end - at, columns.end - column), kBytes * kPerByte - skipped);
    visit(Unit{record + at / kPerByte, record + packing.code_bytes + block * kScaleAndOffsetBytes, column,
               skipped, count});
    column += count, at += count, block += at == block_end;
    if (at == packing.width) record += packing.record_bytes, at = block = 0;
  }
}

// `a * b + c`, rounded once on every instruction set.
JGATHER_INLINE inline Floats multiply_add(Floats a, float b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, _mm512_set1_ps(b), c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, _mm256_set1_ps(b), c);
#elif defined(__aarch64__)
  return vfmaq_n_f32(c, a, b);
#else
  for (int lane = 0; lane < N; ++lane) c[lane] = __builtin_fmaf(a[lane], b, c[lane]);
  return c;
#endif
}

// The same for codes and a scale, whose product needs no rounding.
JGATHER_INLINE inline Floats scaled_plus(Floats codes, float scale, Floats addend) {
#ifdef __AVX2__
  return multiply_add(codes, scale, addend);
#else
  return codes * scale + addend;
#endif
}

// Turns one block's codes into values: a vector for 8 bits, and for 4 the even and the odd ones.
template <int kBits>
class Decoder {
 public:
  static constexpr int kVectors = 8 / kBits;

  JGATHER_INLINE explicit Decoder(const uint8_t* scale) {
    std::memcpy(&scale_, scale, sizeof(float));
    std::memcpy(&offset_, scale + sizeof(float), sizeof(float));
  }

  JGATHER_INLINE void read(Vector<uint8_t, N> bytes, Floats* vectors) const {
    if constexpr (kBits == 8) {
      vectors[0] = values_of(widen_integers<N, uint8_t>(bytes));
    } else {
      const auto pairs = extend_integers<N, uint8_t>(bytes);
#ifdef __AVX512F__
      // All 16 values fit a register, from which a permutation picks by the low four bits of each lane.
      const Floats values = values_of(Floats{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15});
      vectors[0] = _mm512_maskz_permutexvar_ps(0xffff, (__m512i)pairs, values);
      vectors[1] = _mm512_maskz_permutexvar_ps(0xffff, (__m512i)(pairs >> 4), values);
#else
      vectors[0] = values_of(__builtin_convertvector(pairs & 15, Floats));
      vectors[1] = values_of(__builtin_convertvector(pairs >> 4, Floats));
#endif
    }
  }

 private:
  JGATHER_INLINE Floats values_of(Floats codes) const {
    return scaled_plus(codes, scale_, offset_ - Floats{});
  }

  float scale_, offset_;
};

// N bytes from a unit's first code. Only for the last unit of a record may they pass its end, and only where
// N is more than the scale and the offset that follow.
template <int kBits>
JGATHER_INLINE inline Vector<uint8_t, N> load_within_record(const uint8_t* codes,
                                                            [[maybe_unused]] Unit unit) {
#ifdef __AVX512F__
  const int own_bytes = ceil_div((unit.skipped + unit.count) * kBits, 8);
  return (Vector<uint8_t, N>)_mm_maskz_loadu_epi8((1u << own_bytes) - 1, codes);
#else
  static_assert(N <= kScaleAndOffsetBytes);
  return load_bits<uint8_t, N>(codes);
#endif
}

template <int kVectors>
JGATHER_INLINE inline void store_unit(float* to, const Floats* vectors) {
  if constexpr (kVectors == 1) store<N>(to, vectors[0]);
  if constexpr (kVectors == 2) store_interleaved(to, vectors[0], vectors[1]);
}

// Copies a unit's own elements out of `all`, which has one for each code of N bytes.
template <int kVectors>
JGATHER_INLINE inline void write_part(float* row, const Unit& unit, const float* all) {
#ifdef __AVX512F__
  const uint32_t own = ((1u << unit.count) - 1) << unit.skipped;
  const uintptr_t to = reinterpret_cast<uintptr_t>(row + unit.column) - unit.skipped * sizeof(float);
  for (int v = 0; v < kVectors; ++v)
    _mm512_mask_storeu_ps(reinterpret_cast<Floats*>(to) + v, own >> v * N, load<N>(all + v * N));
#else
  std::memcpy(row + unit.column, all + unit.skipped, unit.count * sizeof(float));
#endif
}

template <int kVectors>
JGATHER_INLINE inline void write(float* row, const Unit& unit, const Floats* vectors) {
  if (unit.count == kVectors * N) return store_unit<kVectors>(row + unit.column, vectors);
  float all[kVectors * N];
  store_unit<kVectors>(all, vectors);
  write_part<kVectors>(row, unit, all);
}

template <int kBits>
void decode(const Terms& terms, Links links, Range columns, void* block) {
  const Packing packing = terms.packing;
  const auto* source = static_cast<const uint8_t*>(terms.source);
  const int64_t ahead = lookahead(packing.row_bytes);
  for_each_unit<kBits>(packing, columns, [&](Unit unit) JGATHER_INLINE {
    unit.column -= columns.begin;
    for (int64_t i = 0; i < links.count; ++i) {
      const uint8_t* coming = source + links.data[i + ahead].source * packing.row_bytes;
      prefetch(coming, unit.codes);
      prefetch(coming, unit.scale + kScaleAndOffsetBytes - 1);
      const uint8_t* row = source + links.data[i].source * packing.row_bytes;
      Floats vectors[8 / kBits];
      Decoder<kBits>(row + unit.scale).read(load_within_record<kBits>(row + unit.codes, unit), vectors);
      write<8 / kBits>(static_cast<float*>(block) + i * columns.size(), unit, vectors);
    }
  });
}

template <typename Op, int kBits, bool kWeighted>
JGATHER_INLINE inline Floats combine(Floats total, Floats values, float weight) {
  // At 4 bits the multipliers are idle, and on AMD's cores the adders share a port with permutations.
  constexpr bool kMultiplies = kWeighted || (kBits == 4 && N == 16);
  if (std::is_same_v<Op, Sum> && kMultiplies) return multiply_add(values, weight, total);
  return Op::combine(total, kWeighted ? values * weight : values);
}

// Which of an edge's weights a unit takes.
JGATHER_INLINE inline int64_t head_of(const Terms& terms, const Unit& unit) {
  return terms.heads > 1 ? terms.by_head_width.divide(unit.column) % terms.heads : 0;
}

// Keeps a pointer in a register. GCC would otherwise hold a sum of its offsets for each use, and run out.
JGATHER_INLINE inline const uint8_t* settled(const uint8_t* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

constexpr int kGroupRows = 4;

template <typename Op, int kBits>
constexpr bool kHasGroups = std::is_same_v<Op, Sum> && kBits == 8;

// Sums one block of several rows of 8 bits. Their offsets are added up once, and not to each code, which
// spares a fifth of the arithmetic. In a larger group the offsets would dwarf the sum, and cost accuracy.
template <bool kWeighted>
class Group {
 public:
  template <typename WeightOf>
  JGATHER_INLINE Group(const uint8_t* const* rows, int64_t scale, WeightOf weight_of) : rows_(rows) {
    for (int r = 0; r < kGroupRows; ++r) {
      float offset;
      std::memcpy(&scales_[r], rows[r] + scale, sizeof(float));
      std::memcpy(&offset, rows[r] + scale + sizeof(float), sizeof(float));
      if (kWeighted) scales_[r] *= weight_of(r), offset *= weight_of(r);
      offsets_ = r ? offsets_ + offset : offset;
    }
  }

  // Of the codes that `bytes_of` takes from each row.
  template <typename BytesOf>
  JGATHER_INLINE Floats sum(BytesOf bytes_of) const {
    Floats total = offsets_ - Floats{};
#pragma GCC unroll 4
    for (int r = 0; r < kGroupRows; ++r) {
      const Floats codes = widen_integers<N, uint8_t>(bytes_of(rows_[r]));
      total = kWeighted ? multiply_add(codes, scales_[r], total) : scaled_plus(codes, scales_[r], total);
    }
    return total;
  }

 private:
  const uint8_t* const* rows_;
  float scales_[kGroupRows], offsets_ = 0;
};

// Whether groups may be summed as such. An infinite weight would meet its own opposite there.
JGATHER_INLINE inline bool has_finite_weights(const Terms& terms, Lists lists) {
  const auto* weights = static_cast<const float*>(terms.weights);
  const int64_t step = terms.weights_step, end = lists.ends[lists.count - 1] * step;
  int32_t is_bad = 0;
  for (int64_t at = lists.entries->lookup * step; at < end; ++at) is_bad |= -(weights[at] * 0 != 0);
  return !is_bad;
}

// Reduces K consecutive units of each list's row, in registers. `kOneBlock` promises that they share a scale.
template <typename Op, int kBits, bool kWeighted, bool kOneBlock, int K>
__attribute__((noinline)) void reduce_strip(const Terms& terms, Lists lists, const Unit* given,
                                            bool in_groups, float* results) {
  constexpr int kVectors = 8 / kBits;
  const auto* source = static_cast<const uint8_t*>(terms.source) + given->codes;
  const int64_t width = terms.width, row_bytes = terms.packing.row_bytes, step = terms.weights_step;
  Unit units[K];  // With offsets from the strip's first code.
  const float* weights[K];
  for (int k = 0; k < K; ++k) {
    units[k] = given[k];
    units[k].codes -= given->codes, units[k].scale -= given->codes;
    weights[k] = static_cast<const float*>(terms.weights);
    if (kWeighted) weights[k] += head_of(terms, units[k]);
  }
  const int64_t last_byte = units[K - 1].scale + kScaleAndOffsetBytes - 1;
  const bool is_whole = units[K - 1].column + units[K - 1].count - units[0].column == K * kVectors * N;
  // An entry's row, while later ones are fetched.
  const auto row_of = [&](const Entry* entry) JGATHER_INLINE {
    const uint8_t* coming = settled(source + entry[kMaxLookahead].row * row_bytes);
    for (int at = 0; at <= K * N; at += kCacheLine) prefetch(coming, at);
    prefetch(coming, last_byte);
    // A full strip has too many operations for the CPU to reach the next rows' loads early by itself.
    if (K * N >= kCacheLine) prefetch<Cache::kFirst>(source + entry[kSoon].row * row_bytes + K * N - 1);
    return settled(source + entry->row * row_bytes);
  };
  const auto bytes_of = [&](const uint8_t* row, int k) JGATHER_INLINE {
    const uint8_t* codes = row + (kOneBlock || k == 0 ? k * N : units[k].codes);
    return k + 1 < K ? load_bits<uint8_t, N>(codes) : load_within_record<kBits>(codes, units[k]);
  };
  const Entry* entry = lists.entries;
  for (int64_t list = 0; list < lists.count; ++list, results += width) {
    Floats totals[K][kVectors];
#pragma GCC unroll 8
    for (int k = 0; k < K; ++k) {
      for (Floats& total : totals[k]) total = Floats{} + Op::kIdentity;  // For a sum, that makes +0.
    }
    const uint32_t end = lists.ends[list];
    if constexpr (kHasGroups<Op, kBits>) {
      for (; in_groups && entry[kGroupRows - 1].lookup < end; entry += kGroupRows) {
        const uint8_t* rows[kGroupRows];
#pragma GCC unroll 4
        for (int r = 0; r < kGroupRows; ++r) rows[r] = row_of(entry + r);
#pragma GCC unroll 8
        for (int k = 0; k < K; ++k) {
          const int own = kOneBlock ? 0 : k;
          const auto weight_of = [&](int r) JGATHER_INLINE { return weights[own][entry[r].lookup * step]; };
          const Group<kWeighted> group(rows, units[own].scale, weight_of);
          totals[k][0] += group.sum([&](const uint8_t* row) JGATHER_INLINE { return bytes_of(row, k); });
        }
      }
    }
    for (; entry->lookup < end; ++entry) {
      const uint8_t* row = row_of(entry);
#pragma GCC unroll 8
      for (int k = 0; k < K; ++k) {
        const int own = kOneBlock ? 0 : k;
        const float weight = kWeighted ? weights[own][entry->lookup * step] : 1;
        Floats vectors[kVectors];
        Decoder<kBits>(row + units[own].scale).read(bytes_of(row, k), vectors);
        for (int v = 0; v < kVectors; ++v)
          totals[k][v] = combine<Op, kBits, kWeighted>(totals[k][v], vectors[v], weight);
      }
    }
#pragma GCC unroll 8
    for (int k = 0; k < K; ++k) {
      for (Floats& total : totals[k]) total = Op::admit(total);
    }
    if (is_whole) {
#pragma GCC unroll 8
      for (int k = 0; k < K; ++k)
        store_unit<kVectors>(results + units[0].column + k * kVectors * N, totals[k]);
      continue;
    }
#pragma GCC unroll 8
    for (int k = 0; k < K; ++k) write<kVectors>(results, units[k], totals[k]);
  }
}

// For `count` units, at most K. Each number up to that costs a compiled loop.
template <typename Op, int kBits, bool kWeighted, int K>
JGATHER_INLINE inline void reduce_units(const Terms& terms, Lists lists, const Unit* units, int count,
                                        bool in_groups, float* results) {
  if constexpr (K > 1) {
    if (count < K)
      return reduce_units<Op, kBits, kWeighted, K - 1>(terms, lists, units, count, in_groups, results);
    if constexpr (std::is_same_v<Op, Sum>) {
      if (units[0].scale == units[K - 1].scale)
        return reduce_strip<Op, kBits, kWeighted, true, K>(terms, lists, units, in_groups, results);
    }
  }
  reduce_strip<Op, kBits, kWeighted, false, K>(terms, lists, units, in_groups, results);
}

// Adds one entry's row or a group's to `sums`, or with `kIsFirst` to zero, while it fetches those `ahead`.
template <int kBits, bool kWeighted, bool kIsFirst, int R>
JGATHER_INLINE inline void add_rows(const Terms& terms, const Entry* entries, int64_t ahead, float* sums) {
  constexpr int kVectors = 8 / kBits, kCount = kVectors * N;
  const Packing packing = terms.packing;
  const auto* source = static_cast<const uint8_t*>(terms.source);
  const uint8_t *rows[R], *coming[R];
  for (int r = 0; r < R; ++r) {
    rows[r] = settled(source + entries[r].row * packing.row_bytes);
    coming[r] = source + entries[r + ahead].row * packing.row_bytes;
  }
  const auto fetch = [&](int64_t at) JGATHER_INLINE {
    for (const uint8_t* row : coming) prefetch(row, at);
  };
  int64_t fetched = 0;  // Asking for a line more than once is slow.
  for_each_unit<kBits, INT32_MAX>(packing, {0, terms.width}, [&](Unit left) JGATHER_INLINE {
    const auto weight_of = [&](int r) JGATHER_INLINE {
      const int64_t place = entries[r].lookup * terms.weights_step + head_of(terms, left);
      return static_cast<const float*>(terms.weights)[place];
    };
    const auto reader = [&]() JGATHER_INLINE {
      if constexpr (R == 1) return Decoder<kBits>(rows[0] + left.scale);
      if constexpr (R > 1) return Group<kWeighted>(rows, left.scale, weight_of);
    }();
    const float weight = kWeighted ? weight_of(0) : 1;
    // Writes `from` plus the values of the codes that `bytes_of` takes from each row.
    const auto add = [&](auto bytes_of, const float* from, float* to) JGATHER_INLINE {
      const auto before = [&](int at) JGATHER_INLINE { return kIsFirst ? Floats{} : load<N>(from + at); };
      if constexpr (R > 1) {
        store<N>(to, before(0) + reader.sum(bytes_of));
      } else {
        Floats vectors[kVectors];
        float values[kCount];
        reader.read(bytes_of(rows[0]), vectors);
        store_unit<kVectors>(values, vectors);
        for (int at = 0; at < kCount; at += N)
          store<N>(to + at, combine<Sum, kBits, kWeighted>(before(at), load<N>(values + at), weight));
      }
    };
    const auto bytes_at = [](int64_t codes) JGATHER_INLINE {
      return [=](const uint8_t* row) JGATHER_INLINE { return load_bits<uint8_t, N>(row + codes); };
    };
    const auto add_part = [&](int64_t count) JGATHER_INLINE {
      const Unit unit{left.codes, left.scale, left.column, left.skipped, count};
      float all[kCount] = {};
      if (!kIsFirst) std::memcpy(all + unit.skipped, sums + unit.column, count * sizeof(float));
      const auto own_bytes = [&](const uint8_t* row) JGATHER_INLINE {
        return load_within_record<kBits>(row + unit.codes, unit);  // No further than the record.
      };
      add(own_bytes, all, all);
      write_part<kVectors>(sums, unit, all);
    };
    if (kBits == 4 && left.skipped) {
      add_part(1);
      ++left.codes, ++left.column, --left.count, left.skipped = 0;
    }
    // A last vector that overlaps the one before it is summed first, and stored last.
    const bool overlaps = kBits == 8 && left.count > N && left.count % N;
    float last[kCount] = {};
    float* const last_sums = sums + left.column + left.count - (overlaps ? N : 0);
    if (overlaps) add(bytes_at(left.codes + left.count - N), last_sums, last);
    const auto add_next = [&]() JGATHER_INLINE {
      add(bytes_at(left.codes), sums + left.column, sums + left.column);
      left.codes += N, left.column += kCount, left.count -= kCount;
    };
    while (left.count >= 4 * kCount) {
      if (fetched <= left.codes) fetch(fetched), fetched += kCacheLine;
#pragma GCC unroll 8
      for (int k = 0; k < 4; ++k) add_next();
    }
    while (left.count >= kCount) add_next();
    if (overlaps) return store<N>(last_sums, load<N>(last));
    if (left.count) add_part(left.count);
  });
  for (; fetched < packing.row_bytes; fetched += kCacheLine) fetch(fetched);
  fetch(packing.row_bytes - 1);
}

// The same sums as the strips give, kept in the cache, so that each row is read once from end to end.
template <int kBits, bool kWeighted>
__attribute__((noinline)) void sum_whole_rows(const Terms& given, Lists lists, bool in_groups,
                                              float* results) {
  constexpr int R = kHasGroups<Sum, kBits> ? kGroupRows : 1;
  const Terms terms = given;
  const int64_t ahead = lookahead(terms.packing.row_bytes);
  const Entry* entry = lists.entries;
  for (int64_t list = 0; list < lists.count; ++list, results += terms.width) {
    const uint32_t end = lists.ends[list];
    const auto has_group = [&]() JGATHER_INLINE { return R > 1 && in_groups && entry[R - 1].lookup < end; };
    if (has_group()) {
      add_rows<kBits, kWeighted, true, R>(terms, entry, ahead, results);
      for (entry += R; has_group(); entry += R)
        add_rows<kBits, kWeighted, false, R>(terms, entry, ahead, results);
    } else if (entry->lookup < end) {
      add_rows<kBits, kWeighted, true, 1>(terms, entry++, ahead, results);
    } else {
      std::memset(results, 0, terms.width * sizeof(float));
    }
    for (; entry->lookup < end; ++entry) add_rows<kBits, kWeighted, false, 1>(terms, entry, ahead, results);
  }
}

// A strip costs a call, which only many entries repay. That takes long lists, or a tile of many narrow rows.
// Very wide rows of 8 bits never do, since memory serves them faster from end to end.
template <int kBits>
JGATHER_INLINE inline bool suits_whole_rows(const Terms& terms, Lists lists) {
  const int64_t edges = int64_t{lists.ends[lists.count - 1]} - lists.entries->lookup;
  const int64_t length = edges > lists.count ? ceil_div(edges, lists.count) : 1;
  const int64_t factor = kBits == 8 && length > 1 ? 2 : length * length;
  return terms.width >= 32 * N * factor && terms.packing.block_size >= 4 * N;
}

template <typename Op, int kBits, bool kWeighted>
void reduce(const Terms& terms, Lists lists, void* tile) {
  constexpr int kMost = std::is_same_v<Op, Sum> ? kBits : kBits / 2;  // Eight vectors of totals, or four.
  auto* const results = static_cast<float*>(tile);
  const bool in_groups = kHasGroups<Op, kBits> && (!kWeighted || has_finite_weights(terms, lists));
  if constexpr (std::is_same_v<Op, Sum>) {
    if (suits_whole_rows<kBits>(terms, lists))
      return sum_whole_rows<kBits, kWeighted>(terms, lists, in_groups, results);
  }
  Unit units[kMost];
  int count = 0;
  for_each_unit<kBits>(terms.packing, {0, terms.width}, [&](Unit unit) JGATHER_INLINE {
    units[count++] = unit;
    if (count < kMost && unit.column + unit.count < terms.width) return;
    reduce_units<Op, kBits, kWeighted, kMost>(terms, lists, units, count, in_groups, results);
    count = 0;
  });
}

template <int kBits>
SourceLoops typed_loops(const EdgeProblem& problem, SourceLoops loops) {
  loops.decode = decode<kBits>;
  loops.add = nullptr;
  loops.add_narrow = nullptr;
  loops.reduce = nullptr;
  // A unit takes one weight.
  if (problem.has_mask || (problem.heads > 1 && problem.head_width % problem.record_width)) return loops;
  if (problem.operation == Operation::kSum)
    loops.reduce = problem.has_weights ? reduce<Sum, kBits, true> : reduce<Sum, kBits, false>;
  if (problem.operation == Operation::kMax) loops.reduce = reduce<Max, kBits, true>;
  if (problem.operation == Operation::kMin) loops.reduce = reduce<Min, kBits, true>;
  return loops;
}

}  // namespace

template <>
SourceLoops packed_loops<ThisInstructionSet>(const EdgeProblem& problem, SourceLoops of_floats) {
  return problem.code_bits == 8 ? typed_loops<8>(problem, of_floats) : typed_loops<4>(problem, of_floats);
}

}  // namespace jgather
