// Random edge programs on wild ids and wild bits, and the same programs with words changed at random. Each
// must be refused, or else stay inside its arrays and give the same bits however it is run.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "harness.h"
#include "programs/decoded.h"

namespace jgather::programs {
namespace {

using Words = std::vector<int64_t>;

struct Kind {
  Form form;
  int types;
};

constexpr Kind kKinds[] = {
#define JGATHER_KIND(name, form, types) {Form::k##form, k##types},
    JGATHER_INSTRUCTIONS(JGATHER_KIND)
#undef JGATHER_KIND
};
constexpr int kKindCount = sizeof(kKinds) / sizeof(Kind);

// Writes a valid program. Each round reads fresh rows, applies one instruction, and writes its result out.
class Author {
 public:
  explicit Author(std::mt19937_64& random) : random_(random), edges_(pick({1, 7, 128, 300, 300, 2500})) {}

  Words write(int64_t first_opcode) {
    for (int64_t round = 0; round < 4; ++round) add_round((first_opcode + round) % kKindCount);
    const int64_t inputs = inputs_.size();
    const int64_t groups = std::gcd(edges_, pick({1, 1, 2, 15, 7}));
    Words words{edges_, groups, pick({1, 1, 2, 5, 12}), kMaxThreads, kRegisters, inputs, output_count_,
                2,      length_};
    const Words uniforms{int(Type::kUint32), 0, 0, int(is_wide_ ? Type::kUint64 : Type::kUint32), -1,
                         int64_t(random_())};
    for (const Words& section : {inputs_, outputs_, uniforms, code_})
      words.insert(words.end(), section.begin(), section.end());
    return words;
  }

  // For each output, whether every processor must give the same bits.
  const std::vector<bool>& portable() const { return portable_; }

 private:
  static constexpr int64_t kIds = kMaxColumns, kRegisters = 2 * kMaxColumns + 1;

  // Never twice among one call's arguments, whose order differs between processors.
  int64_t pick(std::initializer_list<int64_t> options) { return options.begin()[random_() % options.size()]; }

  Type pick_type(int types) {
    for (;;) {
      if (const int type = random_() % kTypeCount; types >> type & 1) return Type(type);
    }
  }

  static Words run_of(int64_t first, int64_t count) {
    Words registers;
    for (int64_t i = 0; i < count; ++i) registers.push_back(first + i);
    return registers;
  }

  void add(Opcode opcode, Type type, const Words& results, const Words& operands, const Words& access = {}) {
    const Words head{int(opcode), int(type), int64_t(results.size()), int64_t(operands.size())};
    for (const Words& section : {head, results, operands, access})
      code_.insert(code_.end(), section.begin(), section.end());
    is_wide_ |= bytes_of(type) == 8;
    ++length_;
  }

  int64_t add_input(int64_t rows, int64_t width, Type type) {
    inputs_.push_back(rows * width * bytes_of(type));
    return inputs_.size() - 1;
  }

  int64_t add_output(int64_t reduction, Type type, int64_t rows, int64_t width, bool is_rounded = false) {
    outputs_.insert(outputs_.end(), {reduction, int(type), rows, width, is_rounded});
    return output_count_++;
  }

