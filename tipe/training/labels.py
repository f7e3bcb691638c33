"""Finds which arrays of a batch an objective reads as labels, however it slices or reshapes them first."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from tipe.errors import DataError
from tipe.graph import Graph
from tipe.ops import op_of
from tipe.ops.movement import Rearrange, positions

# Each value that one of these ops gives is a value of its first input.
SELECTING_OPS = frozenset({"Reshape", "Detach", "Slice", "Take", "Transpose", "Pad", "Upsample", "MaxPool"})
# These make class numbers from other class numbers, as in `labels - 1` or `nn.where(labels == 255, 0, labels)`.
RELABELLING_OPS = SELECTING_OPS | {"Add", "Sub", "Keep", "Clip", "Max", "Min"}


class ClassNumbers(NamedTuple):
    """Values of an input that a loss takes as class numbers.

    Attributes:
        name: The input.
        places: Their flat indices within a sample, or None if they are all of its values.
        classes: The number of classes.
        ignored: A number that marks a missing label, if there is one.
    """

    name: str
    places: np.ndarray | None
    classes: int
    ignored: int | None

    def check(self, array: np.ndarray) -> None:
        """Raise a DataError that names the input, unless each of these values is a class's number or is ignored."""
        if self.places is not None:
            array = array.reshape(len(array), np.prod(array.shape[1:], dtype=int))[:, self.places]
        is_valid = (array >= 0) & (array < self.classes)
        if array.dtype.kind == "f":
            is_valid &= array == np.floor(array)
        if self.ignored is not None:
            is_valid |= array == self.ignored
        if not is_valid.all():
            raise DataError(
                f"{self.name!r} holds {array[~is_valid][0]}, but with {self.classes} classes, labels are whole numbers "
                f"from 0 to {self.classes - 1}. To leave some samples out, give them a valid label and multiply their "
                "loss by 0"
            )


def class_numbers_in(graph: Graph, name: str, classes: int, ignored: int | None) -> ClassNumbers | None:
    """Return the values of an input that the tensor of that `name` is a copy of, or None if it is computed."""
    nodes_by_output = {node.outputs[0]: node for node in graph.nodes}
    path = []
    while name in nodes_by_output:
        path.append(nodes_by_output[name])
        name = path[-1].inputs[0]
    if name not in graph.inputs:
        return None
    places = positions(graph.inputs[name])
    size = places.size
    for node in reversed(path):
        op = op_of(node)
        if isinstance(op, Rearrange):
            places = op.arrange(places)
        elif node.op in ("Reshape", "Detach"):
            places = places.reshape(op.shape(places.shape))
        else:
            return None
    places = np.unique(places[places >= 0])  # -1 marks padding
    return ClassNumbers(name, None if len(places) == size else places, classes, ignored)


def inputs_behind(graph: Graph, names: Iterable[str], ops: Collection[str]) -> frozenset[str]:
    """Return the inputs whose values reach the tensors of those `names` through only those `ops`."""
    reached = set(names)
    for node in reversed(graph.nodes):
        if node.op in ops and node.outputs[0] in reached:
            reached.update(node.inputs[:1] if node.op == "Keep" else node.inputs)  # Keep's second input is a condition
    return frozenset(reached.intersection(graph.inputs))


def compared_above_one(graph: Graph) -> list[str]:
    """Return the tensors that are compared with a constant above 1, and so are not meant as pixels from 0 to 1."""
    constants = set(graph.names("constant"))
    compared: list[str] = []
    for node in graph.nodes:
        if node.op in ("Equal", "Greater"):
            limits = constants.intersection(node.inputs)
            if any(graph.array(name).max() > 1 for name in limits):
                compared += node.inputs
    return compared


def label_inputs(graph: Graph, class_numbers: Iterable[str], model_inputs: Iterable[str]) -> frozenset[str]:
    """Return the inputs that hold labels, which keep their values even if they look like uint8 images.

    Args:
        graph: A traced objective.
        class_numbers: The tensors that a loss takes as class numbers.
        model_inputs: The tensors that a model takes.
    """
    compared = inputs_behind(graph, compared_above_one(graph), SELECTING_OPS)
    images = inputs_behind(graph, model_inputs, SELECTING_OPS)
    return inputs_behind(graph, class_numbers, RELABELLING_OPS) | (compared - images)
