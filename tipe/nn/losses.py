"""The general losses. Each can be given to a `Trainer`, or be called on symbols in an objective.

Labels are what the user gives, such as class numbers. Targets are what a loss's kernel reads, such as one-hot rows.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from tipe.data.arrays import UNKNOWN, are_distributions, as_array, as_float32, class_numbers
from tipe.errors import ArgumentError, DataError, ShapeError, check_choice, check_float, check_type
from tipe.graph import Graph, Node, Shape
from tipe.graph.ends import ending_at
from tipe.nn.activations import LogSoftmax
from tipe.nn.functions import where
from tipe.nn.net import Net
from tipe.nn.symbol import Operand, Symbol
from tipe.ops import op_of
from tipe.ops.activation import Softplus
from tipe.ops.loss import Loss, operands
from tipe.ops.tape import Tape, Value
from tipe.support.records import conform

SMALLEST_SCALE = 1e-30  # of an output in `MeanSquaredError`, which divides by it
# Binary labels with no 0 among this many samples are taken to be coded as -1 and 1, and not to have unknown ones.
FEWEST_SAMPLES_TO_EXPECT_A_ZERO = 8
REARRANGING_OPS = ("Reshape", "Slice", "Transpose", "Detach")


class CallableLoss(Loss):
    """The base of losses that can be called on symbols.

    A subclass defines its value in `between`. A `Trainer` uses that too, unless the subclass has a fused kernel.

    Attributes:
        has_kernel: Whether `record` calls a kernel that computes the whole loss and its gradient.
    """

    has_kernel: ClassVar[bool] = True

    def __call__(self, output: Symbol, target: Operand) -> Symbol:
        """Compute the loss in an objective. As in a `Trainer`, it is taken beneath a last softmax or sigmoid.

        Args:
            output: A model's output.
            target: The labels, as a symbol; or one number or array for all the samples.

        Returns:
            Each sample's loss, as a symbol of the shape (1,). Its mean is the batch's loss.
        """
        check_type("output", output, Symbol, "a Symbol (a loss is called in an objective)")
        net = output.net
        ending = ending_at(output.name, net.nodes, net.shapes)
        if ending.op in self.under:
            logits = with_shape(Symbol(net, ending.logits), output.shape)
        else:
            logits = logits_of_rearranged(output, self.under)
        return with_shape(self.between(logits, output.operand(target, type(self).__name__)), (1,))

    def between(self, output: Symbol, target: Symbol) -> Symbol:
        """Return one value for each sample: the loss between its `output`, as logits, and its `target`."""
        raise NotImplementedError

    def formula(self, shapes: dict[str, Shape]) -> Graph | None:
        """Return the graph of `between` for an "output" and a "target" of those `shapes`, unless it has a kernel."""
        if self.has_kernel:
            return None
        net = Net()
        output, target = (Symbol(net, net.input(name, shapes[name])) for name in ("output", "target"))
        return net.finish([self.between(output, target).name])


def logits_of_rearranged(output: Symbol, activations: Collection[str]) -> Symbol:
    """Return the logits of an output that is sliced or transposed from a sigmoid's. Any other is taken as logits.

    `activations` are the ops that the loss applies itself, and so must not get the result of.

    Raises:
        ArgumentError: The output is probabilities whose logits are not at hand, such as a mean of a sigmoid's.
    """
    net = output.net
    nodes_by_output = {node.outputs[0]: node for node in net.nodes}
    path: list[Node] = []
    source = nodes_by_output.get(output.name)
    while source and source.op in (*REARRANGING_OPS, "Mean"):
        path.append(source)
        source = nodes_by_output.get(source.inputs[0])
    if not source or source.op not in activations or source.op == "LogSoftmax":  # which does no harm a second time
        return output
    if source.op != "Sigmoid" or any(node.op == "Mean" for node in path):
        raise ArgumentError(
            f"the loss takes logits, but {output.name!r} holds probabilities from the {source.op} {source.name!r}. "
            "Leave that layer out, or take its input with model.with_outputs"
        )
    logits = Symbol(net, source.inputs[0])
    for node in reversed(path):
        logits = logits.then(op_of(node), name=f"{node.name}.logits")
    return logits


def with_shape(x: Symbol, shape: Shape) -> Symbol:
    """Return a symbol in that `shape`. No node is added if it has it already."""
    return x if x.shape == shape else x.reshape(shape)


def fits(given: Shape, wanted: Shape) -> bool:
    """Return whether two shapes match but for axes of size 1, or one is the other flattened."""
    long_axes = [[size for size in shape if size > 1] for shape in (given, wanted)]
    one_is_flat = min(map(len, long_axes)) == 1 and math.prod(given) == math.prod(wanted)
    return long_axes[0] == long_axes[1] or one_is_flat


def like(output: Symbol, target: Symbol) -> Symbol:
    """Return a target in its output's shape. It must have that shape already, unless it is one number for all."""
    is_one_number = target.name in target.net.tensors and not target.shape
    if is_one_number:
        return target
    if not fits(target.shape, output.shape):
        raise ShapeError(f"the target {target.name!r} has the shape {target.shape}, but the output has {output.shape}")
    return with_shape(target, output.shape)


