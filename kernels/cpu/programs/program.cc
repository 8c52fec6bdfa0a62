// Checks a program's words, and turns them into steps.
#include "program.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <utility>

namespace jgather::programs {
namespace {

constexpr int64_t kMaxEdges = INT32_MAX;
constexpr int64_t kMaxParts = 1024;
constexpr int64_t kMaxRegisters = 1 << 16;
constexpr int64_t kMaxArrays = 1 << 12;
constexpr int64_t kMaxRecordFloats = INT32_MAX;
constexpr int64_t kMaxRowLength = 1 << 20;
constexpr int64_t kFarBytes = 2 << 20;  // Of an array that a core's own cache is far from holding.
constexpr int64_t kColumnsAhead = 512;  // Of wide rows. They arrive while the columns before are worked on.
constexpr int64_t kMaxBytes = int64_t{1} << 40;

struct Description {
  const char* name;
  Form form;
  TypeSet types;
};

constexpr Description kDescriptions[] = {
#define JGATHER_DESCRIBE(name, form, types) {#name, Form::k##form, k##types},
    JGATHER_INSTRUCTIONS(JGATHER_DESCRIBE)
#undef JGATHER_DESCRIBE
};

struct Malformed {
  const char* reason;
};

void require(bool holds, const char* reason) {
  if (!holds) throw Malformed{reason};
}

// An instruction whose numbers are in range, but may not fit each other.
struct Instruction {
  Opcode opcode;
  Type type;
  const int64_t* results;
  int64_t result_count;
  const int64_t* operands;
  int64_t operand_count;
  const int64_t* details;  // The words that follow the registers.

  Form form() const { return kDescriptions[static_cast<int>(opcode)].form; }

  // How many of its operands, from the first, are ids.
  int64_t id_count() const {
    if (opcode == Opcode::scatter_row) return operand_count / 2;
    if (opcode == Opcode::scatter_scaled) return details[3];
    return (form() == Form::kScatter || form() == Form::kGather) && operand_count > 0;
  }
};

class Decoder {
 public:
  Decoder(const int64_t* words, int64_t count, InstructionSet instructions, Program& program)
      : next_(words), end_(words + count), instructions_(instructions), program_(program) {}

  void decode() {
    const int64_t words = end_ - next_;
    program_.edges = take(1, kMaxEdges, "the number of edges is out of range");
    program_.groups = take(1, kMaxParts, "the number of groups is out of range");
    require(program_.edges % program_.groups == 0, "its groups do not divide its edges");
    program_.parts = take(1, kMaxParts / program_.groups, "the number of parts is out of range");
    program_.max_threads = take(1, kMaxParts, "the number of threads is out of range");
    registers_ = take(0, kMaxRegisters, "it has too many registers");
    const int64_t inputs = take(0, kMaxArrays, "it has too many inputs");
    const int64_t outputs = take(0, kMaxArrays, "it has too many outputs");
    const int64_t uniforms = take(0, kMaxRegisters, "it has too many uniform registers");
    const int64_t length = length_ = take(0, words, "it ends too soon");
    program_.lane_bytes = 4;
    for (int64_t i = 0; i < inputs; ++i) {
      program_.input_bytes.push_back(take(0, kMaxBytes, "an input's size is out of range"));
    }
    for (int64_t i = 0; i < outputs; ++i) program_.outputs.push_back(take_output());
    for (int64_t i = 0; i < uniforms; ++i) program_.uniforms.push_back(take_uniform());
    std::vector<Instruction> code;
    code.reserve(length);
    for (position_ = 0; position_ < length; ++position_) code.push_back(take_instruction());
    position_ = -1;
    require(next_ == end_, "words follow its last instruction");

    program_.register_bytes = offset_of(registers_);
    // Steps point into these, so they must never move.
    program_.steps.reserve(length);
    const auto count_of = [&](auto is_counted) {
      return std::count_if(code.begin(), code.end(), is_counted);
    };
    program_.accesses.reserve(count_of([](const Instruction& x) { return meets_array(x.form()); }));
    program_.register_lists.reserve(words);
    program_.id_registers.reserve(words);
    program_.row_loops.reserve(count_of([](const Instruction& x) { return x.form() == Form::kRowLoop; }));
    program_.row_steps.reserve(program_.row_loops.capacity() ? length : 0);
    for (position_ = 0; position_ < length; ++position_) add_step(code[position_]);
    position_ = -1;
    place_terms();
  }

