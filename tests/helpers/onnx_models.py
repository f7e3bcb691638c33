"""Writes small ONNX files, and checks their import against onnxruntime."""

import os
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

import tipe
from tests.helpers.common import ROOT, assert_close, run_onnx

SAMPLES = Path(os.environ.get("TIPE_ONNX_SAMPLES", ROOT.parent / "shared/onnx"))


REAL = sorted(SAMPLES.glob("**/*.onnx"))


def write(text, opset=17, **weights):
    """A model from ONNX's text form. A tuple stands for random weights of that shape."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}, "other": 1]> g {text}')
    random = np.random.default_rng(0)
    for name, value in weights.items():
        array = random.uniform(0.1, 1, value).astype(np.float32) if isinstance(value, tuple) else np.asarray(value)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    onnx.save(model, "model.onnx")
    return model


def outputs(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def check(path, first=1, **options):
    """The file, its .tipe copy and its re-export all give what onnxruntime does, at batch 37 too."""
    model, random = tipe.load(path, **options), np.random.default_rng(0)
    tipe.save(model, "copy.tipe")
    tipe.save(model, "again.onnx")
    onnx.checker.check_model("again.onnx", full_check=True)
    batched, shapes = model.network.graph.batched, model.network.graph.inputs.values()
    inputs = [random.random((37 + 37 % first,) * batched + shape, np.float32) for shape in shapes]
    starts = range(0, 37, first) if batched else []
    parts = [outputs(run_onnx(path, *(x[i : i + first] for x in inputs))) for i in starts]
    expected = [np.concatenate(y)[:37] for y in zip(*parts, strict=True)] or outputs(run_onnx(path, *inputs))
    inputs = [x[:37] if batched else x for x in inputs]
    for found in (model.predict(*inputs), tipe.load("copy.tipe").predict(*inputs), run_onnx("again.onnx", *inputs)):
        for ours, theirs in zip(outputs(found), expected, strict=True):
            assert_close(ours, theirs, 1e-4)
    return model
