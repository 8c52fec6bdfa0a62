"""What does interpreting an edge program cost, beside the same loop written by hand in C++, on one thread?"""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import OURS, Comparison, Spelling, jax_spelling
from jgather._backends.cpu import calling, programs
from jgather._base.loops import Loop, Scatter, Total, take_rows

BY_HAND = "C++ by hand"
# The compiler may also fuse, reorder and invert the arithmetic, which the kernel does not.
_FLAGS = (
    "-std=c++17 -O3 -march=native -shared -fPIC "
    "-fno-math-errno -fno-trapping-math -fno-signed-zeros -fassociative-math -freciprocal-math"
)


def lattice(side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.float32]:
    """Senders, receivers, positions and the box. An atom has 56 neighbours, and a ninth is padding."""
    sites = np.indices((side,) * 3).reshape(3, -1).T
    steps = np.indices((5,) * 3).reshape(3, -1).T - 2
    steps = steps[np.isin((steps**2).sum(1), range(1, 6))]
    senders = (((sites[:, None] + steps) % side) @ [side**2, side, 1]).ravel()
    ends = senders, np.repeat(np.arange(len(sites)), len(steps))
    senders, receivers = (
        np.pad(x, (0, len(x) // 8), constant_values=len(sites)).astype(np.int32) for x in ends
    )
    positions = 1.1 * sites + np.random.default_rng(0).normal(0, 0.03, sites.shape)
    return senders, receivers, np.ascontiguousarray(positions, np.float32), np.float32(1.1 * side)


def _energies(offsets: jax.Array, is_real: jax.Array, box: jax.Array) -> jax.Array:
    offsets -= box * jnp.round(offsets / box)
    sixth = jnp.where(is_real, (offsets**2).sum(-1), 1) ** -3
    return jnp.where(is_real, 2 * (sixth**2 - sixth), 0)


def plain(senders: jax.Array, receivers: jax.Array, positions: jax.Array, box: jax.Array) -> Any:
    def energy(x: jax.Array) -> jax.Array:
        return _energies(x[senders] - x[receivers], senders < len(x), box).sum()

    return jax.value_and_grad(energy)(positions)


def interpreted(senders: jax.Array, receivers: jax.Array, positions: jax.Array, box: jax.Array) -> Any:
    def body(_: jax.Array, sender: jax.Array, receiver: jax.Array, x: jax.Array, box: jax.Array) -> Any:
        ends = jnp.stack([sender, receiver])
        ends = jnp.where(ends < 0, ends + len(x), ends)
        energy, slopes = jax.value_and_grad(lambda rows: _energies(rows[0] - rows[1], sender < len(x), box))(
            take_rows(x, ends)
        )
        return energy, ends, slopes

    with jax.disable_jit():  # A body holds no calls.
        traced = jax.make_jaxpr(body)(*[np.int32(0)] * 3, positions, box)
    program = programs.compile_loop(Loop(len(senders), traced.jaxpr, 2, (Total(), Scatter(len(positions)))))
    if isinstance(program, str):
        raise ValueError(program)
    return tuple(programs.run(program, (senders, receivers, positions, box)))


def _compiled_by_hand() -> Callable[..., float]:
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "pairs.so"), Path(__file__).with_name("pairs_by_hand.cc")
        subprocess.run([os.environ.get("CXX", "c++"), *_FLAGS.split(), "-o", library, source], check=True)
        function = ctypes.CDLL(str(library)).pairs_by_hand
    function.restype = ctypes.c_double
    return function


def pairs(device: str) -> Iterator[Comparison]:
    if device != "cpu":
        return
    senders, receivers, positions, box = inputs = lattice(32)
    function = _compiled_by_hand()

    def by_hand(uses_blocks: bool) -> Any:
        gradient, arrays = np.empty_like(positions), (x.ctypes for x in (positions, senders, receivers))
        sizes = len(positions), len(senders), ctypes.c_float(box)
        return function(*arrays, *sizes, uses_blocks, gradient.ctypes), gradient

    with jax.enable_x64():
        expected = jax.tree.map(
            np.asarray, jax.jit(plain)(senders, receivers, positions.astype(np.float64), box)
        )
    with mock.patch.object(calling, "usable_cores", return_value=1):
        ours = jax_spelling(interpreted, *jax.device_put(inputs))
    rivals = {
        OURS: [ours],
        BY_HAND: [Spelling(partial(by_hand, uses_blocks)) for uses_blocks in (False, True)],
    }
    yield Comparison("pairs", "energy and gradient", "float32", expected, rivals)


JOBS = {"pairs": pairs}
