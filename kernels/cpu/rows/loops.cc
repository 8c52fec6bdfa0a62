// What is done for each slot: its lookups are summed, divided by the optimizer's state, and used at once.
#include <cfloat>

#include "rounding.h"
#include "sums.h"

namespace jgather {
namespace {

template <typename Floats>
JGATHER_INLINE inline Floats square_root(Floats x) {
#ifdef __AVX2__
  if constexpr (sizeof(x) == 16) return _mm_sqrt_ps(x);
  if constexpr (sizeof(x) == 32) return _mm256_sqrt_ps(x);
  if constexpr (sizeof(x) == 64) return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__aarch64__)
  return vsqrtq_f32(x);
#else
  return Floats{__builtin_sqrtf(x[0]), __builtin_sqrtf(x[1]), __builtin_sqrtf(x[2]), __builtin_sqrtf(x[3])};
#endif
}

// Zero where `x` is nearer to it than `least`. A decaying moment would otherwise come to rest on a subnormal
// number, which XLA counts as zero and many CPUs multiply slowly.
template <typename Floats>
JGATHER_INLINE inline Floats flushed(Floats x, float least) {
  return (x < least) & (x > -least) ? Floats{} : x;
}

class SlotVisitor {
 public:
  SlotVisitor(const RowJob& job, const RoomLayout& layout, float* room, Range slots)
      : job_(job),
        problem_(job.problem),
        k_(job.coefficients),
        layout_(layout),
        slots_(slots),
        width_(problem_.width),
        momentum_bytes_(problem_.has_momentum ? width_ * bytes_of(problem_.momentum_dtype) : 0),
        target_bytes_(problem_.has_target() ? problem_.target_width * bytes_of(problem_.target_dtype) : 0),
        ahead_(layout.slots + 2),
        values_(room) {
    __builtin_memset(values_, 0, layout.floats * sizeof(float));
  }

  template <typename Source>
  __attribute__((noinline)) void visit() {
    Sums<Source> sums(job_, slots_, layout_.stride, values_ + layout_.slots * layout_.stride);
    for (int64_t slot = slots_.begin; slot < at_most(slots_.begin + ahead_, slots_.end); ++slot) fetch(slot);
    for (int64_t first = slots_.begin; first < slots_.end; first += layout_.slots) {
      const Range block{first, at_most(first + layout_.slots, slots_.end)};
      if (problem_.reads_lookups) sums.write(block, values_);
      direct(block);
      use(block);
    }
  }

 private:
  struct Slot {
    int64_t number;
    int64_t row;
    float* value;
    float& factor;  // Of the whole value.
  };

  JGATHER_INLINE int64_t row_of(int64_t slot) const { return at_most(job_.rows[slot], problem_.rows - 1); }

  JGATHER_INLINE void fetch(int64_t slot) const {
    const int64_t row = row_of(slot), squares = problem_.squares_width;
    if (target_bytes_) prefetch_row(job_.output + row * target_bytes_, target_bytes_);
    if (momentum_bytes_) prefetch_row(job_.momentum + row * momentum_bytes_, momentum_bytes_);
    if (squares) prefetch_row(job_.squares + row * squares, squares * sizeof(float));
  }

  template <typename Step>
  JGATHER_INLINE void for_each_slot(Range block, Step step) {
    for (int64_t i = 0; i < block.size(); ++i) {
      step(Slot{block.begin + i, row_of(block.begin + i), values_ + i * layout_.stride, factors_[i]});
    }
  }

  template <typename Step>
  JGATHER_INLINE void for_each_part(Slot slot, Step step) const {
    for_each_vector<float>(width_, [&](auto lanes, int64_t at)
                                       JGATHER_INLINE { step(lanes, at, load<lanes()>(slot.value + at)); });
  }

  template <typename Floats>
  JGATHER_INLINE Floats factor_of(Floats squares) const {
    const Floats factor = k_.last_scale / (square_root(k_.squares_gain * squares + k_.eps_root) + k_.eps);
    // XLA counts subnormals as zero.
    return !problem_.rests_at_zero ? factor : squares >= FLT_MIN ? factor : Floats{};
  }

  // Turns the sums into the slots' values and factors.
  __attribute__((noinline)) void direct(Range block) {
    constexpr int N = kLanes<float>;
    float sum_gain = k_.scale * k_.sum_gain;
    if (problem_.has_momentum) {
      for_dtype(problem_.momentum_dtype, [&](auto type) JGATHER_INLINE {
        for_each_slot(block, [&](Slot slot) JGATHER_INLINE {
          const auto* momentum = reinterpret_cast<const decltype(type)*>(job_.momentum) + slot.row * width_;
          for_each_part(slot, [&](auto lanes, int64_t at, auto sum) JGATHER_INLINE {
            const auto own = k_.momentum_gain * load<lanes()>(momentum + at);
            store<lanes()>(slot.value + at, problem_.reads_lookups ? own + sum_gain * sum : own);
          });
        });
      });
      sum_gain = 1;
    }
    if (problem_.squares_width == 1) {
      for_each_slot(block, [&](Slot slot) JGATHER_INLINE { slot.factor = job_.squares[slot.row]; });
      for (int64_t at = 0; at < block.size(); at += N) {
        store<N>(factors_ + at, sum_gain * factor_of(load<N>(factors_ + at)));
      }
      return;
    }
    for (float& factor : factors_) factor = problem_.squares_width ? sum_gain : sum_gain * k_.last_scale;
    if (problem_.squares_width == 0) return;
    for_each_slot(block, [&](Slot slot) JGATHER_INLINE {
      for_each_part(slot, [&](auto lanes, int64_t at, auto x) JGATHER_INLINE {
        store<lanes()>(slot.value + at, x * factor_of(load<lanes()>(job_.squares + slot.row * width_ + at)));
      });
    });
  }

