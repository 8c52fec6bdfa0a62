// The instructions of edge programs, each listed once. The compiler learns their numbers from the library.
#pragma once

#include <cstdint>

// X(name, form, types). The types are those of the operands; an instruction names one of them.
#define JGATHER_INSTRUCTIONS(X)         \
  X(edge, Edge, Int32)                  \
  X(read, Read, Stored)                 \
  X(gather, Gather, Stored)             \
  X(store, Store, Stored)               \
  X(scatter, Scatter, Numbers)          \
  X(scatter_negated, Scatter, Float32)  \
  X(matmul, Matmul, Floats)             \
  X(contract, Contract, Floats)         \
  X(copy, Unary, Unsigned)              \
  X(add, Binary, Wrapping)              \
  X(sub, Binary, Wrapping)              \
  X(mul, Binary, Wrapping)              \
  X(div, Binary, Numbers)               \
  X(rem, Binary, Numbers)               \
  X(max, Binary, Numbers)               \
  X(min, Binary, Numbers)               \
  X(scale, Scale, Int32)                \
  X(bit_and, Binary, Unsigned)          \
  X(bit_or, Binary, Unsigned)           \
  X(bit_xor, Binary, Unsigned)          \
  X(shift_left, Binary, Unsigned)       \
  X(shift_right, Binary, Integers)      \
  X(population_count, Unary, Unsigned)  \
  X(clz, Unary, Unsigned)               \
  X(eq, Comparison, Wrapping)           \
  X(ne, Comparison, Wrapping)           \
  X(lt, Comparison, Numbers)            \
  X(le, Comparison, Numbers)            \
  X(select, Select, Unsigned)           \
  X(to_float32, Cast, Numbers)          \
  X(to_float64, Cast, Numbers)          \
  X(to_int32, Cast, Numbers)            \
  X(to_uint32, Cast, Numbers)           \
  X(to_int64, Cast, Numbers)            \
  X(to_uint64, Cast, Numbers)           \
  X(from_float16, Unary, Float32)       \
  X(to_float16, Unary, Float32)         \
  X(floor, Unary, Floats)               \
  X(ceil, Unary, Floats)                \
  X(round, Unary, Floats)               \
  X(sign, Unary, Floats)                \
  X(sqrt, Unary, Floats)                \
  X(exp, Unary, Floats)                 \
  X(expm1, Unary, Floats)               \
  X(log, Unary, Floats)                 \
  X(log1p, Unary, Floats)               \
  X(tanh, Unary, Floats)                \
  X(sin, Unary, Floats)                 \
  X(cos, Unary, Floats)                 \
  X(tan, Unary, Floats)                 \
  X(asin, Unary, Floats)                \
  X(acos, Unary, Floats)                \
  X(atan, Unary, Floats)                \
  X(sinh, Unary, Floats)                \
  X(cosh, Unary, Floats)                \
  X(asinh, Unary, Floats)               \
  X(acosh, Unary, Floats)               \
  X(atanh, Unary, Floats)               \
  X(cbrt, Unary, Floats)                \
  X(erf, Unary, Floats)                 \
  X(erfc, Unary, Floats)                \
  X(erf_inv, Unary, Floats)             \
  X(atan2, Binary, Floats)              \
  X(pow, Binary, Floats)                \
  X(nextafter, Binary, Floats)          \
  X(wrap, Binary, Numbers)              \
  X(rem_nearest, Binary, Floats)        \
  X(rem_floor, Binary, Floats)          \
  X(clamp, Ternary, Numbers)            \
  X(square, Unary, Floats)              \
  X(square_add, Binary, Floats)         \
  X(add_squares, Binary, Floats)        \
  X(add_add, Ternary, Wrapping)         \
  X(add_mul, Ternary, Wrapping)         \
  X(sub_mul, Ternary, Wrapping)         \
  X(mul_mul, Ternary, Wrapping)         \
  X(mul_add, Ternary, Wrapping)         \
  X(mul_sub, Ternary, Wrapping)         \
  X(mul_sub_from, Ternary, Wrapping)    \
  X(add_products, Quaternary, Wrapping) \
  X(sub_products, Quaternary, Wrapping) \
  X(select_eq, Quaternary, Wrapping)    \
  X(select_lt, Quaternary, Numbers)     \
  X(select_le, Quaternary, Numbers)     \
  X(along_rows, RowLoop, Int32)         \
  X(spread, Spread, Unsigned)           \
  X(sum_row, Fold, Wrapping)            \
  X(max_row, Fold, Numbers)             \
  X(min_row, Fold, Numbers)             \
  X(read_row, Read, Stored)             \
  X(gather_row, Gather, Stored)         \
  X(store_row, Store, Stored)           \
  X(scatter_row, Scatter, Numbers)      \
  X(add_and, Ternary, Unsigned)         \
  X(xor_and, Ternary, Unsigned)         \
  X(and_mul, Ternary, Unsigned)         \
  X(floor_to_int32, Cast, Floats)       \
  X(fraction, Unary, Floats)            \
  X(rem_nearest_by, Ternary, Floats)    \
  X(rem_floor_by, Ternary, Floats)      \
  X(scatter_scaled, Scatter, Float32)

