"""Records GatherBlockQuantized on ONNX Runtime: `python -m tests.data.record_block_quantized`."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

PATH = Path(__file__).parents[1] / "dialects" / "conformance" / "onnxruntime_quantized.jsonl"

# The data's dtype and shape, the indices' shape, and the attributes.
KINDS = [
    ("uint8", (4, 70), (3,), {}),
    ("uint8", (3, 20), (2, 2), {"block_size": 16}),
    ("uint8", (3, 35), (3,), {"block_size": 16, "bits": 8}),
    ("uint8", (3, 2, 9), (3,), {"block_size": 16, "bits": 2, "quantize_axis": -1}),
    ("uint8", (2, 21), (), {"block_size": 16, "bits": 2}),
    ("int4", (3, 37), (4,), {"block_size": 32}),
    ("uint4", (35, 3), (2, 3), {"block_size": 16, "quantize_axis": 0}),
    ("int4", (19, 3, 2), (2, 2), {"block_size": 16, "quantize_axis": 0, "gather_axis": 1}),
    ("uint4", (2, 3, 17), (3,), {"block_size": 16, "quantize_axis": 2, "gather_axis": -2}),
    ("int4", (2, 33), (7,), {"block_size": 16, "gather_axis": 1}),
]
# The same for float data, and then the axes on which the scales have length 1.
FLOAT_KINDS = [
    ("float8_e4m3fn", (4, 37), (3,), {"block_size": 16}, ()),
    ("float8_e4m3fnuz", (3, 5), (2, 2), {"block_size": 0, "bits": 3}, ()),
    ("float8_e5m2", (3, 5), (4,), {"block_size": 0}, (0,)),
    ("float8_e5m2fnuz", (19, 3, 2), (5,), {"block_size": 16, "quantize_axis": 0}, (1,)),
    ("float8_e4m3fn", (5, 3), (4,), {"block_size": 0, "quantize_axis": 0}, ()),
    ("float4_e2m1fn", (2, 3, 17), (3,), {"block_size": 16, "quantize_axis": 2, "gather_axis": 1}, (0, 1)),
    ("float4_e2m1fn", (3, 7), (), {"block_size": 0}, ()),
]
FLOATS = np.ones((2, 2), jnp.float8_e4m3fn)
# Changes to the attributes and inputs of a valid call.
REFUSALS = {
    "bad_block_size": ({"block_size": 24}, {}),
    "bad_small_block": ({"block_size": 8}, {"scales": np.ones((2, 1), np.float32)}),
    "bad_bits": ({"bits": 3}, {}),
    "bad_bits_for_int4": ({"bits": 8}, {"data": np.ones((2, 2), jnp.int4)}),
    "bad_gather_axis": ({"gather_axis": 1}, {}),
    "bad_quantize_axis": ({"quantize_axis": 0}, {"scales": np.ones((1, 2), np.float32)}),
    "bad_axis": ({"quantize_axis": 2}, {}),
    "bad_scales_shape": ({}, {"scales": np.ones((2, 2), np.float32)}),
    "scales-bad_dtype": ({}, {"scales": np.ones((2, 1), np.int32)}),
    "bad_zero_points_shape": ({}, {"zero_points": np.ones((2, 2), np.uint8)}),
    "zero_points-bad_dtype": ({}, {"zero_points": np.ones((2, 1), jnp.uint4)}),
    "data-bad_dtype": ({}, {"data": np.ones((2, 2), np.int8)}),
    "indices-bad_dtype": ({}, {"indices": np.ones(1, np.uint32)}),
    "bad_whole_block_for_integers": ({"block_size": 0}, {}),
    "bad_shared_scale_for_integers": ({}, {"scales": np.ones((1, 1), np.float32)}),
    "bad_zero_points_for_floats": ({}, {"data": FLOATS, "zero_points": FLOATS[:, :1]}),
    "bad_block_size_for_floats": ({"block_size": 8}, {"data": FLOATS}),
    "bad_shared_scale_for_blocks": ({"block_size": 16}, {"data": np.tile(FLOATS, 9)}),
    "bad_scales_rank": ({"block_size": 0}, {"data": FLOATS, "scales": np.ones(1, np.float32)}),
}


def run(attrs, inputs):
    node = helper.make_node("GatherBlockQuantized", list(inputs), ["out"], domain="com.microsoft", **attrs)
    constants = [numpy_helper.from_array(np.asarray(x), name) for name, x in inputs.items()]
    graph = helper.make_graph([node], "case", [], [helper.make_empty_tensor_value_info("out")], constants)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {})[0]


def random_inputs(rng, dtype, shape, indices_shape, attrs, has_zero_points):
    def codes(shape):
        limits = jnp.iinfo(dtype)
        return rng.integers(limits.min, limits.max + 1, shape).astype(jnp.dtype(dtype))

    axis, rows = attrs.get("quantize_axis", 1), shape[attrs.get("gather_axis", 0)]
    per_byte, blocks = 8 // attrs.get("bits", 4) if dtype == "uint8" else 1, list(shape)
    blocks[axis] = -(-shape[axis] * per_byte // attrs.get("block_size", 128))
    indices = rng.integers(-rows, rows, indices_shape, rng.choice([np.int32, np.int64]))
    if indices_shape:
        indices.flat[-1] = rows if has_zero_points else -rows - 1
    scales = (rng.integers(-200, 2000, blocks) / 64).astype(rng.choice([np.float32, np.float16]))
    blocks[axis] = -(-blocks[axis] // per_byte)
    inputs = {"data": codes(shape), "indices": indices, "scales": scales}
    return inputs | {"zero_points": codes(blocks)} if has_zero_points else inputs


def float_inputs(rng, dtype, shape, indices_shape, attrs, shared_axes):
    axis, rows = attrs.get("quantize_axis", 1), shape[attrs.get("gather_axis", 0)]
    blocks = [1 if n in shared_axes else length for n, length in enumerate(shape)]
    blocks[axis] = -(-shape[axis] // (attrs["block_size"] or shape[axis]))
    indices = rng.integers(-rows, rows, indices_shape)
    if indices_shape:
        indices.flat[-1] = rows
    scales = (rng.integers(-200, 2000, blocks) / 64).astype(rng.choice([np.float32, np.float16]))
    return {"data": rng.normal(0, 2, shape).astype(jnp.dtype(dtype)), "indices": indices, "scales": scales}


def calls():
    rng = np.random.default_rng(0)
    for kind in KINDS:
        for has_zero_points in (False, True):
            yield kind[0], kind[-1], random_inputs(rng, *kind, has_zero_points)
    for kind in FLOAT_KINDS:
        yield kind[0], kind[3], float_inputs(rng, *kind)
    valid = {
        "data": np.ones((2, 2), np.uint8),
        "indices": np.int32([1]),
        "scales": np.ones((2, 1), np.float32),
    }
    run({}, valid)
    for name, (attrs, changes) in REFUSALS.items():
        yield name, attrs, valid | changes


def tensor(x):
    return {"dtype": x.dtype.name, "shape": x.shape, "values": x.ravel().tolist()}


if __name__ == "__main__":
    lines = []
    for number, (kind, attrs, inputs) in enumerate(calls()):
        case = {"id": f"onnxruntime-quantized{number}-{kind}", "op": "GatherBlockQuantized", "attrs": attrs}
        case["inputs"] = {name: tensor(x) for name, x in inputs.items()}
        try:
            case["output"] = tensor(run(attrs, inputs))
        except Exception:  # The runtime's errors share no narrower class.
            case["error"] = True
        assert ("error" in case) == (kind in REFUSALS), case
        lines.append(json.dumps(case, separators=(",", ":")) + "\n")
    PATH.write_text("".join(lines))
