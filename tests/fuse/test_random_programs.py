"""Random programs, with and without `fuse`. JGATHER_FUSE_SEEDS=100-999 tries others."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jgather
from tests.fuse import generator
from tests.fuse.comparing import assert_same

FIRST, LAST = map(int, os.environ.get("JGATHER_FUSE_SEEDS", "0-39").split("-"))


def with_gradient(f):
    def function(floats, others):
        value, pullback = jax.vjp(lambda floats: f((floats, others)), floats)
        return value, pullback(jnp.cos(jnp.arange(value.size, dtype=value.dtype)).reshape(value.shape))

    return function


@pytest.mark.parametrize("seed", range(FIRST, LAST + 1))
def test_values_and_gradients_are_jaxs(seed, any_size):
    f, draw = generator.program(seed)
    args, note = (draw.floats, draw.others), ", ".join(draw.words)
    fused = with_gradient(jgather.fuse(f)), jgather.fuse(with_gradient(f))
    wanted = jax.jit(with_gradient(f))(*args)
    # Where an axis's extreme is NaN, JAX's own gradient is 0 or NaN, depending on what XLA simplifies.
    compared = 1 if {"max", "min of edges"} & set(draw.words) and np.isnan(wanted[0]).any() else 2
    # Each order on its own seeds, and both on every fourth.
    for function in fused if seed % 8 < 2 else [fused[seed // 4 % 2]]:
        assert_same(jax.jit(function)(*args)[:compared], wanted[:compared], note=note)

    if draw.must_fuse:
        entries = [e for e in jgather.explain(f, args).entries if e.operation.startswith("gather")]
        assert any(e.became and (e.backend == "native" or "product" in e.became) for e in entries), note


def second_order(f):
    """The derivative of the gradient, along the arguments' own direction."""

    def function(floats, others):
        tangents = [jnp.where(jnp.isfinite(x), x, 1) for x in floats]
        return jax.jvp(lambda floats: with_gradient(f)(floats, others), (floats,), (tangents,))[1]

    return function


def only_value(f):
    return lambda *args: f(args)


@pytest.mark.parametrize("seed", range(FIRST, LAST + 1, 3))
def test_other_dtypes_and_orders(seed, any_size):
    f, draw = generator.program(seed + 10_000)
    dtype, transform, tolerance = [
        (jnp.bfloat16, with_gradient, 0.1),
        (np.float64, with_gradient, 1e-13),
        (np.float16, with_gradient, 0.02),
        (np.float32, second_order, 1e-4),
    ][seed // 3 % 4]
    # In half precision, rounding decides which terms tie.
    transform = only_value if draw.is_extreme else transform
    with jax.enable_x64(dtype == np.float64):
        args = [x.astype(dtype) for x in draw.floats], draw.others
        fused = jgather.fuse(transform(f)) if seed // 12 % 2 else transform(jgather.fuse(f))
        assert_same(jax.jit(fused)(*args), jax.jit(transform(f))(*args), tolerance, ", ".join(draw.words))