namespace jgather::programs {

enum class Opcode {
#define JGATHER_OPCODE(name, form, types) name,
  JGATHER_INSTRUCTIONS(JGATHER_OPCODE)
#undef JGATHER_OPCODE
};

// What an instruction takes and gives. A mask is 32 equal bits. Those from kUnary on work lane by lane.
enum class Form {
  kEdge,        // Gives the edge's number.
  kRead,        // Gives columns of the edge's own row of an input.
  kGather,      // The same, of the row that an id names. The id is clipped.
  kStore,       // Writes its operands to columns of the edge's own row of an output.
  kScatter,     // Takes an id, and reduces its other operands into that row. A bad id is dropped.
                // `scatter_scaled` takes several ids, a factor for each, and the columns that these scale.
  kMatmul,      // Multiplies its operands by columns of an input.
  kContract,    // Adds the outer product of two lists of operands to a float64 output.
  kRowLoop,     // Runs the instructions that follow on each piece of the edges' rows.
  kSpread,      // Gives an edge's number at each column of its row.
  kFold,        // Reduces an edge's row to one number.
  kUnary,       // (T) -> T
  kBinary,      // (T, T) -> T
  kTernary,     // (T, T, T) -> T
  kQuaternary,  // (T, T, T, T) -> T
  kComparison,  // (T, T) -> mask
  kSelect,      // (mask, T, T) -> T
  kScale,       // (int32, float64) -> int32: the product, truncated. It divides by a constant.
  kCast,        // (T) -> the type in its name
};

// Only these, and those that work lane by lane, can be in a loop along the rows. There a register stands for
// a whole row, so a move has one register for all its columns. A scatter takes some ids, and a row for each.
constexpr bool needs_row_loop(Opcode opcode) {
  return opcode >= Opcode::spread && opcode <= Opcode::scatter_row;
}

constexpr bool meets_array(Form form) { return form >= Form::kRead && form <= Form::kContract; }

// Of an instruction that meets no array.
constexpr int operand_count(Form form) {
  if (form == Form::kEdge || form == Form::kRowLoop) return 0;
  if (form == Form::kUnary || form == Form::kCast || form == Form::kSpread || form == Form::kFold) return 1;
  if (form == Form::kTernary || form == Form::kSelect) return 3;
  return form == Form::kQuaternary ? 4 : 2;
}

// Whether it takes or gives 64 bits, whatever its type.
constexpr bool needs_wide_lanes(Opcode opcode) {
  return opcode == Opcode::scale || opcode == Opcode::to_float64 || opcode == Opcode::to_int64 ||
         opcode == Opcode::to_uint64;
}

// The last two are only moved: they fill a register's lane with zeros above them.
enum class Type { kFloat32, kFloat64, kInt32, kUint32, kInt64, kUint64, kUint8, kUint16 };
constexpr int kTypeCount = 8;

constexpr int bytes_of(Type type) {
  constexpr int kBytes[] = {4, 8, 4, 4, 8, 8, 1, 2};
  return kBytes[static_cast<int>(type)];
}

// Sets of types, with a bit for each. Where only the bits matter, any type counts as the unsigned one.
enum TypeSet {
  kFloat32 = 0b1,
  kFloats = 0b11,
  kInt32 = 0b100,
  kUnsigned = 0b101000,
  kIntegers = 0b111100,
  kWrapping = kFloats | kUnsigned,
  kNumbers = kFloats | kIntegers,
  kStored = kUnsigned | 0b11000000,
};

enum class Reduction { kNone, kSum, kMax, kMin };

}  // namespace jgather::programs
