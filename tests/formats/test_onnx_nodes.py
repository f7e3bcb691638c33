"""The `onnx` package's own node tests, for every op that is imported, with the first input live and constant."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import tipe
from tests.helpers.common import run_onnx
from tests.helpers.onnx_exclusions import EXCLUDED
from tipe.formats.onnx.importer import CONVERTERS

# Its stored result counts what lies past the padding, which onnxruntime, PyTorch and ONNX's 2-D cases do not.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def is_float32(array):
    return getattr(array, "dtype", None) == np.float32 or getattr(array, "data_type", None) == onnx.TensorProto.FLOAT


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = collect_testcases(None)
    return [
        case
        for case in found
        if len(case.model.graph.node) == 1
        and case.data_sets[0][0]
        and is_float32(case.data_sets[0][0][0])
        and is_float32(case.data_sets[0][1][0])
    ]


def run(case, is_constant=False):
    """With the first input constant too, the node is folded, and its results are added to zeros."""
    inputs, expected = (list(map(as_array, arrays)) for arrays in case.data_sets[0])
    (model := onnx.ModelProto()).CopyFrom(case.model)
    graph, start = model.graph, 0 if is_constant else 1
    graph.initializer.extend(
        numpy_helper.from_array(a, v.name) for v, a in zip(graph.input[start:], inputs[start:], strict=True)
    )
    if graph.node[0].op_type == "LayerNormalization":  # whose mean and deviation are for training alone
        del graph.output[1:], expected[1:]
    if is_constant:
        inputs = [np.zeros((), np.float32)]
        graph.input.append(onnx.helper.make_tensor_value_info("nought", onnx.TensorProto.FLOAT, []))
        for output in graph.output:
            graph.node.append(onnx.helper.make_node("Add", ["nought", output.name], [f"{output.name}+0"]))
            output.name += "+0"
    onnx.save(model, "case.onnx")
    if case.name == DISPUTED:
        expected = [run_onnx("case.onnx", inputs[0])]
    found = tipe.load("case.onnx").predict(inputs[0])
    for ours, theirs in zip(found if isinstance(found, tuple) else [found], expected, strict=True):
        np.testing.assert_allclose(ours, theirs, case.rtol, max(case.atol, 2e-6), err_msg=case.name, strict=True)


NOT_FLOAT32_TO_FLOAT32 = {"Cast", "DequantizeLinear", "QuantizeLinear", "Shape", "Size"}
NOT_FLOAT32_TO_FLOAT32 |= {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Where"}  # test_onnx_corners.py


@pytest.mark.parametrize("op", sorted(CONVERTERS.keys() - NOT_FLOAT32_TO_FLOAT32))
def test_node_cases(op, cases):
    passed = 0
    for case in cases:
        if case.model.graph.node[0].op_type != op:
            continue
        if any(re.search(pattern, case.name) for pattern in EXCLUDED):
            with pytest.raises(tipe.TipeError):
                run(case)
                pytest.fail(f"{case.name} is excluded, but passes")
        else:
            run(case)
            if op != "Dropout" and case.name != DISPUTED and all(as_array(y).size for y in case.data_sets[0][1]):
                run(case, is_constant=True)
            passed += 1
    assert passed
