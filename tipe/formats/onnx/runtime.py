"""Runs an exported file in onnxruntime, an optional dependency, so that the export can be checked."""

from collections.abc import Callable, Sequence

import numpy as np
import onnxruntime

from tipe.errors import TipeError
from tipe.support.files import PathLike

LOG_ERRORS_ONLY = 3


def runner(path: PathLike) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
    """Load an ONNX file in onnxruntime on the CPU, and return a function from its inputs to its outputs.

    Raises:
        TipeError: If onnxruntime cannot load the file.
    """
    onnxruntime.set_default_logger_severity(LOG_ERRORS_ONLY)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # its threads take turns with tipe's
    try:
        session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors have no common base
        raise TipeError(f"{path} was written, but onnxruntime cannot load it: {error}") from None

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return all the file's outputs, given an array for each of its inputs in order."""
        names = [declared.name for declared in session.get_inputs()]
        return session.run(None, dict(zip(names, inputs, strict=True)))

    return run
