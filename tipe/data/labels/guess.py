"""Guesses from a source's labels which task they are for, where the user has not said."""

import math
import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tipe.data.arrays import FEWEST_FLAT_PIXELS, are_distributions, is_byte_image
from tipe.data.dataset import Dataset
from tipe.data.labels.kinds import LABELS, labels_for
from tipe.data.labels.values import RawLabels, are_whole, is_one_hot
from tipe.data.options import Expectations, ReadOptions
from tipe.errors import DataError

# These tasks read the same kinds of source, so only the labels can tell them apart.
TOLD_BY_LABELS = ("classify", "multilabel", "regress")
LOOKED_AT = 256  # labels, to tell whether they are images
NOISE_MARGIN = 0.5  # by which a noisy image's values may pass 0 and 1
BRIGHT = 128  # a byte that most images reach, and few masks of numbered classes or objects
FEW_VALUES = 20  # so few different whole numbers are classes, wherever they start
# Words in the heading of a column that say what its whole numbers are.
CLASS_WORDS = {"label", "class", "classid", "category", "id", "digit", "species", "type", "kind"}
MEASURE_WORDS = {"count", "counts", "n", "total", "amount", "quantity", "age", "weight", "length", "area", "angle"}


class Guess(NamedTuple):
    """The name of a task, and whether the labels leave no doubt of it."""

    task: str
    is_certain: bool = True


def options_for(model: Expectations | None, options: ReadOptions) -> ReadOptions:
    """Return the options for reading data as a model's training data was read. Those that the user gave win.

    `ignore` marks the mask values to leave out, and `mask_values` says whether the values number "classes" or
    "objects". `orientation` says whether labels lie on the "upright" or the "stored" pixels of an image.
    """
    if not model:
        return options
    reading = model.reading
    ignore = options.ignore
    mask_values = options.mask_values
    # How masks were read carries over only to the model's own task.
    if options.task in (None, model.task):
        # Masks that number objects give only background and object, so a model with more classes had class numbers.
        has_several_classes = len(model.classes or ()) > 2
        ignore = ignore or reading.ignore
        mask_values = mask_values or reading.mask_values or ("classes" if has_several_classes else None)
    return replace(
        options,
        model=model,
        # `loss_task` is the task that the user's choice of loss implies.
        allows_masks=options.allows_masks or (model.task == "segment" and not options.loss_task),
        preparation=model.preparation,
        # The range of images with over 8 bits is measured only if tipe has not trained the model on files.
        finds_scale=model.trained_on is None,
        # A table is read by the same columns, and its cells as the same type: classes, tags or numbers.
        remembered=reading.columns,
        cells=LABELS[model.task].cells if reading.columns else None,
        ignore=ignore,
        mask_values=mask_values,
        orientation=options.orientation or reading.orientation,
        # Near-duplicates are not looked for if the model was trained with `--group none`, unless --group is given now.
        finds_groups=options.finds_groups and bool(options.group or reading.finds_groups),
    )


def task_before_reading(options: ReadOptions) -> str | None:
    """Return the task if the user, the loss or the model settles it before any labels are read, or else None.

    `loss_task` is the task that the chosen loss implies. It and the model's task count only if they are not among
    classify, multilabel and regress, which the labels must tell apart. `states_task` is False if the model's task was
    only guessed from its last layers.
    """
    if options.task:
        return options.task
    model_task = options.model.task if options.model and options.model.states_task else None
    for task in (options.loss_task, model_task):
        if task and task not in TOLD_BY_LABELS:
            return task
    return None


def task_of_dataset(data: Dataset) -> str:
    """Return the task that a data set states, or else the one that its labels suggest."""
    if data.task:
        labels_for(data.task)  # which refuses an unknown name
        return data.task
    return task_of_values(data.labels)


def task_of_values(labels: np.ndarray) -> str:
    """Return the task that an array of numeric labels suggests by its shape, type and values."""
    if labels.ndim == 1:
        return "regress" if labels.dtype.kind == "f" else "classify"
    shape = labels.shape[1:]
    if are_images(labels, shape) or are_images(labels, (shape[-1], *shape[:-1])):  # the channels may be last
        return "restore"
    rows = labels.reshape(len(labels), -1)
    if rows.shape[1] > 1 and are_distributions(rows).all():
        return "classify"
    return "multilabel" if ((rows == 0) | (rows == 1)).all() else "regress"