def one_hot(numbers: Symbol, shape: Shape, ignored: int | None = None) -> Symbol:
    """Return class numbers as a symbol of (classes, ...) that is 1 at each one's class, and 0 for `ignored`."""
    classes, *places = shape
    if not fits(numbers.shape, tuple(places)):
        raise ShapeError(
            f"the target {numbers.name!r} has the shape {numbers.shape}, but an output of {shape} needs class numbers "
            f"of the shape {tuple(places)}"
        )
    stored = numbers.net.arrays.get(numbers.name)
    if stored is not None and not set(stored.ravel().tolist()) <= {*range(classes), ignored}:
        raise ArgumentError(f"with {classes} classes, a label is a whole number from 0 to {classes - 1}, not {stored}")
    numbers.net.note_class_numbers(numbers.name, classes, ignored)
    return numbers.reshape(1, *places) == np.arange(classes).reshape(-1, *[1] * len(places))


@dataclass(frozen=True)
class CrossEntropy(CallableLoss, flag="cross-entropy"):
    """A loss for classification: the cross-entropy of the softmax of the logits.

    A label is a class number, or a soft label with a probability for each class. If the model ends in a Softmax or a
    LogSoftmax, the loss is computed on that layer's input.

    Args:
        label_smoothing: The fraction of each label that is spread evenly over all classes, as in PyTorch. It is at
            least 0 and below 1.
        class_weights: A weight for each class, or "balanced" for weights in inverse proportion to the classes' sizes.
            `Trainer.fit` works out balanced weights from the training labels, and applies them as `weigh="samples"`.
        weigh: What a class's weight multiplies. With "classes", as in PyTorch, it is that class's term in every
            sample's loss. That includes the smoothing, so a large weight pulls all samples towards its class.
            With "samples", it is the whole loss of that class's samples, and nothing else.

    Raises:
        ArgumentError: An argument is of the wrong type or out of range.

    Example:
        >>> model = tipe.Model([nn.Dense(3)], input_shape=(4,))
        >>> trainer = tipe.Trainer(model, loss=tipe.CrossEntropy(label_smoothing=0.1, class_weights=(1, 1, 5)))
        >>> trainer.step(np.ones((2, 4), np.float32), [0, 2]) > 0
        True
    """

    under: ClassVar = ("Softmax", "LogSoftmax")

    label_smoothing: float = 0.0
    class_weights: tuple[float, ...] | str | None = None
    weigh: str = "classes"

    def __post_init__(self) -> None:
        """Check the type and the range of each setting."""
        conform(self)  # converts each field to its annotated type, or raises
        check_float("label_smoothing", self.label_smoothing, 0, 1)
        check_choice("weigh", self.weigh, ["classes", "samples"])
        if isinstance(self.class_weights, str):
            check_choice("class_weights", self.class_weights, ["balanced"])
        else:
            for weight in self.class_weights or ():
                check_float("a class weight", weight)

    def _weights_as_array(self) -> np.ndarray | None:
        """Return the class weights as an array, or None if there are none.

        Raise ArgumentError if they are the word "balanced", which must first be turned into numbers from the labels.
        """
        if isinstance(self.class_weights, str):
            raise ArgumentError("balanced weights come from a data set's labels: use `fit`, or give the numbers")
        return None if self.class_weights is None else np.array(self.class_weights)

    def checked(self, labels: ArrayLike, shape: Shape) -> np.ndarray:
        """Check that the model has one output for each class and that the labels fit it, and return the labels.

        Args:
            labels: For each sample, a class number or a row of probabilities that sum to 1.
            shape: The shape of the network's first output, for one sample.

        Returns:
            Class numbers (int64), or rows of probabilities (float32).

        Raises:
            ShapeError: The output is not a vector of at least two classes. Other axes of size 1 are allowed.
            ArgumentError: There is not one class weight for each class.
            DataError: A label is neither a valid class number nor probabilities.
        """
        labels = as_array(labels, "labels")
        classes = math.prod(shape)
        is_vector = classes in shape  # one axis holds all the elements
        if not is_vector or classes < 2:
            raise ShapeError(
                f"cross-entropy needs one output for each of at least two classes, but the model gives {shape}; "
                "end it with Flatten and Dense, or choose another loss"
            )
        if isinstance(self.class_weights, tuple) and len(self.class_weights) != classes:
            raise ArgumentError(f"expected {classes} class weights, found {len(self.class_weights)}")
        if labels.shape[1:] != (classes,):  # not a probability for each class, so they must be class numbers
            return class_numbers(labels, classes)
        is_valid = are_distributions(labels)
        if not is_valid.all():
            raise DataError(
                f"the label of sample {is_valid.argmin()} is neither a class number nor probabilities that sum to 1; "
                "for several labels at once, the task is multilabel"
            )
        return as_float32(labels)

    def mass(self, labels: np.ndarray) -> float:
        """Return the number that the sum of the samples' losses is divided by, to give their weighted mean.

        Args:
            labels: The samples' class numbers or soft labels.

        Returns:
            The total weight of the samples' classes. It is the number of samples instead if there are no weights, if
            the total is 0, or (as in PyTorch) for soft labels with `weigh="classes"`, in which a weight multiplies
            its class's term in the loss and not a sample's whole loss.
        """
        weights = self._weights_as_array()
        are_soft = labels.ndim == 2  # a row of probabilities for each sample
        if weights is None or (are_soft and self.weigh == "classes"):
            return len(labels)
        sample_weights = labels @ weights if are_soft else weights[labels]
        total_weight = float(sample_weights.sum())
        return total_weight if total_weight != 0 else len(labels)

    def for_labels(self, labels: np.ndarray, size: int) -> Loss:
        """Return the loss with "balanced" class weights replaced by numbers.

        Args:
            labels: All the training labels, as class numbers or soft labels.
            size: The number of classes.

        Returns:
            A copy in which every class that has samples gets the same total weight, or this loss itself if its weights
            are not "balanced".
        """
        if self.class_weights != "balanced":
            return self
        class_sizes = np.bincount(labels, minlength=size) if labels.ndim == 1 else labels.sum(axis=0)
        mean_class_size = len(labels) / np.count_nonzero(class_sizes)
        weights = mean_class_size / class_sizes.clip(min=1)
        # With "samples", a weight multiplies the whole loss of its class's samples. It does not multiply that class's
        # smoothing term in other samples, which would pull them all towards a rare class.
        return replace(self, class_weights=tuple(weights), weigh="samples")

    def unweighted(self) -> tuple[Loss, np.ndarray | None]:
        """Separate the loss from its class weights, for validation.

        Returns:
            A cross-entropy with the same smoothing but no weights, and the weight of each class or None.
        """
        return CrossEntropy(self.label_smoothing), self._weights_as_array()

    def between(self, output: Symbol, target: Symbol) -> Symbol:
        """Return each sample's cross-entropy, against class numbers or probabilities.

        An output of (classes, height, width) or the like has a loss at each place, and these are averaged. With class
        weights, the losses are divided by the batch's mean weight.
        """
        if not output.shape or output.shape[0] < 2:
            raise ShapeError(f"cross-entropy needs two classes or more along axis 1, but the output is {output.shape}")
        are_probabilities = math.prod(target.shape) == math.prod(output.shape)
        truth = like(output, target) if are_probabilities else one_hot(target, output.shape)
        smoothed = truth
        if self.label_smoothing:
            smoothed = truth * (1 - self.label_smoothing) + self.label_smoothing / output.shape[0]
        terms = smoothed * LogSoftmax()(output)
        weights = self._weights_as_array()
        if weights is None:
            return terms.sum() * (-output.shape[0] / math.prod(output.shape))
        weights = weights.reshape(-1, *[1] * (len(output.shape) - 1))
        sample_weights = (truth * weights).sum(1)
        weighted = terms * (sample_weights if self.weigh == "samples" else weights)
        mean_weight = sample_weights.sum().mean(0)
        return -weighted.sum() / where(mean_weight > 0, mean_weight, 1)

    def record(self, tape: Tape, values: Mapping[str, Value], **common: object) -> None:
        """Record the kernel call that writes each sample's cross-entropy and the gradient of the logits.

        Args:
            tape: The tape to record on.
            values: The logits as "output", and a probability for each class as "target".
            **common: The arguments that every loss kernel takes: `losses` (the buffer for each sample's loss), `scale`
                (a factor of the gradient) and `samples` (the batch size).
        """
        weights = self._weights_as_array()
        tape.call(
            "CrossEntropy",
            weights=None if weights is None else as_float32(weights),
            smoothing=self.label_smoothing,
            by_sample=self.weigh == "samples",  # weigh a sample's whole loss, and not each class's term
            **operands(tape, values),
            **common,
        )


