"""`Teaching`: how a trained model, the teacher, makes training data for another, its student."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tipe.augment import Augment
from tipe.data.arrays import UNKNOWN, as_batch, dense_targets
from tipe.data.dataset import Dataset, Origin, Rows, pick
from tipe.errors import ArgumentError
from tipe.graph.card import Calibration
from tipe.graph.preparation import SMALLEST_PHOTO_SIDE
from tipe.network import Network, layout
from tipe.runtime.session import Reader
from tipe.support.chunks import ceil_div
from tipe.tasks.choices import Choices
from tipe.tasks.predictor import Predictor

WANTED_SAMPLES = 1600  # a small set is seen in as many views as make about so many
MOST_VIEWS = 8
TEACHER_WEIGHT = 0.5  # in the target of an image that has a label, which has the rest

ImageReader = Callable[[int, int], np.ndarray]  # from the number of a data set and a row in it to a CHW image


@dataclass(frozen=True)
class Lesson:
    """All that goes into a student's training data.

    Attributes:
        teacher: The teacher.
        places: For each of the data's classes or targets, its place among the teacher's.
        train: The labelled training split.
        unlabelled: Further images, whose labels mean nothing.
        unlabelled_root: The folder that those lie in.
        augment: The run's augmentation.
        views: The number of versions of each image, if the user chose it.
        seed: The run's seed.
        run: A function that runs a network and stores its outputs, as `FeatureStore.outputs` does.
    """

    teacher: Predictor
    places: np.ndarray
    train: Dataset
    unlabelled: Dataset | None
    unlabelled_root: Path | None
    augment: Augment
    views: int | None
    seed: int
    run: Callable[[Network, tuple[str, ...], int, Reader], list[np.ndarray]]


class Teaching:
    """A task's way of learning from a teacher.

    Attributes:
        student_calibration: The calibration of a student without validation data.
        augments: Whether the training data that `teach` returns is augmented already.
    """

    student_calibration = Calibration()
    augments = False

    def choose(self, choices: Choices, image_shape: tuple[int, ...]) -> None:
        """Decide the settings in which a run with a teacher differs.

        A subclass records them in `choices`, and may go by the images' CHW shape. This class decides none.
        """

    def view_count(self, augment: Augment, views: int | None, image_count: int) -> int:
        """Return how many training samples each of `image_count` images gives.

        A subclass may make several augmented versions of each image, or as many as the user's `views` asks for.
        """
        return 1

    def teach(self, lesson: Lesson) -> Dataset:
        """Return the student's training data, labelled with the help of the teacher model in the `lesson`."""
        raise NotImplementedError


