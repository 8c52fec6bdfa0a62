"""A compiled loop: how it is made, listed and run."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jgather._backends.cpu import calling
from jgather._backends.cpu.programs import costs, grouping, instructions, listing, row_loops, rows, sinks
from jgather._backends.cpu.programs.graph import Columns, Node, Refusal, RowLoop
from jgather._backends.cpu.programs.instructions import Instruction
from jgather._backends.cpu.programs.translating import Body, Input
from jgather._base.limits import MAX_COUNT
from jgather._base.loops import COMBINE, Loop
from jgather._jaxpr import walking

# In the order of the enums in kernels/cpu/programs/instructions.h.
_TYPES = ("float32", "float64", "int32", "uint32", "int64", "uint64", "uint8", "uint16")
_REDUCERS = (None, "sum", "max", "min")
_MAX_ARRAYS = 4096


@dataclass(frozen=True, eq=False)
class Program:
    loop: Loop
    shared_eqns: Sequence[JaxprEqn]  # XLA runs these first, for the inputs that are no operands.
    inputs: Sequence[Input]
    outputs: Sequence[sinks.Output]
    uniforms: Sequence[Node]
    code: Sequence[Instruction]
    registers: int
    groups: int  # Runs of edges, each with its own table of every output that is reduced.

    @property
    def nanoseconds_per_edge(self) -> float:
        """A rough estimate for one core, with the tables in its cache."""
        return costs.nanoseconds_per_edge(self.code)

    @property
    def parts(self) -> int:
        """Into how many parts each group of edges is cut."""
        return costs.parts(self.loop.count, self.code, self.outputs, self.groups)

    @property
    def scratch_bytes(self) -> int:
        return costs.scratch_bytes(self.parts, self.outputs, self.groups)

    def listing(self) -> str:
        """A line for the whole program, and one for each instruction."""
        heading = f"{self.loop.count} edges, {len(self.code)} instructions, {self.registers} registers"
        return "\n".join([heading, *listing.lines(self.code, self.outputs, self.uniforms)])


def compile_loop(loop: Loop) -> Program | str:
    """The loop's program, or why it can have none."""
    if isinstance(reason := calling.load(), str):
        return reason
    if not 0 < loop.count <= MAX_COUNT:
        return "edge programs take from 1 to 2**31 - 1 edges"
    try:
        if length := rows.common_length(loop.body, loop.streamed):
            with contextlib.suppress(rows.UnevenError):
                return _compiled(loop, length)
        return _compiled(loop, None)
    except Refusal as refusal:
        return str(refusal)


def _compiled(loop: Loop, row_length: int | None) -> Program:
    body = Body(loop, row_length, grouping.count_for(loop))
    outputs, writes = sinks.translate(loop, body)
    if max(len(body.inputs), len(outputs)) > _MAX_ARRAYS:
        raise Refusal(f"edge programs take at most {_MAX_ARRAYS} inputs and as many outputs")
    code, registers, shared = row_loops.scheduled(instructions.select(body.graph, writes), row_length)
    uniforms = [body.graph.nodes[x] for x in shared]
    return Program(loop, body.shared_eqns, list(body.inputs), outputs, uniforms, code, registers, body.groups)


def run(
    program: Program, operands: Sequence[Any], overwritten: dict[int, int] | None = None
) -> list[jax.Array]:
    """Gives a result for each of the loop's sinks. Some stores may take the memory of a streamed operand."""
    inputs = _inputs(program, operands)
    results = [_as_written(x, program.groups) for x in program.outputs]
    aliases = {}
    for output, operand in (overwritten or {}).items():
        if (input := _read_before(program, operand, output)) is not None:
            aliases[input], results[output] = output, results[output].update(shape=inputs[input].shape)
    encoded = words(program, [x.size * x.dtype.itemsize for x in inputs])
    written = calling.call_program(encoded, inputs, results, aliases)
    return [_finished(*pair) for pair in zip(program.outputs, written, strict=True)]


def _read_before(program: Program, operand: int, output: int) -> int | None:
    """The input that holds the operand, if a block reads all of it before it first writes the output."""
    numbers = [n for n, x in enumerate(program.inputs) if x.var is program.loop.body.invars[1 + operand]]
    if [program.inputs[n][1:] for n in numbers] != [(program.outputs[output].dtype, None)]:
        return None
    moves = [(bool(x.results), x.columns.array) for x in program.code if isinstance(x.columns, Columns)]
    is_plain = not any(isinstance(x.columns, RowLoop) for x in program.code)
    later = moves[moves.index((False, output)) :]
    return numbers[0] if is_plain and (True, numbers[0]) not in later else None


def words(program: Program, input_bytes: Sequence[int]) -> np.ndarray:
    """The form that kernels/cpu/programs/program.h describes."""
    names = calling.field_names(calling.PROGRAMS)
    opcodes = {name: number for number, name in enumerate(names[names.index("instructions") + 1 :])}
    lists = program.inputs, program.outputs, program.uniforms, program.code
    encoded = [
        program.loop.count,
        program.groups,
        program.parts,
        calling.threads_for(costs.threads(program.loop.count, program.code)),
        program.registers,
        *map(len, lists),
        *input_bytes,
    ]
    for output in program.outputs:
        encoded += (
            _REDUCERS.index(output.reducer),
            _TYPES.index(output.type),
            output.rows,
            output.width,
            output.is_rounded,
        )
    for name, type, _, detail in program.uniforms:
        source = (detail.array, detail.first) if name == "uniform" else (-1, (detail + 2**63) % 2**64 - 2**63)
        encoded += _TYPES.index(type), *source
    for name, type, results, operands, columns in program.code:
        encoded += (
            opcodes[name],
            _TYPES.index(type),
            len(results),
            len(operands),
            *results,
            *operands,
            *(columns or ()),
        )
    return np.array(encoded, np.int64)


def _inputs(program: Program, operands: Sequence[Any]) -> list[jax.Array]:
    values: dict[Var, Any] = dict(zip(program.loop.body.invars[1:], map(jnp.asarray, operands), strict=True))
    walking.run(walking.needed_for(program.shared_eqns, [x.var for x in program.inputs]), values)
    return [_as_read(x, jnp.asarray(values[x.var])) for x in program.inputs]


def _as_read(input: Input, array: jax.Array) -> jax.Array:
    if array.dtype == np.bool_ and input.dtype == np.uint32:
        return jnp.where(array, np.uint32(2**32 - 1), np.uint32(0))
    array = (array.transpose(input.axes) if input.axes else array).astype(input.dtype)
    return array.ravel() if array.shape[1:] == (1,) else array  # XLA may copy a column to lay it out.


def _as_written(output: sinks.Output, groups: int) -> jax.ShapeDtypeStruct:
    if output.reducer is None:
        return jax.ShapeDtypeStruct(output.shape, output.dtype)
    tables = () if groups == 1 or output.is_divided else (groups,)
    shape = (*tables, *output.shape[:: -1 if output.is_transposed else 1])
    return jax.ShapeDtypeStruct(shape, output.dtype if output.is_rounded else output.type)


def _finished(output: sinks.Output, written: jax.Array) -> jax.Array:
    if output.reducer and written.ndim > len(output.shape):
        written = functools.reduce(COMBINE[output.reducer], written)
    if output.reducer in ("max", "min") and output.dtype.kind in "iu" and output.dtype != output.type:
        limits = np.iinfo(output.dtype)
        written = jnp.clip(written, limits.min, limits.max)  # An empty row holds the identity of 32 bits.
    return (written.T if output.is_transposed else written).reshape(output.shape).astype(output.dtype)