@dataclass(frozen=True)
class MeanSquaredError(CallableLoss, flag="mse"):
    """A loss for regression: the mean of `((output - target) / scale) ** 2`.

    A label has the shape of the output. A class number stands for a one-hot target.

    Args:
        scale: The positive numbers that the differences are divided by, as one for each output or one for all. They
            make outputs in different units count alike. By default nothing is divided.

    Raises:
        ArgumentError: `scale` is not a sequence of positive numbers.

    Example:
        >>> model = tipe.Model([nn.Dense(2)], input_shape=(4,))
        >>> trainer = tipe.Trainer(model, loss=tipe.MeanSquaredError(scale=(1, 100)))
        >>> trainer.step(np.ones((1, 4), np.float32), [[0.5, 250.0]]) > 0
        True
    """

    scale: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        """Check that each number in `scale`, which the outputs' errors are divided by, is positive."""
        conform(self)  # converts each field to its annotated type, or raises
        for scale in self.scale or ():
            check_float("each scale", scale, SMALLEST_SCALE)

    def checked(self, labels: ArrayLike, shape: Shape) -> np.ndarray:
        """Check that the scales and the labels fit the output, and return the labels.

        Args:
            labels: For each sample, a class number or as many numbers as the output has.
            shape: The shape of the network's first output, for one sample.

        Returns:
            Class numbers (int64), or one flat row (float32) for each sample.

        Raises:
            ArgumentError: `scale`, which the errors are divided by, has neither one number nor one for each output.
        """
        size = math.prod(shape)
        if self.scale is not None and len(self.scale) not in (1, size):
            raise ArgumentError(f"expected one scale or {size}, found {len(self.scale)}")
        return super().checked(labels, shape)  # checks that the labels fit the shape and are finite

    def between(self, output: Symbol, target: Symbol) -> Symbol:
        """Return each sample's mean squared error."""
        error = output - like(output, target)
        if self.scale is not None:
            error = error.reshape(-1) / np.array(self.scale)
        return (error**2).mean()

    def record(self, tape: Tape, values: Mapping[str, Value], **common: object) -> None:
        """Record the kernel call that writes each sample's mean squared error and the gradient of the output.

        Args:
            tape: The tape to record on.
            values: The "output" and its "target".
            **common: The arguments that every loss kernel takes: `losses` (the buffer for each sample's loss), `scale`
                (a factor of the gradient) and `samples` (the batch size).
        """
        # `self.scale`, unlike the `scale` in `common`, has the numbers that the errors are divided by. The kernel
        # multiplies each error by its weight before squaring it.
        weights = None
        if self.scale is not None:
            weights = as_float32(np.broadcast_to(1 / np.array(self.scale), values["output"].size))
        tape.call("ElementLoss", term="SquaredError", weights=weights, **operands(tape, values), **common)


