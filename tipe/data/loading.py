"""`load` and `prepare`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tipe.data.arrays import stacked
from tipe.data.dataset import Dataset
from tipe.data.duplicates import with_groups
from tipe.data.labels.values import RawLabels
from tipe.data.options import ReadOptions
from tipe.data.raw import RawSplit
from tipe.data.sources import finding as sources
from tipe.data.splits import Data, arranged, labelled_splits, with_test_split
from tipe.errors import ArgumentError, DataError, instance
from tipe.graph.preparation import TILE
from tipe.model import Model
from tipe.network import Network
from tipe.ops.loss import Loss
from tipe.tasks.guess import task_before_reading, task_named, task_of_labels, task_of_network


def load(
    source: Any,
    *,
    image_size: int | Sequence[int] | None = None,
    channels: int | None = None,
    model: Model | None = None,
    seed: int = 0,
    task: str | None = None,
    resize: str | None = None,
    layout: str | None = None,
    target: str | Sequence[str] | None = None,
    group: str | None = None,
    skip_unreadable: bool = False,
    ignore: int | str | None = None,
    orientation: str | None = None,
    mask_values: str | None = None,
) -> Data:
    """Read pictures in folders or with a table of labels, IDX, CSV, .npz or CIFAR-10 files, a zip or tar archive of
    any of these, (images, labels), (paths, labels), a DataFrame, a torch-style Dataset, or one of `NAMES`.

    Only a name that is not also a path is ever downloaded. Images are brought to `image_size` and `channels`,
    as `resize` says; picture files are prepared as `model` takes them, if one is given. `seed` decides the
    fifth that is held out of a source that has no test part. `task` says what the labels are, and `layout`
    where an array has its channels, when the data would be judged otherwise. `target` names a table's columns
    of labels, and rows that agree in the column `group` stay in one part; `group="none"` lets even near-duplicates
    be split up. `skip_unreadable` leaves bad pictures out.
    A folder with images/ and masks/ is a set to segment; `ignore` is the masks' value to leave out, or "none".
    `mask_values` says whether they are "classes" or number "objects". `orientation` says whether masks and boxes lie
    on a photo as it is "upright" or as its pixels are "stored".
    """
    options = ReadOptions.among(locals(), seed)
    instance("model", model, Model | None, "a tipe.Model")
    network = model.network if model else None
    return read(source, options_for(network, options), network)


def options_for(network: Network | None, options: ReadOptions) -> ReadOptions:
    """With what a network remembers of how its own data was read."""
    if not network:
        return options
    task, reading = task_of_network(network), network.graph.card.reading
    columns, is_same_task = reading.columns, options.task in (None, task.name)
    usual_values = "classes" if len(network.graph.classes or ()) > 2 else None
    return replace(
        options,
        preparation=task.preparation_of(network),
        finds_scale=network.graph.card.trained_on is None,
        remembered=columns,
        cells=task.cells if columns else None,
        ignore=options.ignore or (reading.ignore if is_same_task else None),
        orientation=options.orientation or reading.orientation,
        mask_values=options.mask_values or (reading.mask_values or usual_values if is_same_task else None),
        finds_groups=options.finds_groups and bool(options.group or reading.finds_groups),
    )


def read(
    source: Any, options: ReadOptions, network: Network | None = None, loss: Loss | None = None, is_open: bool = False
) -> Data:
    """From a source to its layout, to its task, to its data. `task_of_labels` explains the last three arguments."""
    task = task_named(options.task) if options.task else task_before_reading(network, loss)
    if task:
        options = replace(options, task=task.name, cells=task.cells)
    found, layout = sources.find(source, options)
    originals = None
    if isinstance(found, sources.ImageListings):
        from tipe.data.images.sets import ImageSpec, decode  # arrays do without Pillow

        if network:
            task_of_network(network).pictures_for(network)  # refuses one that takes none
        sets = labelled(decode(found.root, found.listings, ImageSpec.of(options)), options, network, loss, is_open)
    elif isinstance(found, sources.Arrays):
        parts = arranged(found.parts, options)
        sets = labelled(parts, options, network, loss, is_open)
        originals = [Dataset(parts[name].images, np.zeros(len(part))) for name, part in sets.items()]
    else:
        sets = found
    if options.group and not any(part.has_named_groups for part in sets.values()):
        raise ArgumentError("--group is `none`, or a column in a table of labels, which the data does not have")
    if options.ignore and not any(part.reading.ignore for part in sets.values()):
        raise ArgumentError("--ignore is a value in masks, but the data has none")
    if not options.finds_groups:
        for part in sets.values():
            part.groups = None
            part.reading = replace(part.reading, finds_groups=False)
    elif all(part.hashes is not None for part in sets.values()):  # a published set has none, and is used as it is
        sets = with_groups(sets, originals)
    data = with_test_split(sets, options.seed, network)
    root = found.root if isinstance(found, sources.ImageListings) else layout.root if layout else None
    return replace(data, layout=layout and layout.after_reading(sets.values()), root=root)


def labelled(
    parts: dict[str, RawSplit], options: ReadOptions, network: Network | None, loss: Loss | None, is_open: bool
) -> dict[str, Dataset]:
    """The parts with their labels as the task reads them. A set states its task unless only its values suggest it."""
    if options.resize == TILE:
        raise ArgumentError("--resize tile is for boxes")
    if (options.target or options.group) and not any(part.columns for part in parts.values()):
        raise ArgumentError("--target and --group name columns of a table, but the data has no table of labels")
    parts = labelled_splits(parts, options)
    raw = RawLabels.of(list(parts.values()))
    task, is_certain = (task_named(options.task), True) if options.task else task_of_labels(raw, network, loss, is_open)
    sets = task.read_parts(parts, raw, options)
    for part in sets.values():
        part.task = task.name if is_certain or part.classes else None
    return sets


def prepare(model: Model, files: Any, *, digit: bool | None = None) -> np.ndarray:
    """Picture files or PIL images as NCHW images, prepared as the model's training images were.

    For a model trained on MNIST, a drawing is inverted, cropped, scaled and centred; `digit` overrides that.
    """
    from tipe.data.images.parallel import Failure, complaint
    from tipe.data.images.samples import as_items, read_images

    instance("model", model, Model, "a tipe.Model")
    record = task_of_network(model.network).pictures_for(model.network, digit)
    found = list(read_images(record, as_items(files)))
    if failures := [image for image in found if isinstance(image, Failure)]:
        raise DataError(complaint(failures, len(found)))
    return stacked(found) if found else np.empty((0, *record.shape), record.dtype)  # type: ignore[arg-type]
