// Runs a program: shares its parts among threads, and merges their outputs.
#include <algorithm>
#include <cstring>
#include <limits>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "common/drift.h"
#include "program.h"
#include "set_aside.h"

namespace jgather::programs {
namespace {

// As XLA does. `Threads::for_each` puts the mode back.
void flush_subnormals() {
#if defined(__x86_64__)
  constexpr unsigned kFlushResultsAndOperands = 0x8040;
  _mm_setcsr(_mm_getcsr() | kFlushResultsAndOperands);
#elif defined(__aarch64__)
  constexpr uint64_t kFlushToZero = 1 << 24;
  uint64_t control;
  __asm__ volatile("mrs %0, fpcr" : "=r"(control));
  __asm__ volatile("msr fpcr, %0" : : "r"(control | kFlushToZero));
#endif
}

template <typename T>
void fill_with_extreme(char* table, int64_t count, bool is_lowest) {
  using Limits = std::numeric_limits<T>;
  const T highest = Limits::has_infinity ? Limits::infinity() : Limits::max();
  const T lowest = Limits::has_infinity ? -highest : Limits::lowest();
  std::fill_n(reinterpret_cast<T*>(table), count, is_lowest ? lowest : highest);
}

void fill_with_identity(const Output& output, char* table) {
  if (output.bytes() == 0) return;
  if (output.reduction == Reduction::kSum) {
    std::memset(table, 0, output.bytes());
    return;
  }
  constexpr void (*kFills[])(char*, int64_t, bool) = {
      fill_with_extreme<float>,    fill_with_extreme<double>,  fill_with_extreme<int32_t>,
      fill_with_extreme<uint32_t>, fill_with_extreme<int64_t>, fill_with_extreme<uint64_t>};
  kFills[static_cast<int>(output.type)](table, output.rows * output.width,
                                        output.reduction == Reduction::kMax);
}

void fill_uniforms(const Program& program, const void* const* inputs, char* registers) {
  for (const Uniform& uniform : program.uniforms) {
    const auto fill = [&](auto value) {
      if (uniform.input >= 0)
        value = static_cast<const decltype(value)*>(inputs[uniform.input])[uniform.element_or_bits];
      std::fill_n(reinterpret_cast<decltype(value)*>(registers), kUniformLanes, value);
    };
    if (uniform.type == Type::kUint64) {
      fill(static_cast<uint64_t>(uniform.element_or_bits));
    } else {
      fill(static_cast<uint32_t>(uniform.element_or_bits));
    }
    registers += kUniformLanes * program.lane_bytes;
  }
}

class Job {
 public:
  Job(const Program& program, const void* const* inputs, char* const* outputs, Scratch& scratch)
      : program_(program),
        inputs_(inputs),
        outputs_(outputs),
        blocks_(ceil_div(program.edges, kBlockEdges)),
        parts_(std::min(program.parts, blocks_)) {
    const int64_t threads = std::min(program.max_threads, parts_);
    const int64_t most_edges = ceil_div(blocks_, parts_) * kBlockEdges;
    stretch_ = program.record_floats == 0 ? INT64_MAX : stretch_for(most_edges);
    registers_ = scratch.take_slots(threads, program.register_bytes);
    records_ = scratch.take_slots(threads, most_edges / stretch_ * program.record_floats * 4);
    for (const Output& output : program.outputs) {
      const int64_t copies = output.reduction == Reduction::kNone ? 0 : parts_ - 1 + output.is_rounded;
      copies_.push_back(scratch.take_slots(copies, output.bytes()));
    }
  }

  void run(const Machine& machine) const {
    machine.threads.for_each(parts_, [this](int64_t part, int64_t thread) { run_part(part, thread); });
    merge(machine);
  }

 private:
  char* table_of(size_t output, int64_t part) const {
    const int64_t copy = part - 1 + program_.outputs[output].is_rounded;
    return copy < 0 ? outputs_[output] : copies_[output][copy];
  }

