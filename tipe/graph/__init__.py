"""The graph: tipe's one description of a network, whether it was built from layers or read from a file.

A graph is a list of nodes that read and write tensors by name. A *stored* tensor is one whose values the graph holds,
such as a weight. Its *role* says whether it is a parameter, a statistic or a constant. Shapes and axis numbers in a
graph leave out the batch.
"""

import functools
import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tipe.errors import LimitError, ShapeError
from tipe.graph.card import ModelCard
from tipe.graph.preparation import Preparation
from tipe.graph.storage import Place, Storage
from tipe.support import memory

Shape = tuple[int, ...]

MAX_NODES = 100_000
MAX_RANK = 8
MAX_ELEMENTS = 2**31 - 1  # in one tensor, for each sample
ROLES = ("parameter", "statistic", "constant")
BYTES_PER_FLOAT = 4


@dataclass(frozen=True)
class Tensor:
    """A description of a stored tensor. The `Graph` holds its values.

    Attributes:
        shape: The tensor's shape.
        role: "parameter" if it is trained, "statistic" if it is a running average, or "constant" if it is fixed.
    """

    shape: Shape
    role: str

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)


@dataclass(frozen=True)
class Node:
    """One operation in a graph.

    Attributes:
        name: The node's unique name, such as "conv1".
        op: The name of its operation in `tipe.ops`, such as "Conv".
        inputs: The names of the tensors that it reads, including its weights.
        outputs: The names of the tensors that it writes.
        attributes: The operation's settings, such as a stride.
    """

    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)


