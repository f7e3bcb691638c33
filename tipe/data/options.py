"""How a source of data is to be read: the user's settings, and what a trained model adds to them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

from tipe.errors import ShapeError, check_int, check_pair, check_type
from tipe.graph.card import Columns, LabelReading
from tipe.graph.preparation import LAYOUTS, RESIZES, TILE, Preparation
from tipe.graph.trained_on import TrainedOn
from tipe.support.files import as_path
from tipe.support.settings import check_settings, given_settings, setting, setting_fields

# What the cells of a table of labels may hold.
CLASS = "class"
TAGS = "tags"
NUMBERS = "numbers"

NO_GROUPS = "none"  # the value of `group` that turns the search for near-duplicates off


def column_names(name: str, value: object) -> tuple[str, ...]:
    """Return the `value` of the setting `name` as the names of columns. One may be given without a list."""
    names = check_type(name, [value] if isinstance(value, str) else value, list | tuple, "the names of columns")
    return tuple(str(check_type(name, column, str | int, "the names of columns")) for column in names)


def patterns(name: str, value: object) -> tuple[str, ...]:
    """Return the `value` of the setting `name` as some paths or patterns. One may be given without a list."""
    expected = "a folder, a file or a pattern, or a list of these"
    values = check_type(name, [value] if isinstance(value, str | os.PathLike) else value, list | tuple, expected)
    return tuple(str(as_path(pattern)) for pattern in values)


def mask_value(name: str, value: object) -> str:
    """Return as text a mask's pixel value that the user gave for the setting `name`: a number, a colour or "none"."""
    return str(check_type(name, value, int | str, 'a value, "#ffffff" or "none"'))


@dataclass(frozen=True, kw_only=True)
class ReadSettings:
    """The settings that say how to read data. `tipe.data.load`, `train`, `evaluate` and the commands share them."""

    task: str | None = setting(
        "what to predict: classify, multilabel, regress, restore, segment, detect or keypoints (default: as the labels "
        "suggest)",
        command_line={"metavar": "TASK"},
    )
    images: tuple[str, ...] | None = setting(
        "the folders, files or patterns inside the data that are the images (default: as its layout says)",
        convert=patterns,
        command_line={"metavar": "NAME"},
    )
    labels: tuple[str, ...] | None = setting(
        "the masks, tables or annotations inside the data; `folders` takes the folders' names as the classes",
        convert=patterns,
        command_line={"metavar": "NAME"},
    )
    image_size: tuple[int, int] | None = setting(
        "resize the images (default: their own size if they share one up to 128, else 64); "
        "to segment, the size of a patch (default: 128)",
        convert=check_pair,
    )
    channels: int | None = setting(
        "1 for grey or 3 for colour (default: grey if all images are)",
        convert=check_int,
        command_line={"choices": [1, 3], "metavar": None},
    )
    resize: str | None = setting(
        "how an image is made to fit (default: as a model file says, or stretch; chosen if pretrained)",
        choices=[*RESIZES, TILE],
    )
    layout: str | None = setting("where stored arrays have their channels (default: as fits)", choices=LAYOUTS)
    target: tuple[str, ...] | None = setting(
        "a table's columns of labels (default: as its header suggests)",
        convert=column_names,
        command_line={"metavar": "COLUMN"},
    )
    group: str | None = setting(
        "keep rows that agree in this column, such as a patient's, in one split; `none` splits even near-duplicates",
        command_line={"metavar": "COLUMN|none"},
    )
    skip_unreadable: bool | None = setting("list the images that cannot be read, and go on", may_change=True)
    ignore: str | None = setting(
        "the value in masks to leave out, or `none` (default: 255 among class numbers)",
        convert=mask_value,
        command_line={"metavar": "VALUE"},
    )
    mask_values: str | None = setting(
        "what the values in a mask stand for (default: as they suggest)", choices=("classes", "objects")
    )
    orientation: str | None = setting(
        "how masks and boxes lie on an image that EXIF turns (default: upright)", choices=("upright", "stored")
    )

    def __post_init__(self) -> None:
        check_settings(self)


READ_SETTINGS = setting_fields(ReadSettings)


