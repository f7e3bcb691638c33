"""Traces a user's objective into one graph, which shares the weights of the models that it calls."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tipe.data.arrays import as_batch, as_float32, is_byte_image
from tipe.data.batches import Arrays
from tipe.errors import ArgumentError, ShapeError
from tipe.graph import Graph, Node
from tipe.graph.storage import Place
from tipe.nn.formula import name_of
from tipe.nn.net import Net
from tipe.nn.symbol import Symbol
from tipe.training.labels import ClassNumbers, class_numbers_in, label_inputs

ObjectiveFunction = Callable[..., Any]  # from a symbol for each array of a batch, to a symbol or a dict of them
RESERVED_NAMES = ("epoch", "step", "lr")  # which a row of the history has already


class ObjectiveNet(Net):
    """The graph of an objective while it is traced. It has no weights of its own.

    Args:
        samples: The batch size.
        learners: The graph of the weights that are being trained, if any are. They keep their names here.

    Attributes:
        model_inputs: The tensors that a model takes as its inputs.
        class_numbers: For each tensor that a loss takes as class numbers: how many classes, and any number to ignore.
    """

    def __init__(self, samples: int, learners: Graph | None) -> None:
        """Start a graph that has only the learners' weights."""
        super().__init__()
        self.samples = samples
        self.model_inputs: set[str] = set()
        self.class_numbers: dict[str, tuple[int, int | None]] = {}
        self._learners: set[Place] = set()
        if learners:
            self._learners.update(learners.places.values())
            for name, place in learners.places.items():
                self.share(name, learners.tensors[name], place)

    def new_learned(self, name: str, array: ArrayLike, role: str) -> str:
        """Refuse a weight that is made inside the objective, since it would belong to no model."""
        raise ArgumentError(
            f"{name!r} is a new weight inside the objective, where nothing would keep it. Put its layer in a Model, or "
            "call nn.parameter outside the objective, and give that to the Trainer too"
        )

    def add_graph(self, graph: Graph, inputs: Sequence[str], training: bool | None) -> list[str]:
        """Add a model's layers, as `Net.add_graph` does, and note which tensors it takes."""
        self.model_inputs.update(inputs)
        return super().add_graph(graph, inputs, training)

    def mode_of(self, graph: Graph, training: bool | None) -> bool:
        """Return whether a model is in training mode: as the user said, or else if it is being trained."""
        return not self._learners.isdisjoint(graph.places.values()) if training is None else training

    def in_mode(self, node: Node, training: bool) -> Node:
        """Return a model's node in that mode. A BatchNorm may use the batch's statistics without being trained."""
        is_norm = node.op == "BatchNorm" and node.attributes["mode"] == "auto"
        if is_norm and training and self.shared[node.inputs[3]] not in self._learners:
            return replace(node, attributes={**node.attributes, "mode": "batch"})
        return super().in_mode(node, training)

    def node(self, node: Node) -> str:
        """Add a node. Where nothing is being trained, a Dropout layer outside any model does nothing."""
        if node.op == "Dropout" and self.open_uses and not self._learners:
            node = super().in_mode(node, training=False)
        return super().node(node)

    def batch_size(self, needed_by: str) -> int:
        """Return the number of samples in the batch."""
        return self.samples

    def note_class_numbers(self, name: str, classes: int, ignored: int | None = None) -> None:
        """Note that a loss takes a tensor as numbers of so many `classes`, or `ignored`."""
        self.class_numbers[name] = (classes, ignored)