@dataclass(frozen=True)
class BinaryCrossEntropy(CallableLoss, flag="bce"):
    """A loss for multi-label classification: the mean cross-entropy of each output's sigmoid against its target.

    It works on logits, like PyTorch's `BCEWithLogitsLoss`. If the model ends in a Sigmoid, the loss is computed on that
    layer's input. A target lies in [0, 1]. A target of -1 marks an unknown label, which adds no loss.

    Example:
        >>> model = tipe.Model([nn.Dense(3), nn.Sigmoid()], input_shape=(4,))
        >>> trainer = tipe.Trainer(model, loss=tipe.BinaryCrossEntropy())
        >>> trainer.step(np.ones((2, 4), np.float32), [[1, 0, 1], [0, -1, 1]]) > 0
        True
    """

    under: ClassVar = ("Sigmoid",)

    def checked(self, labels: ArrayLike, shape: Shape) -> np.ndarray:
        """Check that every target lies in [0, 1] or is -1 for unknown, and return the labels.

        Args:
            labels: For each sample, a class number or a target for each output.
            shape: The shape of the network's first output, for one sample.

        Returns:
            Class numbers (int64), or one flat row (float32) for each sample.

        Raises:
            DataError: A target is out of range. That includes -1 if there are 8 samples or more and no target is 0,
                because -1 then probably means "no" rather than "unknown".
        """
        targets = super().checked(labels, shape)  # checks that the labels fit the shape and are finite
        if targets.ndim == 1:  # class numbers, which are already checked
            return targets
        allows_unknown = len(targets) < FEWEST_SAMPLES_TO_EXPECT_A_ZERO or (targets == 0).any()
        known = targets[targets != UNKNOWN] if allows_unknown else targets
        if known.min(initial=0) < 0 or known.max(initial=0) > 1:
            raise DataError(f"binary targets must lie in [0, 1], but run from {targets.min():g} to {targets.max():g}")
        return targets

    def between(self, output: Symbol, target: Symbol) -> Symbol:
        """Return each sample's mean binary cross-entropy."""
        target = like(output, target)
        terms = output.then(Softplus(), name=output.net.title("softplus")) - output * target
        return (terms * (target != UNKNOWN)).mean()

    def record(self, tape: Tape, values: Mapping[str, Value], **common: object) -> None:
        """Record the kernel call that writes each sample's binary cross-entropy and the gradient of the logits.

        Args:
            tape: The tape to record on.
            values: The logits as "output", and their "target".
            **common: The arguments that every loss kernel takes: `losses` (the buffer for each sample's loss), `scale`
                (a factor of the gradient) and `samples` (the batch size).
        """
        tape.call("ElementLoss", term="BinaryCrossEntropy", **operands(tape, values), **common)