@dataclass(frozen=True)
class Expectations:
    """What a model expects of the data that it is given.

    Attributes:
        task: The name of its task.
        states_task: Whether the model says so itself. Otherwise the task was guessed from its last layers.
        classes: The names of its outputs, if it has any.
        input_shape: The shape of one sample of its first input.
        output_size: The number of values in its first output.
        preparation: How an image becomes its input. None if it does not take exactly one image.
        reading: How the labels that it was trained on were read.
        trained_on: The images that it was trained on. None if tipe has not trained it on any files.
    """

    task: str
    states_task: bool
    classes: tuple[str, ...] | None
    input_shape: tuple[int, ...]
    output_size: int
    preparation: Preparation | None
    reading: LabelReading
    trained_on: TrainedOn | None

    def image_preparation(self, digit: bool | None = None) -> Preparation:
        """Return how an image is resized and converted for the model. Refuse a model that takes no images.

        `digit`, if it is given, overrides whether a drawing is inverted, cropped and centred as MNIST's digits are.
        """
        check_type("digit", digit, bool | None, "True, False or None")
        if not self.preparation:
            raise ShapeError(f"the model does not take images: its input has the shape {self.input_shape}")
        return self.preparation if digit is None else replace(self.preparation, digit=digit)


@runtime_checkable
class ModelLike(Protocol):
    """All that this package needs of a `tipe.Model`."""

    @property
    def expectations(self) -> Expectations:
        """What the model expects of its data."""


@dataclass(frozen=True, kw_only=True)
class ReadOptions(ReadSettings):
    """The user's settings, with all else that the readers go by.

    Attributes:
        seed: Decides the fifth that is held out of a source without a test split.
        model: What the model that the data is for expects, if there is a model already.
        loss_task: The task whose default loss was asked for, which is a hint of what the labels are.
        allows_masks: Whether an array of labels with the images' height and width is taken as masks.
        preparation: How the model's images are made. `image_size`, `channels` and `resize` override it.
        finds_scale: Whether to measure the range of images with over 8 bits, if the preparation has none.
        remembered: The columns that the model was trained on. They are used if the table has them.
        cells: CLASS, TAGS or NUMBERS, if the task is known and takes its labels from a table.
        has_splits: Whether to look for a column that names each row's split.
        finds_groups: Whether to look for near-duplicates.
        needs_pixels: False if the data is only to be described, which spares work on the images.
    """

    seed: int = 0
    model: Expectations | None = None
    loss_task: str | None = None
    allows_masks: bool = False
    preparation: Preparation | None = None
    finds_scale: bool = True
    remembered: Columns | None = None
    cells: str | None = None
    has_splits: bool = True
    finds_groups: bool = True
    needs_pixels: bool = True

    @classmethod
    def of(cls, settings: Mapping[str, object], seed: int = 0) -> "ReadOptions":
        """Return the options for a user's `settings`, which are those of `ReadSettings` by name.

        `seed` decides which images are held out for testing. The setting `group` usually names a table's column, whose
        equal cells keep images in one split. Its value "none" instead turns off the grouping of near-duplicates.
        """
        options = cls(**given_settings(settings, READ_SETTINGS), seed=check_int("seed", seed, 0, 2**63 - 1))
        return replace(options, group=None, finds_groups=False) if options.group == NO_GROUPS else options

    @property
    def is_for_trained_model(self) -> bool:
        """Whether the data is for a model that tipe has trained, whose task says which labels are meant."""
        return bool(self.model and self.model.trained_on is not None)

    @property
    def size(self) -> tuple[int, int] | None:
        """The height and width that were asked for, or else the model's."""
        return self.image_size or (self.preparation.shape[1:] if self.preparation else None)

    @property
    def depth(self) -> int | None:
        """The number of channels that was asked for, or else the model's."""
        return self.channels or (self.preparation.channels if self.preparation else None)

    def preparation_for(self, channels: int, height: int, width: int) -> Preparation:
        """Return the preparation, or image preprocessing, that gives inputs of that shape.

        It starts from the model's preparation, or from the defaults if there is no model. If the user asked for a
        different `resize` method, that is used, and any centre crop is turned off (`crop=1`).
        """
        preparation = replace(self.preparation or Preparation(1, 1, 1), channels=channels, height=height, width=width)
        if self.resize is None or self.resize == preparation.resize:
            return preparation
        return replace(preparation, resize=self.resize, crop=1)
