"""An eager call is one cached program, and still follows its values and settings at every call."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

import jgather
from jgather._base import arguments, concrete
from jgather._operators import eager

ROWS = np.arange(12, dtype="float32").reshape(4, 3)
TABLE, IDS = jnp.asarray(ROWS), jnp.array([3, 0])
PACKED = jgather.quantized.quantize(ROWS)

CALLS = {
    "gather": lambda ids: jgather.gather(TABLE, ids),
    "padded": lambda ids: jgather.gather(TABLE, ids, padding_index=-100, fill_value=0.5),
    "scatter": lambda ids: jgather.scatter(TABLE, ids, 1),
    "bag": lambda ids: jgather.gather_reduce(TABLE, ids, offsets=[0, 1], weights=np.ones(2)),
    "dot": lambda ids: jgather.gather_dot(TABLE, IDS, TABLE, ids),
    "quantized": lambda ids: jgather.gather(PACKED, ids),
    "dialect": lambda ids: jgather.dialects.torch.embedding_bag(ids, TABLE, [0, 1]),
    "segments": lambda ids: jgather.segment_sum([1.0, 2.0], ids, 4, mode="raise"),
}


@pytest.fixture
def steps(monkeypatch):
    """Grows whenever an operator's own code runs, traced or not."""
    seen, one_of = [], arguments.one_of
    monkeypatch.setattr(arguments, "one_of", lambda *args: seen.append(args[0]) or one_of(*args))
    return seen


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("spell", [jnp.array, np.array, list])
def test_a_repeated_call_skips_the_operator_but_not_its_check(name, spell, steps):
    CALLS[name](spell([0, 0]))
    steps.clear()
    result = CALLS[name](spell([2, 1]))
    assert not steps
    assert_array_equal(result, jax.jit(CALLS[name])(jnp.array([2, 1])))
    with pytest.raises(IndexError, match=r"index 4 at position \(1,\)") as caught:
        CALLS[name](spell([2, 4]))
    assert caught.value.__context__ is None


def test_grids_are_one_program_too(steps):
    jgather.deposit(TABLE, [[0.0]], jgather.interpolate(TABLE, [[0.0]]))
    steps.clear()
    assert jgather.deposit(TABLE, [[3.0]], jgather.interpolate(TABLE, [[0.5]]))[3].tolist() == [
        10.5,
        12.5,
        14.5,
    ]
    assert not steps


def test_offsets_are_checked_at_every_call():
    assert jgather.gather_reduce(TABLE, IDS, offsets=jnp.array([0, 1]))[0, 0] == 9
    with pytest.raises(ValueError, match="the last is 3"):
        jgather.gather_reduce(TABLE, IDS, offsets=jnp.array([0, 3]))


@pytest.mark.parametrize("lookups", [3, 5000])
@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_the_quick_check_misses_no_bad_id(lookups, dtype):
    table, ids = jnp.zeros(300), np.zeros(lookups, dtype)
    ids[-2:] = -100, -1
    assert not jgather.gather(table, ids).any()
    with pytest.raises(IndexError, match=r"index -1 .* 1 of"):
        jgather.gather(table, ids, wrap_negative=False, padding_index=-100)


def test_each_component_answers_to_its_own_axis():
    assert jgather.gather_nd(TABLE, [[3, 2], [7, -9]], padding_index=7).tolist() == [11, 0]
    with pytest.raises(IndexError, match="axis 1 of size 3"):
        jgather.gather_nd(TABLE, [[2, 3], [0, 0]], padding_index=7)


@pytest.mark.parametrize("spell", [int, np.int64, np.uint64, lambda i: [i], lambda i: np.array([i])])
def test_wide_ids_are_not_cut_by_a_program_for_narrow_ones(spell):
    assert jgather.gather(jnp.arange(10), spell(11), mode="wrap") == 1
    assert jgather.gather(jnp.arange(10), spell(2**32 + 1), mode="wrap") == 7


