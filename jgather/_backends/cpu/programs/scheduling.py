"""Orders instructions so that few numbers are alive at once, and gives those numbers registers.

A register takes 512 bytes or more, so the order decides whether a block's work stays in the first cache.
"""

import collections
from collections.abc import Sequence

from jgather._backends.cpu.programs.graph import bits
from jgather._backends.cpu.programs.instructions import Instruction

# Their results are wider than an operand, or are written while the operands are still being read.
_NEED_FRESH_REGISTERS = ("matmul", "to_float64", "to_int64", "to_uint64")


def ordered(instructions: Sequence[Instruction]) -> list[Instruction]:
    """A value is made when a write first needs it. Whatever frees a register runs as soon as it can."""
    maker = {x: number for number, instruction in enumerate(instructions) for x in instruction.results}
    operands = [
        list(dict.fromkeys(x for x in instruction.operands if x in maker)) for instruction in instructions
    ]
    users: dict[int, set[int]] = collections.defaultdict(set)  # That have not run yet.
    for number, taken in enumerate(operands):
        for x in taken:
            users[x].add(number)
    missing = [len(taken) for taken in operands]
    has_run = [False] * len(instructions)
    order = []

    def issue(first: int) -> None:
        candidates = [first]
        while candidates:
            number = candidates.pop()
            if has_run[number] or missing[number]:
                continue
            results = instructions[number].results
            if number != first and sum(len(users[x]) == 1 for x in operands[number]) < len(results):
                continue
            has_run[number] = True
            order.append(instructions[number])
            for x in operands[number]:
                users[x].remove(number)
                if len(users[x]) == 1:
                    candidates.extend(users[x])
            for x in results[::-1]:
                for user in sorted(users[x], reverse=True):
                    missing[user] -= 1
                    candidates.append(user)

    # Wide rows are taken a few columns at a time, through all the outputs.
    writes = [
        (x.columns.first % x.columns.width / x.columns.width, number)
        for number, x in enumerate(instructions)
        if x.columns and not x.results
    ]
    for write in [*(number for _, number in sorted(writes)), *range(len(instructions))]:
        pending = [write]
        while pending:
            number = pending.pop()
            if not has_run[number] and missing[number]:
                pending += [number, *(maker[x] for x in operands[number][::-1])]
            elif not has_run[number]:
                issue(number)
    return order


def with_registers(instructions: Sequence[Instruction]) -> tuple[list[Instruction], int, list[int]]:
    """Also gives the number of registers, and the node of each uniform register `-1 - u`."""
    last_use = {x: number for number, instruction in enumerate(instructions) for x in instruction.operands}
    register: dict[int, int] = {}
    uniforms: list[int] = []
    free: list[int] = []  # The last to be freed is the likeliest to be in the cache.
    count, code = 0, []
    for number, instruction in enumerate(instructions):
        name, type, results, operands, columns = instruction
        for x in operands:
            if x not in register:
                uniforms.append(x)
                register[x] = -len(uniforms)
        freed = [register[x] for x in dict.fromkeys(operands) if last_use[x] == number and register[x] >= 0]
        if name not in _NEED_FRESH_REGISTERS and (name, bits(type)) != ("select", 64):
            free, freed = free + freed, []
        for x in results:
            if x not in register:  # A sum along a row has had its register since its loop began.
                register[x] = free.pop() if free else count
            count = max(count, register[x] + 1)
        free += freed
        code.append(
            Instruction(
                name, type, tuple(register[x] for x in results), tuple(register[x] for x in operands), columns
            )
        )
    return code, count, uniforms
