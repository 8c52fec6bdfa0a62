"""Replays the calls recorded on the real runtimes."""

import functools
import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest

from jgather import dialects

CASES = [
    json.loads(line)
    for path in sorted((Path(__file__).parent / "conformance").glob("*.jsonl"))
    for line in path.read_text().splitlines()
]
# A group is one compilation, which takes far less time than one for each case.
GROUP_SIZE = 20


def tensor(record):
    return np.array(record["values"], record["dtype"]).reshape(record["shape"])


def inputs_of(case):
    return {name: tensor(record) for name, record in case["inputs"].items() if name != "axis"}


def operator_of(case):
    runtime = case["id"].split("-")[0].replace("onnxruntime", "onnx")
    return runtime, re.sub(r"(?<=[a-z])(?=[A-Z])", "_", case["op"].removesuffix("V2")).lower()


def run(case, inputs):
    runtime, name = operator_of(case)
    function, inputs = getattr(getattr(dialects, runtime), name), dict(inputs)
    if runtime == "torch":
        renamed = {"data": "input", "updates": "src"} | (
            {} if name == "take_along_dim" else {"indices": "index"}
        )
        if name.startswith("embedding"):
            renamed = {"data": "weight", "indices": "input"}
        return function(**{renamed.get(key, key): x for key, x in inputs.items()}, **case["attrs"])
    if "axis" in case["inputs"]:
        inputs["axis_input"] = tensor(case["inputs"]["axis"])
    data = [inputs.pop("data")] if "data" in inputs else []
    return function(*data, **inputs, **case["attrs"])


def result_and_gradients(case, inputs):
    if "grad" not in case:
        return {"output": run(case, inputs)}
    output, pull_back = jax.vjp(
        lambda varied: run(case, inputs | varied), {k: inputs[k] for k in case["grad"]}
    )
    return {"output": output} | pull_back(tensor(case["cotangent"]))[0]


def divides(case, name):
    attrs = case["attrs"]
    reduction = attrs.get("mode", "mean") if case["op"] == "embedding_bag" else attrs.get("reduce")
    in_gradient = reduction in ("prod", "amax", "amin") or attrs.get("scale_grad_by_freq")
    return reduction == "mean" or (name != "output" and in_gradient)


def groups():
    accepted = [case for case in CASES if "output" in case]
    for operator in sorted({operator_of(case) for case in accepted}):
        cases = [case for case in accepted if operator_of(case) == operator]
        for start in range(0, len(cases), GROUP_SIZE):
            yield pytest.param(cases[start : start + GROUP_SIZE], id=f"{'.'.join(operator)}-{start}")


def test_every_recorded_case_is_present():
    assert len({case["id"] for case in CASES}) == 1286


@pytest.mark.parametrize("cases", list(groups()))
def test_results_and_gradients(cases):
    replay = jax.jit(
        lambda inputs: list(map(result_and_gradients, cases, inputs)),
        compiler_options={"xla_backend_optimization_level": 0},
    )
    for case, got in zip(cases, replay([inputs_of(case) for case in cases]), strict=True):
        for name, record in ({"output": case["output"]} | case.get("grad", {})).items():
            compare = np.testing.assert_array_equal
            if divides(case, name):
                compare = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6)
            compare(np.asarray(got[name]), tensor(record), strict=True, err_msg=f"{case['id']}: {name}")


@pytest.mark.parametrize("case", [case for case in CASES if "error" in case], ids=lambda case: case["id"])
def test_refusals_name_the_operator_and_survive_jit(case):
    kind, inputs = case["id"].split("-")[-1], inputs_of(case)
    error = {"bad_index": IndexError, "bad_negative": IndexError, "bad_dtype": TypeError}.get(
        kind, ValueError
    )
    known = {"indices": inputs.pop("indices")} if error is IndexError else {}
    with pytest.raises(error, match=r"^{}\.{}\b".format(*operator_of(case))):
        jax.eval_shape(lambda traced: run(case, traced | known), inputs)


def test_mnn_infers_every_recorded_gather():
    for case in CASES:
        if operator_of(case) == ("mnn", "gather"):
            described = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs_of(case).values()]
            axis_input = tensor(case["inputs"]["axis"]) if "axis" in case["inputs"] else None
            infer = functools.partial(dialects.mnn.infer_gather, *described, axis_input, **case["attrs"])
            if "error" in case:
                with pytest.raises((ValueError, TypeError), match=r"^mnn\.infer_gather"):
                    infer()
            else:
                assert infer() == jax.ShapeDtypeStruct(case["output"]["shape"], case["output"]["dtype"])
