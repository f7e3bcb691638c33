"""`Layer`, the base class of layers, and `apply`, which traces a block.

A *block* is anything that can be called on symbols: a layer, a model, a function of symbols, or a list of blocks.
"""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias, dataclass_transform

from tipe.errors import ArgumentError, check_int, check_type
from tipe.nn.symbol import Symbol
from tipe.support.records import adds_fields

Block: TypeAlias = Callable[..., object] | Sequence["Block"]


@dataclass_transform(frozen_default=True)
@dataclass(frozen=True)
class Layer:
    """The base class of layers. A layer is an immutable description of one step in a network.

    The model holds the weights. Within one model, a layer object that is used twice is one set of weights, as in
    PyTorch and Keras. In another model, it gets another set.

    To write a layer, subclass this, declare its arguments as annotated fields, and override `build`, in which
    `nn.parameter` makes weights. The subclass becomes a frozen dataclass. Its automatic names start with its class name
    in lower case, or with the class keyword `stem`: `class Conv2d(Layer, stem="conv")` gives "conv1" and so on.

    Args:
        name: The layer's name in summaries, in `freeze=` and in its weights' names. By default, a numbered one.

    Example:
        >>> class Swish(nn.Layer):
        ...     beta: float = 1.0
        ...     def build(self, x, name):
        ...         return x * nn.Sigmoid()(nn.parameter(self.beta, name="beta") * x)
        >>> list(tipe.Model([Swish(1.5)], (8,)).parameters())
        ['swish1.beta']
    """

    name: str | None = field(default=None, kw_only=True)

    _stem = ""  # the start of automatic names
    names_its_parts: ClassVar[bool] = True  # whether the names of the layers and weights inside start with its own

    def __init_subclass__(cls, stem: str = "") -> None:
        """Make a subclass that declares fields into a frozen dataclass, and set the stem of its automatic names.

        The stem "conv" names layers "conv1", "conv2" and so on. By default it is the class name in lower case.
        """
        if adds_fields(cls):
            has_constructor = "__init__" in vars(cls)
            dataclass(frozen=True, init=not has_constructor)(cls)
        cls._stem = stem or cls.__name__.lower()

    def __call__(self, x: Symbol) -> Symbol:
        """Add this layer to the model that is being built.

        Args:
            x: The layer's input. To run a finished model on arrays, use `Model.predict`.

        Returns:
            The layer's output.

        Raises:
            ArgumentError: `x` is not a `Symbol`, or one of the layer's arguments is invalid.
            ShapeError: The layer does not fit the shape of `x`.
        """
        if not isinstance(x, Symbol):
            raise ArgumentError(
                f"{type(self).__name__} is applied to one Symbol while a Model is built, not to {type(x).__name__}; "
                "to run on images, use Model.predict"
            )
        check_type("name", self.name, str | None, "a string")
        net = x.net
        # `name` is the user's or a numbered one ("conv2"), made unique.
        with (
            net.using(self, self._stem, self.name) as name,
            net.inside(name) if self.names_its_parts else contextlib.nullcontext(),
        ):
            try:
                return self.build(x, name)
            except ArgumentError as error:
                raise ArgumentError(f"layer {name!r}: {error}") from None

    def build(self, x: Symbol, name: str) -> Symbol:
        """Add the layer's nodes and weights to the graph. Subclasses override this, and `layer(x)` calls it.

        Args:
            x: The layer's input.
            name: The unique name of this use of the layer, for its nodes and weights.

        Returns:
            The layer's output.
        """
        raise NotImplementedError


def apply(block: Block, *inputs: Symbol) -> Any:
    """Apply a layer, a model, a function of symbols, or a nested list of them, to `inputs`.

    The items of a list run in order, each on the result of the one before. If that result is several symbols,
    a function or a list receives them as separate arguments. An empty list returns its input.

    Returns:
        Whatever the last layer or function returned, unchecked: usually a symbol, or a list or tuple of them.
    """
    if isinstance(block, list | tuple):
        result: Any = inputs if len(inputs) > 1 else inputs[0]
        for step in block:
            if isinstance(result, tuple | list) and not isinstance(step, Layer):
                result = apply(step, *result)
            else:
                result = apply(step, result)
        return result
    if isinstance(block, type) or not callable(block):
        hint = f"; write {block.__name__}()" if isinstance(block, type) else ""
        raise ArgumentError(f"expected a layer, a function or a list of them, found {block!r:.80}{hint}")
    if inspect.isfunction(block):
        signature = inspect.signature(block, follow_wrapped=False)
        try:
            signature.bind(*inputs)
        except TypeError:
            raise ArgumentError(
                f"the function {block.__name__}{signature} is given {len(inputs)} symbol(s); a model with several "
                "inputs needs a list of shapes, with one for each"
            ) from None
    return block(*inputs)


def padding_sides(padding: object) -> tuple[int, int, int, int]:
    """Return padding as (top, left, bottom, right), given one number, (vertical, horizontal), or all four."""
    sizes = tuple(padding) if isinstance(padding, tuple | list) else (padding,)
    if len(sizes) not in (1, 2, 4):
        raise ArgumentError(f"padding must be one number, two, or four (top, left, bottom, right), not {padding!r}")
    four_sizes = sizes * (4 // len(sizes))  # (vertical, horizontal) twice is (top, left, bottom, right)
    top, left, bottom, right = (check_int("padding", size, 0) for size in four_sizes)
    return top, left, bottom, right
