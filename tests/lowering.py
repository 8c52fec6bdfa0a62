"""Reading what a function was lowered and compiled to."""

import math
import re

import jax

from tests.compiling import FULL_OPTIMIZATION

_COLLECTIVE = re.compile(
    r"= (.*?) (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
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
    shapes = [re.findall(r"\w+\[([\d,]*)\]", result) for result in _COLLECTIVE.findall(text)]
    return [sum(math.prod(int(n) for n in shape.split(",") if n) for shape in parts) for parts in shapes]
