"""Gathers the instructions on wide rows into loops along those rows.

A row lasts only as long as its loop, and a loop's sums are known only at its end. So a row that is needed
both for a sum and after it is computed in two loops.
"""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from jgather._backends.cpu.programs import scheduling
from jgather._backends.cpu.programs.graph import FOLDS, ROW_SOURCES, ROW_WRITES, RowLoop
from jgather._backends.cpu.programs.instructions import Instruction

_LANES = 128  # Of a register, as in kernels/cpu/programs/steps.h.
_ALIGNMENT = 8
_END = "end"  # Keeps all that a loop reads and gives in its registers until it is over.


def scheduled(
    instructions: Sequence[Instruction], length: int | None
) -> tuple[list[Instruction], int, list[int]]:
    """In order and with registers, as `scheduling.with_registers` gives them."""
    outer, bodies = _divided(instructions)
    code: list[Instruction] = []
    for instruction in scheduling.ordered([*outer, *bodies]):
        if instruction in bodies:
            last = Instruction(_END, "int32", (), instruction.operands + instruction.results)
            code += [instruction._replace(operands=()), *bodies[instruction], last]
        else:
            code.append(instruction)
    code, registers, uniforms = scheduling.with_registers(code)
    ends = [n for n, x in enumerate(code) if x.name == _END]
    for start, end in zip([n for n, x in enumerate(code) if x.name == "along_rows"], ends, strict=True):
        assert length
        loop: Any = RowLoop(length, _stride(length), end - start - 1)
        code[start] = Instruction("along_rows", "int32", (), (), loop)
    return [x for x in code if x.name != _END], registers, uniforms


def with_loops(code: Sequence[Instruction]) -> Iterator[tuple[Instruction, RowLoop | None]]:
    """Each instruction, with the loop that it is in."""
    instructions = iter(code)
    for instruction in instructions:
        yield instruction, None
        if isinstance(loop := instruction.columns, RowLoop):
            yield from ((inner, loop) for inner in itertools.islice(instructions, loop.instructions))


def lanes_per_edge(length: int, stride: int) -> float:
    """With those that the pieces leave empty."""
    return math.ceil(length / stride) * math.ceil(_LANES / (_LANES // stride))


def _stride(length: int) -> int:
    """Of the pieces that waste the fewest lanes, the longest."""
    return min(
        range(_LANES, 0, -_ALIGNMENT), key=lambda stride: lanes_per_edge(length, stride) * (1 + 4 / stride)
    )


def _divided(
    instructions: Sequence[Instruction],
) -> tuple[list[Instruction], dict[Instruction, list[Instruction]]]:
    """The instructions on single numbers, and for each loop its body."""
    makers: dict[int, Instruction] = {}  # Of rows.
    depths: dict[int, int] = collections.defaultdict(int)  # How many loops must end before a value is known.
    ends: dict[int, list[Instruction]] = collections.defaultdict(list)
    outer, writes = [], []
    if not any(x.name in (*ROW_SOURCES, *ROW_WRITES, *FOLDS) for x in instructions):
        return list(instructions), {}
    for instruction in scheduling.ordered(instructions):
        depth = max((depths[x] for x in instruction.operands), default=0)
        depths.update(dict.fromkeys(instruction.results, depth + (instruction.name in FOLDS)))
        if instruction.name in FOLDS:
            ends[depth].append(instruction)
        elif instruction.name in ROW_WRITES:
            writes.append((depth, instruction))
        elif instruction.name in ROW_SOURCES or not makers.keys().isdisjoint(instruction.operands):
            makers[instruction.results[0]] = instruction
        else:
            outer.append(instruction)
    if writes:
        ends[max(depth for depth, _ in writes)] += [write for _, write in writes]
    spare = max(depths) + 1
    return outer, dict(_loop(own, makers, (depth + 1) * spare) for depth, own in ends.items())


def _loop(
    ends: list[Instruction], makers: dict[int, Instruction], offset: int
) -> tuple[Instruction, list[Instruction]]:
    """The loop as one instruction, and its body, whose rows are renumbered from `offset`."""
    body, seen = list(ends), set()
    for instruction in body:
        for x in instruction.operands:
            if x in makers and x not in seen:
                seen.add(x)
                body.append(makers[x])

    def renumbered(nodes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(x + offset if x in makers else x for x in nodes)

    operands = dict.fromkeys(x for instruction in body for x in instruction.operands if x not in makers)
    whole = Instruction("along_rows", "int32", tuple(x for end in ends for x in end.results), tuple(operands))
    body = [x._replace(results=renumbered(x.results), operands=renumbered(x.operands)) for x in body]
    return whole, scheduling.ordered(body)
