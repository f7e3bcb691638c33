"""`--teacher`: a trained model answers for the training pictures, and for others that have no labels."""

import functools
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tipe.augment import Augment
from tipe.data import Data, Dataset
from tipe.data.arrays import as_batch, match_classes
from tipe.data.dataset import pick
from tipe.data.duplicates import has_duplicate_in
from tipe.data.options import ReadOptions
from tipe.data.raw import Listing
from tipe.data.sources.listing import images_under
from tipe.errors import ArgumentError, DataError
from tipe.graph.preparation import SMALLEST_PHOTO_SIDE, Preparation
from tipe.model import Model
from tipe.network import layout
from tipe.ops.loss import UNKNOWN, dense_targets
from tipe.rules import Choice, Draft, Rules
from tipe.run import audit
from tipe.run.config import augment_of
from tipe.support.chunks import ceil_div
from tipe.support.files import as_path
from tipe.support.terminal import note
from tipe.support.text import counted
from tipe.tasks import Task, task_of
from tipe.training.feature_cache import FrozenLayers

VIEWED, MOST_VIEWS = 1600, 8  # a small set is seen in as many views as make about so many pictures
TRUST = 0.5  # in the teacher, where a picture has a label
ANSWERED = "the teacher answers for each view as it is"


def is_photo(draft: Draft) -> bool:
    return min(draft.train.shape[1:]) >= SMALLEST_PHOTO_SIDE


def defaults(task: type[Task]) -> Rules:
    if not task.has_linear_head:
        return {}
    return {
        "folds": Choice(0, "the teacher may know the pictures of every fold"),
        "label_smoothing": Choice(0.0, "the teacher's answers are soft already"),
        "views": Choice(None),
        "flip": lambda draft: Choice(is_photo(draft), ANSWERED),
        "crop": lambda draft: Choice(0.5 if is_photo(draft) else 1.0, ANSWERED),
        "shift": lambda draft: Choice(0 if is_photo(draft) else 2, ANSWERED),
    }


class Views(Dataset):
    """Rows of a part, a row in it, and a view. The first view is the picture, and the others are made when read."""

    parts: list[Dataset]
    augment: Augment
    seed: int

    def _hold(self, images: Any, labels: Any) -> None:
        self.rows, self.labels = images, labels

    def _keep(self, places: np.ndarray) -> None:
        self.rows, self.labels = self.rows[places], self.labels[places]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parts[0].shape

    @property
    def images(self) -> np.ndarray:
        return self.read(slice(None))

    def read(self, rows: Any) -> np.ndarray:
        return self.seen(pick(self.rows, rows), lambda part, row: self.parts[part].read(row))

    def seen(self, rows: np.ndarray, picture: Callable[[int, int], np.ndarray]) -> np.ndarray:
        if rows.ndim > 1:
            return np.array([self.seen(row, picture) for row in rows]).reshape(len(rows), *picture(0, 0).shape)
        part, row, view = rows.tolist()
        image = picture(part, row)
        if not view:
            return image
        changed = self.augment(image[None], self.seed, (2 * row + part) * 2**16 + view, layout="NCHW")[0]
        return np.rint(255 * changed.clip(0, 1)).astype(np.uint8) if image.dtype == np.uint8 else changed


def taught(data: Data, teacher: Model, settings: Any, layers: FrozenLayers) -> Data:
    """The data, with what the teacher adds to its training part. `settings` gives the run's by name."""
    task, train = task_of(teacher.network), data.train
    if task.name != data.task:
        raise ArgumentError(f"the teacher's task is {task.name}, but the data's is {data.task}")
    own = train.classes or tuple(map(str, range(type(task).output_count(train))))
    places = match_classes(own, task.names) if train.classes and teacher.classes else np.arange(len(own))
    if places is None or (len(own) != task.count and not (task.has_classes and teacher.classes)):
        raise DataError(f"the teacher knows {task.names!r:.300}, but the data has {own!r:.300}")
    more = unlabelled(data, settings) if settings["unlabelled"] else None
    if task.has_linear_head:
        result: Dataset = with_answers([train, *filter(None, [more])], task, places, settings, layers)
    elif more and more.files:
        from tipe.data.images.whole import decode_whole, headers_of

        files, spec = list(more.files), spec_for(task.pictures_for(teacher.network), settings)
        _, pictures = decode_whole(as_path(settings["unlabelled"]), files, headers_of(files), spec, task.least_zoom)
        result = task.with_answers(train, list(filter(None, pictures)), places)
        result.files = train.files and train.files + more.files
    else:
        raise ArgumentError(f"to {task.name}, a teacher labels more pictures: give them as --unlabelled DIR")
    result.preparation, result.reading, result.task = train.preparation, train.reading, train.task
    if train.hashes is not None and result.hashes is None and more:
        result.hashes = np.concatenate([train.hashes, more.hashes])
    result.untaught = train
    unseen = audit.scorable(data.test, audit.is_trained_on(data.test, teacher.network))
    return replace(data, train=result, test=unseen)  # a student learns what its teacher remembers of an image