  int64_t position() const { return position_; }

 private:
  int64_t take(int64_t least, int64_t most, const char* otherwise) {
    require(next_ < end_, "it ends too soon");
    require(least <= *next_ && *next_ <= most, otherwise);
    return *next_++;
  }

  Type take_type(TypeSet types) {
    const Type type = static_cast<Type>(take(0, kTypeCount - 1, "there is no such type"));
    if (has(types, type)) return type;
    const Type bits = bytes_of(type) == 8 ? Type::kUint64 : Type::kUint32;
    require(bytes_of(type) >= 4 && has(types, bits), "a type does not fit its use");
    return bits;
  }

  Output take_output() {
    Output output;
    output.reduction = static_cast<Reduction>(take(0, 3, "there is no such reduction"));
    const bool is_stored = output.reduction == Reduction::kNone;
    output.type = take_type(is_stored ? kStored : kNumbers);
    output.rows = take(0, kMaxEdges, "an output has too many rows");
    output.width = take(0, kMaxBytes / 8 / std::max<int64_t>(output.rows, 1), "an output is too large");
    output.is_rounded = take(0, output.type == Type::kFloat64, "only float64 can be rounded");
    require(!is_stored || output.rows == program_.edges, "a stored output needs a row for each edge");
    output.tables = is_stored ? 1 : program_.groups;
    output.first_row = std::exchange(program_.rows, program_.rows + output.rows);
    return output;
  }

  Uniform take_uniform() {
    Uniform uniform;
    uniform.type = take_type(kUnsigned);
    program_.lane_bytes = std::max<int64_t>(program_.lane_bytes, bytes_of(uniform.type));
    uniform.input = take(-1, program_.input_bytes.size() - 1, "there is no such input");
    uniform.element_or_bits = uniform.input < 0 ? take(INT64_MIN, INT64_MAX, "")
                                                : take(0, elements_of(uniform.input, uniform.type) - 1,
                                                       "a uniform register reads outside its input");
    return uniform;
  }

  Instruction take_instruction() {
    Instruction instruction{};
    const int64_t opcode = take(0, std::size(kDescriptions) - 1, "there is no such opcode");
    instruction.opcode = static_cast<Opcode>(opcode);
    instruction.type = take_type(kDescriptions[opcode].types);
    if (bytes_of(instruction.type) == 8 || needs_wide_lanes(instruction.opcode)) program_.lane_bytes = 8;
    instruction.result_count = take(0, kMaxColumns, "it has too many results");
    instruction.operand_count = take(0, kMaxRegisters, "it has too many operands");
    const Form form = instruction.form();
    instruction.results = take_registers(instruction.result_count, 0);
    const bool needs_lanes =
        instruction.opcode == Opcode::gather || instruction.opcode == Opcode::scatter_scaled;
    const int64_t may_be_uniform = form >= Form::kUnary ? instruction.operand_count
                                   : needs_lanes        ? 0
                                                        : instruction.id_count();
    instruction.operands = take_registers(may_be_uniform, -int64_t(program_.uniforms.size()));
    take_registers(instruction.operand_count - may_be_uniform, 0);
    instruction.details = next_;
    if (form == Form::kRowLoop) {
      take(1, kMaxRowLength, "its rows' length is out of range");
      take(1, kBlockEdges, "its pieces do not fit a register");
      take(0, length_ - position_ - 1, "it ends inside a loop");
    } else if (meets_array(form)) {
      const bool writes = form == Form::kStore || form == Form::kScatter || form == Form::kContract;
      const int64_t arrays = writes ? program_.outputs.size() : program_.input_bytes.size();
      take(0, arrays - 1, "there is no such array");
      take(1, kMaxBytes, "its width is out of range");
      take(0, kMaxBytes, "its column is out of range");
      take(0, instruction.operand_count, "it has more factors than operands");
    }
    return instruction;
  }