  template <typename Term>
  JGATHER_INLINE float total_of(Slot slot, Term term) const {
    constexpr int N = kLanes<float>;
    Vector<float, N> totals[kSquareLanes / N] = {};
    for (int64_t at = 0; at < layout_.stride; at += kSquareLanes) {
      for (int k = 0; k < kSquareLanes / N; ++k)
        totals[k] += term(load<N>(slot.value + at + k * N) * slot.factor);
    }
    Vector<float, 4> quarters[4];
    __builtin_memcpy(quarters, totals, sizeof(quarters));
    const auto four = (quarters[0] + quarters[2]) + (quarters[1] + quarters[3]);
    return (four[0] + four[2]) + (four[1] + four[3]);
  }

  JGATHER_INLINE float sum_of_squares(Slot slot) const {
    return total_of(slot, [](auto x) JGATHER_INLINE { return x * x; });
  }

  // Fetches the rows of later slots on the way.
  template <typename Step>
  JGATHER_INLINE void finish(Range block, Step step) {
    for_each_slot(block, [&](Slot slot) JGATHER_INLINE {
      if (slot.number + ahead_ < slots_.end) fetch(slot.number + ahead_);
      step(slot);
    });
  }

  __attribute__((noinline)) void use(Range block) {
    auto* const results = reinterpret_cast<float*>(job_.output);
    if (problem_.has_target()) {
      for_dtype(problem_.target_dtype, [&](auto type) JGATHER_INLINE {
        update(block, reinterpret_cast<decltype(type)*>(job_.output));
      });
    } else if (problem_.operation == RowOperation::kSquares) {
      finish(block, [&](Slot slot) JGATHER_INLINE { results[slot.number] = sum_of_squares(slot); });
    } else if (problem_.operation == RowOperation::kFlaws) {
      finish(block, [&](Slot slot) JGATHER_INLINE {
        results[slot.number] = total_of(slot, [](auto x) JGATHER_INLINE { return x * 0; }) != 0;
      });
    } else {
      finish(block, [&](Slot slot) JGATHER_INLINE {
        for_each_part(slot, [&, factor = slot.factor](auto lanes, int64_t at, auto x) JGATHER_INLINE {
          store<lanes()>(results + slot.number * width_ + at, x * factor);
        });
      });
    }
  }

  template <typename T>
  JGATHER_INLINE void update(Range block, T* table) {
    const float decay = k_.decay, gain = k_.gain;
    if (problem_.target_width < width_) {
      return finish(block, [&](Slot slot) JGATHER_INLINE {
        store<1>(table + slot.row,
                 decay * load<1>(table + slot.row) + gain * (sum_of_squares(slot) / width_));
      });
    }
    const auto replace = [&](auto rule) JGATHER_INLINE {
      finish(block, [&](Slot slot) JGATHER_INLINE {
        for_each_part(slot, [&, factor = slot.factor](auto lanes, int64_t column, auto x) JGATHER_INLINE {
          const int64_t at = slot.row * width_ + column;
          store<lanes()>(table + at, rule(lanes, at, load<lanes()>(table + at), x * factor));
        });
      });
    };
    if constexpr (kIsHalf<T>) {
      if (problem_.is_stochastic && k_.seed) {
        return replace([&](auto lanes, int64_t at, auto old, auto x)
                           JGATHER_INLINE { return round_stochastically<T, lanes()>(old + x, at, k_.seed); });
      }
    }
    // An addition has a decay and a gain of 1.
    const bool is_squared = problem_.operation == RowOperation::kDecaySquares;
    const float least = problem_.operation == RowOperation::kAdd ? 0 : FLT_MIN;
    replace([&](auto, int64_t, auto old, auto x)
                JGATHER_INLINE { return flushed(decay * old + gain * (is_squared ? x * x : x), least); });
  }

  const RowJob& job_;
  const RowProblem problem_;
  const Coefficients k_;
  const RoomLayout layout_;
  const Range slots_;
  const int64_t width_;
  const int64_t momentum_bytes_;
  const int64_t target_bytes_;
  const int64_t ahead_;  // How many slots before their use rows are fetched.
  float* const values_;
  float factors_[RoomLayout::kMostSlots] = {};
};

}  // namespace

template <>
void visit_slots<ThisInstructionSet>(const RowJob& job, Range slots, const RoomLayout& layout, float* room) {
  SlotVisitor visitor(job, layout, room, slots);
  for_dtype(job.problem.source_dtype, [&](auto type) { visitor.visit<decltype(type)>(); });
}

}  // namespace jgather
