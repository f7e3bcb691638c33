"""Moves a graph's learned tensors to and from a dict of arrays, in the shapes that PyTorch gives them."""

import math
from collections.abc import Mapping

import numpy as np

from tipe.data.arrays import as_array, as_float32, without_torch
from tipe.errors import DataError, ShapeError
from tipe.graph import Graph, Shape
from tipe.support.text import listed

# Layers of these ops keep a number for each channel as (channels, 1, 1), so that it broadcasts.
PER_CHANNEL_OPS = ("Standardize", "PRelu", "Mul", "Add")
BATCH_COUNTER = "num_batches_tracked"  # which PyTorch's BatchNorm has, and tipe's has no use for


def torch_shapes(graph: Graph) -> dict[str, Shape]:
    """Return the shape that PyTorch would give each learned tensor, by name and in the order of the layers."""
    per_channel_layers = {node.name for node in graph.nodes if node.op in PER_CHANNEL_OPS}
    shapes = {}
    for name, tensor in graph.tensors.items():
        layer, _, _ = name.rpartition(".")
        is_per_channel = layer in per_channel_layers and math.prod(tensor.shape[1:]) == 1
        if tensor.role != "constant":
            shapes[name] = tensor.shape[:1] if is_per_channel else tensor.shape
    return shapes


def state_of(graph: Graph) -> dict[str, np.ndarray]:
    """Return a copy of each parameter and running statistic, by name."""
    return {name: graph.array(name).reshape(shape).copy() for name, shape in torch_shapes(graph).items()}


def load_state(graph: Graph, arrays: Mapping[str, object], strict: bool) -> None:
    """Copy the arrays into the learned tensors of the same names. If any does not fit, raise and change nothing.

    Unless `strict`, a name that only one side has is passed over, as long as some name matches.
    """
    shapes = torch_shapes(graph)
    given = {str(name): array for name, array in arrays.items() if not str(name).endswith(BATCH_COUNTER)}
    missing = [name for name in shapes if name not in given]
    unexpected = [name for name in given if name not in shapes]
    if (strict and (missing or unexpected)) or (shapes and len(missing) == len(shapes)):
        faults = [
            f"{what}: {listed(names, 8)}" for what, names in [("missing", missing), ("unknown", unexpected)] if names
        ]
        raise ShapeError(f"the names do not match the model's ({'; '.join(faults)}). A layer's name= sets its names")
    checked = {}
    for name in shapes.keys() & given.keys():
        value = without_torch(given[name])
        array = as_float32(as_array([value], f"values of {name!r}"))[0, ...]
        if array.shape not in (shapes[name], graph.tensors[name].shape):
            raise ShapeError(f"{name!r} has the shape {shapes[name]} in the model, but {array.shape} in the dict")
        if not np.isfinite(array).all():
            raise DataError(f"{name!r} holds NaN or an infinity")
        checked[name] = array
    for name, array in checked.items():
        graph.array(name)[...] = array.reshape(graph.tensors[name].shape)
    graph.note_update()
