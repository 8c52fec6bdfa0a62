"""Exports that keep the kernels, and what becomes of them where the kernels do not fit."""

import io
import json
import struct
import subprocess
import sys
import tracemalloc
import warnings
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jgather
from jgather import serving
from jgather._backends.cpu import calling
from tests.data.record_serving import IDS, TABLE, model
from tests.lowering import kernels_in

pytestmark = pytest.mark.usefixtures("on_cpu")

RECORDINGS = sorted((Path(__file__).parent / "data").glob("serving_interface_*.zip"))
EXPECTED = TABLE.copy()
np.add.at(EXPECTED, IDS[:, 0], TABLE[IDS].sum(1))


def export(function, *args, **options):
    return serving.export(jax.jit(function), **{"platforms": ["cpu"]} | options)(*args)


def edited(saved, members=(), compression=zipfile.ZIP_STORED, **changes):
    """With other members, or other fields in the manifest. A field that is `None` is left out."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(saved)) as old, zipfile.ZipFile(buffer, "w", compression) as new:
        contents = {name: old.read(name) for name in old.namelist()}
        fields = json.loads(contents["jgather.json"]) | changes
        contents["jgather.json"] = json.dumps({name: x for name, x in fields.items() if x is not None})
        for name, member in (contents | dict(members)).items():
            new.writestr(name, member)
    return buffer.getvalue()


@pytest.fixture(scope="module")
def saved():
    return export(model, TABLE, IDS)


@pytest.mark.parametrize("backend", ["auto", "native", "xla"])
def test_either_program_gives_the_result(saved, backend):
    program = serving.load(saved, backend=backend)
    kernels = set() if backend == "xla" else {calling.PAIR, calling.EDGES}
    assert kernels_in(program.call, TABLE, IDS) == kernels
    assert_array_equal(program.call(TABLE, IDS), EXPECTED)


def test_a_plain_export_of_the_same_function_stays_plain():
    bags, ids = jax.jit(jgather.gather_reduce), np.zeros((2048, 8), "int32")
    for _ in range(2):
        assert "@jgather" not in jax.export.export(bags, platforms=["cpu"])(TABLE, ids).mlir_module()
        assert "@jgather" in serving.load(serving.export(bags, platforms=["cpu"])(TABLE, ids)).mlir_module()


def test_a_gradient_keeps_its_kernels_beside_other_platforms():
    loss, ids = lambda x, i: jgather.gather(x, i).sum(), np.arange(8000, dtype="int32") % 5
    gradient = jax.grad(
        serving.load(export(loss, TABLE, ids, vjp_order=1, platforms=["cpu", "cuda", "tpu"])).call
    )
    assert kernels_in(gradient, TABLE, ids) == {calling.PAIR}
    assert (gradient(TABLE, ids) == 1600).all()


def test_a_table_that_is_closed_over_is_stored_once():
    table = jgather.quantized.quantize(np.random.default_rng(0).normal(size=(4000, 64)).astype("float32"))
    bags = lambda ids: jgather.gather_reduce(table, ids, backend="native")
    saved = export(bags, IDS)
    assert table.nbytes < len(saved) < 1.2 * table.nbytes
    assert_array_equal(serving.load(saved, backend="native").call(IDS), bags(IDS))


def test_a_machine_with_more_threads_finds_its_own_scratch(monkeypatch):
    sums = lambda x, i: jgather.segment_sum(x, i, 5000, backend="native")
    data, ids = np.ones((50_000, 16), "bfloat16"), np.arange(50_000, dtype="int32") % 5000
    with monkeypatch.context() as patch:
        patch.setattr(calling, "scratch_bytes", lambda *_: 1)
        saved = export(sums, data, ids)
    assert (serving.load(saved, backend="native").call(data, ids) == 10).all()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"interface": 1}, "they have interface 1"),
        ({"handlers": {"jgather_cpu_next": []}}, "no kernel jgather_cpu_next"),
        ({"handlers": {calling.PAIR: ["rows"]}}, "takes other arguments"),
    ],
)
def test_kernels_that_do_not_fit(saved, changes, cause):
    with pytest.raises(ValueError, match=cause):
        serving.load(edited(saved, **changes), backend="native")
    with pytest.warns(RuntimeWarning, match=cause):
        program = serving.load(edited(saved, **changes))
    assert not kernels_in(program.call, TABLE, IDS)


def test_kernels_that_are_missing(saved, monkeypatch):
    monkeypatch.setattr(calling, "_LIBRARY", calling._LIBRARY._replace(name="libabsent"))
    with pytest.raises(ValueError, match="libabsent was not built"):
        serving.load(saved, backend="native")


def test_what_is_not_a_saved_program(saved):
    plain = serving.load(saved, backend="xla").serialize()
    entry = saved.rindex(b"PK\1\2")  # Its flags and its method of compression are at 8 and 10.
    headers = [saved[: entry + at] + bytes([n]) + saved[entry + at + 1 :] for at, n in ((8, 1), (10, 99))]
    for wrong in (plain, saved[:-40], saved[:2000] + b"garbage" + saved[2007:], *headers):
        with pytest.raises(ValueError, match=r"damaged, or are not from serving\.export"):
            serving.load(wrong)
    with pytest.raises(ValueError, match="upgrade jgather"):
        serving.load(edited(saved, format=2))
    with pytest.raises(TypeError, match="read_bytes"):
        serving.load("model.zip")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        *(({name: None}, f"lacks the .* '{name}'") for name in ("format", "interface", "handlers", "pieces")),
        ({"handlers": [calling.PAIR]}, "lacks the dict 'handlers'"),
        ({"members": {"jgather.json": "[]"}}, "lacks the int 'format'"),
        *(({"pieces": x}, "do not fit") for x in ([], [7], [[0, "1"]], [[0, 10**9]], [[-1, 1]], [[0, -1]])),
        ({"pieces": [[0, 1000]] * 1000, "members": {"kernels": b""}}, "pieces make 1000000 bytes.* 16 times"),
        (
            {"members": {"kernels": bytes(10**6)}, "compression": zipfile.ZIP_DEFLATED},
            "members make .* 16 times",
        ),
        ({"compression": zipfile.ZIP_BZIP2}, "neither stored nor deflated"),
        ({"pieces": [[-1, 2]], "members": {"kernels": b"no"}}, "damaged"),
    ],
)
def test_an_archive_that_is_incomplete_or_unpacks_too_far(saved, changes, cause):
    with pytest.raises(ValueError, match=f"^serving.load: .*{cause}"):
        serving.load(edited(saved, **changes))


def test_a_deflated_archive_loads_and_is_read_no_further_than_its_header_says(saved):
    assert serving.load(edited(saved, compression=zipfile.ZIP_DEFLATED)).in_avals[0].shape == TABLE.shape
    large = bytearray(edited(saved, {"kernels": bytes(2 * 10**7)}, zipfile.ZIP_DEFLATED))
    struct.pack_into("<I", large, large.rindex(b"PK\1\2") + 24, 100)  # The last member's size.
    tracemalloc.start()
    with pytest.raises(ValueError, match="damaged"):
        serving.load(large)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6


def test_symbolic_shapes_keep_no_kernel_and_say_so():
    ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 3"), "int32")
    with pytest.warns(UserWarning, match="static shapes"):
        saved = export(jgather.gather_reduce, TABLE, ids)
    assert_array_equal(serving.load(saved).call(TABLE, jnp.asarray(IDS)), TABLE[IDS].sum(1))


def test_every_recording_loads():
    assert RECORDINGS
    for path in RECORDINGS:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            program = serving.load(path.read_bytes())
        fell_back = any("kernels cannot run here" in str(warning.message) for warning in caught)
        assert bool(kernels_in(program.call, TABLE, IDS)) != fell_back
        assert_array_equal(program.call(TABLE, IDS), EXPECTED)


def test_a_fresh_process_runs_the_kernels(saved):
    script = f"""
import sys, jax, jgather, numpy as np
jax.config.update("jax_platforms", "cpu")
program = jgather.serving.load(sys.stdin.buffer.read(), backend="native")
print(program.call(np.float32({TABLE.tolist()}), np.int32({IDS.tolist()})).tolist())
"""
    result = subprocess.run([sys.executable, "-c", script], input=saved, capture_output=True, check=True)
    assert json.loads(result.stdout) == EXPECTED.tolist()
