"""Does jgather cost anything inside larger programs, where XLA can fuse `jnp.take` with its neighbours?"""

from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jgather
from benchmarks.gathers import Read, random_array
from benchmarks.harness import JAX, OURS, Comparison, jax_spelling, native_spellings
from benchmarks.workloads import zipf

Program = Callable[[Read, jax.Array, jax.Array], jax.Array]


def _energy(rows: jax.Array) -> jax.Array:
    return jnp.sum(rows.astype("float32") ** 2)


def gather_then_scale(read: Read, table: jax.Array, ids: jax.Array) -> jax.Array:
    return read(table, ids) * 3


def step_with_few_ids(read: Read, table: jax.Array, ids: jax.Array) -> jax.Array:
    return table - jax.grad(lambda x: _energy(read(x, ids)))(table) / 1024


def several_lookups(read: Read, table: jax.Array, ids: jax.Array) -> jax.Array:
    return jax.grad(lambda x: sum(_energy(read(x, part)) for part in ids))(table)


def lookup_in_scan(read: Read, table: jax.Array, ids: jax.Array) -> jax.Array:
    def total(x: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda so_far, part: (so_far + _energy(read(x, part)), None), 0.0, ids)[0]

    return jax.grad(total)(table)


def training_step(read: Read, table: jax.Array, ids: jax.Array) -> jax.Array:
    """Skip-gram: each word's vector is pulled towards its neighbour's."""

    def loss(x: jax.Array) -> jax.Array:
        words = read(x, ids).astype("float32")
        return jnp.sum(jax.nn.softplus(-jnp.mean(words[:, 1:] * words[:, :-1], axis=-1)))

    return table - jax.grad(loss)(table)


# The table's shape and the ids' shape, for a CPU. A GPU gets eight times the rows and ids.
PROGRAMS: dict[Program, tuple[tuple[int, int], tuple[int, int]]] = {
    gather_then_scale: ((32000, 256), (16, 2048)),
    step_with_few_ids: ((100_000, 64), (1, 256)),
    several_lookups: ((100_000, 64), (4, 512)),
    lookup_in_scan: ((50_000, 64), (32, 64)),
    training_step: ((32000, 256), (16, 2048)),
}


def comparisons(program: Program, device: str) -> Iterator[Comparison]:
    (rows, width), (parts, count) = PROGRAMS[program]
    rows, count = (8 * rows, 8 * count) if device == "gpu" else (rows, count)
    ids = jnp.asarray(zipf(np.random.default_rng(0), rows, parts * count).reshape(parts, count))
    take = partial(jnp.take, axis=0)
    for dtype in ("float32", "bfloat16", "float16"):
        table = random_array((rows, width), dtype)
        expected = np.asarray(jax.jit(partial(program, take))(table.astype("float32"), ids))
        reads: dict[str, Read] = {OURS: jgather.gather, JAX: take}
        rivals = {name: [jax_spelling(partial(program, read), table, ids)] for name, read in reads.items()}
        if device == "gpu":
            native = partial(program, partial(jgather.gather, backend="native"))
            rivals["jgather, native"] = native_spellings(partial(jax_spelling, native, table, ids))
        yield Comparison(program.__name__, dtype, dtype, expected, rivals, roundings=parts)
