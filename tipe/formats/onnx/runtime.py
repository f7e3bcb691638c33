"""The two jobs that are left to onnxruntime, an optional package: quantising an export, and trying one out."""

import logging
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import ModuleType

import numpy as np
import onnx

from tipe.errors import TipeError
from tipe.formats.onnx import exporter
from tipe.support.files import PathLike


def onnxruntime() -> ModuleType:
    try:
        import onnxruntime
    except ImportError:
        raise TipeError("this needs onnxruntime: `pip install onnxruntime`") from None
    onnxruntime.set_default_logger_severity(3)
    return onnxruntime


def runner(path: PathLike) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
    """A function from a file's inputs to its outputs."""
    runtime = onnxruntime()
    options = runtime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # its threads take turns with tipe's
    try:
        session = runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors have no common base
        raise TipeError(f"{path} was written, but onnxruntime cannot load it: {error}") from None
    return lambda inputs: session.run(None, {v.name: x for v, x in zip(session.get_inputs(), inputs, strict=True)})


def quantize(
    model: onnx.ModelProto, batches: Iterable[np.ndarray], precision: str, spared: list[str]
) -> onnx.ModelProto:
    """`model` in QDQ form, with int8 weights for each channel and activations calibrated on `batches`.

    The `spared` nodes stay in float32.
    """
    runtime = onnxruntime()
    from onnxruntime import quantization

    feeds = ({model.graph.input[0].name: batch} for batch in batches)

    class Calibration(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(feeds, None)

    kind = quantization.QuantType.QInt8 if precision == "int8" else quantization.QuantType.QUInt8
    with tempfile.TemporaryDirectory() as folder:
        plain, folded, quantized = (Path(folder, f"{name}.onnx") for name in ("plain", "folded", "quantized"))
        exporter.write(plain, model)
        options = runtime.SessionOptions()  # folds BatchNorm into the convolutions
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(folded)
        runtime.InferenceSession(str(plain), options, providers=["CPUExecutionProvider"])
        logging.disable(logging.WARNING)  # it advises the folding that has just been done
        try:
            # Without VNNI, x86 sums pairs of products in 16 bits, which only 7-bit weights cannot overflow.
            settings = {"activation_type": kind, "weight_type": kind, "per_channel": True, "reduce_range": True}
            quantization.quantize_static(folded, quantized, Calibration(), nodes_to_exclude=spared, **settings)
        finally:
            logging.disable(logging.NOTSET)
        result = onnx.load(quantized)
    used = {node.domain for node in result.graph.node}
    opsets = [opset for opset in result.opset_import if opset.domain in used]
    del result.opset_import[:]
    result.opset_import.extend(opsets)
    onnx.helper.set_model_props(result, {item.key: item.value for item in model.metadata_props})
    result.ir_version, result.producer_name = model.ir_version, model.producer_name
    return result