@dataclass(frozen=True)
class L1(CallableLoss, flag="l1"):
    """A loss for regression: the mean of `abs(output - target)`. Outliers sway it less than the squared error.

    Example:
        >>> tipe.grad(lambda output, target: tipe.L1()(output, target), [[1.0, 5.0]], [[2.0, 2.0]])[0]
        2.0
    """

    has_kernel: ClassVar = False

    def between(self, output: Symbol, target: Symbol) -> Symbol:
        """Return each sample's mean absolute error."""
        return abs(output - like(output, target)).mean()


@dataclass(frozen=True)
class Huber(CallableLoss, flag="huber"):
    """A loss for regression that is quadratic for small errors and linear for large ones, like PyTorch's `HuberLoss`.

    It is the mean of `error**2 / 2` where `abs(error) < delta`, and of `delta * (abs(error) - delta / 2)` elsewhere.

    Args:
        delta: The size of an error at which the loss turns linear.

    Example:
        >>> tipe.grad(lambda output, target: tipe.Huber()(output, target), [[1.0, 5.0]], [[2.0, 2.0]])[0]
        1.5
    """

    has_kernel: ClassVar = False

    delta: float = 1.0

    def __post_init__(self) -> None:
        """Check that `delta` is a positive number."""
        conform(self)
        check_float("delta", self.delta, ends="()")

    def between(self, output: Symbol, target: Symbol) -> Symbol:
        """Return each sample's mean Huber loss."""
        error = abs(output - like(output, target))
        inner = error.minimum(self.delta)
        return (inner * (error - inner / 2)).mean()
