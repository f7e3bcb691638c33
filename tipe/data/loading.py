"""From a source to `Data`, in two steps.

`survey` finds the layout, reads the labels, groups near-duplicates and makes the splits. For that it needs only a
checksum and a thumbnail of each image file. `SurveyedData.decoded` then decodes the files at a model's size.
Between the two, a run can choose on a sample of its training split how the images are to be framed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tipe.data.arrays import stacked
from tipe.data.dataset import Dataset
from tipe.data.duplicates import with_groups
from tipe.data.images import ImageFiles
from tipe.data.labels.guess import Guess, options_for, task_before_reading, task_of_labels
from tipe.data.labels.kinds import labels_for
from tipe.data.labels.values import RawLabels
from tipe.data.options import READ_SETTINGS, ModelLike, ReadOptions
from tipe.data.raw import RawSplit, nchw
from tipe.data.sources import finding
from tipe.data.splits import Data, with_test_split
from tipe.data.splitting import image_checksums
from tipe.errors import ArgumentError, DataError, check_type
from tipe.graph.preparation import TILE, Preparation
from tipe.support.settings import lists_settings
from tipe.support.terminal import note


@lists_settings(READ_SETTINGS)
def load(source: Any, *, model: ModelLike | None = None, seed: int = 0, **settings: Any) -> Data:
    """Read a data set, and return its splits.

    Args:
        source: A folder of images: in a sub-folder for each class, with a table of labels, with masks or with boxes.
            Or an IDX, CSV, .npz or CIFAR-10 file; a zip or tar archive of any of these; (images, labels);
            (paths, labels); a DataFrame; a torch-style Dataset; or one of `NAMES`. Only a name that is not also a
            path is ever downloaded.
        model: A `tipe.Model`. Image files are then prepared as it takes them, and labels read as its own were.
        seed: Decides the fifth that is held out for testing, if the source has no test split.

    Returns:
        The `train` and `test` splits, and `validation` if the source has one.

    Example:
        >>> data = tipe.data.load("mnist-sample")
        >>> data.train.shape, len(data.classes), data.task
        ((1, 28, 28), 10, 'classify')
    """
    options = ReadOptions.of(settings, seed)
    check_type("model", model, ModelLike | None, "a tipe.Model")
    # `survey` reads the labels and makes the splits, and `decoded` then reads the image files at their final size.
    return survey(source, options_for(model.expectations if model else None, options)).decoded()


def outline(source: Any, settings: Mapping[str, Any]) -> Data:
    """Return a source's splits with their labels and shape, for `tipe inspect`. The pixels may be blank."""
    surveyed = survey(source, replace(ReadOptions.of(settings), needs_pixels=False))
    if not surveyed.pending:
        return surveyed.data
    preparation = surveyed.pending.preparation
    blank = np.broadcast_to(np.zeros((), preparation.dtype), (len(surveyed.pending.files), *preparation.shape))
    return surveyed.with_images(blank, {str(file): row for row, file in enumerate(surveyed.pending.files)}, preparation)


def prepare(model: ModelLike, files: Any, *, digit: bool | None = None) -> np.ndarray:
    """Read images as a model's training images were read.

    Args:
        model: A `tipe.Model`.
        files: A path, a PIL image, an image file's bytes, an open file or an array; or a list of them.
        digit: Whether a drawing is inverted, cropped, scaled and centred as MNIST's digits are. By default it is, if
            the model was trained on such digits.

    Returns:
        An array of shape (N, C, H, W), for `model.predict`.
    """
    from tipe.data.images.parallel import Failure, failure_message  # Pillow takes time to import
    from tipe.data.images.samples import as_items, read_images

    check_type("model", model, ModelLike, "a tipe.Model")
    preparation = model.expectations.image_preparation(digit)
    results = list(read_images(preparation, as_items(files)))
    failures = [result for result in results if isinstance(result, Failure)]
    if failures:
        raise DataError(failure_message(failures, len(results)))
    images = [result for result in results if isinstance(result, np.ndarray)]
    return stacked(images) if images else np.empty((0, *preparation.shape), preparation.dtype)


