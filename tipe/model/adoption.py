"""What a model takes from the data that it is about to be trained on."""

import contextlib
import json

import numpy as np

from tipe.dataset import Dataset
from tipe.model import Model, layout
from tipe.model.feed import Feed
from tipe.ops.loss import Loss
from tipe.readers.parts import Columns
from tipe.support.records import convert
from tipe.tasks import task_for

TRAINED_ON = "trained_on"  # metadata: the keys of some of the training images, in hexadecimal
COLUMNS = "columns"  # metadata: those of the table that it was trained on, as JSON
IGNORE = "masks_ignore"  # metadata: the `ignore` with which its masks were read
REMEMBERED = 64  # so many that a test part cannot miss them all by chance
PROBED = 64  # images on which a task may try the model


def adopt(model: Model, data: Dataset, loss: Loss | None, is_new: bool) -> tuple[Feed, Loss]:
    """Give the model the data's task, classes and preparation. Returns the data's feed, and the loss to train with.

    In a new run, the task may add the last layers that it needs. It does not if the user has chosen the loss and the
    data names no task: they have then built the model for that loss.
    """
    graph, before = model._graph, model._graph.details
    task = model._task(task_for(data, loss, model._output_size, model.task))
    adapts = is_new and (loss is None or data.task == task.name)
    loss = loss or task.loss
    try:
        graph.preparation = layout.preparation_for(graph, model.preparation, data, task.name == "segment")
        if data.classes and not set(data.classes) <= set(graph.classes or ()):
            graph.classes = data.classes if len(data.classes) == task.count else None
        feed = model._feed(data, task, loss)
        loss._target(task.shape)  # which refuses an output that the loss cannot take
    except BaseException:
        vars(graph).update(before)
        raise
    graph.task = task.name
    graph.metadata.pop(layout.FORMER_PREPARATION, None)
    if data._keys is not None:
        graph.metadata[TRAINED_ON] = np.unique(data._keys)[:REMEMBERED].astype(">u4").tobytes().hex()
    graph.metadata.pop(COLUMNS, None)
    if data._columns:
        graph.metadata[COLUMNS] = json.dumps(Columns(*data._columns)._asdict())
    graph.metadata.pop(IGNORE, None)
    if data._ignore:
        graph.metadata[IGNORE] = data._ignore
    if adapts:
        loss = task.training_loss(loss, feed.labels)
        adapted = task.adapted(
            feed.labels, lambda: model._runner.first_output(min(len(data), PROBED), feed.images.read)
        )
        if adapted is not graph:
            model._hold(adapted)
            feed = model._feed(data, model._task(), loss)
    return feed, loss._for(feed.labels, task.size)


def has_seen(model: Model, data: Dataset) -> float:
    """The share of the training images that the model remembers which are in `data`."""
    text = model._graph.metadata.get(TRAINED_ON, "")
    remembered = {text[start : start + 8] for start in range(0, len(text), 8)}
    if data._keys is None or not remembered:
        return 0
    return len(remembered & {f"{key:08x}" for key in data._keys.tolist()}) / len(remembered)


def columns_of(model: Model) -> Columns | None:
    """So that `eval` reads and splits a table as training did."""
    with contextlib.suppress(KeyError, ValueError, TypeError):  # another program's metadata may use the name
        found = json.loads(model._graph.metadata[COLUMNS])
        return Columns(convert(found["target"], tuple[str, ...]), convert(found["group"], str | None))
    return None