def spec_for(record: Preparation, settings: Any) -> Any:
    from tipe.data.images.sets import ImageSpec

    skips = bool(settings["skip_unreadable"])
    return ImageSpec.of(ReadOptions(preparation=replace(record, digit=False), finds_scale=False, skip_unreadable=skips))


def unlabelled(data: Data, settings: Any) -> Dataset | None:
    """The folder's pictures, without those that the run has labels for, or that are like any that it is judged on."""
    from tipe.data.images.sets import decode

    folder, train = as_path(settings["unlabelled"]), data.train
    if not (folder.is_dir() and (files := images_under(folder))):
        raise DataError(f"--unlabelled must be a folder of pictures, which {folder} is not")
    shape = train.shape if train.is_uniform else (train.shape[0], 2 * SMALLEST_PHOTO_SIDE, 2 * SMALLEST_PHOTO_SIDE)
    record = train.preparation if train.is_uniform and train.preparation else Preparation.of(shape)
    record = replace(record, scale=train.preparation.scale if train.preparation else None)
    listing = Listing(str(folder), files, np.zeros(len(files), int))
    part = decode(folder, {"train": listing}, spec_for(record, settings))["train"]
    more = Dataset(part.images, part.labels, files=part.files)
    more.hashes, more.preparation = part.hashes, part.preparation
    is_leak = has_duplicate_in(more, [data.test, *filter(None, [data.validation])])
    if is_leak.any():
        note(f"{counted(int(is_leak.sum()), 'unlabelled picture')} left out, as near-copies of held-out ones")
    is_new = ~is_leak if train.hashes is None else ~is_leak & ~np.isin(np.asarray(part.hashes), train.hashes)
    if not is_new.any():
        raise DataError(f"every picture in {folder} is labelled already, or is a near-copy of a held-out one")
    return more.subset(np.flatnonzero(is_new))


def with_answers(parts: list[Dataset], task: Task, places: np.ndarray, settings: Any, layers: FrozenLayers) -> Views:
    """For a task with a row of numbers for each picture. `places` are the data's among the teacher's."""
    train, network, augment = parts[0], task.network, augment_of(settings)
    pictures = [(p, row) for p, part in enumerate(parts) for row in range(len(part))]
    count = 1
    if augment.moves or augment.erase:
        count = settings["views"] or min(ceil_div(VIEWED, len(pictures)), MOST_VIEWS)
    rows = np.array([(*picture, view) for picture in pictures for view in range(count)])
    names = [file for part in parts for file in part.files or () for _ in range(count)]
    views = Views(rows, np.zeros(len(rows)), train.classes, files=names if len(names) == len(rows) else None)
    views.parts, views.augment, views.seed = parts, augment, settings["seed"]
    if all(part.hashes is not None for part in parts):
        views.hashes = np.concatenate([part.hashes for part in parts]).repeat(count)
    groups = [2 * part.group_keys.astype(np.int64) + p for p, part in enumerate(parts)]
    views.groups = np.concatenate(groups).repeat(count)
    record, picture = task.pictures_for(network, False), picture_reader(parts, task)

    def read(chunk: slice) -> list[np.ndarray]:
        images = as_batch(views.seen(rows[chunk], picture))
        return [layout.fitted(network.graph, next(iter(network.graph.inputs)), images, picture=record)]

    outputs = layers.outputs(network, network.graph.outputs[:1], len(rows), read)[0].reshape(len(rows), -1)
    views.labels = task.soft_labels(outputs, places).astype(np.float32)
    labels = dense_targets(train.labels, len(places)) if task.has_classes else train.labels.reshape(len(train), -1)
    known = views.labels[: count * len(train) : count]
    known[...] = np.where(task.has_classes & (labels == UNKNOWN), known, TRUST * known + (1 - TRUST) * labels)
    return views


def picture_reader(parts: list[Dataset], task: Task) -> Callable[[int, int], np.ndarray]:
    """As the teacher takes them. It reads a file anew, since it may see more of it than its pupil does."""
    from tipe.data.images import preparing as pictures

    record = task.pictures_for(task.network, False)

    @functools.lru_cache(4)
    def picture(part: int, row: int) -> np.ndarray:
        own, file = parts[part].preparation, (parts[part].files or {row: ""})[row]
        if own != record and os.path.isfile(file):
            return pictures.read(record, file)
        return pictures.prepared_array(record, parts[part].read([row]), "the teacher's input")[0]

    return picture
