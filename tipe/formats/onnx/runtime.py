"""Tries an export out in onnxruntime, which is optional."""

from collections.abc import Callable, Sequence

import numpy as np
import onnxruntime as runtime

from tipe.errors import TipeError
from tipe.support.files import PathLike


def runner(path: PathLike) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
    """A function from a file's inputs to its outputs."""
    runtime.set_default_logger_severity(3)
    options = runtime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # its threads take turns with tipe's
    try:
        session = runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors have no common base
        raise TipeError(f"{path} was written, but onnxruntime cannot load it: {error}") from None
    return lambda inputs: session.run(None, {v.name: x for v, x in zip(session.get_inputs(), inputs, strict=True)})