  const int64_t* take_registers(int64_t count, int64_t least) {
    const int64_t* const first = next_;
    for (int64_t i = 0; i < count; ++i) take(least, registers_ - 1, "there is no such register");
    return first;
  }

  static bool has(TypeSet types, Type type) { return types >> static_cast<int>(type) & 1; }

  int64_t elements_of(int64_t input, Type type) const { return program_.input_bytes[input] / bytes_of(type); }

  static int64_t rows_within(int64_t elements, const Access& access) {
    const int64_t spare = elements - access.column - access.columns;
    return spare < 0 ? 0 : std::min(spare / access.width + 1, kMaxEdges);
  }

  uint32_t offset_of(int64_t number) const {
    const int64_t uniform_bytes = kUniformLanes * program_.lane_bytes;
    if (number < 0) return (-1 - number) * uniform_bytes;
    return program_.uniforms.size() * uniform_bytes +
           number * (kBlockEdges * program_.lane_bytes + kRegisterPadding);
  }

  const uint32_t* list_of(const int64_t* numbers, int64_t count) {
    std::vector<uint32_t>& lists = program_.register_lists;
    for (int64_t i = 0; i < count; ++i) lists.push_back(offset_of(numbers[i]));
    return lists.data() + lists.size() - count;
  }

  template <typename Find>
  auto for_this_machine(Find find) const {
    return for_instruction_set(instructions_, find);
  }

  void add_step(const Instruction& instruction) {
    const Opcode opcode = instruction.opcode;
    const Form form = instruction.form();
    const bool is_in_loop = left_in_loop_ > 0;
    left_in_loop_ -= is_in_loop;
    require(form >= Form::kUnary || needs_row_loop(opcode) == is_in_loop,
            is_in_loop ? "it cannot be in a loop along the rows" : "it must be in a loop along the rows");
    Step& step = (is_in_loop ? program_.row_steps : program_.steps).emplace_back();
    int uniforms = 0;
    for (int64_t i = 0; i < std::min<int64_t>(instruction.operand_count, 4); ++i) {
      step.operands[i] = offset_of(instruction.operands[i]);
      step.advances[i] = instruction.operands[i] < 0 ? 0 : kUniformLanes;
      uniforms |= (instruction.operands[i] < 0) << i;
    }
    if (meets_array(form)) return add_access(instruction, step);
    require(instruction.operand_count == operand_count(form), "it has the wrong number of operands");
    if (form == Form::kRowLoop) {
      require(instruction.result_count == 0, "it can have no result");
      const Step* const begin = program_.row_steps.data() + program_.row_steps.size();
      left_in_loop_ = instruction.details[2];
      step.row_loop = &program_.row_loops.emplace_back(RowLoop{
          begin, begin + left_in_loop_, int32_t(instruction.details[0]), int32_t(instruction.details[1])});
    } else {
      require(instruction.result_count == 1, "it must have one result");
      step.result = offset_of(instruction.results[0]);
    }
    step.loop = for_this_machine([&](auto set) {
      using Set = decltype(set);
      return form == Form::kEdge || form >= Form::kUnary
                 ? find_arithmetic<Set>(opcode, instruction.type, uniforms)
                 : find_along_rows<Set>(opcode, reduction_of(opcode), instruction.type,
                                        program_.row_loops.back().stride);
    });
  }

  static Reduction reduction_of(Opcode opcode) {
    if (opcode == Opcode::sum_row) return Reduction::kSum;
    if (opcode == Opcode::max_row) return Reduction::kMax;
    return opcode == Opcode::min_row ? Reduction::kMin : Reduction::kNone;
  }

