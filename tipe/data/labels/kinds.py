"""The kinds of label that data can have. Each task has one, which reads, counts and describes its labels."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tipe.data.arrays import as_floats, class_numbers_of, dense_targets
from tipe.data.dataset import Dataset
from tipe.data.labels.boxes import layouts as box_layouts
from tipe.data.labels.boxes.dataset import as_boxed
from tipe.data.labels.masks import layouts as mask_layouts
from tipe.data.labels.masks.dataset import as_masked
from tipe.data.labels.points import layouts as point_layouts
from tipe.data.labels.points.dataset import as_posed, subject_sides
from tipe.data.labels.values import Labelling, RawLabels, as_datasets, is_one_hot
from tipe.data.options import CLASS, NUMBERS, TAGS, ReadOptions
from tipe.data.raw import RawSplit, checked_pixels, nchw, with_four_axes
from tipe.data.sources.tree import Layout
from tipe.errors import DataError, check_choice
from tipe.support.text import counted, show_number, show_shape


class Labels:
    """A row of numbers for each image. The other kinds of label are subclasses.

    Attributes:
        cells: What such labels are in a table. None if they come neither from tables nor from class folders.
        requirement: What a data set must have, for the message that says it has not.
        layouts: Functions that recognise the folders which only these labels come in.
        has_classes: Whether the names stand for classes, and not for measurements.
        counts_images: Whether `counts` counts images, and not pixels or objects.
    """

    cells: str | None = NUMBERS
    requirement = "labels"
    layouts: Sequence[Layout] = ()
    has_classes = False
    counts_images = True

    def read(
        self, splits: Mapping[str, RawSplit], raw: RawLabels, options: ReadOptions, task: str
    ) -> dict[str, Dataset]:
        """Return a data set for each split of images whose labels came from arrays, class folders or a table.

        `raw` holds the checked labels of the same `splits`. `options` may ask for another image size or channels.
        """
        labels, classes = self.convert(raw, task)
        return as_datasets(splits, labels, classes, task, options)

    def convert(self, raw: RawLabels, task: str) -> Labelling:
        """Return each split's labels in the form that a network trains on, and the names of the outputs.

        This base class serves regression, so it gives float32 targets. `raw` has the labels as they were read, and
        `task` is only for the error messages of subclasses.
        """
        return raw.as_numbers()

    def counts(self, data: Dataset) -> list[int]:
        """Return how often each class occurs. There are no counts without classes."""
        if not (self.has_classes and data.classes):
            return []
        if data.labels.ndim == 1:
            return np.bincount(data.labels, minlength=len(data.classes)).tolist()
        # Otherwise each label is a row with a value from 0 to 1 for each class.
        return (data.labels > 0.5).sum(axis=0).tolist()

    def describe(self, splits: Sequence[Dataset]) -> str:
        """Return the end of a data set's summary, such as "in 10 classes", to follow "images of 1x28x28,"."""
        if self.has_classes and splits[0].classes:
            return f"in {len(splits[0].classes)} classes"
        labels = np.concatenate([split.labels for split in splits])
        return (
            f"with {counted(labels[0].size, 'target')} from {show_number(labels.min())} to {show_number(labels.max())}"
        )

    def output_count(self, train: Dataset) -> int:
        """Return the number of outputs that a model needs: one for each class name, or else each value in a label.

        Subclasses also refuse data that cannot be trained on.
        """
        return len(train.classes) if train.classes else math.prod(train.labels.shape[1:])


