"""Functions that make symbols: parameters, constants, noise, a choice by a condition, and products across the batch."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from tipe.data.arrays import as_array, as_float32, without_torch
from tipe.errors import ArgumentError, ShapeError, check_choice, check_int, check_type
from tipe.graph import Graph, Shape, Tensor, check_shape
from tipe.nn.net import CURRENT_NET, Net, current_net
from tipe.nn.symbol import Operand, Symbol
from tipe.ops import across_batch, activation, arithmetic


class Parameter(Symbol):
    """A trainable array that belongs to no model. `nn.parameter` gives one when it is called outside any.

    It is a symbol in every model or objective that uses it, and they all share its value.

    Attributes:
        graph: A graph that holds only this array.
    """

    def __init__(self, value: np.ndarray, name: str) -> None:
        """Keep a copy of the float32 `value`, under a `name`."""
        self._name = name
        self.graph = Graph({}, (), (), {name: Tensor(value.shape, "parameter")})
        self.graph.array(name)[...] = value

    @property
    def value(self) -> np.ndarray:
        """The array, as a live view: training changes it, and so can you."""
        return self.graph.lend(self._name)

    @value.setter
    def value(self, value: ArrayLike) -> None:
        """Copy in an array of the same shape."""
        array = finite_array(value, "parameter's value")
        if array.shape != self.shape:
            raise ShapeError(f"{self._name!r} has the shape {self.shape}, but the new value has {array.shape}")
        self.graph.array(self._name)[...] = array
        self.graph.note_update()

    @property
    def net(self) -> Net:  # type: ignore[override]
        """The graph that is being built."""
        return current_net("a parameter's arithmetic (its array is .value)")

    @property
    def name(self) -> str:  # type: ignore[override]
        """The parameter's name in the graph that is being built, to which it is added on first use."""
        net = self.net
        return net.share(net.prefix + self._name, self.graph.tensors[self._name], self.graph.places[self._name])

    @property
    def shape(self) -> Shape:
        """The array's shape."""
        return self.graph.tensors[self._name].shape

    def __reduce__(self) -> tuple[type["Parameter"], tuple[np.ndarray, str]]:
        return Parameter, (self.graph.array(self._name), self._name)

    def __repr__(self) -> str:
        return f"Parameter({self._name!r}, {self.shape})"


def finite_array(value: ArrayLike, what: str) -> np.ndarray:
    """Return a number or an array as float32, or raise an error that calls it `what` unless all of it is finite."""
    array = as_float32(as_array([without_torch(value)], what))[0, ...]
    check_shape(array.shape, f"the {what}")
    if not np.isfinite(array).all():
        raise ArgumentError(f"the {what} holds NaN or an infinity")
    return array


def parameter(value: ArrayLike, name: str | None = None) -> Symbol:
    """Make a trainable array, which is the same for every sample.

    Inside a model's layers, it becomes one of that model's parameters. Outside, it stands alone: use it in an
    objective, give it to the `Trainer` beside the models, and read it as its `.value`.

    Args:
        value: Its initial value, as a number or an array without a batch axis.
        name: Its name among the parameters. In a `Layer`, that layer's name goes before it. By default, a numbered one.

    Returns:
        A symbol of the value's shape.

    Example:
        >>> model = tipe.Model(lambda x: x * nn.parameter(np.ones(3), name="gain"), (3,))
        >>> model.parameters()["gain"].tolist()
        [1.0, 1.0, 1.0]
    """
    array = finite_array(value, "parameter's value")
    check_type("name", name, str | None, "a string")
    net = CURRENT_NET.get()
    if net is None:
        return Parameter(array, name or "parameter")
    return Symbol(net, net.store(net.title("parameter", name), array, "parameter"))


def constant(value: ArrayLike) -> Symbol:
    """Make a fixed array into a symbol, which is the same for every sample. An operator does so by itself.

    Args:
        value: A number, or an array without a batch axis.

    Returns:
        A symbol of the value's shape.

    Example:
        >>> rows = np.linspace(-1, 1, 8).reshape(1, 8, 1).repeat(8, axis=2)
        >>> tipe.Model(lambda x: nn.concat([x, nn.constant(rows)]), (3, 8, 8)).output_shape
        (4, 8, 8)
    """
    array = finite_array(value, "constant")
    net = current_net("nn.constant")
    return Symbol(net, net.store(net.title("constant"), array, "constant"))


def noise(shape: int | Sequence[int], kind: str = "normal") -> Symbol:
    """Draw random numbers, anew for each sample and each step.

    They depend only on the trainer's seed, the step and the sample's place in the batch, so a run repeats exactly.
    `Model.predict` draws them too, the same ones in each call.

    Args:
        shape: The shape of one sample's numbers.
        kind: "normal" for a mean of 0 and a standard deviation of 1, or "uniform" for [0, 1).

    Returns:
        A symbol of that shape.

    Example:
        >>> tipe.Model(lambda x: x + 0.1 * nn.noise(x.shape), (3, 8, 8)).output_shape
        (3, 8, 8)
    """
    sizes = tuple(
        check_int("each size in shape", size) for size in (shape if isinstance(shape, tuple | list) else [shape])
    )
    op = activation.Noise(sizes, normal=check_choice("kind of noise", kind, ["normal", "uniform"]) == "normal")
    net = current_net("nn.noise")
    return Symbol(net, next(iter(net.inputs))).then(op, name=net.title("noise"))


def where(condition: Symbol, a: Operand, b: Operand) -> Symbol:
    """Choose each element from `a` where the condition holds, and from `b` elsewhere, like `torch.where`.

    Args:
        condition: A symbol, such as `x > 0`. Any value but 0 counts as true.
        a: A symbol, a number or an array.
        b: A symbol, a number or an array. All three broadcast together.

    Returns:
        A symbol of the broadcast shape. A NaN on the side that is not chosen does not reach it.

    Example:
        >>> model = tipe.Model(lambda x: nn.where(x > 0, x, -1), (2,))
        >>> model.predict(np.array([[3.0, -3.0]])).tolist()
        [[3.0, -1.0]]
    """
    check_type("condition", condition, Symbol, "a Symbol, such as x > 0")
    name = condition.net.title("where")
    from_a = condition.operand(a, f"{name}.a").then(arithmetic.Keep(), condition.name, name=f"{name}.a")
    from_b = condition.operand(b, f"{name}.b").then(arithmetic.Keep(), (~condition).name, name=f"{name}.b")
    return from_a.then(arithmetic.Add(), from_b.name, name=name)


def pairwise(a: Symbol, b: Symbol) -> Symbol:
    """Take the dot product of each sample of `a` with every sample of `b`, which in PyTorch is `a @ b.T`.

    It is for contrastive objectives. Its shape depends on the batch size, so a `Model` cannot hold it.

    Args:
        a: A symbol with a vector for each sample.
        b: A symbol of the same shape.

    Returns:
        A symbol of the shape (batch size,).

    Example:
        >>> vectors = np.array([[1.0, 0.0], [1.0, 1.0]])
        >>> tipe.grad(lambda x: nn.pairwise(x, x).sum(), vectors)[0]
        2.5
    """
    check_type("a", a, Symbol, "a Symbol")
    check_type("b", b, Symbol, "a Symbol")
    name = a.net.title("pairwise")
    return a.then(across_batch.Pairwise(a.net.batch_size("nn.pairwise")), a.operand(b, name).name, name=name)