  void add_access(const Instruction& instruction, Step& step) {
    const Opcode opcode = instruction.opcode;
    const Form form = instruction.form();
    Access& access = program_.accesses.emplace_back();
    access.array = instruction.details[0];
    access.width = instruction.details[1];
    access.column = instruction.details[2];
    access.factors = instruction.details[3];
    step.access = &access;
    const bool is_product = form == Form::kMatmul || form == Form::kContract;
    const bool is_scaled = opcode == Opcode::scatter_scaled;
    require((is_product || is_scaled) == (access.factors > 0),
            "only a product or a scaled scatter has factors, and it needs some");
    access.targets = instruction.id_count();
    require(access.targets + access.factors <= instruction.operand_count,
            "it has the wrong number of operands");
    access.factor_registers = list_of(instruction.operands + access.targets, access.factors);
    access.id_registers = program_.id_registers.data() + program_.id_registers.size();
    for (const int64_t* id = instruction.operands; id < instruction.operands + access.targets; ++id) {
      program_.id_registers.push_back({offset_of(*id), *id < 0 ? 0 : UINT32_MAX});
    }
    const bool reads = form == Form::kRead || form == Form::kGather || form == Form::kMatmul;
    const Reduction reduction =
        reads ? check_reading(instruction, access) : check_writing(instruction, access);
    access.is_far = access.rows * access.width * bytes_of(instruction.type) > kFarBytes;
    require(!is_scaled || (access.columns >= 4 && kMaxColumns % access.columns == 0),
            "it must move 4, 8 or 16 columns");
    require(!is_product || access.factors <= access.rows, "it has more factors than its matrix has rows");
    step.loop = for_this_machine([&](auto set) {
      using Set = decltype(set);
      if (is_product) return find_product<Set>(opcode, instruction.type);
      if (is_scaled) return find_scaled_scatter<Set>(access.columns);
      if (needs_row_loop(opcode))
        return find_along_rows<Set>(opcode, reduction, instruction.type, program_.row_loops.back().stride);
      return reads ? find_reading<Set>(opcode, instruction.type, access)
                   : find_writing<Set>(reduction, instruction.type, access);
    });
    if (reduction != Reduction::kNone) add_reduction(instruction, access);
    if (opcode == Opcode::gather) link_gather(instruction, access);
  }

  // A wide row is read in pieces, in whatever order the compiler chose.
  void link_gather(const Instruction& instruction, Access& access) {
    Access*& last = last_gathers_[{access.array, instruction.operands[0]}];
    if (last) last->next_offset = (access.column - last->column) * bytes_of(instruction.type);
    last = &access;
  }

  void set_columns(const Instruction& instruction, Access& access, const int64_t* registers, int64_t count) {
    access.column_registers = list_of(registers, count);
    if (needs_row_loop(instruction.opcode)) {
      require(count == (instruction.opcode == Opcode::scatter_row ? access.targets : 1),
              "it needs one register for each row");
      access.columns = program_.row_loops.back().length;
      access.edges_ahead = ceil_div(kColumnsAhead, access.columns);
    } else {
      require(count > 0 && count <= kMaxColumns, "it must move 1 to 16 columns");
      access.columns = count;
    }
  }

  Reduction check_reading(const Instruction& instruction, Access& access) {
    const Form form = instruction.form();
    require(instruction.operand_count == (form == Form::kGather ? 1 : access.factors),
            "it has the wrong number of operands");
    set_columns(instruction, access, instruction.results, instruction.result_count);
    access.rows = rows_within(elements_of(access.array, instruction.type), access);
    require(access.rows >= (form == Form::kRead ? program_.edges : 1), "its input has too few rows");
    return Reduction::kNone;
  }

  Reduction check_writing(const Instruction& instruction, Access& access) {
    const Form form = instruction.form();
    const Output& output = program_.outputs[access.array];
    require(instruction.result_count == 0, "it can have no result");
    require(output.type == (form == Form::kContract ? Type::kFloat64 : instruction.type),
            "its output has another type");
    require(output.width == access.width, "its output has another width");
    require(access.factors > 0 ? output.reduction == Reduction::kSum
                               : (form == Form::kStore) == (output.reduction == Reduction::kNone),
            "its output has another reduction");
    access.negates = instruction.opcode == Opcode::scatter_negated;
    require(!access.negates || output.reduction == Reduction::kSum, "only a sum can be negated");
    const int64_t others = access.targets + access.factors;
    require(instruction.operand_count > others, "it has the wrong number of operands");
    set_columns(instruction, access, instruction.operands + others, instruction.operand_count - others);
    access.rows = rows_within(output.rows * output.width, access);
    const int64_t first = form == Form::kScatter ? access.column % access.width : access.column;
    require(first + access.columns <= access.width, "its columns are outside the row");
    return output.reduction;
  }

