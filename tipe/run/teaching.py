"""`--teacher` and `--unlabelled`: which images a teacher is given. The task decides what is made of its predictions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tipe.data import Data, Dataset
from tipe.data.arrays import match_classes
from tipe.data.dataset import Origin
from tipe.data.duplicates import has_duplicate_in
from tipe.data.raw import Listing
from tipe.data.sources.listing import images_under
from tipe.errors import ArgumentError, DataError
from tipe.graph.preparation import SMALLEST_PHOTO_SIDE, Preparation
from tipe.model import Model
from tipe.run.config import Recipe, augment_of
from tipe.support.files import as_path
from tipe.support.terminal import note
from tipe.support.text import counted
from tipe.tasks import task_of
from tipe.tasks.teaching import Lesson
from tipe.training.feature_cache import FeatureStore

COMPARED_SIDE = 2 * SMALLEST_PHOTO_SIDE  # pixels of unlabelled images, where the training images have no one size


def read_unlabelled(settings: Mapping[str, Any], data: Data) -> Dataset | None:
    """Return the images in the folder `unlabelled`, if the settings name one, prepared as the training images were.

    They are for a teacher model to label. Until then each has the label 0, which means nothing.
    """
    if not settings.get("unlabelled"):
        return None
    from tipe.data.images.sets import ImageSpec, decode_files, survey_listings  # Pillow takes time to import

    folder = as_path(settings["unlabelled"])
    files = images_under(folder) if folder.is_dir() else []
    if not files:
        raise DataError(f"--unlabelled must be a folder of images, which {folder} is not")
    train = data.train
    # A `Preparation` says how a file becomes an array. If the training images have no one size (are not uniform), a
    # fixed square is used, with their channels and their `scale`, the range of pixel values of over 8 bits.
    if train.is_uniform:
        preparation = train.preparation or Preparation.of(train.shape)
    else:
        scale = train.preparation.scale if train.preparation else None
        preparation = Preparation(train.shape[0], COMPARED_SIDE, COMPARED_SIDE, scale=scale)
    # `digit` would treat each image as a handwritten digit, to be cut out and centred as in MNIST.
    preparation = replace(preparation, digit=False)
    skips = bool(settings.get("skip_unreadable"))
    spec = ImageSpec(preparation, preparation.shape[1:], preparation.channels, finds_scale=False, skip_unreadable=skips)
    # The files are read as one split, called "train". The survey gives `splits`, with each file's checksum, and the
    # `pending` files to decode. `rows` then maps the name of each file that could be decoded to its index in `images`.
    splits, pending = survey_listings(folder, {"train": Listing(str(folder), files, np.zeros(len(files), int))}, spec)
    images, rows = decode_files(pending, pending.preparation)
    is_decoded = [str(file) in rows for file in pending.files]
    origin = Origin(preparation=pending.preparation, hashes=np.asarray(splits["train"].hashes)[is_decoded])
    return Dataset(images, np.zeros(len(images), int), files=list(rows), origin=origin)


def count_new(unlabelled: Dataset, data: Data) -> int:
    """Return how many of the unlabelled images are in none of the data's splits, going by their checksums."""
    known = [hash for split in data.parts.values() if split.hashes is not None for hash in split.hashes]
    return int(np.count_nonzero(~np.isin(np.asarray(unlabelled.hashes), known)))


def taught(data: Data, unlabelled: Dataset | None, teacher: Model, recipe: Recipe, store: FeatureStore) -> Dataset:
    """Return the samples for knowledge distillation: the training split and any unlabelled images, with targets.

    The task decides how the teacher's predictions become targets for the student, which is the model to be trained.
    `recipe` has the run's settings, of which `views` is the number of augmented versions of each image. `store.outputs`
    runs the teacher and caches its outputs.
    """
    task = task_of(teacher.network)
    if task.name != data.task:
        raise ArgumentError(f"the teacher's task is {task.name}, but the data's is {data.task}")
    predictor = task.bind(teacher.network)  # the network, with the `names` and the `count` of its classes or targets
    train = data.train
    names = train.classes or tuple(map(str, range(task.labels.output_count(train))))
    # For each of the data's classes or targets, its index among the teacher's outputs. None if they do not match.
    places = match_classes(names, predictor.names) if train.classes and teacher.classes else np.arange(len(names))
    # A teacher whose classes have names may have more of them than the data.
    may_know_more = task.labels.has_classes and teacher.classes
    if places is None or (len(names) != predictor.count and not may_know_more):
        raise DataError(f"the teacher knows {predictor.names!r:.300}, but the data has {names!r:.300}")
    lesson = Lesson(
        teacher=predictor,
        places=places,
        train=train,
        unlabelled=without_known(unlabelled, data, recipe) if unlabelled else None,
        unlabelled_root=as_path(recipe.unlabelled) if recipe.unlabelled else None,
        augment=augment_of(recipe),
        views=recipe.views,
        seed=recipe.seed,
        run=store.outputs,
    )
    return task.teaching.teach(lesson)


def without_known(unlabelled: Dataset, data: Data, recipe: Recipe) -> Dataset:
    """Return the unlabelled images that are not in the training split, nor near-duplicates of any that is held out."""
    held_out = [data.test, data.validation] if data.validation else [data.test]
    is_leak = has_duplicate_in(unlabelled, held_out)
    if is_leak.any():
        note(f"{counted(int(is_leak.sum()), 'unlabelled image')} left out, as near-duplicates of held-out ones")
    is_new = ~is_leak
    if data.train.hashes is not None:
        is_new &= ~np.isin(np.asarray(unlabelled.hashes), data.train.hashes)
    if not is_new.any():
        raise DataError(
            f"every image in {recipe.unlabelled} is labelled already, or is a near-duplicate of a held-out one"
        )
    return unlabelled.subset(is_new)