def are_images(labels: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Return whether labels, each in that `shape`, are grey or colour images: bytes, or floats from about 0 to 1.

    Labels of only 0 and 1 are masks.
    """
    has_image_shape = len(shape) == 3 and shape[0] in (1, 3, 4) and math.prod(shape[1:]) >= FEWEST_FLAT_PIXELS
    if not has_image_shape or labels.dtype.kind != "f":
        return has_image_shape and is_byte_image(labels)
    sample = labels[:LOOKED_AT]
    return bool(
        sample.min() >= -NOISE_MARGIN and sample.max() <= 1 + NOISE_MARGIN and not np.isin(sample, (0, 1)).all()
    )


def task_of_labels(raw: RawLabels, options: ReadOptions) -> Guess:
    """Guess the task from a data set's labels. If they suit the task of the model in `options`, that task wins.

    `raw.arrays` has each split's labels, and `raw.first` is the training split. `raw.columns` has the labels as (N,
    columns), if they are a table's named columns. A guess that is not certain leaves the data set's task
    unstated, unless it has class names, so that the run's loss may still decide.
    """
    labels = raw.arrays[0]
    if options.allows_masks and look_like_masks(labels, raw.first.images):
        if has_many_shades(labels) and not (options.model and options.model.task == "segment"):
            raise DataError(
                "the labels have a value for each pixel, in many shades of grey. If they are target images, as for "
                "denoising, add --task restore. If they are masks, add --task segment"
            )
        return Guess("segment")
    if options.model and suit_model(raw, options.model):
        return Guess(options.model.task)
    if raw.columns and all(map(is_one_hot, raw.columns)):
        return Guess("classify")
    if raw.columns:
        # A table's yes-or-no columns are read as integers, and its measurements as floats.
        return Guess("multilabel" if raw.columns[0].dtype.kind == "i" else "regress")
    if raw.first.classes or labels.dtype.kind == "U" or all(map(is_one_hot, raw.arrays)):
        return Guess("classify")
    if not all(map(are_whole, raw.arrays)):
        return Guess("regress" if labels.ndim == 1 else task_of_values(labels), is_certain=False)
    return task_of_whole_numbers(raw, options)


def has_many_shades(labels: np.ndarray) -> bool:
    """Return whether labels for each pixel are bytes with as many different values as an image has."""
    sample = labels[:LOOKED_AT]
    if labels.dtype != np.uint8 or sample.max() < BRIGHT:
        return False
    return bool(np.median([len(np.unique(label)) for label in sample]) > FEW_VALUES)


def look_like_masks(labels: np.ndarray, images: np.ndarray) -> bool:
    """Return whether the labels hold one whole number for each pixel of the NCHW `images`."""
    plane = images.shape[2:]
    has_image_size = labels.ndim > 2 and labels.shape[-2:] == plane and labels[0].size == math.prod(plane)
    return has_image_size and labels.dtype.kind in "biu"


def suit_model(raw: RawLabels, model: Expectations) -> bool:
    """Return whether a model was trained to regress or for multilabel, and the labels can be read in that way.

    Named columns of a table (`raw.columns`) suit both. Otherwise multilabel needs a 0 or 1 for each of the model's
    outputs, and regression needs any class names to be numbers. `states_task` is False if the task is only a guess.
    """
    if not model.states_task or model.task not in ("multilabel", "regress"):
        return False
    if raw.columns:
        return True
    labels = raw.arrays[0]
    if model.task == "multilabel":
        return labels.shape[1:] == (model.output_size,) and bool(np.isin(labels, (0, 1)).all())
    names = raw.first.classes or (np.unique(labels) if labels.dtype.kind == "U" else ())
    return all(str(name).replace(".", "").removeprefix("-").isdecimal() for name in names)


def task_of_whole_numbers(raw: RawLabels, options: ReadOptions) -> Guess:
    """Tell class numbers from measurements, by their column's heading and their values, or else ask the user.

    `raw.arrays` has each split's labels, and `raw.first` is the training split. `options.loss_task` is the task that
    the chosen loss implies. To ask is to raise a DataError that suggests `--task`.
    """
    values = np.unique(np.concatenate(raw.arrays))
    heading = raw.first.columns.target[0] if raw.first.columns and raw.first.columns.target else ""
    # The heading's words, with camelCase split too.
    words = set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", heading).lower()))
    if options.model and {f"{value:g}" for value in values} <= set(options.model.classes or ()):
        return Guess("classify")
    if words & CLASS_WORDS or options.loss_task == "classify":
        return Guess("classify")
    if words & MEASURE_WORDS and len(values) > 2:
        return Guess("regress")
    # A heuristic for labels without a heading, as in an .npz file: class numbers start at 0 or 1, and have few gaps.
    count_up = values[0] in (0, 1) and values[-1] < 1.1 * len(values)
    if len(values) <= FEW_VALUES or (count_up and not heading):
        return Guess("classify")
    if options.loss_task == "regress" or any(array.dtype.kind == "f" for array in raw.arrays):
        return Guess("regress", is_certain=False)
    place = f"the column {heading!r} of {raw.first.source}" if heading else raw.first.source
    raise DataError(
        f"the labels in {place} are {len(values):,} different whole numbers, from {values[0]:g} to {values[-1]:g}. "
        "If they are counts or measurements, give --task regress; if each stands for a class, give --task classify"
    )