@dataclass(frozen=True)
class Trace:
    """An objective, traced for one shape of batch.

    Attributes:
        graph: It has an input for each array. Its first output is the loss, and the others are to be logged.
        logged: The names of those others.
        model_inputs: The inputs that go straight into a model.
        label_inputs: The inputs that hold labels, and so are never scaled.
        class_numbers: The values of the inputs that a loss takes as class numbers.
        freshness_checks: A function for each model that was called, as `Net` describes.
    """

    graph: Graph
    logged: tuple[str, ...]
    model_inputs: frozenset[str]
    label_inputs: frozenset[str]
    class_numbers: tuple[ClassNumbers, ...]
    freshness_checks: tuple[Callable[[], bool], ...]

    @property
    def is_fresh(self) -> bool:
        """Whether each model still has the layers that were traced. Another trainer's `fit` may have added some."""
        return all(check() for check in self.freshness_checks)

    def is_scaled(self, name: str, array: np.ndarray) -> bool:
        """Return whether the array for an input is uint8 images, which are divided by 255."""
        if name in self.label_inputs or array.dtype != np.uint8:
            return False
        return (name in self.model_inputs and array.ndim > 1) or is_byte_image(array)

    def for_kernels(self, arrays: Arrays, share: slice = slice(None)) -> Arrays:
        """Check a batch's class numbers, and return a `share` of its samples as the arrays that the kernels read."""
        inputs = dict(zip(self.graph.inputs, arrays, strict=True))
        for numbers in self.class_numbers:
            numbers.check(inputs[numbers.name])
        result = []
        for name, array in inputs.items():
            result.append(as_batch(array[share]) if self.is_scaled(name, array) else as_float32(array[share]))
        return result


def takes(objective: ObjectiveFunction, count: int) -> bool:
    """Return whether an objective can be called with so many arguments."""
    try:
        inspect.signature(objective).bind(*range(count))
    except TypeError:
        return False
    return True


def takes_labels(objective: ObjectiveFunction) -> bool:
    """Return whether an objective has a second argument for labels, which a setting such as `beta=0.5` is not."""
    if not takes(objective, 2):
        return False
    parameters = list(inspect.signature(objective).parameters.values())
    return all(parameter.default is None or parameter.default is parameter.empty for parameter in parameters[1:2])


def trace(objective: ObjectiveFunction, arrays: Arrays, samples: int, learners: Graph | None) -> Trace:
    """Call an objective on a symbol for each of a batch's arrays, and return its graph.

    Args:
        objective: The user's function.
        arrays: A batch, of which only the shape of a sample matters.
        samples: The batch size that the graph is to run at.
        learners: The weights that are being trained. With None, every model is in inference mode unless it is told.
    """
    title = f"the objective {name_of(objective)}"
    signature = inspect.signature(objective)
    if not takes(objective, len(arrays)):
        raise ArgumentError(f"{title}{signature} gets a symbol for each array of a batch, but there are {len(arrays)}")
    net = ObjectiveNet(samples, learners)
    names = [*signature.parameters][: len(arrays)]
    names += [f"array{number}" for number in range(len(names) + 1, len(arrays) + 1)]
    symbols = [
        Symbol(net, net.input(net.unique(name), array.shape[1:])) for name, array in zip(names, arrays, strict=True)
    ]
    with net.tracing():
        try:
            result = objective(*symbols)
        except ShapeError as error:
            raise ShapeError(f"in {title}: {error}") from error
        values = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if "loss" not in values or not all(isinstance(value, Symbol) and value.net is net for value in values.values()):
            raise ArgumentError(f'{title} must return a Symbol, or a dict of them with a "loss", not {result!r:.200}')
        outputs = [values.pop("loss").name, *(value.name for value in values.values())]
    for name in values:
        if not isinstance(name, str) or name in RESERVED_NAMES:
            raise ArgumentError(f"{title} cannot log a value under the name {name!r}")
    graph = net.finish(outputs)
    labels = label_inputs(graph, net.class_numbers, net.model_inputs)
    checks = [class_numbers_in(graph, name, *limits) for name, limits in net.class_numbers.items()]
    return Trace(
        graph,
        tuple(values),
        frozenset(net.model_inputs),
        labels,
        tuple(filter(None, checks)),
        tuple(net.freshness_checks),
    )
