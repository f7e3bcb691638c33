"""Train convolutional networks on a CPU: fast, repeatable bit for bit, with ONNX in and out."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from tipe import errors, nn, zoo
from tipe.engine.machine import get_num_threads, instruction_set, set_num_threads
from tipe.errors import TipeError
from tipe.evaluation import Evaluation
from tipe.formats import inspect, load, save
from tipe.formats.inspection import Inspection
from tipe.model import Model
from tipe.ops.loss import BinaryCrossEntropy, CrossEntropy, MeanSquaredError
from tipe.training.augment import Augment
from tipe.training.optimizers import SGD, Adam, AdamW
from tipe.training.schedule import Schedule
from tipe.training.trainer import Trainer

if TYPE_CHECKING:
    from tipe import data, plots
else:

    def __getattr__(name: str) -> ModuleType:
        """`tipe.data` and `tipe.plots` are imported on first use."""
        if name not in ("data", "plots"):
            raise AttributeError(f"module 'tipe' has no attribute {name!r}")
        return importlib.import_module(f"tipe.{name}")


__version__ = "0.1.0"

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Augment",
    "BinaryCrossEntropy",
    "CrossEntropy",
    "Evaluation",
    "Inspection",
    "MeanSquaredError",
    "Model",
    "Schedule",
    "TipeError",
    "Trainer",
    "data",
    "errors",
    "get_num_threads",
    "inspect",
    "instruction_set",
    "load",
    "nn",
    "plots",
    "save",
    "set_num_threads",
    "zoo",
]