class Graph:
    """A network's nodes, the values of its stored tensors, and what is known about its inputs and outputs.

    The stored tensors of a new graph are all zero, but for those that it shares with another. Write to them through
    `array`. The *learned* tensors are the parameters and the statistics.

    Attributes:
        inputs: The shape of one sample of each input, by name.
        nodes: The nodes, in the order in which they run.
        outputs: The names of the output tensors.
        tensors: The stored tensors, by name.
        batched: False for a network that has no batch axis at all, and so runs as a single sample.
        classes: The names of the classes, if they are known.
        task: The task's name. It is None until training or a file states it.
        preparation: How an image becomes the input. It is None until training or a file states it.
        card: What else the model knows about itself.
        places: Where each learned tensor lies: in the graph's own storage, or in that of a graph that it shares with.
        storages: The storages that those places are in.
        constants: A flat float32 buffer of all the constants.
        spans: For each constant, its slice of `constants`. For each learned tensor, its slice of a flat buffer such as
            the gradients, which has all the parameters and then all the statistics. Each is padded to whole cache
            lines.
        ends: For each role, the offset at which its spans end.
    """

    def __init__(
        self,
        inputs: Mapping[str, Shape],
        nodes: Iterable[Node],
        outputs: Iterable[str],
        tensors: Mapping[str, Tensor],
        *,
        batched: bool = True,
        classes: Iterable[str] | None = None,
        task: str | None = None,
        preparation: Preparation | None = None,
        card: ModelCard | None = None,
        shared: Mapping[str, Place] | None = None,
    ) -> None:
        """Lay the stored tensors out, and allocate their buffers, which start as zeros.

        Args:
            inputs: The shape of one sample of each input, by name.
            nodes: The nodes, in the order in which they run.
            outputs: The names of the output tensors.
            tensors: The shape and role of each stored tensor, by name: a parameter, a running statistic or a constant.
            batched: False for a network that has no batch axis at all.
            classes: The names of the classes, if they are known.
            task: The task's name, if it is known.
            preparation: How an image is resized and laid out to become the input, if that is known.
            card: Other metadata, such as what the model was trained on.
            shared: The places of the learned tensors that belong to other graphs, by their names in this one.
        """
        self.inputs = dict(inputs)
        self.nodes = tuple(nodes)
        self.outputs = tuple(outputs)
        self.tensors = dict(tensors)
        self.batched = batched
        self.classes = None if classes is None else tuple(classes)
        self.task = task
        self.preparation = preparation
        self.card = card or ModelCard()

        self.spans: dict[str, slice] = {}  # each tensor's slice of its buffer
        self.ends: dict[str, int] = {}  # the offset at which each role's tensors end
        # The statistics follow the parameters in one buffer, so that each role is contiguous.
        self._lay_out("parameter", start=0)
        self._lay_out("statistic", start=self.ends["parameter"])
        self._lay_out("constant", start=0)
        memory.require(self.nbytes, "holding the model's weights")
        self.constants = memory.zeros(self.ends["constant"])
        self.places = self._places(shared or {})
        self.storages = list(dict.fromkeys(place.storage for place in self.places.values()))

    def _places(self, shared: Mapping[str, Place]) -> dict[str, Place]:
        """Return the place of each learned tensor. Those that are not `shared` get one in a new storage."""
        sizes = {name: memory.whole_lines(self.tensors[name].size) for name in self.learned if name not in shared}
        storage = Storage(sum(sizes.values()))
        places = dict(shared)
        start = 0
        for name, size in sizes.items():
            places[name] = Place(storage, start, start + size)
            start += size
        return {name: places[name] for name in self.learned}

    def _lay_out(self, role: str, start: int) -> None:
        """Fill in `spans` and `ends` for the tensors of one role, placing them one after another from `start`.

        The role is "parameter", "statistic" or "constant". `spans` gets each tensor's slice of a flat float32 buffer,
        padded to whole cache lines, and `ends` the offset at which the last one ends.
        """
        for name in self.names(role):
            stop = start + memory.whole_lines(self.tensors[name].size)
            self.spans[name] = slice(start, stop)
            start = stop
        self.ends[role] = start

    @property
    def nbytes(self) -> int:
        """The number of bytes that the stored tensors take, with their padding."""
        # The statistics follow the parameters in one buffer, so their end counts both. The constants have their own.
        return BYTES_PER_FLOAT * (self.ends["statistic"] + self.ends["constant"])

    @property
    def details(self) -> dict[str, Any]:
        """The graph's metadata, as keyword arguments for `Graph(...)`, to pass on to a derived graph."""
        return {
            "batched": self.batched,
            "classes": self.classes,
            "task": self.task,
            "preparation": self.preparation,
            "card": self.card,
        }

    def is_finite(self) -> bool:
        """Return True if no parameter or statistic is NaN or infinite."""
        # Any such value shows in the minimum or the maximum, which need no temporary array.
        extremes = [(place.values.min(), place.values.max()) for place in self.places.values()]
        return bool(np.isfinite(extremes).all())

    def digest(self) -> str:
        """Return the SHA-256 digest of the learned tensors, in hexadecimal."""
        digest = hashlib.sha256()
        for place in self.places.values():
            digest.update(place.values.data)
        return digest.hexdigest()

    def lend(self, name: str) -> np.ndarray:
        """Return a view of a learned tensor that a user may write to. Such writes show in `revision`."""
        place = self.places[name]
        tensor = self.tensors[name]
        return place.storage.lend()[place.start : place.start + tensor.size].reshape(tensor.shape)

    def count_user_edits(self) -> int:
        """Return a count that rises when a user has written to the weights, through a view that `lend` gave."""
        return sum(storage.count_user_edits() for storage in self.storages)

    def count_updates(self) -> int:
        """Return a count that rises with each `note_update`, of this graph or of one that shares its weights."""
        return sum(storage.update_count for storage in self.storages)

    def revision(self) -> tuple[int, int]:
        """Return a value that changes whenever the weights do, whether a user or tipe changed them."""
        return self.count_user_edits(), self.count_updates()

    def note_update(self) -> None:
        """Record that tipe itself has changed the weights, so that whatever was derived from them is made again."""
        for storage in self.storages:
            storage.note_update()

    def names(self, role: str) -> list[str]:
        """Return the names of the stored tensors that have this role: "parameter", "statistic" or "constant"."""
        return [name for name, tensor in self.tensors.items() if tensor.role == role]

    @property
    def raw_outputs(self) -> tuple[str, ...]:
        """The names of the outputs, with a detector's boxes replaced by the maps that they are decoded from.

        The decoded boxes have no gradient, so training works on the maps of class logits and box distances.
        """
        names: list[str] = []
        for output in self.outputs:
            names.extend(detection_maps(self.nodes, output) or [output])
        return tuple(names)

    @functools.cached_property
    def is_quantized(self) -> bool:
        """Whether the graph rounds any of its activations to 8 bits."""
        return any(node.op == "Quantize" for node in self.nodes)

    @property
    def learned(self) -> list[str]:
        """The names of the tensors that training may change: the parameters, and then the statistics."""
        return self.names("parameter") + self.names("statistic")

    def padded(self, name: str, flat: np.ndarray | None = None) -> np.ndarray:
        """Return a flat, writable view of a stored tensor, including its padding to whole cache lines.

        Args:
            name: The tensor's name.
            flat: A buffer to view in place of the graph's own, such as the gradients. It is laid out as `spans` says.
        """
        if flat is not None:
            return flat[self.spans[name]]
        return self.places[name].values if name in self.places else self.constants[self.spans[name]]

    def array(self, name: str, flat: np.ndarray | None = None) -> np.ndarray:
        """Return a writable view of a stored tensor, such as a weight, in its shape.

        Args:
            name: The tensor's name.
            flat: A buffer to view in place of the graph's own, such as the gradients. It is laid out as `spans` says.
        """
        tensor = self.tensors[name]
        return self.padded(name, flat)[: tensor.size].reshape(tensor.shape)

    def __deepcopy__(self, memo: dict[int, object]) -> "Graph":
        """Return a graph that shares the immutable nodes and details, but has a copy of the stored values."""
        copy = Graph(self.inputs, self.nodes, self.outputs, self.tensors, **self.details)
        for name in self.tensors:
            copy.padded(name)[:] = self.padded(name)
        return copy

    def sharing_weights_with(self, other: "Graph") -> "Graph":
        """Return this graph, with the learned tensors of `other` in place of its own of the same names."""
        graph = Graph(self.inputs, self.nodes, self.outputs, self.tensors, **self.details, shared=other.places)
        for name in self.tensors.keys() - other.places.keys():
            graph.padded(name)[:] = self.padded(name)
        return graph