  void add_reduction(const Instruction& instruction, Access& access) {
    const Output& output = program_.outputs[access.array];
    program_.reductions.push_back(&access);
    if (output.reduction == Reduction::kSum && output.type == Type::kFloat32) {
      access.record = program_.record_floats;
      program_.record_floats += int64_t{access.targets} * (1 + access.columns);
      require(program_.record_floats < kMaxRecordFloats, "an edge has too many terms");
    }
    access.first_row = output.first_row + access.column / access.width;
    const bool is_one_run = instruction.opcode != Opcode::scatter_row && instruction.operands[0] < 0;
    access.most_terms = access.targets == 0 ? access.factors : is_one_run ? 1 : access.targets * kBlockEdges;
    Access listed = access;
    listed.width = access.columns;
    const Type bits = bytes_of(output.type) == 8 ? Type::kUint64 : Type::kUint32;
    for_this_machine([&](auto set) {
      using Set = decltype(set);
      access.list_terms = find_listing<Set>(instruction.opcode, output.reduction, output.type);
      access.store = find_writing<Set>(Reduction::kNone, bits, listed);
      return access.reduce_terms =
                 find_term_reduction<Set>(instruction.opcode, output.reduction, output.type, access.columns);
    });
  }

  // The heads come together, since an owner reads them all and few of the lists.
  void place_terms() {
    const auto place = [&](int64_t bytes) {
      return std::exchange(program_.term_bytes,
                           program_.term_bytes + ceil_div(bytes, kCacheLine) * kCacheLine);
    };
    place(program_.reductions.size() * sizeof(Terms::Head));
    int64_t number = 0;
    for (Access& access : program_.accesses) {
      if (!access.reduce_terms) continue;
      access.term_head = number++ * sizeof(Terms::Head);
      access.term_ids = place(ceil_div(access.most_terms, kTermPadding) * kTermPadding * sizeof(uint32_t));
      int64_t rows = access.most_terms;
      if (access.targets > 0 && access.factors > 0) {
        access.term_factors = place(access.most_terms * sizeof(float));
        access.term_sources = place(access.most_terms * sizeof(uint32_t));
        rows = kBlockEdges + access.targets * kMostLongRuns;
      }
      access.term_values = place(rows * access.columns * bytes_of(program_.outputs[access.array].type));
      require(program_.term_bytes <= kMaxBytes, "an edge has too many terms");
    }
  }

  const int64_t* next_;
  const int64_t* const end_;
  const InstructionSet instructions_;
  Program& program_;
  std::map<std::pair<int64_t, int64_t>, Access*> last_gathers_;  // By input and id register.
  int64_t registers_ = 0;
  int64_t length_ = 0;
  int64_t left_in_loop_ = 0;  // Instructions.
  int64_t position_ = -1;     // Of the instruction at hand.
};

}  // namespace

const char* word_names() {
#define JGATHER_NAME(name, form, types) #name ";"
  return "edges;groups;parts;max_threads;registers;inputs;outputs;uniforms;"
         "instructions;" JGATHER_INSTRUCTIONS(JGATHER_NAME);
#undef JGATHER_NAME
}

std::string decode(const int64_t* words, int64_t count, InstructionSet instructions, Program& program) {
  Decoder decoder(words, count, instructions, program);
  try {
    decoder.decode();
  } catch (const Malformed& error) {
    const int64_t position = decoder.position();
    const std::string place = position < 0 ? "" : " at instruction " + std::to_string(position);
    return "jgather: malformed edge program" + place + ": " + error.reason;
  }
  return {};
}

}  // namespace jgather::programs