@dataclass(frozen=True)
class SurveyedData:
    """A source whose labels have been read and whose splits are made.

    Attributes:
        data: The splits. While files are `pending`, their images are thumbnails.
        pending: The image files that are still to be decoded. None if the images in `data` are final.
    """

    data: Data
    pending: ImageFiles | None = None

    def decoded(self, preparation: Preparation | None = None) -> Data:
        """Return the data with its final images.

        The `pending` files, of which the splits so far hold only thumbnails, are decoded now. `preparation` gives the
        size, channels and way of resizing, and defaults to the one chosen when the files were surveyed. If the user
        allows unreadable files to be skipped, they are dropped from their splits.
        """
        if not self.pending:
            return self.data
        from tipe.data.images.sets import decode_files

        preparation = preparation or self.pending.preparation
        return self.with_images(*decode_files(self.pending, preparation), preparation)

    def with_images(self, images: np.ndarray, rows: Mapping[str, int], preparation: Preparation) -> Data:
        """Return the data with the `images` of its pending files, and only those that `rows` places."""
        assert self.pending
        was_resized = self.pending.size != preparation.shape[1:]

        def with_pixels(split: Dataset) -> Dataset:
            readable = split.subset(np.array([file in rows for file in split.files or ()], bool))
            readable = readable.with_origin(replace(readable.origin, preparation=preparation, was_resized=was_resized))
            return readable.with_images(images, np.array([rows[file] for file in readable.files or ()], int))

        return self.data.map(with_pixels)

    def sizes(self, count: int) -> np.ndarray:
        """Return the height and width of about `count` evenly spaced training images, from their files' headers."""
        from tipe.data.images.parallel import Failure
        from tipe.data.images.whole import measurements_of

        assert self.pending
        training_files = set(self.data.train.files or ())
        files = [file for file in self.pending.files if str(file) in training_files]
        results = measurements_of(files[:: 1 + len(files) // count])
        return np.array([result.header.size for result in results if not isinstance(result, Failure)])

    def sample(self, rows: np.ndarray, preparation: Preparation) -> Dataset:
        """Return those rows of the training split, decoded by `preparation`, without any that cannot be.

        This lets a run compare ways of resizing on a few images, before it decodes all the `pending` image files.
        """
        from tipe.data.images.samples import read_images

        assert self.pending
        sample = self.data.train.subset(rows)
        # A page of a multi-page TIFF is a str subclass that also holds its page number, so look up the original object.
        files = {str(file): file for file in self.pending.files}
        results = list(read_images(preparation, [files[name] for name in sample.files or ()]))
        images = np.array([result for result in results if isinstance(result, np.ndarray)])
        readable = sample.subset([isinstance(result, np.ndarray) for result in results])
        return readable.with_images(images, np.arange(len(images)))


def survey(source: Any, options: ReadOptions) -> SurveyedData:
    """Find a source's layout and its task, read its labels, and make its splits.

    `source` is anything that `load` takes, such as a folder or (images, labels). The layout is how a folder arranges
    its images and labels. Image files without masks or boxes are read only as thumbnails for now, and are `pending` in
    the result until their size is chosen. Near-duplicates are grouped, so that no split made here separates them.
    """
    task = task_before_reading(options)
    if task:
        # `cells` says whether the cells of a table of labels are read as classes, tags or numbers.
        options = replace(options, task=task, cells=labels_for(task).cells)
    contents, layout = finding.find(source, options)
    root = layout.root if layout else None
    pending = None
    originals = None
    if isinstance(contents, finding.ImageListings):
        from tipe.data.images.sets import ImageSpec, survey_listings  # arrays do without Pillow

        if options.model:
            options.model.image_preparation()  # which refuses a model that takes no images
        root = contents.root
        raw_splits, pending = survey_listings(root, contents.listings, ImageSpec.of(options))
    elif isinstance(contents, finding.Arrays):
        raw_splits = with_channels_first(contents.parts, options)
    if isinstance(contents, dict):  # a layout of masks or boxes gives finished data sets, by split
        splits = contents
    else:
        splits = labelled(raw_splits, options)
        # Near-duplicates are looked for in the images before any resizing. The zeros are dummy labels.
        originals = [Dataset(raw_splits[name].images, np.zeros(len(split))) for name, split in splits.items()]

    if (options.images or options.labels) and not layout:
        raise ArgumentError("--images and --labels name files inside a folder or an archive, which the data is not")
    if options.group and not any(split.origin.has_named_groups for split in splits.values()):
        raise ArgumentError("--group is `none`, or a column in a table of labels, which the data does not have")
    if options.ignore and not any(split.reading.ignore for split in splits.values()):
        raise ArgumentError("--ignore is a value in masks, but the data has none")
    if options.needs_pixels or len(splits) == 1:  # the groups decide which images are held out of a single split
        splits = grouped(splits, originals, options)
    # `trained_on` records the images that the model was trained on.
    data = with_test_split(splits, options.seed, options.model.trained_on if options.model else None)
    return SurveyedData(replace(data, layout=layout and layout.after_reading(splits.values()), root=root), pending)


def with_channels_first(splits: Mapping[str, RawSplit], options: ReadOptions) -> dict[str, RawSplit]:
    """Return splits that are stored as arrays in NCHW order, and with their images' hashes.

    The shape that a model expects, if there is one, helps to tell NCHW from NHWC. A published set with its own splits,
    such as MNIST, gets no hashes, which spares it the search for near-duplicates.
    """
    preparation = options.preparation
    fits_model = (lambda images: images.shape[1:] == preparation.shape) if preparation else None
    result = {}
    for name, split in splits.items():
        images = split.images if split.is_nchw else nchw(split.images, split.source, options.layout, fits_model)
        is_used_as_published = split.is_published and len(splits) > 1
        result[name] = replace(split, images=images, hashes=None if is_used_as_published else image_checksums(images))
    return result


def labelled(splits: Mapping[str, RawSplit], options: ReadOptions) -> dict[str, Dataset]:
    """Return the splits with their labels as the task reads them.

    The task is the one in the `options`, or else is guessed from the labels. If the guess is uncertain, a data set
    without class names gets None as its `task`.
    """
    if options.resize == TILE:
        raise ArgumentError("--resize tile is for boxes")
    if (options.target or options.group) and not any(split.columns for split in splits.values()):
        raise ArgumentError("--target and --group name columns of a table, but the data has no table of labels")
    splits = with_labels_only(splits)
    check_alike(splits, options)
    raw = RawLabels.of(list(splits.values()))
    guess = Guess(options.task) if options.task else task_of_labels(raw, options)
    datasets = labels_for(guess.task).read(splits, raw, options, guess.task)
    return {
        name: data.with_task(guess.task if guess.is_certain or data.classes else None)
        for name, data in datasets.items()
    }


def with_labels_only(splits: Mapping[str, RawSplit]) -> dict[str, RawSplit]:
    """Return the splits that have labels, with the training split first."""
    kept = {name: split for name, split in splits.items() if split.labels is not None}
    for name in splits.keys() - kept.keys():
        if name == "train" or not kept:
            raise DataError(f"{splits[name].source} has images but no labels, so it can only be used to predict")
        note(f"{splits[name].source} has no labels, so it is left out")
    return dict(sorted(kept.items(), key=lambda item: item[0] != "train"))


def check_alike(splits: Mapping[str, RawSplit], options: ReadOptions) -> None:
    """Refuse splits whose images differ in shape or type, and note any groups that they share.

    A group is a set of images that belong in one split, such as one patient's.
    """
    first = next(iter(splits.values()))
    will_be_resized = options.image_size or options.channels
    for split in splits.values():
        shapes_differ = split.images.shape[1:] != first.images.shape[1:] and not will_be_resized
        if shapes_differ or split.images.dtype.kind != first.images.dtype.kind:
            both = [f"{s.source} has {s.images.dtype} images of shape {s.images.shape[1:]}" for s in (first, split)]
            raise DataError(", but ".join(both))
    groups = {name: split.groups for name, split in splits.items() if split.groups is not None}
    for name in sorted(groups.keys() - {"train"}):
        shared = np.intersect1d(groups[name], groups.get("train", []))
        if len(shared):
            note(f"the data's own train and {name} splits have {len(shared):,} groups in common")


def grouped(splits: dict[str, Dataset], originals: list[Dataset] | None, options: ReadOptions) -> dict[str, Dataset]:
    """Return the splits with their near-duplicates in groups, or with no groups at all after `--group none`.

    When images are later held out, each group stays whole. `originals` holds each split's images before any resizing,
    which are compared instead if given. A published set such as MNIST, known by its lack of `hashes`, is unchanged.
    """
    if not options.finds_groups:
        return {name: without_groups(split) for name, split in splits.items()}
    is_published = any(split.hashes is None for split in splits.values())
    return splits if is_published else with_groups(splits, originals)


def without_groups(data: Dataset) -> Dataset:
    """Return the set without groups of images that must stay in one split, as `--group none` asks.

    The choice is recorded in `reading`, which a model keeps so that it reads later data in the same way.
    """
    return data.with_origin(replace(data.origin, groups=None, reading=replace(data.reading, finds_groups=False)))
