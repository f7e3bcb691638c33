"""Chooses the loss for a network with any number of inputs and outputs, and evaluates it on any source of batches.

A task knows one output and its labels. So each output is judged alone, as a *tail*: a small network that takes that
output's logits, and has only the softmax or sigmoid that follows them.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tipe.data.arrays import as_array, as_images
from tipe.data.batches import Arrays, Batches, Unpacker, checked_arrays, is_list_of_batches
from tipe.data.dataset import Dataset
from tipe.engine import SWEEP_BATCH
from tipe.engine.plan import Job
from tipe.errors import ArgumentError, DataError, ShapeError, check_type
from tipe.evaluation import Evaluation, LossEvaluation
from tipe.graph import Shape, nodes_needed_for
from tipe.graph.ends import ending_at
from tipe.network import Network
from tipe.nn.formula import Combined, Formula, as_loss
from tipe.ops import Builder
from tipe.ops.loss import Loss
from tipe.ops.movement import Reshape
from tipe.tasks.guess import task_of_output
from tipe.tasks.task import Task

OneLoss: TypeAlias = Loss | Callable[..., Any] | None  # None stands for the default of the output's task
LossArgument: TypeAlias = OneLoss | Sequence[OneLoss]


class Tail(NamedTuple):
    """The `network` that takes the tensor named `logits`, and gives one of another network's outputs."""

    network: Network
    logits: str


def tail_of(network: Network, number: int) -> Tail:
    """Return the tail of a network's output of that `number`. That of the first output keeps the task and classes."""
    graph = network.graph
    output = graph.outputs[number]
    logits = ending_at(output, graph.nodes, network.shapes).logits
    builder = Builder()
    builder.input(logits, network.shapes[logits])
    for node in nodes_needed_for(graph.nodes, [output], given=[logits]):
        builder.node(node)
    result = builder.add(Reshape(network.shapes[output]), output, name="output")  # so that there is a node
    details = {} if number else {"task": graph.task, "classes": graph.classes}
    return Tail(Network(builder.finish([result], **details)), logits)


def is_group(value: object, count: int) -> bool:
    """Return whether a value is a list with an array for each of `count` inputs or outputs, where there are several."""
    if count < 2 or not isinstance(value, tuple | list) or len(value) != count:
        return False
    return not any(map(np.isscalar, value))


def unpacker_for(network: Network) -> Unpacker:
    """Return a function from a user's batch to a flat list of arrays: one for each input, and then the labels."""
    input_count = len(network.graph.inputs)
    output_count = len(network.graph.outputs)

    def unpack(batch: Any) -> Arrays:
        parts = list(batch) if isinstance(batch, tuple | list) else [batch]
        if parts and is_group(parts[-1], output_count) and len(parts) > 1:
            parts[-1:] = parts[-1]
        if parts and is_group(parts[0], input_count):
            parts[:1] = parts[0]
        if len(parts) - input_count not in (1, output_count):
            raise DataError(
                f"expected (inputs, labels) for a model of {input_count} input(s) and {output_count} output(s), "
                f"but found {len(parts)} part(s). To train without labels, give the trainer an objective="
            )
        if len(parts) == 2 and len(as_images(parts[0])) != len(as_array(parts[1], "labels")):
            raise DataError(f"there are {len(parts[0]):,} images but {len(parts[1]):,} labels")
        return checked_arrays(parts)

    return unpack


def own_target_shape(labels: np.ndarray, output_shape: Shape) -> Shape | None:
    """Return the shape of one label, or None if the labels are class numbers or have as many values as the output."""
    size = math.prod(output_shape)
    if math.prod(labels.shape[1:]) == size:
        return None
    if labels.ndim == 1 and (labels.dtype.kind != "f" or np.isin(labels, np.arange(size)).all()):
        return None
    return labels.shape[1:]


def is_one_to_one(network: Network, data: object, loss: LossArgument) -> bool:
    """Return whether data is a Dataset or (images, labels), for a network's one input and its first output's task."""
    if len(network.graph.inputs) > 1 or isinstance(loss, tuple | list | Combined):
        return False
    if isinstance(data, Dataset):
        labels = data.labels
    elif isinstance(data, tuple | list) and len(data) == 2 and not is_list_of_batches(data):
        if is_group(data[1], len(network.graph.outputs)):
            return False
        labels = as_array(data[1], "labels")
    else:
        return False
    if isinstance(loss, Formula):
        return loss.target_shape is None
    is_function = callable(loss) and not isinstance(loss, Loss)
    return (
        not is_function or not isinstance(labels, np.ndarray) or own_target_shape(labels, network.output_shape) is None
    )


def task_of_labels(network: Network, number: int, labels: np.ndarray, loss: Loss | None) -> Task:
    """Return the task of a network's output of that `number`, given some of its labels and any loss for them."""
    return task_of_output(tail_of(network, number).network, labels, loss)