def test_options_that_are_equal_but_of_other_types_are_told_apart():
    assert jgather.gather(TABLE, [0], 1).shape == (4, 1)
    for axis in (True, 1.0, [1]):
        with pytest.raises(TypeError, match="axis must be an integer"):
            jgather.gather(TABLE, [0], axis)
    assert jgather.gather(TABLE, 1).shape == (3,)
    with pytest.raises(TypeError, match="must be integers"):
        jgather.gather(TABLE, True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_numbers_are_operands_and_are_rounded_once(dtype):
    # The last two lie just above a tie, which a detour through float32 would round down.
    for value in (0.0, -0.0, np.nan, 0.1, 1 + 2**-8 + 2**-40, 1 + 2**-11 + 2**-40):
        result = jgather.gather(jnp.ones(1, dtype), 5, mode="fill", fill_value=value)
        assert np.asarray(result).tobytes() == np.array(value).astype(dtype).tobytes()
        assert not result.weak_type


def test_a_number_that_does_not_fit_is_refused_after_one_that_does():
    assert jgather.scatter(jnp.zeros(1, "int8"), 0, 100) == 100
    with pytest.raises(ValueError, match="holds 300"):
        jgather.scatter(jnp.zeros(1, "int8"), 0, 300)


def test_a_program_gets_a_copy_of_a_host_array():
    """XLA may borrow a NumPy array's memory, and read it after the call has returned."""
    ids = np.arange(4, dtype="int32")
    _, _, (operand,) = eager._split([(0, ids)], {0})
    assert_array_equal(operand, ids)
    assert not np.shares_memory(ids, operand)


def test_host_values_keep_their_bits_without_jit():
    with jax.disable_jit():
        assert jgather.gather(IDS, 5, mode="fill", fill_value=np.float64(2**24 + 1)).item() == 2**24 + 1
        with pytest.raises(ValueError, match="holds 300"):
            jgather.scatter(jnp.zeros(1, "int8"), [0], [300])


@pytest.mark.parametrize(
    ("x64", "dtype", "value"),
    [
        (True, "float16", 1 + 2**-11 + 2**-40),
        (True, "bfloat16", 1 + 2**-8 + 2**-40),
        (True, "float32", 1e-40),
        (False, "bfloat16", 2**24 + 2**16 + 1),
        (False, "bool", 1e-40),
    ],
)
def test_a_cast_that_xla_rounds_otherwise_is_left_to_numpy(x64, dtype, value):
    with jax.enable_x64(x64):
        result = jgather.gather(np.ones(1, jnp.dtype(dtype)), 5, mode="fill", fill_value=value)
    assert np.asarray(result).tobytes() == np.array(value).astype(dtype).tobytes()


def test_host_indices_are_counted_by_numpy(monkeypatch):
    monkeypatch.setattr("jgather._operators.indices.counting._traced_count", None)
    assert [int(jgather.count_out_of_range(np.arange(n), 3)) for n in (4, 6)] == [1, 3]


def test_a_host_array_is_read_afresh():
    ids = np.array([1])
    assert jgather.gather(TABLE, ids)[0, 0] == 3
    ids[0] = 2
    assert jgather.gather(TABLE, ids)[0, 0] == 6


def test_settings_are_followed():
    ids, cpus = np.array([1]), jax.devices("cpu")
    assert jgather.gather(np.ones(2), ids).dtype == "float32"
    with jax.enable_x64(True):
        assert jgather.gather(np.full(2, 0.1), ids).item() == 0.1
    with jax.default_device(cpus[3]):
        assert jgather.gather(np.ones(2), ids).devices() == {cpus[3]}
    assert jgather.gather(jax.device_put(ROWS, cpus[2]), ids).devices() == {cpus[2]}
    with jax.disable_jit(), pytest.raises(IndexError):
        jgather.gather(TABLE, ids + 3)


def test_shardings_are_followed():
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    for spec in (P(None), P("data")):
        with jax.set_mesh(mesh):
            ids = jax.device_put(np.array([3, 0]), NamedSharding(mesh, spec))
            assert jgather.gather(ROWS, ids).sharding.spec == P(*spec, None)
            with pytest.raises(IndexError):
                jgather.gather(ROWS, ids + 1)


def test_a_check_of_computed_values_runs_step_by_step_after_one_trace():
    seen, runs = [], []

    @eager.compiled_when_eager("x")
    def doubled(x):
        runs.append(isinstance(x, jax.core.Tracer))
        assert concrete.check(2 * x, seen.append)
        return x

    assert [doubled(jnp.array(n)) for n in (1, 2)] == [1, 2]
    assert (seen, runs) == ([2, 4], [True, False, False])


def test_old_programs_are_forgotten(monkeypatch):
    monkeypatch.setattr(eager, "_SIGNATURES", 2)
    traced = []
    shifted = eager.compiled_when_eager("x")(lambda x, by: traced.append(by) or x + by)
    assert [shifted(0, by) for by in (1, 2, 2, 3, 1)] == [1, 2, 2, 3, 1]
    assert traced == [1, 2, 3, 1]
