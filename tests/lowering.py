"""Reading what a function was lowered and compiled to."""

import math
import re

import jax

from tests.compiling import FULL_OPTIMIZATION

_COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)


def kernels_in(function, *args):
    """The names of the jgather kernels that `function` calls."""
    return set(re.findall(r"custom_call @(jgather_\w+)", jax.jit(function).lower(*args).as_text()))


def compiled(function, *args, **jit_options):
    """As users compile it, whether or not the test is marked `optimized`."""
    return jax.jit(function, **jit_options).lower(*args).compile(FULL_OPTIMIZATION)


def temporary_bytes(function, *args, **jit_options):
    return compiled(function, *args, **jit_options).memory_analysis().temp_size_in_bytes


def collective_sizes(function, *args):
    """The number of elements in the result of each collective of the compiled program."""
    text = compiled(function, *args).as_text()
    shapes = [re.findall(r"\w+\[([\d,]*)\]", result) for result, _ in _COLLECTIVE.findall(text)]
    return [sum(math.prod(int(n) for n in shape.split(",") if n) for shape in parts) for parts in shapes]


def kernels_compiled(program):
    """As `kernels_in`, for a compiled program. On an automatic mesh only that shows them."""
    return set(re.findall(r'custom_call_target="(jgather_\w+)"', program.as_text()))


def collectives_in(program):
    """The kind of collective and the shape, for each array that one gives in a compiled program."""
    return [
        (kind, tuple(int(n) for n in shape.split(",") if n))
        for result, kind in _COLLECTIVE.findall(program.as_text())
        for shape in re.findall(r"\w+\[([\d,]*)\]", result)
    ]