def adopt_task(network: Network, labels: np.ndarray, loss: Loss, classes: tuple[str, ...] | None) -> None:
    """Give a network that is about to be trained on batches the task of its first output, and the data's `classes`."""
    first_loss = loss.losses[0] if isinstance(loss, Combined) else loss
    if isinstance(first_loss, Formula) and first_loss.target_shape is not None:
        return
    task = task_of_labels(network, 0, labels, first_loss)
    with contextlib.suppress(ShapeError):  # a task may ask more of a whole network, such as that it take one image
        count = task.bind(network).count
        network.graph.task = task.name
        if classes and len(classes) == count and not network.graph.classes:
            network.graph.classes = classes
    if classes and network.graph.classes not in (None, classes):
        raise DataError(f"the data has the classes {classes!r:.200}, but the model has {network.graph.classes!r:.200}")


def loss_for(network: Network, loss: LossArgument, weights: Sequence[float] | None, labels: Arrays | None) -> Loss:
    """Return the loss that a user's arguments stand for.

    Args:
        network: The network.
        loss: A loss, a function, or None for the default; or a list of these, with one for each output.
        weights: What each output's loss is multiplied by.
        labels: Some labels for the first output, or for each. A default, and a function's target, go by them. Without
            them, every loss must be given, and a function gets a target of its output's shape.
    """
    if isinstance(loss, Combined):
        return loss
    check_type("loss_weights", weights, tuple | list | None, "a list with a number for each output")
    shapes = [network.shapes[name] for name in network.graph.outputs]
    is_combined = isinstance(loss, tuple | list) or weights is not None or len(labels or ()) > 1
    arguments = list(loss) if isinstance(loss, tuple | list) else [loss] * (len(shapes) if is_combined else 1)
    if is_combined and len(arguments) != len(shapes):
        raise ArgumentError(f"the model has {len(shapes)} output(s), but loss has {len(arguments)} entries")
    if labels and len(labels) != len(arguments):
        raise DataError(f"expected labels for each of the {len(arguments)} outputs, found {len(labels)} array(s)")

    losses = []
    for number, argument in enumerate(arguments):
        if argument is None:
            assert labels
            losses.append(task_of_labels(network, number, labels[number], None).objective.default_loss())
        else:
            losses.append(
                as_loss(argument, shapes[number], own_target_shape(labels[number], shapes[number]) if labels else None)
            )
    if not is_combined:
        return losses[0]
    return Combined(tuple(losses), tuple(weights or [1] * len(losses)), tuple(shapes))  # type: ignore[arg-type]


def evaluate(
    network: Network, batches: Batches, loss: LossArgument, weights: Sequence[float] | None = None
) -> Evaluation:
    """Return a network's evaluation on a source of batches. The inputs are not kept, but the outputs and labels are.

    `loss` and `weights` are as for `loss_for`. With labels for several outputs, the result holds one for each.
    """
    input_count = len(network.graph.inputs)
    tails = [tail_of(network, number) for number in range(len(network.graph.outputs))]
    all_logits = []
    all_labels = []
    for _, _, arrays in batches.epoch(0, 0, SWEEP_BATCH, None):
        inputs = network.arrays_of(tuple(arrays[:input_count]))
        names = tuple(tail.logits for tail in tails[: len(arrays) - input_count])
        all_logits.append(network.outputs(names, len(inputs[0]), functools.partial(network.batch, inputs)))
        all_labels.append(arrays[input_count:])
    logits = [np.concatenate(pieces) for pieces in zip(*all_logits, strict=True)]
    labels = [np.concatenate(pieces) for pieces in zip(*all_labels, strict=True)]

    chosen = loss_for(network, loss, weights, labels)
    if not isinstance(chosen, Combined):
        return evaluate_output(tails[0].network, logits[0], labels[0], chosen, batches.classes)
    results = [
        evaluate_output(tails[number].network, logits[number], labels[number], output_loss, None)
        for number, output_loss in enumerate(chosen.losses)
    ]
    losses = np.dot(chosen.weights, [result.losses for result in results])
    metrics: dict[str, float] = {}
    for output, result in zip(output_names(network), results, strict=True):
        metrics |= {f"{output}.{name}": value for name, value in result.metrics.items()}
    return LossEvaluation.of(losses, metrics, results)


def output_names(network: Network) -> list[str]:
    """Return a name for each of a network's outputs: its layer's or, if two are the same, "output1" and so on."""
    names = list(network.graph.outputs)
    return names if len(set(names)) == len(names) else [f"output{number}" for number in range(1, len(names) + 1)]


def evaluate_output(
    tail: Network, logits: np.ndarray, labels: np.ndarray, loss: Loss, classes: tuple[str, ...] | None
) -> Evaluation:
    """Return the evaluation of one output, from its `logits` for all the samples.

    A target that is not in the output's shape belongs to no task, so it has only a loss.
    """
    if not isinstance(loss, Formula) or loss.target_shape is None:
        feed = task_of_output(tail, labels, loss).feed(tail, Dataset(logits, labels, classes), loss.unweighted()[0])
        return feed.evaluation(feed.measure(range(len(feed))))
    targets = loss.checked(labels, tail.output_shape)
    sweep = tail.engine.sweep(Job((), loss), range(len(logits)), lambda rows: [logits[rows], targets[rows]])
    return LossEvaluation.of(np.concatenate([plan.losses.copy() for _, plan in sweep]), {})
