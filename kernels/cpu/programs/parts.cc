#include "parts.h"

#include <algorithm>
#include <cstring>
#include <limits>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "common/drift.h"
#include "set_aside.h"

namespace jgather::programs {
namespace {

constexpr int64_t kSpanBytes = 16 << 10;  // Stays in the first cache while each copy is added.
constexpr int64_t kFewestHalved = 8;      // Parts, for two chains.

template <typename T>
void fill_with_extreme(char* table, int64_t count, bool is_lowest) {
  using Limits = std::numeric_limits<T>;
  const T highest = Limits::has_infinity ? Limits::infinity() : Limits::max();
  const T lowest = Limits::has_infinity ? -highest : Limits::lowest();
  std::fill_n(reinterpret_cast<T*>(table), count, is_lowest ? lowest : highest);
}

void fill_with_identity(const Output& output, char* table, Range elements) {
  if (elements.size() == 0) return;
  table += elements.begin * bytes_of(output.type);
  if (output.reduction == Reduction::kSum) {
    std::memset(table, 0, elements.size() * bytes_of(output.type));
    return;
  }
  constexpr void (*kFills[])(char*, int64_t, bool) = {
      fill_with_extreme<float>,    fill_with_extreme<double>,  fill_with_extreme<int32_t>,
      fill_with_extreme<uint32_t>, fill_with_extreme<int64_t>, fill_with_extreme<uint64_t>};
  kFills[static_cast<int>(output.type)](table, elements.size(), output.reduction == Reduction::kMax);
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

int64_t copy_bytes(const Program& program) {
  int64_t bytes = 0;
  for (const Output& output : program.outputs) {
    if (output.reduction != Reduction::kNone) bytes += output.bytes();
  }
  return bytes;
}

// A copy for every part spares the threads from waiting for each other.
int64_t copies_for(const Program& program, int64_t later_parts, int64_t chains, int64_t threads) {
  constexpr int64_t kNegligibleBytes = 256 << 10;
  const int64_t bytes = copy_bytes(program);
  if (later_parts < 2 * threads || bytes <= kNegligibleBytes / (later_parts + 1)) return later_parts;
  return threads + (threads > chains);  // Threads that share a chain may finish out of turn.
}

}  // namespace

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

void map_pages(const std::vector<Memory>& all, const Threads& threads) {
  constexpr int64_t kPage = 4 << 10;
  std::vector<Memory> pieces;
  for (const auto& [data, bytes] : all) {
    for (int64_t at = 0; bytes >= kTaskBytes && at < bytes; at += kTaskBytes)
      pieces.push_back({data + at, std::min(kTaskBytes, bytes - at)});
  }
  threads.for_each(pieces.size(), [&](int64_t piece, int64_t) {
    for (int64_t at = 0; at < pieces[piece].bytes; at += kPage) pieces[piece].data[at] = 0;
  });
}

Parts::Parts(const Program& program, const void* const* inputs, char* const* outputs, int64_t threads,
             Scratch& scratch)
    : program_(program),
      inputs_(inputs),
      outputs_(outputs),
      group_edges_(program.edges / program.groups),
      blocks_(ceil_div(group_edges_, kBlockEdges)),
      count_(count_for(program)),
      per_group_(count_ / program.groups),
      per_chain_(program.groups == 1 && count_ >= kFewestHalved && count_ % 2 == 0 ? count_ / 2 : per_group_),
      copies_(copies_for(program, later_parts(), chains(), threads)),
      copy_of_(count_),
      has_registers_(threads) {
  for (int64_t part = 0; part < count_; ++part) copy_of_[part] = part - ceil_div(part, per_chain_);
  const int64_t most_edges = most_blocks() * kBlockEdges;
  stretch_ = program.record_floats == 0 ? INT64_MAX : stretch_for(most_edges);
  registers_ = scratch.take_slots(threads, program.register_bytes);
  records_ = scratch.take_slots(count_, most_edges / stretch_ * program.record_floats * 4);
  for (int64_t set = 0; set < chains() + copies_; ++set) {
    for (size_t i = 0; i < program.outputs.size(); ++i) {
      const Output& output = program.outputs[i];
      const bool is_copy =
          output.reduction != Reduction::kNone && (set >= program.groups || output.is_rounded);
      char* const copy = scratch.take<char>(is_copy ? output.bytes() : 0);
      if (!scratch.measuring())
        tables_.push_back(is_copy ? copy : outputs[i] + set % output.tables * output.bytes());
    }
  }
}

int64_t Parts::count_for(const Program& program) {
  return program.groups * std::min(program.parts, ceil_div(program.edges / program.groups, kBlockEdges));
}

char* const* Parts::tables_of(int64_t part) const {
  const int64_t set = needs_copy(part) ? chains() + copy_of_[part] : part / per_chain_;
  return tables_.data() + set * program_.outputs.size();
}

Range Parts::edges_of(int64_t part) const {
  const Range edges = blocks_of(part) * kBlockEdges;
  const int64_t first = part / per_group_ * group_edges_;
  return {first + edges.begin, first + std::min(edges.end, group_edges_)};
}

// It divides once for each stretch, since a short program's block takes no longer than a few divisions.
template <typename Visit>
void Parts::for_each_block(int64_t part, Range blocks, Visit visit) const {
  const Range edges = edges_of(part);
  Block block{};
  block.inputs = inputs_;
  block.outputs = tables_of(part);
  int64_t pick = -1, next_stretch = 0;  // Edges, counted from the part's first.
  for (int64_t at = blocks.begin * kBlockEdges; at < blocks.end * kBlockEdges; at += kBlockEdges) {
    if (at >= next_stretch) {
      const int64_t stretch = at / stretch_, begin = stretch * stretch_;
      const bool is_whole = stretch < edges.size() / stretch_;
      next_stretch = is_whole ? begin + stretch_ : INT64_MAX;
      pick = is_whole ? pick_in({begin, next_stretch}, {0, edges.size()}) : -1;
      block.records = reinterpret_cast<float*>(records_[part]) + stretch * program_.record_floats;
    }
    block.first = edges.begin + at;
    block.count = std::min<int64_t>(kBlockEdges, edges.size() - at);
    block.picked = at <= pick && pick < at + kBlockEdges ? pick - at : -1;
    visit(block);
  }
}

Block Parts::block(int64_t part, int64_t number) const {
  Block found;
  for_each_block(part, {number, number + 1}, [&](const Block& block) { found = block; });
  return found;
}

void Parts::clear(int64_t part, int64_t piece, int64_t pieces) const {
  for (size_t i = 0; i < program_.outputs.size(); ++i) {
    const Output& output = program_.outputs[i];
    if (output.reduction == Reduction::kNone) continue;
    fill_with_identity(output, tables_of(part)[i], Range{0, output.rows * output.width}.part(piece, pieces));
  }
}

std::vector<Memory> Parts::copies_in_memory() const {
  std::vector<Memory> all;
  for (size_t i = 0; i < tables_.size(); ++i) {
    const Output& output = program_.outputs[i % program_.outputs.size()];
    if (output.reduction != Reduction::kNone) all.push_back({tables_[i], output.bytes()});
  }
  return all;
}

void Parts::run(int64_t part, Range blocks, int64_t thread, char* terms) {
  char* const registers = registers_[thread];
  if (!has_registers_[thread]) {
    has_registers_[thread] = true;
    std::memset(registers, 0, program_.register_bytes);
    fill_uniforms(program_, inputs_, registers);
  }
  for_each_block(part, blocks, [&](Block& block) {
    block.registers = registers;
    block.terms = terms;
    for (const Step& step : program_.steps) step.loop(step, block);
    if (terms) terms += program_.term_bytes;
  });
}

void Parts::run_whole(int64_t part, int64_t thread) {
  flush_subnormals();
  run(part, {0, blocks_in(part)}, thread);
  add_back(part, {0, program_.rows});
}

void Parts::add_back(int64_t part, Range rows) const {
  programs::add_back(program_, reinterpret_cast<float*>(records_[part]), edges_of(part).size() / stretch_,
                     rows, tables_of(part));
}

void Parts::merge_one(int64_t part, bool clears, InstructionSet instructions) const {
  for (const Span span : spans_to_merge()) merge(span, part - part % per_chain_, part, clears, instructions);
}

void Parts::finish(const Machine& machine) const {
  const std::vector<Span> spans = spans_to_merge();
  const int64_t tables = share_copies() ? chains() : count_;
  machine.threads.for_bytes(spans.size() * kSpanBytes * tables)
      .for_each(spans.size() * program_.groups, [&](int64_t task, int64_t) {
        flush_subnormals();
        const Span span = spans[task % spans.size()];
        const int64_t group = task / spans.size(), first = group * per_group_;
        for (int64_t head = first; head < first + per_group_; head += per_chain_) {
          for (int64_t part = head + 1; !share_copies() && part < head + per_chain_; ++part)
            merge(span, head, part, false, machine.instructions);
          if (head > first) merge(span, first, head, false, machine.instructions);
        }
        if (program_.outputs[span.output].is_rounded) round(span, group);
      });
}

std::vector<Parts::Span> Parts::spans_to_merge() const {
  std::vector<Span> spans;
  for (size_t i = 0; i < program_.outputs.size(); ++i) {
    const Output& output = program_.outputs[i];
    if (output.reduction == Reduction::kNone || (per_group_ == 1 && !output.is_rounded)) continue;
    for (int64_t offset = 0; offset < output.bytes(); offset += kSpanBytes)
      spans.push_back({i, offset, std::min(kSpanBytes, output.bytes() - offset)});
  }
  return spans;
}

void Parts::merge(Span span, int64_t into, int64_t part, bool clears, InstructionSet instructions) const {
  static const char kZeros[kSpanBytes] = {};
  const Output& output = program_.outputs[span.output];
  char* const copy = tables_of(part)[span.output] + span.offset;
  // Where edges come in the order of their rows, a part leaves most of its copy as it was.
  if (output.reduction == Reduction::kSum && std::memcmp(copy, kZeros, span.bytes) == 0) return;
  const Merge combine = for_instruction_set(
      instructions, [&](auto set) { return find_merge<decltype(set)>(output.reduction, output.type); });
  const int64_t count = span.bytes / bytes_of(output.type);
  combine(tables_of(into)[span.output] + span.offset, copy, count);
  if (clears) fill_with_identity(output, copy, {0, count});
}

void Parts::round(Span span, int64_t group) const {
  const char* const sums = tables_of(group * per_group_)[span.output] + span.offset;
  char* const table = outputs_[span.output] + group * program_.outputs[span.output].given_table_bytes();
  std::copy_n(reinterpret_cast<const double*>(sums), span.bytes / sizeof(double),
              reinterpret_cast<float*>(table + span.offset / 2));
}

}  // namespace jgather::programs
