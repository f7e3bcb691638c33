"""The base class of losses. A loss records kernel calls as an op does, but belongs to a run and not to a graph.

Labels are what the user gives, such as class numbers. Targets are what a loss's kernel reads, such as one-hot rows.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from tipe.data.arrays import as_array, as_targets, class_numbers, dense_targets
from tipe.errors import DataError, ShapeError
from tipe.graph import Graph, Shape
from tipe.graph.ends import ending_of
from tipe.ops.tape import Tape, Value
from tipe.support.records import conform

Targets = dict[str, np.ndarray]  # by name; each array has one flat row for each sample
LOSSES: dict[str, type["Loss"]] = {}  # by the name that `--loss` takes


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
            labels: For each sample, a class number or as many numbers as the output has. uint8 images are divided by
                255.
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
        targets = as_targets(labels).reshape(len(labels), size)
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


@dataclass(frozen=True)
class ObjectiveMean(Loss):
    """The loss of a user's objective, whose graph computes it: the mean of that graph's first output.

    Attributes:
        name: The objective's name. A checkpoint holds no more of it, since it is code.
    """

    name: str

    def __post_init__(self) -> None:
        """Convert each field to its annotated type, or raise ArgumentError."""
        conform(self)

    def target_shapes(self, shape: Shape) -> dict[str, Shape]:
        """Return no targets, since all the arrays of a batch are inputs of the objective's graph."""
        return {}


def operands(tape: Tape, values: Mapping[str, Value], target: str = "target") -> dict[str, object]:
    """Return the arguments of a loss kernel that compares `values["output"]` with `values[target]`.

    `values` are tensors by their role in the loss, and a tensor's `data` is its buffer. `dx` is a new buffer on the
    `tape` for the kernel to write the output's gradient to, or None if none is needed. `size` is for one sample.
    """
    output = values["output"]
    return {"x": output.data, "targets": values[target].data, "dx": tape.gradient(output), "size": output.size}
