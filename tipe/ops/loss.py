"""Loss functions. A loss records kernel calls as an op does, but belongs to a training run and not to a graph.

Labels are what the user gives, such as class numbers. Targets are what a loss's kernel reads, such as one-hot rows.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from tipe.data.arrays import UNKNOWN, are_distributions, as_array, as_float32, class_numbers, dense_targets
from tipe.errors import ArgumentError, DataError, ShapeError, check_choice, check_float
from tipe.graph import Graph, Shape
from tipe.graph.ends import ending_of
from tipe.ops.tape import Tape, Value
from tipe.support.records import conform

Targets = dict[str, np.ndarray]  # by name; each array has one flat row for each sample
LOSSES: dict[str, type["Loss"]] = {}  # by the name that `--loss` takes

SMALLEST_SCALE = 1e-30  # of an output in `MeanSquaredError`, which divides by it
# Binary labels with no 0 among this many samples are taken to be coded as -1 and 1, and not to have unknown ones.
FEWEST_SAMPLES_TO_EXPECT_A_ZERO = 8


class Loss:
    """The base class of what `Trainer` and `Model.evaluate` take as their `loss`.

    A loss reads tensors of the network, and targets, each under a name. By default it reads the network's first output
    as "output", and one array of the same shape as "target".

    Attributes:
        under: The names of final ops, such as "Softmax", that the loss includes. If a network ends in one, the loss
            reads that op's input, the logits.
    """

    under: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, flag: str | None = None) -> None:
        """Register the subclass in `LOSSES` under `flag`, which is its name for `--loss`, if it has one."""
        if flag:
            LOSSES[flag] = cls

    def outputs(self, graph: Graph, shapes: dict[str, Shape]) -> dict[str, str]:
        """Return which of a network's tensors the loss is computed on.

        `self.under` names the final ops, such as "Softmax", that the loss computes itself. If the network ends in one,
        the loss reads the logits that go into it. Otherwise it reads the first output, which for a detector is the
        first of the maps that its boxes are decoded from.

        Args:
            graph: The network.
            shapes: The shape of each of its tensors, by name.

        Returns:
            The name of each such tensor in the graph, by its role in the loss. Here the only role is "output".
        """
        ending = ending_of(graph, shapes)
        if ending.op in self.under:
            return {"output": ending.logits}
        return {"output": graph.raw_outputs[0]}

    def target_shapes(self, shape: Shape) -> dict[str, Shape]:
        """Return the shapes of the targets that the loss needs.

        Args:
            shape: The shape of the network's first output, for one sample.

        Returns:
            Each target's shape for one sample, by name.
        """
        return {"target": shape}

    def checked(self, labels: ArrayLike, shape: Shape) -> np.ndarray:
        """Check a user's labels, and return them in the form that the other methods take.

        Args:
            labels: For each sample, a class number or as many numbers as the output has.
            shape: The shape of the network's first output, for one sample.

        Returns:
            Class numbers (int64), or one flat row (float32) for each sample.

        Raises:
            ShapeError: The labels do not fit the output.
            DataError: A class number is out of range, or a value is not a finite number.
        """
        labels = as_array(labels, "labels")
        size = math.prod(shape)
        # With a single output, one number for each sample is the target itself and not a class.
        if labels.ndim == 1 and size > 1:
            return class_numbers(labels, size)
        if math.prod(labels.shape[1:]) != size:
            raise ShapeError(f"expected a class number or {shape} numbers for each sample, found {labels.shape[1:]}")
        targets = as_float32(labels).reshape(len(labels), size)
        if not np.isfinite(targets).all():
            first_bad_sample = np.argwhere(~np.isfinite(targets))[0, 0]
            raise DataError(f"the target of sample {first_bad_sample} is NaN or infinite")
        return targets

    def targets(self, labels: np.ndarray, size: int) -> Targets:
        """Return the arrays that the kernel reads for some labels. Class numbers become one-hot rows.

        Args:
            labels: A class number or a flat row of floats for each sample, as `checked` returns them.
            size: The number of elements in the network's first output, for one sample.

        Returns:
            Each target by name, with one flat row for each sample.
        """
        return {"target": dense_targets(labels, size)}

    def mass(self, labels: np.ndarray) -> float:
        """Return the number that the sum of the samples' losses is divided by, to give their mean.

        A loss with class weights overrides this, to give the samples' total weight.

        Args:
            labels: The samples' labels, as `checked` returns them.

        Returns:
            By default, the number of samples.
        """
        return len(labels)

    def for_labels(self, labels: np.ndarray, size: int) -> "Loss":
        """Return the loss with any settings that depend on the training labels worked out.

        `CrossEntropy` overrides this, to turn "balanced" class weights into numbers.

        Args:
            labels: All the training labels, as `checked` returns them.
            size: The number of elements in the network's first output, for one sample.

        Returns:
            By default, this loss itself.
        """
        return self

    def unweighted(self) -> tuple["Loss", np.ndarray | None]:
        """Separate the loss from its class weights, for validation.

        By default a loss has no class weights, and is returned as it is.

        Returns:
            The loss without weights, and the weight of each class or None. Validation applies the weights to its
            metric instead.
        """
        return self, None

    def formula(self, shapes: dict[str, Shape]) -> Graph | None:
        """Return a graph that computes the loss, for a loss that has no kernel of its own.

        Args:
            shapes: The shape of each output and target, by the loss's name for it. These are the graph's inputs.

        Returns:
            A graph whose output is averaged to give the loss, or by default None.
        """
        return None

    def record(self, tape: Tape, values: Mapping[str, Value], **common: object) -> None:
        """Record the kernel call that writes each sample's loss and the gradients of the outputs.

        By default a sample's loss is the mean of the elements of "output". That suits a loss which is defined by a
        graph, its `formula`: "output" is then that graph's result.

        Args:
            tape: The tape to record on.
            values: The outputs and the targets, by the loss's names for them.
            **common: The arguments that every loss kernel takes: `losses` (the buffer for each sample's loss), `scale`
                (a factor of the gradient) and `samples` (the batch size).
        """
        # The kernel averages a `term` of each element and its target. "Itself" is the element unchanged. It ignores the
        # target, so the output is passed in its place.
        tape.call("ElementLoss", term="Itself", **operands(tape, values, target="output"), **common)


def operands(tape: Tape, values: Mapping[str, Value], target: str = "target") -> dict[str, object]:
    """Return the arguments of a loss kernel that compares `values["output"]` with `values[target]`.

    `values` are tensors by their role in the loss, and a tensor's `data` is its buffer. `dx` is a new buffer on the
    `tape` for the kernel to write the output's gradient to, or None if none is needed. `size` is for one sample.
    """
    output = values["output"]
    return {"x": output.data, "targets": values[target].data, "dx": tape.gradient(output), "size": output.size}


@dataclass(frozen=True)
class CrossEntropy(Loss, flag="cross-entropy"):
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
class MeanSquaredError(Loss, flag="mse"):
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
class BinaryCrossEntropy(Loss, flag="bce"):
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

    def record(self, tape: Tape, values: Mapping[str, Value], **common: object) -> None:
        """Record the kernel call that writes each sample's binary cross-entropy and the gradient of the logits.

        Args:
            tape: The tape to record on.
            values: The logits as "output", and their "target".
            **common: The arguments that every loss kernel takes: `losses` (the buffer for each sample's loss), `scale`
                (a factor of the gradient) and `samples` (the batch size).
        """
        tape.call("ElementLoss", term="BinaryCrossEntropy", **operands(tape, values), **common)
