"""`Net`: the graph that is being built while a model's layers, or an objective, are traced.

To *trace* is to call them once on symbols, which are placeholders that have a shape but no values. Each layer adds its
nodes and weights to the net that its symbol belongs to.
"""

import contextlib
import contextvars
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tipe.errors import ArgumentError, ShapeError, check_choice, check_type
from tipe.graph import Graph, Node, Shape, Tensor, check_shape
from tipe.graph.storage import Place
from tipe.ops import Builder, linear, movement, op_of
from tipe.support.memory import require

# For the few functions that take no symbol, such as `nn.noise`.
CURRENT_NET: contextvars.ContextVar["Net | None"] = contextvars.ContextVar("current_net", default=None)


@dataclass
class LayerUse:
    """One use of a layer object.

    Attributes:
        layer: The object. Holding it keeps any other from getting its `id`.
        name: The name of this use.
        tensors: The learned tensors that it has asked for so far, in order, with those of the layers inside it.
        earlier: The object's first use, if that had any learned tensors. This use then gets the same ones.
    """

    layer: object
    name: str
    tensors: list[str] = field(default_factory=list)
    earlier: "LayerUse | None" = None


class Net(Builder):
    """A graph builder that also names layers, initialises their weights, and shares those among the uses of a layer.

    Attributes:
        random: The generator that the initial weights are drawn from.
        prefix: The text that goes before each new layer's name, such as "stage1." inside a named `Sequential`.
        open_uses: The layers that are being built, from the outermost in.
        image_size_was_read: Whether the user's code has read a symbol's height or width, and so may depend on it.
        first_graph: The graph of a model that is applied straight to the net's inputs, if there is one.
        used_graphs: The graphs of all the models that are used as blocks.
        freshness_checks: For each of those, a function that says whether the model still has the same layers.
        batch_size_was_read: Whether the user's code has asked for `len` of a symbol.
    """

    def __init__(self, seed: int = 0) -> None:
        """Start an empty graph, whose initial weights will be drawn with that `seed`."""
        super().__init__()
        self.random = np.random.default_rng(seed)
        self.prefix = ""  # goes before each new layer's name, such as "stage1."
        self._stem_counts: Counter[str] = Counter()  # numbers automatic names, such as "conv1" and "conv2"
        self.open_uses: list[LayerUse] = []
        self.image_size_was_read = False
        self.first_graph: Graph | None = None
        self.used_graphs: list[Graph] = []
        self.freshness_checks: list[Callable[[], bool]] = []
        self.batch_size_was_read = False
        self._first_uses: dict[int, LayerUse] = {}  # by the layer object's id
        self._names_by_place: dict[Place, str] = {}
        self._titles: set[str] = set()

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Make this the net that `nn.noise` and `nn.parameter` add to, for the length of a `with` block."""
        token = CURRENT_NET.set(self)
        try:
            yield
        finally:
            CURRENT_NET.reset(token)

    @contextlib.contextmanager
    def inside(self, name: str) -> Iterator[None]:
        """Put `name` and a dot before the names of the layers that are added in a `with` block."""
        outer_prefix = self.prefix
        self.prefix = f"{name}."
        try:
            yield
        finally:
            self.prefix = outer_prefix

    @contextlib.contextmanager
    def using(self, layer: object, stem: str, name: str | None) -> Iterator[str]:
        """Build one use of a layer object in a `with` block, and give the name of that use.

        If the object has been used before, it gets the same weights again. That use is then called "conv1_2" or the
        like. `stem` and `name` are as for `title`.
        """
        earlier = self._first_uses.get(id(layer))
        use = LayerUse(layer, self._reserve(earlier.name) if earlier else self.title(stem, name), earlier=earlier)
        self.open_uses.append(use)
        try:
            yield use.name
        finally:
            self.open_uses.pop()
        if use.tensors and not earlier:
            self._first_uses[id(layer)] = use

    def _reserve(self, name: str) -> str:
        """Return `name`, numbered if a node, a tensor or a whole group of layers has it already."""
        candidate = self.unique(name)
        number = 1
        while candidate in self._titles or candidate != self.unique(candidate):
            number += 1
            candidate = f"{name}_{number}"
        self._titles.add(candidate)
        return candidate

    def title(self, stem: str, name: str | None = None) -> str:
        """Return an unused name for a new layer, with the current prefix before it.

        Args:
            stem: The start of an automatic name. "conv" gives "conv1", "conv2" and so on, counted for each prefix.
            name: The name that the user chose, if any, which is used instead of an automatic one.
        """
        if name is None:
            self._stem_counts[self.prefix + stem] += 1
            name = f"{stem}{self._stem_counts[self.prefix + stem]}"
        return self._reserve(name if name.startswith(self.prefix) else self.prefix + name)

    def store(self, name: str, array: ArrayLike, role: str) -> str:
        """Add a stored tensor with the value `array`, and return its name, which is `name` made unique.

        `role` is "parameter", "statistic" or "constant". A layer that is used again gets its earlier parameters and
        statistics instead of new ones.
        """
        if role == "constant":
            return super().store(name, array, role)
        return self._learned(Tensor(np.shape(array), role), lambda: self.new_learned(name, array, role))

    def new_learned(self, name: str, array: ArrayLike, role: str) -> str:
        """Add a parameter or a statistic that is to belong to the finished graph, and return its name."""
        return super().store(name, array, role)

    def share(self, name: str, tensor: Tensor, place: Place) -> str:
        """Add a learned tensor from a `place` outside this graph, unless it is here already. Return its name."""

        def add() -> str:
            if place not in self._names_by_place:
                self._names_by_place[place] = self.tensor(self.unique(name), tensor)
                self.shared[self._names_by_place[place]] = place
            return self._names_by_place[place]

        return self._learned(tensor, add)

    def _learned(self, tensor: Tensor, add: Callable[[], str]) -> str:
        """Return the name of the next learned tensor of the layers being built: an earlier use's, or else a new one."""
        repeated = next((use for use in self.open_uses if use.earlier), None)
        if repeated:
            assert repeated.earlier
            remaining = repeated.earlier.tensors[len(repeated.tensors) :]
            if not remaining or self.tensors[remaining[0]] != tensor:
                has = f"{remaining[0]!r} has the shape {self.shapes[remaining[0]]}" if remaining else "it has no more"
                raise ShapeError(
                    f"layer {repeated.earlier.name!r} is used twice, and so shares its weights, but the second use "
                    f"needs one of {tensor.shape} where {has}. For separate weights, make a new layer for each use"
                )
            name = remaining[0]
        else:
            name = add()
        for use in self.open_uses:
            use.tensors.append(name)
        return name

    def add_graph(self, graph: Graph, inputs: Sequence[str], training: bool | None) -> list[str]:
        """Add a model's layers, with its own live weights, and return the names of their outputs.

        Args:
            graph: The model's graph.
            inputs: The tensor to feed to each of its inputs.
            training: Whether its Dropout and BatchNorm layers act as in training. None leaves that to the net.
        """
        self.used_graphs.append(graph)
        if list(inputs) == list(self.inputs):
            self.first_graph = self.first_graph or graph
        prefix = self.title("model") + "."
        names = dict(zip(graph.inputs, inputs, strict=True))
        for name, tensor in graph.tensors.items():
            if name in graph.places:
                names[name] = self.share(prefix + name, tensor, graph.places[name])
            else:
                names[name] = self.store(prefix + name, graph.array(name), tensor.role)
        training = self.mode_of(graph, training)
        for node in graph.nodes:
            copy = replace(node, inputs=tuple(names[name] for name in node.inputs))
            if training is not None:
                copy = self.in_mode(copy, training)
            names[node.outputs[0]] = self.add(op_of(copy), *copy.inputs, name=prefix + node.name)
        return [names[name] for name in graph.outputs]

    def mode_of(self, graph: Graph, training: bool | None) -> bool | None:
        """Return whether a model that is used as a block is in training mode, or None if it follows the outer model."""
        if training:
            raise ArgumentError("training=True is for objectives: in a Model, a block trains whenever the model does")
        return training

    def in_mode(self, node: Node, training: bool) -> Node:
        """Return a node of a model that is used as a block, as it is in training mode or else in inference mode."""
        if node.op == "Dropout" and not training:
            return replace(node, attributes={"rate": 0.0})
        if node.op == "BatchNorm" and not training:
            return replace(node, attributes={**node.attributes, "mode": "running"})
        return node

    def batch_size(self, needed_by: str) -> int:
        """Return the number of samples in the batch, which only an objective knows. `needed_by` is for the error."""
        raise ArgumentError(f"{needed_by} depends on the batch size, so it can be used only in an objective")

    def note_class_numbers(self, name: str, classes: int, ignored: int | None = None) -> None:
        """Note that a loss takes a tensor as numbers of so many `classes`, or `ignored`. An objective checks them."""

    def finish(self, outputs: Iterable[str], **details: Any) -> Graph:
        """Return the finished graph. An output that is a stored tensor is repeated for each sample."""
        names = [
            self.add(movement.Reshape(self.shapes[name]), name, name="output") if name in self.tensors else name
            for name in outputs
        ]
        return super().finish(names, **details)

    def draw(self, name: str, shape: Shape, bound: float) -> np.ndarray:
        """Return a float32 array of uniform random values in [-bound, bound). `name` is for error messages."""
        check_shape(shape, repr(name))
        # This raises unless the machine has memory for two float32 copies: this array, and the finished graph's.
        require(8 * Tensor(shape, "parameter").size, f"initialising {name!r}")
        values = self.random.random(shape, np.float32)
        values -= 0.5
        values *= 2 * bound
        return values

    def weights(self, layer: str, shape: Shape, init: str, bias: bool) -> list[str]:
        """Add the initial weight and bias of a dense layer or a convolution, and return their names.

        Args:
            layer: The layer's name. The tensors are named "<layer>.weight" and "<layer>.bias".
            shape: The weight's shape, as (outputs, inputs per group, *kernel).
            init: The initialisation, "he" or "glorot".
            bias: Whether to add a bias.
        """
        outputs = shape[0]
        fan_in = math.prod(shape[1:])
        fan_out = outputs * math.prod(shape[2:])
        return self._add_weights(layer, shape, outputs, fan_in, fan_out, init, bias)

    def transposed_weights(
        self, layer: str, shape: Shape, op: linear.ConvTranspose, init: str, bias: bool
    ) -> list[str]:
        """Add the initial weight and bias of the transposed convolution `op`, and return their names.

        `shape` is (inputs, outputs per group, *kernel). `layer` starts the tensors' names, `init` is "he" or "glorot",
        and `bias` is whether to add a bias.
        """
        outputs = shape[1] * op.groups
        # With a stride, each output pixel is reached by only some of the kernel's taps.
        taps_per_output = max(1, math.prod(shape[2:]) / math.prod(op.stride))
        fan_in = shape[0] / op.groups * taps_per_output
        fan_out = math.prod(shape[1:])
        return self._add_weights(layer, shape, outputs, fan_in, fan_out, init, bias)

    def _add_weights(
        self, layer: str, shape: Shape, outputs: int, fan_in: float, fan_out: float, init: str, bias: bool
    ) -> list[str]:
        """Add a He or Glorot uniform weight and, if `bias`, a small random bias for each output. Return their names.

        `layer` starts the tensors' names, `shape` is the weight's, and `outputs` is the length of the bias.
        """
        # PyTorch's Linear(784, 10), written as Dense(784, 10), would put a size in `bias`.
        check_type("bias", bias, bool, "True or False (input sizes are inferred, and not given)")
        check_choice("init", init, ["he", "glorot"])
        fan = fan_in if init == "he" else fan_in + fan_out
        names = [self._add_parameter(f"{layer}.weight", shape, math.sqrt(6 / fan))]
        if bias:
            # Biases of exactly zero would put blank pixels right on a ReLU's kink.
            names.append(self._add_parameter(f"{layer}.bias", (outputs,), 0.1 / math.sqrt(fan_in)))
        return names

    def _add_parameter(self, name: str, shape: Shape, bound: float) -> str:
        """Add a trainable tensor of uniform random values in [-bound, bound), and return its name."""
        return self.store(name, self.draw(name, shape, bound), "parameter")


def current_net(needed_by: str) -> Net:
    """Return the net that is being traced, or raise an ArgumentError that names the function it is `needed_by`."""
    net = CURRENT_NET.get()
    if net is None:
        raise ArgumentError(f"{needed_by} can be used only inside a model's layers, a loss or an objective")
    return net