  void add_round(int64_t number) {
    const Opcode opcode = Opcode(number);
    const Form form = kKinds[number].form;
    const Type type = pick_type(kKinds[number].types);
    if (form == Form::kRowLoop || needs_row_loop(opcode)) return add_row_round(opcode, form, type);
    const bool moves = meets_array(form);
    const bool is_scaled = opcode == Opcode::scatter_scaled;
    const int64_t columns = is_scaled ? pick({4, 8, 16})
                            : moves   ? pick({1, 2, 3, 4, 5, 8, 16})
                                      : 4,
                  column = pick({0, 0, 3});
    const int64_t width = column + columns + pick({0, 0, 1}), rows = pick({1, 3, 40});
    const Words row = run_of(0, columns), others = run_of(kIds + 1, columns);
    add(Opcode::read, Type::kUint32, {kIds}, {}, {add_input(edges_, 1, Type::kUint32), 1, 0, 0});
    if (form == Form::kGather) {
      add(opcode, type, row, {kIds},
          {add_input(rows + 2, width, type), width, column + pick({0, 1, 2 * width}), 0});
    } else {
      add(Opcode::read, type, row, {}, {add_input(edges_, width, type), width, column, 0});
    }
    Words operands = row, stored = row;
    Type stored_type = type;
    if (form == Form::kScatter) {
      const int64_t height = pick({0, rows, rows, rows, 3000});
      if (is_scaled)
        add(Opcode::read, Type::kUint32, {kIds + 1}, {}, {add_input(edges_, 1, Type::kUint32), 1, 0, 0});
      const Words first = is_scaled ? Words{kIds, kIds + 1, 1, 0} : Words{pick({kIds, kIds, kIds, -1})};
      operands.insert(operands.begin(), first.begin(), first.end());
      const int64_t reduction = opcode == Opcode::scatter ? pick({1, 1, 2, 3}) : 1;
      add(opcode, type, {}, operands,
          {add_output(reduction, type, height, width), width, column + pick({0, 0, width}), 2 * is_scaled});
    } else if (form == Form::kMatmul) {
      add(opcode, type, stored = others, row, {add_input(columns, width, type), width, column, columns});
    } else if (form == Form::kContract) {
      operands.insert(operands.end(), row.rbegin(), row.rend());
      add(opcode, type, {}, operands,
          {add_output(1, Type::kFloat64, columns, width, random_() % 2), width, column, columns});
    } else if (!moves) {
      operands.resize(operand_count(form));
      // Its factor is a float64. Half of a narrower register would be left from the thread's last block.
      if (form == Form::kScale) {
        add(Opcode::read, Type::kFloat64, {1}, {}, {add_input(edges_, 1, Type::kFloat64), 1, 0, 0});
      }
      for (int64_t& operand : operands) operand = random_() % 3 ? operand : pick({-1, -2});
      add(opcode, type, stored = {kIds + 1}, operands);
      stored_type = result_type(opcode, form, type);
    }
    write_out(stored, stored_type);
    // C libraries differ in the last bits of float64, and a wild factor makes `scale` overflow.
    const bool calls_library = opcode >= Opcode::sin && opcode <= Opcode::pow && type == Type::kFloat64;
    portable_.resize(output_count_, !calls_library && opcode != Opcode::scale);
  }

  void add_row_round(Opcode opcode, Form form, Type type) {
    const int64_t length = pick({1, 5, 32, 64, 100, 130}), column = pick({0, 0, 3}), rows = pick({1, 3, 40});
    const int64_t width = column + length + pick({0, 0, 1});
    for (const int64_t ids : {kIds, kIds + 1}) {
      add(Opcode::read, Type::kUint32, {ids}, {}, {add_input(edges_, 1, Type::kUint32), 1, 0, 0});
    }
    add(Opcode::read, type, {1}, {}, {add_input(edges_, 1, type), 1, 0, 0});
    add(Opcode::along_rows, Type::kInt32, {}, {}, {length, pick({3, 24, 32, 64, 128}), 3});
    if (form == Form::kSpread) {
      add(opcode, type, {0}, {1});
    } else if (form == Form::kGather) {
      const int64_t ids = pick({kIds, kIds, -1});
      add(opcode, type, {0}, {ids}, {add_input(rows + 2, width, type), width, column + pick({0, width}), 0});
    } else {
      add(Opcode::read_row, type, {0}, {}, {add_input(edges_, width, type), width, column, 0});
    }
    add(Opcode::copy, bytes_of(type) == 8 ? Type::kUint64 : Type::kUint32, {2}, {0});
    if (form == Form::kScatter) {
      const Words operands = random_() % 2 ? Words{kIds, 2} : Words{pick({kIds, -1}), kIds + 1, 0, 2};
      const int64_t reduction = pick({1, 1, 2, 3}), height = pick({0, rows, rows, rows});
      add(opcode, type, {}, operands,
          {add_output(reduction, type, height, width), width, column + pick({0, 0, width}), 0});
    } else if (form == Form::kFold) {
      add(opcode, type, {3}, {2});
      write_out({3}, type);
    } else {
      add(Opcode::store_row, type, {}, {2}, {add_output(0, type, edges_, length), length, 0, 0});
    }
    portable_.resize(output_count_, true);
  }