class ClassLabels(Labels):
    """One class for each image."""

    cells = CLASS
    has_classes = True

    def convert(self, raw: RawLabels, task: str) -> Labelling:
        """Return each split's labels for classification, and the names of the classes if they have any.

        Names, whole numbers and one-hot rows become class numbers. Other rows, such as soft labels, become float32.
        `raw.arrays` has each split's labels, and `raw.columns` has them as (N, columns) if they are a table's named
        columns. The `task` is named in errors.
        """
        if raw.columns and all(map(is_one_hot, raw.columns)):
            return [rows.argmax(axis=1) for rows in raw.columns], raw.first.classes
        if not raw.columns and all(is_one_hot(labels) or labels.ndim == 1 for labels in raw.arrays):
            raw = raw._replace(arrays=[class_numbers_of(labels) for labels in raw.arrays])
        return raw.as_classes(task)

    def output_count(self, train: Dataset) -> int:
        """Return the number of classes that a head needs, and refuse data with fewer than two."""
        # This is the number of class names, or else of values in one label.
        count = super().output_count(train)
        if count < 2:
            contents = f"only the class {train.classes[0]!r}" if train.classes else "numbers, for --task regress"
            raise DataError(f"a classifier needs at least two classes, but the data has {contents}")
        return count


class TagLabels(Labels):
    """Any number of labels for each image, as a row of zeros and ones."""

    cells = TAGS
    has_classes = True

    def convert(self, raw: RawLabels, task: str) -> Labelling:
        """Return each split's multi-label targets, as a row for each image, and the names of the classes.

        `raw` has the labels as they were read. If they give each image just one class, that becomes a one-hot row.
        Labels without class names are rows already. The `task` is named in errors.
        """
        splits, classes = raw.as_classes(task)
        return [dense_targets(labels, len(classes)) if classes else labels for labels in splits], classes


class ImageLabels(Labels):
    """An image for each image, such as a clean or a larger version of it."""

    cells = None
    requirement = "arrays of images, with an image of their size or a multiple of it as each one's label"

    def convert(self, raw: RawLabels, task: str) -> Labelling:
        """Return each split's target images as NCHW floats from 0 to 1. They have no names."""
        source = raw.first.source
        if raw.arrays[0].ndim not in (3, 4):
            raise DataError(f"for --task {task}, {source} needs {self.requirement}")
        images = [with_four_axes(checked_pixels(labels, source), source) for labels in raw.arrays]
        return [as_floats(nchw(array, source)) for array in images], None

    def describe(self, splits: Sequence[Dataset]) -> str:
        """Return the end of a data set's summary, which gives the target images' shape."""
        return f"with target images of {show_shape(splits[0].labels.shape[1:])}"


class MaskLabels(Labels):
    """A class for each pixel."""

    cells = None
    requirement = "the folders images/ and masks/, masks beside their images, or polygons in JSON"
    layouts = mask_layouts.LAYOUTS
    has_classes = True
    counts_images = False

    def read(
        self, splits: Mapping[str, RawSplit], raw: RawLabels, options: ReadOptions, task: str
    ) -> dict[str, Dataset]:
        """Return a data set for each split whose images and masks are stored as arrays.

        `raw.first` is the training split. If it has `files`, its images came from image files, and a DataError says
        what segmentation needs: a folder that had masks would have been read by another reader.
        """
        from tipe.data.labels.masks.reading import from_arrays  # Pillow takes time to import

        if raw.first.files:
            raise DataError(f"for --task {task}, {raw.first.source} needs {self.requirement}")
        return dict(from_arrays(splits, options))

    def counts(self, data: Dataset) -> list[int]:
        """Return the number of pixels of each class, in all the masks together."""
        return as_masked(data).counts.tolist()

    def describe(self, splits: Sequence[Dataset]) -> str:
        """Return the end of a data set's summary, which says how many classes the masks have.

        It follows the largest image's size, to read "images of 3x480x640, at the largest, with masks of ...". The
        caller prints the counts of the classes below it.
        """
        return f"at the largest, with masks of {len(splits[0].classes or ())} classes (counted below in pixels)"

    def output_count(self, train: Dataset) -> int:
        """Return the number of classes in the masks, the background included. Refuse masks with fewer than two."""
        classes = as_masked(train).classes or ()
        if len(classes) < 2:
            raise DataError(f"the masks mark nothing: they have only the value(s) {list(classes)}")
        return len(classes)


