"""Random programs, with and without `fuse`. JGATHER_FUSE_SEEDS=100-999 tries others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jgather
from benchmarks.cliffs import fused
from tests.fuse import generator
from tests.fuse.comparing import assert_same
from tests.lowering import compiled

SEEDS = generator.seeds(40)


def with_gradient(f):
    def function(floats, others):
        value, pullback = jax.vjp(lambda floats: f((floats, others)), floats)
        return value, pullback(jnp.cos(jnp.arange(value.size).astype(value.dtype)).reshape(value.shape))

    return function


def assert_is_jaxs(got, f, draw):
    args, note = (draw.floats, draw.others), ", ".join(draw.words)
    # XLA may round one term in two ways, and so lose a maximum's winner itself.
    is_fragile = "larger" in draw.words or ("remat" in draw.words and draw.is_extreme)
    wanted = (with_gradient(f) if is_fragile else jax.jit(with_gradient(f)))(*jax.tree.map(jnp.asarray, args))
    # Where an axis's extreme is NaN, JAX's own gradient is 0 or NaN, depending on what XLA simplifies.
    compared = 1 if {"max", "min of edges"} & set(draw.words) and np.isnan(wanted[0]).any() else 2
    assert_same(got[:compared], wanted[:compared], 5e-5, note, draw.regroups)


@pytest.mark.parametrize("seed", SEEDS)
def test_values_and_gradients_are_jaxs(seed, any_size, request):
    if seed % 5 == 0:
        request.getfixturevalue("without_kernels")
    f, draw = generator.program(seed)
    function = with_gradient(jgather.fuse(f)) if seed // 4 % 2 else jgather.fuse(with_gradient(f))
    assert_is_jaxs(jax.jit(function)(draw.floats, draw.others), f, draw)


@pytest.mark.any_jax
def test_the_programs_meet_every_rule(any_size):
    moves = {"a product on the table's rows", "a sum before the product", "gather_matmul"}
    missing = {"edge sum", "edge dot", "edge max", "edge program", *moves}
    for f, draw in map(generator.program, range(40)):
        if missing:
            missing -= {entry.became for entry in jgather.explain(f, (draw.floats, draw.others)).entries}
    assert not missing


def second_order(f):
    """The derivative of the gradient, along the arguments' own direction."""

    def function(floats, others):
        tangents = [jnp.where(jnp.isfinite(x), x, 1) for x in floats]
        return jax.jvp(lambda floats: with_gradient(f)(floats, others), (floats,), (tangents,))[1]

    return function


def only_value(f):
    return lambda *args: f(args)


def both_ways(seed, f, transform):
    fused = jgather.fuse(transform(f)) if seed // 12 % 2 else transform(jgather.fuse(f))
    return jax.jit(fused), jax.jit(transform(f))


@pytest.mark.parametrize("seed", SEEDS[::5])
def test_float64_and_second_derivatives(seed, any_size):
    f, draw = generator.program(seed + 10_000)
    dtype, transform, tolerance = (
        (np.float32, second_order, 1e-4) if seed % 2 else (np.float64, with_gradient, 1e-12)
    )
    with jax.enable_x64(dtype == np.float64):
        args = [x.astype(dtype) for x in draw.floats], draw.others
        got, wanted = (g(*args) for g in both_ways(seed, f, only_value if draw.is_extreme else transform))
        assert_same(got, wanted, tolerance, ", ".join(draw.words), draw.regroups)


@pytest.mark.parametrize("seed", SEEDS[::5])
def test_half_precision_is_no_less_exact(seed, any_size):
    f, draw = generator.program(4 * seed + 20_000)  # With finite data.
    dtype = (jnp.bfloat16, np.float16)[seed % 2]
    # In half precision, rounding decides which terms tie, and which side of a step they fall on.
    has_steps = draw.is_extreme or {"larger", "relu", "between rows"} & set(draw.words)
    transform = only_value if has_steps else with_gradient
    floats = [x.astype(dtype) for x in draw.floats]
    got, plain = (jax.tree.leaves(g(floats, draw.others)) for g in both_ways(seed, f, transform))
    with jax.enable_x64(True):
        exact = jax.tree.leaves(jax.jit(transform(f))([x.astype(np.float64) for x in floats], draw.others))
    for ours, theirs, right in zip(got, plain, map(np.asarray, exact), strict=True):
        is_finite = np.isfinite(np.asarray(theirs, np.float64))
        errors = [np.abs(np.asarray(x, np.float64) - right)[is_finite].max(initial=0) for x in (ours, theirs)]
        # Two ways of rounding differ by chance, by a last digit or two.
        last_digit = float(jnp.finfo(dtype).eps) * np.abs(right[is_finite]).max(initial=0)
        assert ours.dtype == theirs.dtype
        assert errors[0] <= 1.5 * errors[1] + 2 * last_digit, draw.words


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_programs_of_real_sizes_need_no_more_memory(seed, on_cpu):
    """With derived and donated tables, loops, and few lookups in large tables."""
    recipe = fused.draw(seed)
    args = *fused.arguments(recipe), np.float32(0.5)
    donated = {"donate_argnums": (0,) * recipe.donates}
    ours, plain = (
        compiled(fused.program(recipe, wrap), *args, **donated) for wrap in (jgather.fuse, lambda f: f)
    )
    memory = [program.memory_analysis().temp_size_in_bytes for program in (ours, plain)]
    # A kernel's scratch is small, but XLA's scatter has none. To round a row once, a kernel sorts the ids.
    sorted_ids = 16 * recipe.lookups * (recipe.dtype != "float32")
    assert memory[0] <= 1.1 * memory[1] + 2**18 + sorted_ids, recipe.describe()
    if recipe.dtype == "float32" and recipe.table != "cast" and "sorted" not in recipe.steps:
        assert_same(ours(*args), plain(*args), 1e-3, recipe.describe())