def nodes_needed_for(nodes: Iterable[Node], outputs: Iterable[str], given: Iterable[str] = ()) -> list[Node]:
    """Return the nodes that must run to compute `outputs`, in their original order.

    Args:
        nodes: All the nodes, in the order in which they run.
        outputs: The names of the tensors that are wanted.
        given: The names of tensors that are already available, and so need not be computed.
    """
    wanted = set(outputs)
    available = set(given)
    needed = []
    for node in reversed(list(nodes)):
        to_compute = wanted.intersection(node.outputs) - available
        if to_compute:
            wanted.update(node.inputs)
            needed.append(node)
    return needed[::-1]


def class_counts(nodes: Iterable[Node], shapes: Mapping[str, Shape], output: str) -> list[int]:
    """Return the numbers of classes that an output could stand for, to check a list of class names against.

    A detector has a class for each channel of its class map. Any other output may have one for each element. An
    output of (channels, height, width) may instead have one for each channel, as in segmentation; and a table one
    for each row, as of keypoints.
    """
    maps = detection_maps(nodes, output)
    if maps:
        class_map = maps[0]
        return [shapes[class_map][0]]
    shape = shapes[output]
    counts = [math.prod(shape)]
    if len(shape) in (2, 3):
        counts.append(shape[0])
    return counts


def detection_maps(nodes: Iterable[Node], output: str) -> tuple[str, ...]:
    """Return the names of the two maps that a detector's boxes are decoded from, or () if `output` is not boxes.

    The first map has a logit for each class and cell, and the second the distances to a box's four sides. Training
    uses the maps, because the decoded boxes have no gradient.
    """
    for node in nodes:
        if node.op == "Boxes" and output in node.outputs:
            return node.inputs
    return ()


def check_shape(shape: Shape, what: str) -> None:
    """Raise an error if a shape is empty, or has too many axes or elements. `what` names the tensor in the message."""
    if len(shape) > MAX_RANK:
        raise LimitError(f"{what} has {len(shape)} axes; the limit is {MAX_RANK}")
    if any(size < 1 for size in shape):
        raise ShapeError(f"{what} has the shape {shape}, which holds nothing")
    if math.prod(shape) > MAX_ELEMENTS:
        raise LimitError(f"{what} has the shape {shape}; the limit is {MAX_ELEMENTS:,} elements")