class SoftLabels(Teaching):
    """Distillation: the teacher predicts for a few fixed augmented views of each image, and those are the targets."""

    augments = True

    def choose(self, choices: Choices, image_shape: tuple[int, ...]) -> None:
        """Set the defaults for distillation, unless they are decided already. `image_shape` is CHW.

        Photo-sized images are flipped and cropped, and small ones are shifted by up to 2 pixels.
        """
        is_photo = min(image_shape[1:]) >= SMALLEST_PHOTO_SIDE
        # This is shown to the user. The teacher labels the augmented image itself, so a change cannot spoil a label.
        reason = "the teacher predicts for each augmented view as it is"
        choices.default("label_smoothing", 0.0, "the teacher's predictions are soft already")
        choices.default("views", None)  # so that `view_count` picks the number of versions of each image
        choices.default("flip", is_photo, reason)
        choices.default("crop", 0.5 if is_photo else 1.0, reason)
        choices.default("shift", 0 if is_photo else 2, reason)

    def view_count(self, augment: Augment, views: int | None, image_count: int) -> int:
        """Return how many fixed versions of each image the teacher labels, counting the image itself.

        It is 1 if the augmentation changes nothing. Otherwise it is the user's `views`, or by default enough to make
        about WANTED_SAMPLES from `image_count` images.
        """
        if not (augment.moves or augment.erase):  # `moves` is true for any flip, shift, crop or other warp
            return 1
        return views or min(ceil_div(WANTED_SAMPLES, image_count), MOST_VIEWS)

    def targets(self, teacher: Predictor, outputs: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Return the teacher's `outputs`, a row for each sample, with only the columns that the student is to learn.

        `places` has the teacher's column for each of the student's classes or targets. Only subclasses use `teacher`.
        """
        return outputs[:, places]

    def teach(self, lesson: Lesson) -> Dataset:
        """Return a data set of fixed augmented views of each image, whose targets are the teacher's predictions.

        The views of an image are consecutive, and the labelled images come before any unlabelled ones. Where a true
        label is known, it is blended into the target of the image's first view. `lesson.places` has the teacher's
        column for each of the student's classes or targets.
        """
        teacher = lesson.teacher
        train = lesson.train
        sources = [train, lesson.unlabelled] if lesson.unlabelled else [train]
        count = self.view_count(lesson.augment, lesson.views, sum(map(len, sources)))
        views = Views(sources, count, lesson.augment, lesson.seed)
        targets = self.targets(teacher, teacher_outputs(lesson, views), lesson.places).astype(np.float32)

        # The first view of a labelled image is the image itself, so its label holds for it.
        first_views = targets[: count * len(train) : count]
        if teacher.has_classes:
            labels = dense_targets(train.labels, len(lesson.places))
        else:
            labels = train.labels.reshape(len(train), -1)
        blended = TEACHER_WEIGHT * first_views + (1 - TEACHER_WEIGHT) * labels
        # This writes into `targets`. Among class labels, UNKNOWN (-1) marks a missing one, and the teacher's prediction
        # stays. Among measurements, -1 is an ordinary value.
        first_views[...] = np.where(teacher.has_classes & (labels == UNKNOWN), first_views, blended)
        return Views(sources, count, lesson.augment, lesson.seed, targets)


class Views(Dataset):
    """A fixed number of views of each image in several data sets.

    The first view is the image itself. The others are augmented when they are read, in the same way each time.
    `keys` has a row for each sample: the number of its data set, its row there, and the number of its view.
    """

    def __init__(
        self, sources: Sequence[Dataset], count: int, augment: Augment, seed: int, targets: np.ndarray | None = None
    ) -> None:
        """Make a data set of `count` consecutive views, or versions, of each image in the `sources`.

        Args:
            sources: The labelled data set, and possibly an unlabelled one.
            count: The number of views of each image. The first is the image itself.
            augment: The augmentation that makes the other views.
            seed: The seed of that augmentation.
            targets: A row for each view. Without them the labels are zeros, as before the teacher has been run.
        """
        self.sources = sources
        self.augment = augment
        self.seed = seed
        keys = np.array(
            [(n, row, view) for n, data in enumerate(sources) for row in range(len(data)) for view in range(count)]
        )
        files = [file for data in sources for file in data.files or () for _ in range(count)]
        hashes = [data.hashes for data in sources if data.hashes is not None]
        # The views of an image stay in one group. The two sources get even and odd numbers, so theirs never meet.
        groups = [2 * data.group_keys.astype(np.int64) + number for number, data in enumerate(sources)]
        first = sources[0]
        origin = Origin(
            preparation=first.preparation,
            reading=first.reading,
            hashes=np.concatenate(hashes).repeat(count) if len(hashes) == len(sources) else None,
            groups=np.concatenate(groups).repeat(count),
        )
        labels = np.zeros(len(keys)) if targets is None else targets
        has_files = len(files) == len(keys)
        # The keys stand in for the images, which are made only when they are read.
        super().__init__(
            keys, labels, first.classes, task=first.task, files=files if has_files else None, origin=origin
        )

    def _hold(self, images: Any, labels: Any) -> None:
        """Store what `Dataset.__init__` was given. The `images` are keys: rows of data set, row and view number."""
        self.keys = images
        self.labels = labels

    def _keep(self, rows: np.ndarray) -> None:
        """Narrow the keys, which stand in for the images, and the labels down to those row numbers, for a subset."""
        self.keys = self.keys[rows]
        self.labels = self.labels[rows]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one view, which is that of the images that it is made from."""
        return self.sources[0].shape

    @property
    def images(self) -> np.ndarray:
        """All the views as one array, which is made anew each time."""
        return self.read(slice(None))

    def read(self, rows: Rows) -> np.ndarray:
        """Return the view at a row number, or a batch for several, by reading and augmenting the source images."""
        return self.render(pick(self.keys, rows), lambda source, row: self.sources[source].read(row))

    def render(self, keys: np.ndarray, read_image: ImageReader) -> np.ndarray:
        """Return the view for one row of `keys`, or a batch for several, of the images that `read_image` gives.

        A view is a fixed augmented version of an image, and view 0 is the image itself. A key is the number of a data
        set, a row in it, and the number of the view. `read_image` takes the first two, and returns a CHW image.
        """
        if keys.ndim > 1:
            views = np.array([self.render(key, read_image) for key in keys])
            return views.reshape(len(keys), *read_image(0, 0).shape)  # which gives an empty batch its shape
        source, row, view = keys.tolist()
        image = read_image(source, row)
        if view == 0:
            return image
        # `augment` draws its random changes from the seed and a step number. `source` is 0 or 1, so this packing gives
        # each view of each image a number of its own.
        step = (2 * row + source) * 2**16 + view
        augmented = self.augment(image[None], self.seed, step, layout="NCHW")[0]
        return np.rint(255 * augmented.clip(0, 1)).astype(np.uint8) if image.dtype == np.uint8 else augmented


def teacher_outputs(lesson: Lesson, views: Views) -> np.ndarray:
    """Return the teacher's output for each view, or augmented version of an image, as a flat row.

    Image files are read anew at the teacher's size, since it may see more detail than its student does.
    """
    from tipe.data.images import preparing  # Pillow takes time to import

    graph = lesson.teacher.graph
    # How an image becomes the teacher's input. `digit=False` turns off inverting and centring it like an MNIST digit.
    preparation = lesson.teacher.image_preparation(digit=False)

    @functools.lru_cache(4)  # the views of one image follow each other
    def read_image(source: int, row: int) -> np.ndarray:
        data = views.sources[source]
        if data.preparation != preparation and data.files and os.path.isfile(data.files[row]):
            return preparing.read(preparation, data.files[row])
        return preparing.prepared_array(preparation, data.read([row]), "the teacher's input")[0]

    def read_batch(rows: slice) -> list[np.ndarray]:
        images = as_batch(views.render(views.keys[rows], read_image))
        return [layout.as_input_batch(graph, next(iter(graph.inputs)), images, preparation=preparation)]

    # `lesson.run` takes a network, the tensors wanted, the sample count and a batch reader. It returns an array for
    # each of those tensors.
    (outputs,) = lesson.run(lesson.teacher.network, graph.outputs[:1], len(views), read_batch)
    return outputs.reshape(len(views), -1)


class PseudoLabels(Teaching):
    """The teacher labels further images, which are added to the training split as if a person had labelled them."""

    def least_zoom(self, teacher: Predictor) -> float:
        """Return the lowest scale to which an image may be shrunk before the teacher labels it: 0.5 halves its sides.

        By default it is 1, so every image keeps its size.
        """
        return 1

    def extended(self, lesson: Lesson, images: Sequence[Any], files: Sequence[str] | None, origin: Origin) -> Dataset:
        """Return the training split, followed by the unlabelled images with the labels that the teacher gives them.

        Args:
            lesson: The teacher and the training split.
            images: The unlabelled images, as `WholeImage`s.
            files: The file of each image in the result, if known.
            origin: The result's other facts, such as its images' hashes.
        """
        raise NotImplementedError

    def teach(self, lesson: Lesson) -> Dataset:
        """Return the training split, followed by the lesson's unlabelled images with the teacher's masks or boxes."""
        from tipe.data.images.sets import ImageSpec  # Pillow takes time to import
        from tipe.data.images.whole import decode_whole

        train = lesson.train
        unlabelled = lesson.unlabelled
        if not (unlabelled and unlabelled.files and lesson.unlabelled_root):
            raise ArgumentError(
                f"for --task {lesson.teacher.task}, a teacher labels more images: give them as --unlabelled DIR"
            )
        # `digit=False` turns off inverting and centring an image like an MNIST digit.
        preparation = lesson.teacher.image_preparation(digit=False)
        # The files are read anew, whole, in the teacher's channels. The None leaves their size open.
        spec = ImageSpec(preparation, None, preparation.channels, finds_scale=False, skip_unreadable=False)
        _, images = decode_whole(lesson.unlabelled_root, list(unlabelled.files), spec, self.least_zoom(lesson.teacher))
        hashes = None if train.hashes is None else np.concatenate([train.hashes, np.asarray(unlabelled.hashes)])
        # `origin` has facts about each image. Its groups of near-duplicates, and its flags for labels that a model
        # wrote, have no entries for the added images, so they are dropped.
        origin = replace(train.origin, hashes=hashes, groups=None, is_predicted=None)
        return self.extended(lesson, images, train.files and train.files + unlabelled.files, origin)
