"""The one place where a task is guessed, from a network, from labels, or from both.

A task that is always named, by its user or by a layout of its own, needs no line here.
"""

import math
import re

import numpy as np

from tipe.data.dataset import Dataset
from tipe.data.labels.masks.dataset import IGNORED
from tipe.data.labels.values import RawLabels, are_whole, is_one_hot
from tipe.errors import DataError, one_of
from tipe.graph.ends import gives_image, unit_nodes
from tipe.network import Network
from tipe.ops.loss import LOSSES, Loss, are_distributions
from tipe.tasks.base import TASKS, Task
from tipe.tasks.classify import Classify
from tipe.tasks.detect import Detect
from tipe.tasks.multilabel import Multilabel
from tipe.tasks.regress import Regress
from tipe.tasks.segment import Segment

BY_LABELS = (Classify, Multilabel, Regress)  # which read the same kinds of source, so that the labels must decide
FEW_VALUES = 20  # whole numbers of no more kinds than this are classes, wherever they start
# Words in the heading of a column that say what its whole numbers are.
CLASS_WORDS = {"label", "class", "classid", "category", "id", "digit", "species", "type", "kind"}
MEASURE_WORDS = {"count", "counts", "n", "total", "amount", "quantity", "age", "weight", "length", "area", "angle"}


def task_named(name: object) -> type[Task]:
    return TASKS[one_of("task", name, TASKS)]


def task_of_network(network: Network) -> type[Task]:
    """The task that it states, or else the one that its last layers suggest."""
    graph = network.graph
    if graph.task:
        return TASKS[graph.task]
    if graph.raw_outputs != graph.outputs:
        return Detect
    if unit_nodes(graph) or network.output_size == 1:
        return task_of_targets(network)
    if gives_image(graph, network.shapes):  # with its input's channels it is more likely to restore pictures
        classes = network.output_shape[0]
        return Segment if classes != network.input_shape[0] and 1 < classes <= IGNORED else Classify
    return Classify


def task_of_targets(network: Network) -> type[Task]:
    """For a network that is known not to be a classifier."""
    return Multilabel if network.ending.op == "Sigmoid" else Regress


def task_of_loss(loss: Loss | None) -> type[Task] | None:
    """The one that it is the default of."""
    return next((task for task in TASKS.values() if type(loss) is LOSSES[task.losses[0]]), None)


def task_before_reading(network: Network | None, loss: Loss | None) -> type[Task] | None:
    """The task that a trained network or a loss leaves no doubt of, whatever the labels."""
    known = [task_of_loss(loss), TASKS.get(network.graph.task or "") if network else None]
    return next((task for task in known if task and task not in BY_LABELS), None)


def task_of_values(labels: np.ndarray) -> type[Task]:
    if labels.ndim == 1:
        return Regress if labels.dtype.kind == "f" else Classify
    rows = labels.reshape(len(labels), -1)
    if rows.shape[1] > 1 and are_distributions(rows).all():
        return Classify
    return Multilabel if ((rows == 0) | (rows == 1)).all() else Regress


def task_of_labels(
    raw: RawLabels, network: Network | None, loss: Loss | None, is_open: bool
) -> tuple[type[Task], bool]:
    """The task to read labels for, and whether they leave no doubt of it.

    Those that could be read either way are read as a trained `network`'s were. A run `is_open` to any task if it is
    still to choose its network and its loss.
    """
    labels, classes, trained = raw.arrays[0], raw.first.classes, task_of_network(network) if network else None
    are_masks = labels.dtype.kind in "biu" and labels.ndim > 2 and labels.shape[-2:] == raw.first.images.shape[2:]
    if are_masks and labels[0].size == math.prod(labels.shape[-2:]) and (is_open or (trained is Segment and not loss)):
        return Segment, True
    if network and network.graph.task and trained in (Multilabel, Regress):
        names = classes or (np.unique(labels) if labels.dtype.kind == "U" else ())
        are_numbers = all(str(name).replace(".", "").removeprefix("-").isdecimal() for name in names)
        are_flags = labels.shape[1:] == (network.output_size,) and np.isin(labels, (0, 1)).all()
        if raw.columns or (are_numbers if trained is Regress else are_flags):
            return trained, True
    if raw.columns:
        several = Multilabel if raw.columns[0].dtype.kind == "i" else Regress
        return Classify if all(map(is_one_hot, raw.columns)) else several, True
    if classes or labels.dtype.kind == "U" or all(map(is_one_hot, raw.arrays)):
        return Classify, True
    if not all(map(are_whole, raw.arrays)):
        return Regress if labels.ndim == 1 else task_of_values(labels), False
    return task_of_whole_numbers(raw, network, loss)


def task_of_whole_numbers(raw: RawLabels, network: Network | None, loss: Loss | None) -> tuple[type[Task], bool]:
    """Tell class numbers from measurements, by their column's heading and their values, or else ask."""
    values = np.unique(np.concatenate(raw.arrays))
    heading = raw.first.columns.target[0] if raw.first.columns and raw.first.columns.target else ""
    words = set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", heading).lower()))
    if network and {f"{value:g}" for value in values} <= set(network.graph.classes or ()):
        return Classify, True
    if words & CLASS_WORDS or task_of_loss(loss) is Classify:
        return Classify, True
    if words & MEASURE_WORDS and len(values) > 2:
        return Regress, True
    count_up = values[0] in (0, 1) and values[-1] < 1.1 * len(values)  # as the classes of stored arrays do
    if len(values) <= FEW_VALUES or (count_up and not heading):
        return Classify, True
    if task_of_loss(loss) is Regress or any(array.dtype.kind == "f" for array in raw.arrays):
        return Regress, False
    place = f"the column {heading!r} of {raw.first.source}" if heading else raw.first.source
    raise DataError(
        f"the labels in {place} are {len(values):,} different whole numbers, from {values[0]:g} to {values[-1]:g}. "
        "If they are counts or measurements, give --task regress; if each stands for a class, give --task classify"
    )


def task_for(data: Dataset, network: Network | None = None, loss: Loss | None = None) -> type[Task]:
    """The task of a data set that has been read: for a `network`, or for one that is still to be built."""
    stated = task_named(data.task) if data.task else Classify if data.classes and data.labels.ndim == 1 else None
    if stated and (stated is not Classify or not network or network.output_size > 1):
        return stated
    size, plane = math.prod(data.labels.shape[1:]), data.shape[1:]
    outputs, known = (network.output_size, task_of_network(network)) if network else (size, Classify)
    if size == 1 and outputs > 1:
        return Classify
    are_masks = data.labels.shape[1:] == plane and (loss is None or task_of_loss(loss) is Segment)
    if are_masks and (known is Segment or (known is Classify and outputs > math.prod(plane) > 1)):
        return Segment
    if known is Segment:  # which its shape alone may have suggested
        known = Classify
    if (suggested := task_of_loss(loss)) and (known is Classify or outputs == 1):  # as any untrained network is
        return suggested
    return task_of_values(data.labels) if known is Classify else known