  void run_part(int64_t part, int64_t thread) const {
    flush_subnormals();
    std::vector<char*> tables(outputs_, outputs_ + program_.outputs.size());
    for (size_t i = 0; i < tables.size(); ++i) {
      if (program_.outputs[i].reduction == Reduction::kNone) continue;
      tables[i] = table_of(i, part);
      fill_with_identity(program_.outputs[i], tables[i]);
    }
    Block block{registers_[thread], inputs_, tables.data(), nullptr, 0, 0, -1};
    std::memset(block.registers, 0, program_.register_bytes);
    fill_uniforms(program_, inputs_, block.registers);

    Range edges = Range{0, blocks_}.part(part, parts_) * kBlockEdges;
    edges.end = std::min(edges.end, program_.edges);
    block.records = reinterpret_cast<float*>(records_[thread]);
    for (int64_t begin = edges.begin; begin < edges.end;) {
      const Range stretch{begin, begin + std::min(stretch_, edges.end - begin)};
      const int64_t pick = stretch.size() == stretch_ ? pick_in(stretch, edges) : -1;
      for (; begin < stretch.end; begin += kBlockEdges) {
        block.first = begin;
        block.count = std::min<int64_t>(kBlockEdges, edges.end - begin);
        block.picked = begin <= pick && pick < begin + kBlockEdges ? pick - begin : -1;
        for (const Step& step : program_.steps) step.loop(step, block);
        if (block.picked >= 0) block.records += program_.record_floats;
      }
    }
    add_back(program_, reinterpret_cast<float*>(records_[thread]), edges.size() / stretch_, tables.data());
  }

  void merge(const Machine& machine) const {
    constexpr int64_t kPieceBytes = 16 << 10;  // Stays in the first cache while each copy is added.
    struct Piece {
      size_t output;
      int64_t offset;
    };
    std::vector<Piece> pieces;
    int64_t bytes = 0;
    for (size_t i = 0; i < program_.outputs.size(); ++i) {
      const Output& output = program_.outputs[i];
      if (output.reduction == Reduction::kNone || (parts_ == 1 && !output.is_rounded)) continue;
      for (int64_t offset = 0; offset < output.bytes(); offset += kPieceBytes) pieces.push_back({i, offset});
      bytes += output.bytes() * parts_;
    }
    machine.threads.for_bytes(bytes).for_each(pieces.size(), [&](int64_t task, int64_t) {
      const auto [index, offset] = pieces[task];
      const Output& output = program_.outputs[index];
      const Merge combine = for_instruction_set(machine.instructions, [&](auto set) {
        return find_merge<decltype(set)>(output.reduction, output.type);
      });
      const int64_t count = std::min(kPieceBytes, output.bytes() - offset) / bytes_of(output.type);
      char* const merged = table_of(index, 0) + offset;
      for (int64_t part = 1; part < parts_; ++part) combine(merged, table_of(index, part) + offset, count);
      if (output.is_rounded) {
        std::copy_n(reinterpret_cast<double*>(merged), count,
                    reinterpret_cast<float*>(outputs_[index] + offset / 2));
      }
    });
  }

  const Program& program_;
  const void* const* const inputs_;
  char* const* const outputs_;
  const int64_t blocks_;
  const int64_t parts_;
  int64_t stretch_;
  Slots registers_;            // For each thread.
  Slots records_;              // For each thread.
  std::vector<Slots> copies_;  // Of each output, for the parts that cannot use the output itself.
};

}  // namespace

int64_t scratch_bytes(const Program& program) {
  Scratch scratch;
  const Job job(program, nullptr, nullptr, scratch);
  return std::max<int64_t>(scratch.bytes(), 1);
}

void run(const Program& program, const void* const* inputs, char* const* outputs, const Machine& machine,
         Scratch& scratch) {
  Job(program, inputs, outputs, scratch).run(machine);
}

}  // namespace jgather::programs
