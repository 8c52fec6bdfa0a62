"""The pure-`lax` methods that accelerators get, run here on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jgather
from jgather._backends import pair
from jgather._backends.site import Site, xla_flags_ask_for_determinism
from jgather._backends.xla import scatters
from jgather._base.canonical import Plan
from tests import reference
from tests.compiling import pretend_xla_flags

# Tables and ids in the canonical form, with the axis, and the same call as the reference sees it.
LAYOUTS = {
    "rows": ((5, 3), (2, 9, 1, 1), 0, lambda i: ("axis", i[..., 0, 0], 0, 0)),
    "few lookups": ((13_000, 2), (12, 1, 1), 0, lambda i: ("axis", i[..., 0, 0], 0, 0)),
    "some lookups": ((90, 2), (12, 1, 1), 0, lambda i: ("axis", i[..., 0, 0], 0, 0)),
    "fewer lookups than rows": ((20, 4), (12, 1, 1), 0, lambda i: ("axis", i[..., 0, 0], 0, 0)),
    "batch and outer": ((2, 3, 9500, 2), (2, 1, 9, 1, 1), 2, lambda i: ("axis", i[:, 0, :, 0, 0], 2, 1)),
    "elements": ((9500, 3), (9, 3, 1), 0, lambda i: ("elements", i[..., 0], 0, 0)),
    "tuples": ((4, 8000, 2), (30, 1, 2), 0, lambda i: ("nd", i[:, 0], 0, 0)),
    "few rows": ((2, 2, 3, 4), (2, 1, 800, 1, 1), 2, lambda i: ("axis", i[:, 0, :, 0, 0], 2, 1)),
}


def as_on_a_tpu(axis, combine, deterministic, onto_zeros=False):
    plan = Plan("scatter", axis, wrap_negative=True, deterministic=deterministic)
    options = {"plan": plan, "combine": combine, "onto_zeros": onto_zeros, "site": Site("other")}
    return jax.jit(lambda *operands: pair.scatter(*operands, **options))


@pytest.mark.parametrize(
    ("combine", "dtype", "deterministic", "onto_zeros", "compares_pairs"),
    [
        ("sum", "float32", True, False, False),
        ("sum", "bfloat16", False, False, False),
        ("sum", "float16", False, True, True),
        ("prod", "bfloat16", False, False, True),
        ("prod", "bfloat16", True, False, False),
        ("set", "float32", False, False, False),
        ("set", "float32", False, False, True),
    ],
)
@pytest.mark.parametrize("name", LAYOUTS)
def test_methods_match_the_loops(
    name, combine, dtype, deterministic, onto_zeros, compares_pairs, monkeypatch
):
    monkeypatch.setattr(scatters, "MOST_COMPARED_IDS", 32 * compares_pairs)
    shape, ids_shape, axis, describe = LAYOUTS[name]
    rng = np.random.default_rng(0)
    ids = rng.choice(np.array([0, 0, 1, -1, 2, shape[axis] - 1, shape[axis], -(2**31)], np.int32), ids_shape)
    kind, *where = describe(ids)
    case = reference.Case(kind, shape, *where)
    table = reference.whole_numbers(rng, shape, dtype) * np.array(not onto_zeros, dtype)
    values = rng.choice([-1, 1] if name == "few rows" else [-1, 1, 2], case.result_shape).astype(dtype)
    result = as_on_a_tpu(axis, combine, deterministic, onto_zeros)(table, ids, values)
    assert_array_equal(result, reference.scatter(case, table, values, combine).astype(dtype))


@pytest.mark.parametrize("deterministic", [False, True])
def test_an_inf_or_nan_stays_in_its_row(deterministic):
    ids, values = np.arange(1024, dtype=np.int32) % 4, np.ones((1024, 2), np.float32)
    values[0, 0], values[1, 1], values[3] = np.inf, np.nan, np.nan
    operands = jnp.zeros((3, 2)), ids[:, None, None], values
    function = as_on_a_tpu(0, "sum", deterministic)
    assert_array_equal(function(*operands), [[np.inf, 256], [256, np.nan], [256, 256]])


def scatters_lowered_for_cuda(function, *args):
    text = jax.export.export(jax.jit(function), platforms=["cuda"])(*args).mlir_module()
    return [line for line in text.splitlines() if '"stablehlo.scatter"' in line]


@pytest.mark.parametrize("by_flag", [False, True])
def test_determinism_leaves_no_scatter_with_repeats(by_flag, monkeypatch):
    def lowered(**options):
        loss = lambda x, i: jgather.gather(x, i, **options).sum()
        return scatters_lowered_for_cuda(jax.grad(loss), jnp.zeros((100, 4)), jnp.zeros(300, int))

    assert "unique_indices = true" not in lowered()[0]
    if by_flag:
        pretend_xla_flags(monkeypatch, "--xla_gpu_deterministic_ops=true")
    (scatter,) = lowered(deterministic=not by_flag)
    assert "unique_indices = true" in scatter


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", False),
        ("--xla_gpu_deterministic_ops", True),
        ("--a=1 --xla_gpu_exclude_nondeterministic_ops=true --b", True),
        ("--xla_gpu_deterministic_ops=false", False),
        ("--xla_gpu_deterministic_ops=true --xla_gpu_deterministic_ops=0", False),
    ],
)
def test_reading_xla_flags(flags, expected, monkeypatch):
    pretend_xla_flags(monkeypatch, flags)
    assert xla_flags_ask_for_determinism() == expected