class AnnotationLabels(Labels):
    """Labels that come only from the files of an annotation tool."""

    cells = None
    has_classes = True
    counts_images = False

    def read(
        self, splits: Mapping[str, RawSplit], raw: RawLabels, options: ReadOptions, task: str
    ) -> dict[str, Dataset]:
        """Raise a DataError that says what the task needs, which no arrays, class folders or table of labels hold."""
        raise DataError(f"for --task {task}, {raw.first.source} needs {self.requirement}")


class BoxLabels(AnnotationLabels):
    """A box and a class for each object in an image."""

    requirement = "boxes as Pascal VOC, COCO, YOLO or labelme write them, or in a table with a row for each"
    layouts = box_layouts.LAYOUTS

    def counts(self, data: Dataset) -> list[int]:
        """Return the number of boxes of each class, without those that are marked as difficult or as crowds."""
        # A row is left, top, right, bottom, class and image number.
        classes = as_boxed(data).counted_boxes[:, 4].astype(int)
        return np.bincount(classes, minlength=len(data.classes or ())).tolist()

    def describe(self, splits: Sequence[Dataset]) -> str:
        """Return the end of a data set's summary: the most boxes in an image, their sizes, and the class count.

        It follows the largest image's size, to read "images of 3x480x640, at the largest, with up to ...". The sizes
        are those of the `counted_boxes`, which leave out boxes that are flagged as difficult or as crowds.
        """
        boxes = np.concatenate([as_boxed(split).counted_boxes for split in splits])
        # A row starts with left, top, right and bottom. A box's side is the square root of its area.
        sides = np.sqrt(np.prod(boxes[:, 2:4] - boxes[:, :2], axis=1)) if len(boxes) else [0]
        smallest, median, largest = np.quantile(sides, [0, 0.5, 1])
        most = max(as_boxed(split).most for split in splits)
        return (
            f"at the largest, with up to {most:,} boxes each, from {smallest:,.0f} to {largest:,.0f} pixels "
            f"(median {median:,.0f}), of {counted(len(splits[0].classes or ()), 'class')}"
        )

    def output_count(self, train: Dataset) -> int:
        """Return the number of classes to detect, or raise DataError if the data has no ordinary boxes.

        `counted_boxes` leaves out those that Pascal VOC flags as "difficult", and those that COCO flags as crowds.
        """
        if not len(as_boxed(train).counted_boxes):
            raise DataError("the training images have no boxes")
        return len(train.classes or ())


class PointLabels(AnnotationLabels):
    """The places of some named points, on one subject in each image."""

    requirement = (
        "keypoints as DeepLabCut, COCO, YOLO or labelme write them, or a table with the columns NAME_x and NAME_y"
    )
    layouts = point_layouts.LAYOUTS

    def counts(self, data: Dataset) -> list[int]:
        """Return the number of images in which each point is visible."""
        return as_posed(data).is_visible.sum(axis=0).tolist()

    def describe(self, splits: Sequence[Dataset]) -> str:
        """Return the end of a data set's summary, which follows the largest image's size."""
        side = np.median(subject_sides(np.concatenate([split.labels for split in splits])))
        spread = f" that span about {side:,.0f} pixels" if side else ""
        return f"at the largest, with {counted(len(splits[0].classes or ()), 'keypoint')}{spread}"

    def output_count(self, train: Dataset) -> int:
        """Return the number of points, or raise DataError if none is ever visible."""
        if not as_posed(train).is_visible.any():
            raise DataError("the training images have no visible keypoints")
        return len(train.classes or ())


# By the name of their task. `tipe.tasks.register` adds those of a user's own task.
LABELS: dict[str, Labels] = {
    "classify": ClassLabels(),
    "multilabel": TagLabels(),
    "regress": Labels(),
    "restore": ImageLabels(),
    "segment": MaskLabels(),
    "detect": BoxLabels(),
    "keypoints": PointLabels(),
}


def labels_for(task: object) -> Labels:
    """Return the object that reads, counts and describes a task's labels, or refuse a name that is no task's."""
    return LABELS[check_choice("task", task, LABELS)]
