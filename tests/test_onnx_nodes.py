"""The `onnx` package's own node tests, for every op that is imported, with all but the first input as constants."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import tipe
from tipe.formats.onnx.importer import CONVERTERS

# Cases that must be refused, and why.
EXCLUDED = {
    "test_(max|average)pool_3d": "windows have one or two axes",
    "training_mode|training_dropout(?!_zero_ratio$)": "a prediction may not be random, or use the batch's statistics",
    "dropout.*_mask|with_argmax": "the second output is not made of floats",
    "empty_set|empty_features|to_empty|allowzero_reordered|start_out_of_bounds|zero_size": "a tensor is empty",
    "resize.*(linear|cubic|crop)": "only nearest-neighbour resizing is a layer",
}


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


def run(case):
    (x, *constants), expected = (list(map(as_array, arrays)) for arrays in case.data_sets[0])
    graph = case.model.graph
    graph.initializer.extend(
        numpy_helper.from_array(a, v.name) for v, a in zip(graph.input[1:], constants, strict=True)
    )
    onnx.save(case.model, "case.onnx")
    found = tipe.load("case.onnx").predict(x)
    for ours, theirs in zip(found if isinstance(found, tuple) else [found], expected, strict=True):
        np.testing.assert_allclose(ours, theirs, case.rtol, max(case.atol, 1e-6), err_msg=case.name, strict=True)


NOT_FLOAT32_TO_FLOAT32 = {"Cast", "DequantizeLinear", "QuantizeLinear", "Shape", "Size"}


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
            passed += 1
    assert passed