  // A float goes out as a maximum, where its NaNs can be told apart from its other bits.
  void write_out(Words registers, Type type) {
    const int64_t count = registers.size();
    if (type == Type::kFloat32 || type == Type::kFloat64) {
      add(Opcode::edge, Type::kInt32, {kIds}, {});
      registers.insert(registers.begin(), kIds);
      add(Opcode::scatter, type, {}, registers, {add_output(2, type, edges_, count), count, 0, 0});
    } else {
      add(Opcode::store, type, {}, registers, {add_output(0, type, edges_, count), count, 0, 0});
    }
  }

  static Type result_type(Opcode opcode, Form form, Type type) {
    if (opcode == Opcode::floor_to_int32) return Type::kInt32;
    if (form == Form::kCast) return Type(int(opcode) - int(Opcode::to_float32));
    return form == Form::kComparison || opcode == Opcode::to_float16 ? Type::kUint32 : type;
  }

  std::mt19937_64& random_;
  const int64_t edges_;
  Words inputs_, outputs_, code_;
  int64_t output_count_ = 0, length_ = 0;
  std::vector<bool> portable_;
  bool is_wide_ = false;
};

// Any input may be read as ids, so each is wild ids, runs, good ids, ordinary numbers or any bits at all.
Bytes wild_input(std::mt19937_64& random, int64_t bytes) {
  const int kind = random() % 6;
  if (kind == 0) return random_numbers(random, bytes, 4);
  std::vector<int32_t> words = wild_ids(random, bytes / 4 + 1, 40);
  for (size_t i = 1; i < words.size(); ++i) {
    if (kind == 1) words[i] = random();
    if (kind == 2 && random() % 20) words[i] = words[i - 1];
    if (kind == 4) words[i] = random() % 3;
    if (kind == 3) {
      const int exponent = random() % 30 - 40;
      const float number = std::ldexp(int32_t(random()), exponent);
      std::memcpy(&words[i], &number, sizeof(number));
    }
  }
  const Bytes all = as_bytes(words);
  return Bytes(all.begin(), all.begin() + bytes);
}

std::vector<Bytes> results_of(const Words& words, const std::vector<Bytes>& inputs,
                              InstructionSet instructions, int64_t thread_count) {
  Program program;
  require(decode(words.data(), words.size(), instructions, program).empty(), "a program suits every machine");
  std::vector<const void*> input_data;
  for (const Bytes& input : inputs) input_data.push_back(input.data());
  std::vector<Bytes> outputs;
  for (const Output& output : program.outputs) outputs.emplace_back(output.given_bytes());
  std::vector<char*> output_data;
  for (Bytes& output : outputs) output_data.push_back(reinterpret_cast<char*>(output.data()));
  Bytes spare(scratch_bytes(program), 0xff);
  Scratch scratch(spare.data());
  std::vector<std::thread> pool;
  const Threads threads(std::min(thread_count, program.max_threads),
                        [&](std::function<void()> task) { pool.emplace_back(task); });
  run(program, input_data.data(), output_data.data(), {threads, instructions}, scratch);
  for (std::thread& thread : pool) thread.join();
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Output& output = program.outputs[i];
    if (output.type == Type::kFloat32 || output.is_rounded) {
      make_nans_equal(outputs[i], Dtype::kFloat32);
    } else if (output.type == Type::kFloat64) {
      make_nans_equal(outputs[i], Dtype::kFloat64);
    }
  }
  return outputs;
}

// A program counts subnormal numbers as zeros, and one that it only passes on may come out as either.
template <typename T>
void flush_subnormals(Bytes& output) {
  T* const numbers = reinterpret_cast<T*>(output.data());
  std::transform(numbers, numbers + output.size() / sizeof(T), numbers,
                 [](T x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(T(0), x) : x; });
}

void print_output_digest(const Output& output, Bytes result, int64_t call) {
  if (output.type == Type::kFloat32 || output.is_rounded) {
    flush_subnormals<float>(result);
  } else if (output.type == Type::kFloat64) {
    flush_subnormals<double>(result);
  }
  print_digest(result, Dtype::kBytes, call);
}

// False if the program is refused, or is too large to try.
bool check(std::mt19937_64& random, const Words& words, bool compares, int64_t call,
           const std::vector<bool>& portable = {}) {
  Program program;
  if (!decode(words.data(), words.size(), InstructionSet::kBaseline, program).empty()) return false;
  int64_t bytes = scratch_bytes(program) + program.edges;
  for (const int64_t input : program.input_bytes) bytes += input;
  for (const Output& output : program.outputs) bytes += output.bytes();
  if (!compares && bytes > 16 << 20) return false;
  std::vector<Bytes> inputs;
  for (const int64_t input : program.input_bytes) inputs.push_back(wild_input(random, input));
  const InstructionSet best = best_instruction_set(), middle = std::min(InstructionSet::kAvx2, best);
  if (!compares) {
    results_of(words, inputs, call % 2 ? best : InstructionSet::kBaseline, call % 3 ? 1 : 4);
    return true;
  }
  const std::vector<Bytes> expected = results_of(words, inputs, InstructionSet::kBaseline, 1);
  require(results_of(words, inputs, middle, 2) == expected, "2 threads give the bits of one", call);
  const int64_t many = call % 16 < 2 ? kMaxThreads : 5;  // Threads are slow to start.
  require(results_of(words, inputs, best, many) == expected, "many give the bits of one", call);
  for (size_t i = 0; i < portable.size(); ++i) {
    if (portable[i]) print_output_digest(program.outputs[i], expected[i], call);
  }
  return true;
}

Words damaged(std::mt19937_64& random, Words words) {
  int64_t& word = words[random() % words.size()];
  const uint64_t old = word;
  const uint64_t values[] = {old + 1,   old - 1,    old * 2,    0,     random() % 80,
                             INT32_MAX, 1ull << 32, 1ull << 63, ~0ull, random()};
  word = values[random() % 10];
  if (random() % 20 == 0) words.resize(random() % words.size());
  return Words(words.begin(), words.end());
}

// Two threads ask for more programs than are kept.
void check_kept_programs(std::mt19937_64& random) {
  const Words words = Author(random).write(0);
  const auto with_threads = [&](int64_t more) {
    Words other = words;
    other[3] = 1 + more;
    const auto decoded = find_or_decode(other.data(), other.size());
    require(decoded->flaw.empty() && decoded->program.max_threads == other[3],
            "a program is found by its words");
    return decoded;
  };
  const auto first = with_threads(0);
  require(with_threads(0) == first, "a program is decoded once");
  const auto ask_for_many = [&] {
    for (int64_t i = 1; i < 100; ++i) with_threads(i);
  };
  std::thread other(ask_for_many);
  ask_for_many();
  other.join();
  require(with_threads(0) != first && first->words.size() == words.size(),
          "an old one lives only while it is used");
}

}  // namespace
}  // namespace jgather::programs

int main() {
  using namespace jgather;
  using namespace jgather::programs;
  std::mt19937_64 random(0);
  constexpr int kPrograms = 600, kDamagedEach = 6;
  int survivors = 0;
  for (int call = 0; call < kPrograms; ++call) {
    Author author(random);
    // Every other program moves rows, for which there are the most loops.
    const int first_move = call % 8 == 1 ? int(Opcode::min_row) : int(Opcode::read);
    const Words words = author.write(call % 2 ? first_move + random() % 4 : call * 2);
    require(check(random, words, true, call, author.portable()), "a valid program is accepted", call);
    for (int i = 0; i < kDamagedEach; ++i) survivors += check(random, damaged(random, words), false, call);
  }
  require(survivors > 0 && survivors < kPrograms * kDamagedEach,
          "some damaged programs run, and some do not");
  check_kept_programs(random);
  std::printf("%d edge programs ran, and %d of %d damaged ones; the rest were refused\n", kPrograms,
              survivors, kPrograms * kDamagedEach);
}
