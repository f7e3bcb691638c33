"""What the ONNX converters work with: the values that pass between nodes, and the tipe graph that is being built.

A *converter* is a function that adds the tipe layers for one ONNX node. Each tensor of the file is one of three types:

- `Computed`: an activation, which depends on the model's input.
- `Constant`: a tensor whose value is known at import, such as a weight.
- `BatchDependent`: a tensor that depends only on the batch size, such as the output of a Shape node.

tipe's shapes and axes leave out the batch axis, while ONNX's include it. So an import first assumes that the first axis
is a batch of independent samples. A node that contradicts this raises `MixesSamples`, and the import starts again
*unbatched*, with each whole tensor as one sample.

A stored tensor has a *role*: a trainable "parameter", a running "statistic", or a fixed "constant".
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from tipe.graph import Node, Shape
from tipe.ops import Builder, Op
from tipe.ops.base import need
from tipe.ops.movement import Reshape

# Arithmetic on shapes is evaluated at these trial batch sizes, and at the file's own.
# A result that is the same at all of them does not depend on the batch size.
LARGE_BATCH_SIZES = (1009, 1013)


class Unsupported(Exception):
    """An error for a node that cannot be imported. Its message is the reason."""


class MixesSamples(Exception):
    """A signal that the first axis is not a batch of independent samples, so the import must restart unbatched."""


@dataclass(frozen=True)
class Computed:
    """A tensor that is computed from the model's input: an activation.

    Attributes:
        name: Its name in the tipe graph.
        shape: Its shape, without the batch axis.
        follows_parameters: Whether a layer with trainable weights comes before it.
        awaits_bias: Whether it comes straight from a convolution or a dense layer that has no bias.
        is_integer: Whether ONNX would hold it as integers. tipe holds floats.
        is_merged_with_batch: Whether ONNX has flattened it together with its batch of one. Only Gather may take that.
    """

    name: str
    shape: Shape
    follows_parameters: bool = False
    awaits_bias: bool = False
    is_integer: bool = False
    is_merged_with_batch: bool = False


@dataclass(frozen=True, eq=False)
class Constant:
    """A tensor whose value is known at import. `role` is empty, or is the role that tipe's exporter noted for it."""

    name: str
    array: np.ndarray
    role: str = ""


@dataclass(frozen=True, eq=False)
class BatchDependent:
    """A tensor, such as a shape, that depends on the batch size but not on the input's values.

    Attributes:
        arrays: Its value at each of the trial batch sizes.
        one_sample: Its value for a batch of one, if it is a constant that is repeated for each sample.
    """

    arrays: tuple[np.ndarray, ...]
    one_sample: Constant | None = None


Value = Computed | Constant | BatchDependent
Operand = Value | np.ndarray | float  # a converter may also make up an array or a number
Setting = Value | Sequence[float] | float  # what is an input in newer opsets may be an attribute in older ones
ConverterFunction = TypeVar("ConverterFunction", bound=Callable[..., object])


@dataclass(frozen=True)
class Converter:
    """A function that imports an ONNX operator, with the limits of what it accepts.

    Attributes:
        function: Called as `function(translation, *inputs, **attributes)`. Its parameters have ONNX's names for the
            attributes, and a node with any other attribute is refused.
        accepted_values: For some attributes, the only values that are accepted.
        takes_integers: Whether it is right for integer tensors too, as when it only moves values about.
    """

    function: Callable[..., object]
    accepted_values: dict[str, Collection[object]]
    takes_integers: bool


CONVERTERS: dict[str, Converter] = {}


def converts(
    *ops: str, takes_integers: bool = False, **accepted_values: Collection[object]
) -> Callable[[ConverterFunction], ConverterFunction]:
    """Return a decorator that registers a function as the converter for the ONNX operators `ops`.

    Args:
        ops: The operators' names.
        takes_integers: Whether the converter is right for integer tensors too.
        accepted_values: For an attribute of that name, the only values that the converter accepts.
    """

    def register(function: ConverterFunction) -> ConverterFunction:
        """Enter `function` in CONVERTERS under each operator's name, and return it unchanged."""
        for op in ops:
            CONVERTERS[op] = Converter(function, accepted_values, takes_integers)
        return function

    return register


