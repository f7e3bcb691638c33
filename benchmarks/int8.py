"""int8 on a folder of photos, beside floats and onnxruntime's own int8: accuracy, size, and one image's time."""

import argparse
import ctypes
import logging
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime import quantization

import tipe
from benchmarks.report import fresh, heading, row

NETS = ["small", "fast", "timm/resnet18.a1_in1k", "best"]
Predictor = Callable[[np.ndarray], Any]


def in_onnxruntime(path: Path) -> Predictor:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options)
    return lambda x: session.run(None, {session.get_inputs()[0].name: x})[0]


def by_onnxruntime(path: Path, images: np.ndarray) -> Path:
    """In the form that is fastest on x86: prepared first, QDQ, unsigned activations, and a scale for each output."""
    feeds, result = ({"input": image[None]} for image in images), path.with_name("theirs.onnx")

    class Calibration(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(feeds, None)

    quantization.quant_pre_process(path, result, skip_symbolic_shape=True)
    kind = quantization.QuantType.QUInt8
    quantization.quantize_static(result, result, Calibration(), per_channel=True, activation_type=kind)
    return result


def in_c(model: tipe.Model, work: Path) -> Predictor:
    tipe.save(model, work / "m.c")
    subprocess.run(["cc", "-O3", "-march=native", "-shared", "-fPIC", "m.c", "-o", "m.so", "-lm"], cwd=work, check=True)
    predict = ctypes.CDLL(work / "m.so").m_predict

    def run(x: np.ndarray) -> np.ndarray:
        y = np.empty(model.output_shape, np.float32)
        predict(*(array.ctypes.data_as(ctypes.c_void_p) for array in (x, y)))
        return y

    return run


def race(predictors: dict[str, Predictor], images: np.ndarray, labels: np.ndarray) -> dict[str, tuple[float, float]]:
    """Each one's accuracy and median milliseconds. They take turns, at sixteen images each."""
    times, answers = ({name: [] for name in predictors} for _ in range(2))
    for start in range(0, len(images), 16):
        for name, predict in predictors.items():
            for image in images[start : start + 16]:
                began = time.perf_counter()
                answers[name].append(predict(image[None]).argmax())
                times[name].append(time.perf_counter() - began)
    return {name: (float(np.mean(answers[name] == labels)), 1e3 * statistics.median(times[name])) for name in times}


def measure(folder: Path, net: str, work: Path) -> None:
    tipe.set_num_threads(None)
    model = (
        tipe.load(net)
        if net.endswith(".tipe")
        else tipe.train(folder, pretrained=net, freeze=True, out=work, plots=False, progress=False).model
    )
    tipe.save(model, work / "floats.tipe")
    words = [work / "floats.tipe", work / "q.tipe", "--precision", "int8", "--data", folder, "--max-drop", 0.5]
    _, seconds, size = fresh("-m", "tipe", "export", *words)
    small, data = tipe.load(work / "q.tipe"), tipe.data.load(folder, model=model)
    tipe.save(model, work / "floats.onnx")
    tipe.save(small, work / "q.onnx")
    theirs = by_onnxruntime(work / "floats.onnx", data.train.read(slice(None, None, 12)) / np.float32(255))
    tipe.set_num_threads(1)
    predictors = {"floats": model.predict, "predict": small.predict, "C": in_c(small, work)}
    predictors |= {"ours": in_onnxruntime(work / "q.onnx"), "theirs": in_onnxruntime(theirs)}
    found = race(predictors, data.test.images / np.float32(255), data.test.labels).values()
    row(
        net,
        *(f"{accuracy:.1%}, {ms:.3g} ms" for accuracy, ms in found),
        (work / "q.onnx").stat().st_size / 1e6,
        seconds,
        size,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("nets", nargs="*", default=NETS, help="sources of pretrained weights, or trained .tipe files")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    columns = [
        "float `predict`",
        "int8 `predict`",
        "its C file",
        "its ONNX file in onnxruntime",
        "onnxruntime's own int8",
    ]
    heading(["net", *columns, "MB of ONNX", "s to quantise", "MB"], "onnxruntime")
    for net in args.nets:
        with tempfile.TemporaryDirectory() as work:
            measure(args.folder, net, Path(work))
