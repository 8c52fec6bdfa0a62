"""Every operator under JAX's transforms, beside the same function written with a one-hot matrix."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jgather
from tests import reference
from tests.lowering import temporary_bytes

pytestmark = pytest.mark.usefixtures("strict_promotion")

RNG = np.random.default_rng(0)
TABLE = RNG.uniform(0.5, 1.5, (4, 3)).astype(np.float32)
IDS = np.array([[1, 3, 1, 9, 0], [2, 2, 2, 0, 3]], np.int32)


def hits(ids):
    return ids[:, None] == jnp.arange(4)[None]


def updates_from(x):
    return jnp.sin(jnp.concatenate([x, 2 * x[:1]])) + 2


def dense_scatter(reduce, x, ids):
    values = jnp.concatenate([x[None], jnp.broadcast_to(updates_from(x)[:, None], (5, 4, 3))])
    mask = jnp.concatenate([jnp.ones((1, 4), bool), hits(ids)])[..., None]
    if reduce == "set":
        mask &= jax.lax.cumsum(mask.astype(int), reverse=True) == 1
    if reduce == "mean":
        return jnp.where(mask, values, 0).sum(0) / mask.sum(0).astype(x.dtype)
    identity = {"prod": 1, "max": -np.inf}.get(reduce, 0)
    return getattr(jnp, "sum" if reduce == "set" else reduce)(jnp.where(mask, values, identity), 0)


def pair(name, backend):
    """A function of a table and ids through jgather, and the same without any gather or scatter."""
    if name == "gather":
        ours = lambda x, i: jgather.gather(x, i, mode="fill", backend=backend)
        return ours, lambda x, i: jnp.matmul(hits(i).astype(x.dtype), x, precision="highest")
    ours = lambda x, i: jgather.scatter(x, i, updates_from(x), reduce=name, mode="drop", backend=backend)
    return ours, lambda x, i: dense_scatter(name, x, i)


def energy(f):
    return lambda x, i: (f(x, i) ** 3).sum()


def over_ids(f):
    return lambda x, _: jax.vmap(f, (None, 0))(x, IDS)


def over_both(f):
    return lambda x, _: jax.vmap(f)(jnp.stack([x, 2 * x]), IDS)


def scanned(f):
    return lambda x, _: jax.lax.scan(lambda c, i: (c * 0.9, f(c * x, i)), x, IDS)[1]


TRANSFORMS = {
    "jvp": lambda f: lambda x, i: jax.jvp(lambda x: f(x, i), (x,), (x * x,)),
    "hessian": lambda f: jax.hessian(energy(f)),
    "grad of grad": lambda f: jax.grad(energy(jax.grad(energy(f)))),
    "grad of vmap": lambda f: jax.grad(energy(over_ids(f))),
    "vmap of grad": lambda f: over_ids(jax.grad(energy(f))),
    "grad of vmap of jit": lambda f: jax.grad(energy(over_both(jax.jit(f)))),
    "grad of scan of remat": lambda f: jax.grad(energy(scanned(jax.checkpoint(f)))),
    "grad of cond": lambda f: jax.grad(lambda x, i: jax.lax.cond(i[0] > 0, energy(f), lambda *_: 0.0, x, i)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", ["gather", "sum", "set", "prod", "max", "mean"])
def test_transforms(name, transform, backend):
    got, wanted = (jax.jit(TRANSFORMS[transform](f))(TABLE, IDS[0]) for f in pair(name, backend))
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-4, atol=1e-5 * np.abs(b).max()), got, wanted)


@pytest.mark.parametrize("name", ["gather", "set", "max"])
def test_without_jit(name, backend):
    with jax.disable_jit():
        got, wanted = (jax.grad(energy(f))(TABLE, IDS[0]) for f in pair(name, backend))
    assert_allclose(got, wanted, rtol=1e-5)


def test_linear_transpose_goes_there_and_back(backend):
    read = lambda x: jgather.gather(x, IDS[0], mode="fill", backend=backend)
    write = lambda y: jax.linear_transpose(read, TABLE)(y)[0]
    values = np.asarray(updates_from(TABLE))
    assert_allclose(write(values), np.asarray(hits(IDS[0]), np.float32).T @ values, rtol=1e-6)
    assert_array_equal(jax.linear_transpose(write, values)(TABLE)[0], read(TABLE))


@pytest.mark.parametrize("reduce", ["sum", "set", "mean"])
def test_linear_scatters_transpose(reduce, backend):
    case, updates = (
        reference.Case("axis", (4, 3), IDS[0], policy={"mode": "fill"}),
        np.ones((5, 3), "float32"),
    )
    write = lambda x, u: case.scatter(x, u, reduce=reduce, backend=backend)
    wanted = reference.scatter_gradients(case, TABLE, updates, TABLE, reduce)
    for got, expected in zip(jax.linear_transpose(write, TABLE, updates)(TABLE), wanted, strict=True):
        assert_allclose(got, expected, rtol=1e-6)


@pytest.mark.parametrize("mapped", [m for m in itertools.product([False, True], repeat=3) if any(m)], ids=str)
@pytest.mark.parametrize("kind", reference.KINDS)
def test_vmap_over_any_operands_along_any_axis(kind, mapped, backend):
    rng = np.random.default_rng([len(kind), *mapped])
    case = reference.random_case(rng, kind, empty_axes=False)
    case.policy = {"mode": "fill"}
    data, other = (reference.whole_numbers(rng, (2, *s)) for s in (case.data_shape, case.result_shape))
    stacks = data, np.stack([case.indices, case.indices - 1]), other
    axes = [int(rng.integers(x.ndim)) if m else None for x, m in zip(stacks, mapped, strict=True)]
    operands = [
        x[0] if axis is None else np.moveaxis(x, 0, axis) for x, axis in zip(stacks, axes, strict=True)
    ]

    def both(x, i, y):
        return case.gather(x, i, fill_value=y, backend=backend), case.scatter(x, y, i, backend=backend)

    read, written = jax.jit(jax.vmap(both, axes))(*operands)
    for example in range(2):
        x, case.indices, y = (stack[example * m, ...] for stack, m in zip(stacks, mapped, strict=True))
        assert_array_equal(read[example], reference.gather(case, x, y))
        assert_array_equal(written[example], reference.scatter(case, x, y))


def test_vmap_over_a_scalar_fill_value(backend):
    read = lambda f: jgather.gather(jnp.ones((2, 3)), [5, 0], 1, mode="fill", fill_value=f, backend=backend)
    assert jax.vmap(read)(jnp.array([7.0, 8.0])).tolist() == [[[7, 1]] * 2, [[8, 1]] * 2]


@pytest.mark.parametrize("backend", ["auto", "xla", "native"])
def test_an_unmapped_table_is_not_copied_for_each_example(backend):
    table, ids = jnp.zeros((4096, 64)), jnp.zeros((8, 8, 4), int)
    read = jax.vmap(jax.vmap(lambda x, i: jgather.gather(x, i, backend=backend), (None, 0)), (None, 0))
    assert temporary_bytes(jax.grad(energy(read)), table, ids) < 2 * table.nbytes


def test_debug_nans_accepts_good_indices_and_finds_bad_ones():
    read = jax.jit(jgather.gather)
    with jax.debug_nans(True):
        assert_array_equal(read(TABLE, IDS[1]), TABLE[IDS[1]])
        with pytest.raises(IndexError, match="index 9"):
            read(TABLE, IDS[0])


def test_linear_transpose_of_integers():
    x, indices = jnp.array([1, 2, 4]), [2, 2, 9]
    transposed = lambda f, *args: [bar.tolist() for bar in jax.linear_transpose(f, *args)(x)]
    read = lambda data, fill: jgather.gather(data, indices, mode="fill", fill_value=fill)
    assert transposed(read, x, x[0]) == [[0, 0, 3], 4]
    write = lambda data, updates: jgather.scatter(data, indices, updates, mode="fill", reduce="set")
    assert transposed(write, x, x) == [[1, 2, 0], [0, 4, 0]]