class Translation:
    """The tipe graph that an import is building, with the methods by which converters add to it.

    Attributes:
        opset: The file's ONNX opset version.
        batched: Whether ONNX's first axis is taken as the batch, and so is left out of tipe's shapes and axes.
        batch_size: The size of that axis, if the file fixes one.
        trial_batch_sizes: The batch sizes at which arithmetic on shapes is evaluated.
        builder: The graph so far.
        tied_parameters: The names of the parameters that several layers share, as an ordered set.
        node: The ONNX node that is being converted.
    """

    def __init__(self, opset: int, batched: bool, batch_size: int | None) -> None:
        """Start an empty graph. If `batched`, ONNX's first axis is the batch, whose `batch_size` the file may fix."""
        self.opset = opset
        self.batched = batched
        self.batch_size = batch_size
        # Shapes are worked out at each of these sizes, to find which of their axes follow the batch size.
        self.trial_batch_sizes = (*LARGE_BATCH_SIZES, batch_size or 1)
        self.builder = Builder()
        self.tied_parameters: dict[str, None] = {}  # an ordered set of the parameters that layers share
        self.node = Node("", "", (), ())  # the ONNX node that is being converted, which the importer sets
        self._stored_names: dict[tuple[object, ...], str] = {}  # by which `store` reuses a constant

    def add(self, op: Op, *inputs: Computed | str) -> Computed:
        """Add a layer, named after the current ONNX node, and return its output.

        Each input is an activation, or the name of a tensor from `store`. The output records whether it depends on any
        trainable weight, and whether its layer has only data and a weight as inputs, and so lacks a bias. From these,
        `is_bias_or_scale` later judges whether a constant added to the output, or multiplied with it, is trainable.
        """
        input_names = [x.name if isinstance(x, Computed) else x for x in inputs]
        name = self.builder.add(op, *input_names, name=self.node.name, output=self.node.outputs[0] or self.node.name)
        follows_parameters = any(
            x.follows_parameters if isinstance(x, Computed) else self.builder.tensors[x].role == "parameter"
            for x in inputs
        )
        awaits_bias = op.kind in ("Conv", "ConvNd", "ConvTranspose", "Dense") and len(inputs) == 2
        return Computed(name, self.builder.shapes[name], follows_parameters, awaits_bias)

    def store(self, value: Operand, role: str, rearrange: Callable[[np.ndarray], np.ndarray] = np.asarray) -> str:
        """Store a constant in the graph as float32, and return its name there.

        A tensor that several nodes read is stored once, and so stays shared. But exporters also merge tensors that
        only happen to be equal, as untrained biases, scales and statistics are. So each layer gets its own copy of a
        statistic, and of a parameter whose elements are all equal, unless that is the bias of a shared weight.

        Args:
            value: The constant.
            role: "parameter" (trained), "statistic" (such as a running mean) or "constant". In a file that tipe
                exported, `value.role` has the original role, which overrides any `role` but "statistic".
            rearrange: A function from ONNX's layout of the array to tipe's, such as a transposition.
        """
        array = np.asarray(rearrange(constant_array(value)), np.float32)
        if not isinstance(value, Constant):
            return self.builder.store(f"{self.node.name}.value", array, role)
        if role != "statistic" and value.role in ("parameter", "constant"):
            role = value.role
        # A foreign parameter is one that tipe did not export, so the file notes no role for it.
        is_foreign_parameter = role == "parameter" and not value.role
        is_uniform_parameter = is_foreign_parameter and array.ndim > 0 and not np.ptp(array)
        # These operators take the weight as their second input, so any other constant is taken as the bias.
        is_bias = self.node.op in ("Conv", "ConvTranspose", "Gemm") and value.name not in self.node.inputs[1:2]
        # Nodes share a stored copy only if they give it the same `owner`: for a bias, the name of the node's weight;
        # for another tensor that needs its own copy, the node's name; and otherwise None.
        owner = None
        if is_uniform_parameter or role == "statistic":
            owner = self.node.inputs[1] if is_bias else self.node.name
        key = (value.name, role, array.shape, owner)
        if key not in self._stored_names or not np.array_equal(self.builder.arrays[self._stored_names[key]], array):
            self._stored_names[key] = self.builder.store(value.name, array, role)
        elif is_foreign_parameter:
            # The parameter is already stored, and so is shared. The user is told of these after the import.
            self.tied_parameters[value.name] = None
        return self._stored_names[key]

    def operand(self, value: Operand, rank: int, role: str = "constant") -> Computed | str:
        """Return `value` as an input for `add`, for an op that broadcasts its inputs to `rank` ONNX axes.

        An activation is returned as it is. A constant is stored with the given `role`, without any batch axis.

        Raises:
            MixesSamples: If broadcasting would move the batch axis, or a constant differs from sample to sample.
        """
        if isinstance(value, Computed):
            self.require_separate_samples(self.rank(value) == rank)
            return value
        # A tensor that only repeats one constant for each sample, such as zeros in the input's shape, is that constant.
        if isinstance(value, BatchDependent) and value.one_sample:
            value = value.one_sample
        if self.batched and constant_array(value).ndim == rank:
            self.require_separate_samples(len(constant_array(value)) == 1)
            return self.store(value, role, lambda array: array[0])
        return self.store(value, role)

    def require_separate_samples(self, condition: object) -> None:
        """Raise MixesSamples in a batched import unless `condition`, which the samples' independence needs, holds.

        A batched import takes ONNX's first axis as a batch of independent samples. MixesSamples makes the import start
        again unbatched, with each whole tensor as one sample.
        """
        if self.batched and not condition:
            raise MixesSamples

    def rank(self, value: Operand) -> int:
        """Return the number of axes that a tensor has in ONNX, which includes any batch axis.

        An activation (`Computed`) has a shape without that axis. A `BatchDependent` has an array for each of a few
        batch sizes, all of the same rank. Anything else is a constant.
        """
        if isinstance(value, BatchDependent):
            return value.arrays[0].ndim
        if isinstance(value, Computed):
            return len(value.shape) + self.batched
        return constant_array(value).ndim

    def sample_axis(self, x: Operand, onnx_axis: int) -> int:
        """Return an ONNX axis of the activation `x` as tipe counts it: never negative, and without the batch axis.

        Raises:
            ShapeError: If `x` has no such axis.
            MixesSamples: If it is the batch axis.
        """
        rank = self.rank(require_computed(x))
        need(-rank <= onnx_axis < rank, f"axis {onnx_axis} is not among the {rank} of its input")
        axis = onnx_axis % rank
        self.require_separate_samples(axis != 0)
        return int(axis - self.batched)

    def trial_shapes(self, x: Computed) -> list[Shape]:
        """Return the ONNX shape of `x`, with its batch axis, at each trial batch size.

        Shapes are worked out at a few trial batch sizes, to find which of their sizes follow the batch size.
        """
        return [(batch_size, *x.shape) if self.batched else x.shape for batch_size in self.trial_batch_sizes]

    def start_with_batch(self, trial_shapes: list[Shape]) -> bool:
        """Return True if the shape at each trial batch size has that batch size as its first axis.

        `trial_shapes` has one tensor's ONNX shape at each of the few batch sizes in `trial_batch_sizes`.
        """
        return [shape[:1] for shape in trial_shapes] == [(batch_size,) for batch_size in self.trial_batch_sizes]

    def sample_shape(self, trial_shapes: list[Shape]) -> Shape:
        """Return the shape of one sample, given a tensor's ONNX shape at each trial batch size.

        Shapes are worked out at those few sizes to find which axes follow the batch size. An unbatched import takes the
        whole tensor as one sample.

        Raises:
            MixesSamples: If the first axis is not the batch size, or another axis depends on the batch size.
        """
        if not self.batched:
            return trial_shapes[0]
        self.require_separate_samples(self.start_with_batch(trial_shapes))
        self.require_separate_samples(len({shape[1:] for shape in trial_shapes}) == 1)
        return trial_shapes[0][1:]

    def trial_sizes(self, value: Setting | None, min_length: int = 0) -> list[Shape]:
        """Return the sizes that a tensor lists, such as a Reshape's target shape, at each trial batch size.

        A constant list that starts with the file's fixed batch size gets each trial size in its place, so that the
        model takes any batch size. A list of under `min_length` sizes is taken to have no batch axis.

        The importer works out shapes at a few trial batch sizes, to find which axes follow the batch size. A
        `BatchDependent`, such as the output of a Shape node, already has an array for each trial.
        """
        if isinstance(value, BatchDependent):
            return [tuple(map(int, array)) for array in value.arrays]
        sizes = constant_integers(value)
        has_batch = self.batched and sizes[:1] == (self.batch_size,) and len(sizes) >= min_length
        return [(batch_size, *sizes[1:]) if has_batch else sizes for batch_size in self.trial_batch_sizes]

    def reshape(self, x: Computed, shape: Shape) -> Computed:
        """Return `x` with each sample in the given `shape`. A Reshape layer is added only if the shape changes."""
        # A sample can change its number of elements only by trading them with other samples.
        self.require_separate_samples(math.prod(shape) == math.prod(require_computed(x).shape))
        return x if shape == x.shape else self.add(Reshape(shape), x)


def require_computed(value: object) -> Computed:
    """Return a node's first input if it is an activation, and raise Unsupported if it is constant."""
    if not isinstance(value, Computed):
        raise Unsupported("its first input is constant while another is computed")
    return value


def constant_array(value: object, description: str = "a weight or setting") -> np.ndarray:
    """Return an attribute, or an input that must be known at import, as an array.

    Raises:
        MixesSamples: If the value depends on the batch size.
        Unsupported: If it is computed from the model's input. The message calls it by its `description`.
    """
    if isinstance(value, BatchDependent):
        raise MixesSamples
    if isinstance(value, Computed):
        raise Unsupported(f"{description} is computed from the input, but must be constant")
    return value.array if isinstance(value, Constant) else np.asarray(value)


def constant_integers(value: Setting | np.ndarray | None) -> tuple[int, ...]:
    """Return an attribute or a constant input as a flat tuple of ints, which is empty if it was left out (None)."""
    if value is None:
        return ()
    return tuple(map(int, constant_array(value).ravel()))


def constant_number(value: Setting) -> float:
    """Return an attribute or a constant input that has one element as a float."""
    return float(constant_array(value).item())
