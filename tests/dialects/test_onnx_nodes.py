"""ONNX's own node tests, from the installed package."""

import importlib

import jax
import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node

from jgather import dialects

pytestmark = pytest.mark.any_jax

OPERATORS = {
    "Gather": dialects.onnx.gather,
    "GatherElements": dialects.onnx.gather_elements,
    "GatherND": dialects.onnx.gather_nd,
    "GridSample": dialects.onnx.grid_sample,
    "Scatter": dialects.onnx.scatter,
    "ScatterElements": dialects.onnx.scatter_elements,
    "ScatterND": dialects.onnx.scatter_nd,
    "TensorScatter": dialects.onnx.tensor_scatter,
}
# Importing a module registers its cases. `collect_testcases` would build those of every operator.
for operator in OPERATORS:
    importlib.import_module(f"{node.__name__}.{operator.lower()}")
CASES = [case for case in node._NodeTestCases if case.model.graph.node[0].op_type in OPERATORS]


def test_every_operator_has_cases():
    assert {case.model.graph.node[0].op_type for case in CASES} == set(OPERATORS)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(case):
    (graph_node,), ((inputs, (expected,)),) = case.model.graph.node, case.data_sets
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in graph_node.attribute}
    with jax.enable_x64(expected.dtype.itemsize == 8):
        got = jax.jit(lambda *inputs: OPERATORS[graph_node.op_type](*inputs, **attributes))(*inputs)
    if np.issubdtype(expected.dtype, np.floating):
        np.testing.assert_allclose(got, expected, case.rtol, case.atol, strict=True)
    else:
        np.testing.assert_array_equal(got, expected, strict=True)
